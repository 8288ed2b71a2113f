"""The condition that goes before a delete: what it may cost, and what it must not erase."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from handler.core.eviction import Request, Status, Verb
from handler.core.pod import Owner, Pod
from handler.kube import removal
from handler.kube.client import KubeError
from handler.kube.disruption import REASON, DisruptionTargets
from handler.lab import objects
from handler.runtime.clock import Clock, monotonic
from handler.termination.evictor import Evictor
from tests.virtual import in_virtual_time

SENDERS, TAKES = 32, 0.1


class Server:
    def __init__(self, patch_takes=TAKES, error=None):
        self.patch_takes, self.error = patch_takes, error
        self.asked, self.marked = Counter(), set()

    async def request(self, method, path, **_):
        self.asked[method] += 1
        await asyncio.sleep(self.patch_takes if method == "PATCH" else TAKES)
        if method == "PATCH":
            if self.error:
                raise self.error
            self.marked.add(path.split("/")[-2])
        return {"metadata": {"resourceVersion": "2"}}


def evictor_of(kube, *, allowed=True):
    return Evictor(kube, SimpleNamespace(of=lambda _: ()), Clock(), SENDERS, lambda: allowed)


async def send(evictor, pod, verb=Verb.DELETE, left=60):
    entry = SimpleNamespace(pod=pod, grace=lambda _: None)
    return await evictor.send(Request(entry, verb), Clock().now() + left, lambda: entry)


def pods(count, kind="ReplicaSet"):
    return [
        Pod("a", f"{kind}-{n}", f"{kind}-{n}", 1, owner=Owner(kind, "", "")) for n in range(count)
    ]


async def delay_of_a_storm(server, storm, left=60):
    """How much later the last pod is told than it would be with no conditions."""
    evictor, began = evictor_of(server), monotonic()
    answers = await asyncio.gather(*(send(evictor, pod, left=left) for pod in storm))
    assert {answer.status for answer in answers} == {Status.ACCEPTED}
    return monotonic() - began - len(storm) * TAKES / SENDERS


@pytest.mark.parametrize("patch_takes", [TAKES, 3600])
@pytest.mark.parametrize(
    ("kind", "left", "most"), [("ReplicaSet", 60, 2.2), ("Job", 60, 5.2), ("Job", 1, 0.7)]
)
@in_virtual_time
async def test_conditions_put_a_storm_off_by_a_bounded_time(kind, left, most, patch_takes):
    server = Server(patch_takes)
    assert await delay_of_a_storm(server, pods(3000, kind), left) < most
    assert server.asked["PATCH"] >= SENDERS


@in_virtual_time
async def test_jobs_at_the_end_of_a_storm_still_get_theirs():
    server, jobs = Server(), pods(200, "Job")
    await delay_of_a_storm(server, pods(3000) + jobs)
    assert {pod.name for pod in jobs} <= server.marked


@in_virtual_time
async def test_a_missing_right_costs_one_warning_and_is_used_once_granted():
    server = Server(error=KubeError('cannot patch resource "pods/status"', 403))
    evictor = evictor_of(server)
    with capture_logs() as lines:
        for _ in range(2):
            await asyncio.gather(*(send(evictor, pod) for pod in pods(500)))
            await asyncio.sleep(3600)
    assert [line["event"] for line in lines] == ["cannot set DisruptionTarget"]
    assert server.asked == {"PATCH": 2 * SENDERS, "DELETE": 1000}
    server.error = None
    await send(evictor, *pods(1))
    assert server.marked


@in_virtual_time
async def test_a_replica_that_may_not_evict_sets_no_condition():
    server = Server()
    await send(evictor_of(server, allowed=False), *pods(1))
    assert not server.asked


async def unserved_pod(cluster, name):
    """Bound to no kubelet, so it stays while it is being deleted."""
    return Pod.from_object(await cluster.api.create(objects.pod(name, spec={"nodeName": "none"})))


async def reasons(cluster, name):
    status = (await cluster.api.get("Pod", name))["status"]
    return [c["reason"] for c in status.get("conditions", ()) if c["type"] == "DisruptionTarget"]


@pytest.fixture
def unhurried(monkeypatch):
    for bound in ("_FOR_OTHERS", "_LONGEST_TRY", "_AT_LEAST"):
        monkeypatch.setattr(f"handler.kube.disruption.{bound}", 60)


@pytest.mark.usefixtures("unhurried")
async def test_it_reaches_a_pod_that_has_changed_but_no_namesake_or_evicted_pod(cluster):
    targets = DisruptionTargets(cluster.lab.kube, Clock(), lambda: 1)
    changed, evicted, namesake = [await unserved_pod(cluster, name) for name in "abc"]
    await cluster.api.patch("Pod", "a", {"metadata": {"labels": {"new": "yes"}}})
    await removal.evict(cluster.lab.kube, evicted, None)

    for pod in (changed, evicted, replace(namesake, uid=changed.uid)):
        await targets.set(pod)

    found = [await reasons(cluster, name) for name in "abc"]
    assert found == [[REASON], ["EvictionByEvictionAPI"], []]


@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize("arrives", [True, False])
async def test_an_eviction_after_an_unanswered_delete_counts_only_if_it_came_first(
    cluster, arrives
):
    async def request(method, path, **options):
        if method != "DELETE" or arrives:
            answer = await cluster.lab.kube.request(method, path, **options)
        if method == "DELETE":
            raise KubeError("no answer")
        return answer

    pod, evictor = await unserved_pod(cluster, "a"), evictor_of(SimpleNamespace(request=request))

    assert (await send(evictor, pod)).status is Status.UNANSWERED
    await send(evictor, pod, Verb.LAST_TRY)

    after = Pod.from_object(await cluster.api.get("Pod", "a"))
    assert after.killed_at
    assert after.evicted == (not arrives)


@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize("arrives", [True, False])
async def test_an_eviction_does_not_hide_the_delete_of_an_earlier_leader(cluster, arrives):
    kube, pod = cluster.lab.kube, await unserved_pod(cluster, "a")
    await DisruptionTargets(kube, Clock(), lambda: 1).set(pod)
    listed = Pod.from_object(await cluster.api.get("Pod", "a"))
    if arrives:
        await removal.delete(kube, pod, None)

    await send(evictor_of(kube), listed, Verb.LAST_TRY)

    after = Pod.from_object(await cluster.api.get("Pod", "a"))
    assert after.killed_at
    assert (after.evicted, after.deleted_by_us) == (not arrives, arrives)
