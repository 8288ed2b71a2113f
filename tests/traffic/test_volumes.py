"""Volumes, and Nodes whose instance is down. The tests play the attach-detach controller."""

import time

import pytest

from handler.core.marks import OUT_OF_SERVICE
from handler.lab import messages
from handler.lab.waiting import eventually, together
from tests.traffic.scenery import add_claim, volume_of


async def attach(cluster, claim, node):
    volume = volume_of(cluster, claim)
    source = {"persistentVolumeName": volume}
    await cluster.api.create(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "VolumeAttachment",
            "metadata": {"name": volume},
            "spec": {"attacher": "ebs.csi.aws.com", "nodeName": node.name, "source": source},
        }
    )


async def run_with_volume(cluster, name, node, **options):
    spec = await add_claim(cluster, name)
    await attach(cluster, name, node)
    return await cluster.run_pod(name, node=node, spec=spec, **options)


async def detach(cluster, claim):
    at = time.time()
    await cluster.api.delete("VolumeAttachment", volume_of(cluster, claim))
    return at


def storage_requests(cluster):
    asked = (request["requestURI"] for request in cluster.requests())
    return [uri for uri in asked if "volumeattachments" in uri or "persistentvolume" in uri]


async def test_the_hook_and_the_agents_wait_until_volumes_are_detached(cluster):
    node = await cluster.add_node()
    # An agent's own volume cannot be detached before the agent stops.
    agent_spec = await add_claim(cluster, "agent") | {"nodeName": node.name}
    await attach(cluster, "agent", node)
    (agent,) = await cluster.run_daemon_set("agent", spec=agent_spec)
    stateless, rushed, dead = await cluster.add_nodes(3)
    drivers = await cluster.run_daemon_set("ebs-csi-node")
    db, *_ = await together(
        run_with_volume(cluster, "db", node, shutdown=1),
        run_with_volume(cluster, "rushed", rushed, grace=2),
        run_with_volume(cluster, "dead", dead),
        cluster.run_pod("web", node=stateless),
    )
    await cluster.kill_kubelet(dead)
    daemon = await cluster.start_daemon(dead_kubelet_wait=2, margin=2)

    await eventually(lambda: daemon.metric("spot_handler_leader"), "it to lead")
    await (await cluster.begin_hook(stateless)).wait()
    assert not storage_requests(cluster)

    hook, dead_hook = [await cluster.begin_hook(each) for each in (node, dead)]
    await cluster.send(messages.spot_warning(rushed.instance_id, seconds_left=10))
    await eventually(lambda: db.removed, "the pod to go")
    await dead_hook.wait()
    assert not agent.deleted
    detached = await detach(cluster, "db")
    await hook.wait()

    assert detached < agent.signalled < hook.ended
    assert "volumes_left" not in await cluster.verdict(node)
    assert not any(driver.deleted for driver in drivers)
    for name, each in {"rushed": rushed, "dead": dead}.items():
        assert (await cluster.verdict(each))["volumes_left"] == [volume_of(cluster, name)]
    assert await daemon.metric("spot_handler_volume_waits_total", result="left") == 2
    assert await daemon.metric("spot_handler_volume_waits_total", result="detached") == 1


async def test_a_new_leader_waits_for_the_volume_of_a_pod_that_it_never_saw(cluster):
    node, other = await cluster.add_nodes(2)
    db = await run_with_volume(cluster, "db", node)
    first = await cluster.start_daemon(pod_name="leader")
    hook = await cluster.begin_hook(node)
    await eventually(lambda: db.removed, "the pod to go")

    first.kill()
    cluster.queue = await cluster.add_queue()
    second = await cluster.start_daemon(pod_name="leader")
    await second.logs("draining", node=node.name)
    await (await cluster.begin_hook(other)).wait()
    detached = await detach(cluster, "db")
    await hook.wait()

    assert detached < hook.ended


async def test_a_volume_that_never_detaches_holds_the_hook_only_so_long(cluster):
    node = await cluster.add_node()
    db = await run_with_volume(cluster, "db", node, shutdown=2)
    await cluster.start_daemon(volume_wait=2)

    hook = await cluster.begin_hook(node)
    await hook.wait()

    assert hook.ended > db.ended + 2
    assert (await cluster.verdict(node))["volumes_left"] == [volume_of(cluster, "db")]


async def taints(cluster, node):
    return {taint["key"] for taint in (await cluster.read_node(node))["spec"].get("taints", ())}


@pytest.mark.parametrize("when_down", ["taint", "delete"])
async def test_a_node_is_given_up_only_once_ec2_confirms_that_it_is_down(cluster, when_down):
    """The daemon has no right to read volumes here, which must hold nothing up."""
    down, silent, unnoticed, healthy = [
        await cluster.add_node(instance_id=await cluster.cloud.run_instance()) for _ in range(4)
    ]
    unknown = await cluster.add_node()
    await run_with_volume(cluster, "db", healthy)
    await together(*(cluster.kill_kubelet(node) for node in (down, silent, unnoticed, unknown)))
    values = {"settings": {"whenDown": when_down, "waitForVolumes": False}}
    daemon = await cluster.start_daemon(
        when_down=when_down, dead_kubelet_wait=1, volume_wait=3600, values=values
    )

    hooks = [await cluster.begin_hook(node) for node in (down, silent, unknown, healthy)]
    await together(*(hook.wait() for hook in hooks))
    assert "not waiting for volumes" in daemon.output
    assert OUT_OF_SERVICE not in await taints(cluster, down)
    await cluster.cloud.terminate_instance(unnoticed.instance_id)
    await cluster.cloud.terminate_instance(down.instance_id)
    await daemon.logs("the instance is down", node=down.name)

    if when_down == "taint":
        assert OUT_OF_SERVICE in await taints(cluster, down)
    else:
        assert not await cluster.api.exists("Node", down.name)
    for node in (silent, unnoticed, unknown, healthy):
        assert OUT_OF_SERVICE not in await taints(cluster, node)
    assert await daemon.metric("spot_handler_down_nodes_total") == 1
