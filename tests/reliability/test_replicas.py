import pytest

from handler.kube.election import LEASE
from handler.lab import messages
from handler.lab.proxy import Harm
from handler.lab.waiting import eventually, together
from tests.reliability.scenery import (
    blocked_node,
    busy_node,
    completed_after,
    heartbeats,
    refused,
    unblock,
)


async def leader_and_follower(cluster, leader=None, follower=None):
    first = await cluster.start_daemon(**(leader or {}))
    await first.logs("leading")
    return first, await cluster.start_daemon(**(follower or {}))


@pytest.mark.essential
async def test_a_drain_and_its_hook_outlive_a_killed_leader_and_a_stopped_one(cluster):
    node, pod = await blocked_node(cluster)
    first, second = await leader_and_follower(cluster)
    action = await cluster.begin_hook(node)
    await refused(cluster, node)
    assert not second.logged("leading")

    first.kill()
    third = await cluster.start_daemon(wait=False)
    await heartbeats(action)
    (leader,) = await eventually(
        lambda: [each for each in (second, third) if each.logged("eviction refused")],
        "a replica to take up the drain",
    )
    last = third if leader is second else second
    await last.logs("ready")
    assert await leader.stop() == 0
    # It has given the Lease up, so that nobody waits for it to run out.
    assert (await cluster.api.get("Lease", LEASE))["spec"].get("holderIdentity") != leader.name

    await unblock(cluster, pod)
    await completed_after(action, pod)
    assert [line["outcome"] for line in cluster.logged("verdict")] == ["clean"]
    assert last.logged("verdict")


async def test_a_leader_that_wakes_from_a_pause_does_no_harm(cluster):
    (node, pod), (other, protected) = await together(blocked_node(cluster), blocked_node(cluster))
    frozen, successor = await leader_and_follower(cluster)
    action, held = await cluster.begin_hook(node), await cluster.begin_hook(other)
    await together(refused(cluster, node), refused(cluster, other))

    frozen.pause()
    await successor.logs("leading")
    await unblock(cluster, pod)
    await completed_after(action, pod)
    frozen.resume()
    await frozen.logs("no longer leading")

    # Both take in messages again: one reclaim's four make one drain between them.
    reclaimed, worker = await busy_node(cluster, shutdown=3)
    hook = cluster.autoscaling.begin(reclaimed.instance_id)
    warning = messages.spot_warning(reclaimed.instance_id)
    for body in (warning, hook.event(), warning, hook.notification()):
        await cluster.send(body)
    await completed_after(hook, worker)
    await cluster.send(messages.state_change(reclaimed.instance_id))
    await eventually(cluster.queue.is_empty, "the queue to be empty")

    assert len(cluster.logged("verdict", node=reclaimed.name)) == 1
    assert len(cluster.logged("draining", node=reclaimed.name)) == 1
    assert (protected.deleted, held.ended) == (None, None)
    assert await frozen.metric("spot_handler_leader") == 0
    assert (await cluster.api.get("Lease", LEASE))["spec"]["holderIdentity"] == successor.name


async def test_a_doomed_leader_hands_over_and_a_lone_one_evicts_itself_last(cluster):
    (one, web), (two, api) = await together(busy_node(cluster, 3), busy_node(cluster, 2))
    own_one, own_two = await together(
        cluster.run_pod("replica-1", node=one), cluster.run_pod("replica-2", node=two)
    )
    doomed, safe = await leader_and_follower(
        cluster,
        {"pod_name": own_one.name, "node_name": one.name},
        {"pod_name": own_two.name, "node_name": two.name},
    )

    action = await cluster.begin_hook(one)
    await safe.logs("leading")
    await doomed.logs("no longer leading")
    await eventually(lambda: own_one.signalled, "the doomed replica to be evicted")
    assert await doomed.stop() == 0
    await completed_after(action, web)

    action = await cluster.begin_hook(two)
    await completed_after(action, api)
    await eventually(lambda: own_two.signalled, "the lone replica to evict itself")
    assert action.ended <= own_two.signalled
    assert (await safe.verdict(two))["outcome"] == "clean"


async def test_a_leader_that_cannot_reach_aws_hands_its_hooks_to_one_that_can(cluster, wires):
    node, pod = await blocked_node(cluster)
    cut_off = await wires.start_daemon()
    await cut_off.logs("leading")
    other = await cluster.start_daemon()
    action = await cluster.begin_hook(node)
    await refused(cluster, node)

    with wires.aws_fault(Harm.DROP):
        await unblock(cluster, pod)
        await completed_after(action, pod)
    await other.logs("hook completed")
