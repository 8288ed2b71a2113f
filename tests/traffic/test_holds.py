"""The steps that hold pods, in virtual time, against a cluster that misbehaves."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from handler.core.capacity import Fit
from handler.core.deployment import HASH, Deployment, DeploymentPods, Release, Replica
from handler.core.eviction import Delays
from handler.core.node import TAINT
from handler.core.pod import Budget, Owner
from handler.core.policy import Policy
from handler.core.record import Record
from handler.core.verdict import Reason
from handler.features import capacity
from handler.features.last_replica import LastReplica
from handler.features.placeholders import Placeholders, Requester, Wanted
from handler.features.pod_notices import PodNotices, Withdrawal
from handler.features.replicas import Replicas
from handler.features.surge import Surge
from handler.kube import deployments
from handler.kube.client import KubeError
from handler.runtime.clock import Clock
from handler.runtime.jobs import Job
from handler.termination.context import Storm
from tests.core.builders import T0, StoredNode, demand, drain_state, hook, pod, rebalance, spot
from tests.kube.store import Store, running
from tests.virtual import in_virtual_time

POLICY = Policy(keep_serving=True)
MARKED = ({"key": TAINT, "effect": "NoSchedule"},)
DENIED = 'admission webhook "policy.example.com" denied the request: no'


class Nodes(dict):
    named = dict.get

    def put(self, name, **fields):
        self[name] = replace(StoredNode(name).node, **fields)


class Pods(Store):
    """Takes deletes too, and refuses the patches of the pods in `denied` with that status."""

    def __init__(self):
        super().__init__()
        self.denied, self.patched = {}, []

    async def request(self, method, path, **options):
        name = path.rpartition("/")[2]
        if method == "DELETE":
            return self.remove(name)
        if method != "PATCH":
            return await super().request(method, path, **options)
        if name in self.denied:
            raise KubeError(DENIED, self.denied[name])
        return self.patched.append(name)


def new_context():
    return SimpleNamespace(
        settings=SimpleNamespace(placeholder_namespace="room", keep_serving=True, surge_wait=600),
        policy=POLICY,
        clock=Clock(T0),
        kube=Pods(),
        nodes=Nodes(),
        storm=Storm(),
        budgets=SimpleNamespace(listed=True),
        evictor=SimpleNamespace(busy=False, deferral=0),
        leading=lambda: True,
        paused=lambda: False,
    )


def replica(name, **fields):
    return pod(
        name, **{"owner": Owner("StatefulSet", "db", "db"), "labels": {"app": "db"}} | fields
    )


def draining(pods, notice=None, budgets=()):
    state = drain_state(demand(notice or spot(), policy=POLICY), policy=POLICY)
    state.observe(pods, lambda _: budgets, T0)
    return state


def held(step):
    """After one turn of the drain."""
    delays = step.reconcile()
    step.state.decide(T0, [delays])
    return delays.pods


def asking_for_room(context, changed=lambda: None):
    placeholders = Placeholders(context)
    wanted = Wanted(StoredNode().node, T0 + 3000, {"db": replica("db")}, frozenset())
    placeholders.requesters["node-1"] = Requester(lambda: wanted, changed)
    return placeholders


def bind(context, node):
    item = context.kube.objects["placeholder-db"]
    context.kube.put(item | {"spec": item["spec"] | {"nodeName": node}})


@pytest.mark.parametrize("fate", [{"ready": False}, {"unschedulable": True}, None])
@in_virtual_time
async def test_a_placeholder_on_a_node_that_takes_no_more_pods_asks_again(fate):
    context = new_context()
    placeholders = asking_for_room(context)
    async with running(placeholders.lead()):
        bind(context, "new")
        # The watch of Nodes can be behind the scheduler.
        await asyncio.sleep(1)
        context.nodes.put("new")
        await asyncio.sleep(60)
        assert placeholders.is_bound("db")

        context.nodes.put("new", **fate) if fate else context.nodes.clear()
        assert not placeholders.is_bound("db")
        await asyncio.sleep(10)
        assert "nodeName" not in context.kube.objects["placeholder-db"]["spec"]


@in_virtual_time
async def test_a_placeholder_wakes_its_drain_only_when_it_gains_or_loses_a_node():
    context, wakes = new_context(), []
    context.nodes.put("new")
    async with running(asking_for_room(context, lambda: wakes.append(1)).lead()):
        context.kube.put(context.kube.objects["placeholder-db"] | {"status": {"phase": "Pending"}})
        await asyncio.sleep(1)
        assert not wakes
        bind(context, "new")
        await asyncio.sleep(1)
        assert len(wakes) == 1


@in_virtual_time
async def test_a_storm_that_needs_no_placeholder_is_not_gone_through_at_each_decision():
    context, looks = new_context(), []
    context.storm.drains = 200
    placeholders, nothing = Placeholders(context), Wanted(StoredNode().node, T0, {}, frozenset())
    placeholders.requesters["node-1"] = Requester(lambda: looks.append(1) or nothing, lambda: None)
    async with running(placeholders.lead()):
        for _ in range(1000):
            placeholders.wake.set()
            await asyncio.sleep(0.001)
    assert len(looks) < 10


@in_virtual_time
async def test_an_estimate_that_raises_holds_no_pod_for_good(monkeypatch):
    faults = [ValueError("a bug")]

    async def survey_room(_kube, _nodes, pods, *_):
        if faults:
            raise faults.pop()
        return {each.uid: Fit.PLAIN for each in pods}

    monkeypatch.setattr(capacity, "survey_room", survey_room)
    context = new_context()
    estimates = capacity.Estimates(context)
    step = capacity.CapacityHold(draining([replica("db")]), lambda: None, context, estimates, None)
    assert held(step) == {"db"}
    async with running(step.run()), running(Job("capacity", estimates.lead).supervise()):
        await asyncio.sleep(10)
        assert not held(step)


@in_virtual_time
async def test_a_replica_that_was_let_go_for_another_does_not_let_that_one_go(monkeypatch):
    """The second warning comes before a list shows the first eviction."""
    context, pods = new_context(), [replica("db-0", node="a"), replica("db-1", node="b")]

    async def list_replicas(*_):
        return pods

    monkeypatch.setattr("handler.features.replicas.list_replicas", list_replicas)
    shared = {"context": context, "replicas": Replicas(context), "leaving": {}}
    first, second = (LastReplica(draining([each]), lambda: None, **shared) for each in pods)
    context.nodes.put("a", taints=MARKED)
    context.nodes.put("b")
    held(first)
    async with running(first.run()):
        assert not held(first)
    context.nodes.put("b", taints=MARKED)
    held(second)
    async with running(second.run()):
        assert held(second) == {"db-1"}


@pytest.mark.parametrize("status", [400, 403])
@in_virtual_time
async def test_a_webhook_that_denies_one_pods_notice_keeps_no_other_from_its_own(status):
    context = new_context()
    context.kube.denied["a"] = status
    state = draining([replica("a"), replica("b")])
    state.decide(T0, [Delays(frozenset("ab"), reason=Reason.CAPACITY)])
    async with running(PodNotices(state, lambda: None, context).run()):
        await asyncio.sleep(5)
    assert context.kube.patched == ["b"]


@in_virtual_time
async def test_a_withdrawal_that_a_webhook_denies_holds_up_no_other(monkeypatch):
    async def list_pods(_, node):
        return [replica(node, wishes={"cause": "spot"})], 0

    monkeypatch.setattr("handler.features.pod_notices.list_pods", list_pods)
    context = new_context()
    context.kube.denied["a"] = 400
    withdrawal = Withdrawal(context)
    for name in "ab":
        context.nodes.put(name)
        withdrawal.undone(context.nodes[name])
    async with running(withdrawal.lead()):
        assert context.kube.patched == ["b"]


@contextlib.asynccontextmanager
async def surging(monkeypatch, count, notice, budgets=()):
    """A Deployment's only pods, whose successors never start. Gives the step and its reads."""
    context, reads = new_context(), Counter()
    owner = Owner("ReplicaSet", "web-1", "web-1")
    pods = [replica(f"web-{n}", owner=owner, labels={HASH: "1"}) for n in range(count)]

    async def read_deployment_pods(*_):
        return DeploymentPods(Deployment("web", count), "web-1", count, (*map(Replica, pods),))

    async def selected(*_):
        reads["budget's pods"] += 1
        await asyncio.sleep(0.01)
        return []

    async def patch(*_):
        reads["releases"] += 1
        return Release("web", "web-1", context.clock.now(), count)

    monkeypatch.setattr(deployments, "read_deployment_pods", read_deployment_pods)
    monkeypatch.setattr(deployments, "_selected", selected)
    shared = deployments.Deployments(context.kube)
    monkeypatch.setattr(shared, "patch", patch)
    step = Surge(draining(pods, notice, budgets), lambda: None, context, shared)
    step.reconcile()
    async with running(step.run()):
        await asyncio.sleep(5)
        yield step, reads


@pytest.mark.parametrize(("order", "waits"), [(spot, 60), (hook, 590)])
@in_virtual_time
async def test_a_long_recommendation_does_not_use_up_the_wait_for_a_successor(
    monkeypatch, order, waits
):
    async with surging(monkeypatch, 1, rebalance()) as (step, _):
        await asyncio.sleep(900)
        node, notice = step.state.node, order(T0 + 900)
        record = Record(node.record.instance, {notice.slot: notice}, started=T0)
        step.state.observe_node(replace(node, record=record), T0 + 900)
        await asyncio.sleep(waits)
        assert step.reconcile().pods == {"web-0"}
        await asyncio.sleep(600 - waits)
        assert not step.reconcile().pods


@in_virtual_time
async def test_the_pods_of_one_deployment_share_one_look_at_their_budget(monkeypatch):
    async with surging(monkeypatch, 50, spot(), [Budget("shop", "web")]) as (_, reads):
        assert reads == {"budget's pods": 1, "releases": 50}
