from handler.kube.election import LEASE, PAUSED
from handler.lab import messages
from handler.lab.cluster import OUR_TAGS
from handler.lab.waiting import eventually, together
from tests.reliability.scenery import (
    busy_node,
    completed_after,
    heartbeats,
    is_cordoned,
    untouched,
)


async def test_a_selector_leaves_other_pools_to_their_own_handler(cluster):
    (node, pod), (other, other_pod) = await together(
        busy_node(cluster, labels={"pool": "trial"}), busy_node(cluster, labels={"pool": "main"})
    )
    before = await cluster.read_node(other)
    # The cluster's tag does not tell which pool an instance without a Node is of.
    unjoined = await cluster.cloud.run_instance(OUR_TAGS)
    tagged = await cluster.cloud.run_instance({**OUR_TAGS, "pool": "trial"})
    daemon = await cluster.start_daemon(node_selector="pool=trial", owner_tag="pool=trial")

    await cluster.send(messages.spot_warning(other.instance_id))
    foreign = [await cluster.begin_hook(instance) for instance in (other, unjoined)]
    await completed_after(await cluster.begin_hook(node), pod)
    await completed_after(await cluster.begin_hook(tagged))
    await eventually(cluster.queue.is_empty, "the queue to be empty")

    assert await daemon.metric("spot_handler_notices_total", result="foreign") == 3
    assert all(map(untouched, foreign))
    assert other_pod.deleted is None
    assert await cluster.read_node(other) == before


async def test_a_pause_stops_evictions_and_keeps_hooks_held(cluster):
    (node, pod), (warned, warned_pod) = await together(busy_node(cluster), busy_node(cluster))
    cluster.autoscaling.put_hook(heartbeat_timeout=20)

    async def annotate(value):
        await cluster.api.patch("Lease", LEASE, {"metadata": {"annotations": {PAUSED: value}}})

    by_setting = await cluster.start_daemon(paused=True)
    action = await cluster.begin_hook(node)
    await cluster.send(messages.spot_warning(warned.instance_id))
    await heartbeats(action, 2)
    assert await is_cordoned(cluster, node)

    # The annotation outlives a change of leader.
    await annotate("true")
    by_lease = await cluster.start_daemon()
    await by_setting.stop()
    await by_lease.logs("evictions are paused")
    await heartbeats(action)
    assert await by_lease.metric("spot_handler_paused") == 1
    assert (pod.deleted, warned_pod.deleted) == (None, None)

    await annotate(None)
    await completed_after(action, pod)
    await eventually(lambda: warned_pod.ended, "the other drain to go on")
