"""Many nodes going at once, and pods with nowhere to go."""

import time

from handler.lab import messages
from handler.lab.waiting import eventually, together
from tests.traffic.scenery import deploy, paths

POOL = {"karpenter.sh/nodepool": "spot"}


def needing(cpu, memory="1Gi"):
    return {"resources": {"requests": {"cpu": cpu, "memory": memory}}}


async def test_a_hook_is_held_until_there_is_room_and_no_room_is_counted_twice(cluster):
    """Each of the lab's nodes has 64 cores."""
    one, two, rushed = await cluster.add_nodes(3, labels=POOL)
    pinned = {"nodeSelector": POOL}
    big = [
        await deploy(cluster, f"big-{node.name}", node=node, container=needing("40"), spec=pinned)
        for node in (one, two)
    ]
    small = await deploy(cluster, "small", node=one, container=needing("500m"))
    urgent = await deploy(cluster, "urgent", node=rushed, spec={"nodeSelector": POOL})
    await cluster.add_node()  # room, but in another pool
    booting = await cluster.add_node(labels=POOL, ready="False", spec={"unschedulable": True})
    daemon = await cluster.start_daemon(capacity_hold="1h")

    hooks = [cluster.autoscaling.begin(node.instance_id) for node in (one, two)]
    await cluster.send(messages.spot_warning(rushed.instance_id), *(hook.event() for hook in hooks))
    await eventually(lambda: small.removed and urgent.removed, "those that need not wait to go")
    for pod in big:
        await daemon.logs("waiting for room", pod=paths(pod)[0])
    assert not any(pod.deleted for pod in big)
    assert await daemon.metric("spot_handler_pods_awaiting_room") == 2

    ready = time.time()
    await cluster.set_ready(booting, "True")
    await cluster.api.patch("Node", booting.name, {"spec": {"unschedulable": None}})
    (placed,) = await eventually(lambda: [pod for pod in big if pod.deleted], "one to move")
    (homeless,) = set(big) - {placed}
    moved, stayed = hooks if placed is big[0] else reversed(hooks)
    await moved.wait()
    await eventually(lambda: cluster.pods(placed.workload, node=booting), "its successor")

    assert ready < placed.deleted
    assert not homeless.deleted
    await cluster.send(messages.spot_warning(stayed.instance_id))
    await stayed.wait()
    verdicts = [await cluster.verdict(node) for node in (one, two, rushed)]
    assert [pod for v in verdicts for pod in v.get("no_capacity", ())] == paths(homeless)


async def test_when_a_whole_group_goes_no_pod_moves_within_it_and_the_loss_shows(cluster):
    old = await cluster.add_nodes(6, labels=POOL)
    pods = await cluster.run_deployment("web", 12, container=needing("250m", "128Mi"))
    await cluster.add_budget("web", min_available="90%")
    daemon = await cluster.start_daemon(capacity_hold=1)  # which runs out

    hooks = [cluster.autoscaling.begin(node.instance_id) for node in old]
    await cluster.send(*(hook.event() for hook in hooks))

    async def all_but_the_one_that_the_budget_allows():
        return await daemon.metric("spot_handler_leaving_cpu_cores", pool="spot") == 11 * 0.25

    await eventually(all_but_the_one_that_the_budget_allows, "the loss to show at once")
    assert await daemon.metric("spot_handler_leaving_memory_bytes") == 11 * 128 * 2**20
    new = await cluster.add_node()
    await together(*(hook.wait() for hook in hooks))

    assert {pod.node for pod in cluster.pods("web") if pod not in pods} == {new.name}
    assert await daemon.metric("spot_handler_leaving_cpu_cores") == 0
