"""One drain, in virtual time, with features that raise and an API server that is slow."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from handler.core.eviction import Answer, Delays, Status, Verb
from handler.kube.pods import NodePods
from handler.runtime.clock import Clock
from handler.telemetry.metrics import REGISTRY
from handler.termination.context import Storm
from handler.termination.drain import Drain
from handler.termination.slow_namespaces import SlowNamespaces
from handler.termination.steps import Feature, Observer, Step
from tests.core.builders import T0, StoredNode, demand, hook, pod, spot
from tests.kube.store import running
from tests.virtual import in_virtual_time


class Cluster:
    """One Node with one pod, which ends a second after its eviction."""

    def __init__(self, grace=30, write_takes=0, notice=None):
        self.grace, self.write_takes, self.granted = grace, write_takes, None
        self.stored, self.clock, self.evicted_at = StoredNode(), Clock(T0), None
        self.stored.add(notice or hook())
        self.context = SimpleNamespace(
            clock=self.clock,
            policy=self.stored.policy,
            nodes=SimpleNamespace(
                latest=lambda _: self.stored.node, update=self.update, unwritten=lambda _: False
            ),
            pods=self,
            budgets=SimpleNamespace(
                listening=lambda _: nullcontext(), listed=True, of=lambda _: ()
            ),
            evictor=SimpleNamespace(
                send=self.evict,
                seconds_per_eviction=0,
                slow=SlowNamespaces(None, 8),
            ),
            storm=Storm(),
            leading=lambda: True,
            paused=lambda: False,
            own_pod="",
        )

    async def update(self, _, change):
        await asyncio.sleep(self.write_takes)
        self.stored.update(change, self.clock.now())

    @asynccontextmanager
    async def follow(self, _node, changed, _urgency):
        self.pods = NodePods(changed)
        self.pods.take_list([pod("web", version=1, grace=self.grace)], 1)
        yield self.pods

    async def evict(self, request, _deadline, latest):
        self.granted = latest().grace(self.clock.now())
        self.evicted_at, ended = self.clock.now(), replace(request.entry.pod, version=2, ended=True)
        asyncio.get_running_loop().call_later(1, self.pods.take_change, ended)
        return Answer(Status.ACCEPTED)


class Holding(Step):
    def reconcile(self):
        return Delays(frozenset(["web"]), agents=True)


def fail(*_):
    raise RuntimeError("a bug")


FAULTY = {
    **{
        name: {"step": type("S", (Holding,), {name: fail})}
        for name in ("__init__", "reconcile", "run")
    },
    "close": {"step": type("S", (Step,), {"close": fail})},
    **{
        name: {"observer": type("O", (Observer,), {name: fail})()}
        for name in ("started", "signalled", "concluded")
    },
}


@pytest.mark.parametrize("part", FAULTY)
@in_virtual_time
async def test_a_fault_is_counted_and_holds_nothing(part):
    cluster, heard, name = Cluster(), [], f"faulty {part}"
    sound = Feature(
        "sound", observer=type("O", (Observer,), {"concluded": staticmethod(heard.append)})()
    )
    features = [Feature(name, **FAULTY[part]), sound]

    await Drain(cluster.context, features, cluster.stored.node, demand(hook())).run()

    assert cluster.evicted_at < T0 + 1
    assert cluster.stored.node.record.verdict.outcome == heard[0].outcome == "clean"
    assert REGISTRY.get_sample_value("spot_handler_internal_errors_total", {"part": name}) == 1


@pytest.mark.parametrize(("write_takes", "cut"), [(2, True), (20, False)])
@in_virtual_time
async def test_a_grace_period_is_cut_only_once_the_record_says_so(write_takes, cut):
    cluster = Cluster(604_800, write_takes)
    await Drain(cluster.context, [], cluster.stored.node, demand(hook())).run()
    assert cluster.evicted_at < T0 + 4
    assert (cluster.granted is not None) == cut


@pytest.mark.parametrize(("blind_until", "outcome"), [(127, "clean"), (900, "pods_remaining")])
@in_virtual_time
async def test_a_pod_is_not_called_running_on_the_word_of_a_stalled_watch(blind_until, outcome):
    cluster = Cluster(notice=spot())

    async def evict(*_):
        asyncio.get_running_loop().call_later(blind_until, cluster.pods.take_list, [], 2)
        return Answer(Status.ACCEPTED)

    cluster.context.evictor.send = evict
    await Drain(cluster.context, [], cluster.stored.node, demand(spot())).run()
    assert cluster.stored.node.record.verdict.outcome == outcome
    assert cluster.clock.now() < T0 + 135


@in_virtual_time
async def test_a_leader_that_loses_the_lease_still_records_an_override():
    cluster, deleted = Cluster(write_takes=900, notice=spot()), asyncio.Event()

    async def evict(request, *_):
        if request.verb is not Verb.DELETE:
            return Answer(Status.DENIED)
        deleted.set()
        return Answer(Status.ACCEPTED)

    cluster.context.evictor.send = evict
    drain = Drain(cluster.context, [], cluster.stored.node, demand(spot()))
    async with running(drain.run()):
        await deleted.wait()
        assert not cluster.stored.node.record.findings
        cluster.write_takes, cluster.context.leading = 0.1, lambda: False
    assert cluster.stored.node.record.findings == {"overridden": ("shop/web",)}
