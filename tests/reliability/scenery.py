"""Arrangements and waits that several of these tests need."""

import json
import time

from handler.core.node import RECORD
from handler.lab.waiting import eventually


async def busy_node(cluster, shutdown=0.5, **options):
    node = await cluster.add_node(**options)
    return node, await cluster.run_pod(node.name, node=node, shutdown=shutdown)


async def blocked_node(cluster, **options):
    """A node whose pod a budget protects, until `unblock`."""
    node, pod = await busy_node(cluster, **options)
    await cluster.add_budget(pod.name, min_available=1)
    return node, pod


async def unblock(cluster, pod):
    assert pod.deleted is None
    await cluster.api.delete("PodDisruptionBudget", pod.name)


async def refused(cluster, node):
    await eventually(
        lambda: cluster.logged("eviction refused", node=node.name), f"a refusal on {node.name}"
    )


async def heartbeats(action, count=1):
    """Waits for so many more."""
    since = time.time()
    await eventually(
        lambda: action.ended or sum(at > since for at in action.heartbeats) >= count,
        f"{count} heartbeats for {action.instance_id}",
    )
    assert action.ended is None


async def completed_after(action, *pods):
    await action.wait()
    assert (action.how, action.result) == ("completed", "CONTINUE")
    for pod in pods:
        assert pod.how == "exited"
        assert pod.ended <= action.ended


def untouched(action):
    return action.ended is None and not action.heartbeats


async def record_text(cluster, node):
    return (await cluster.read_node(node))["metadata"].get("annotations", {}).get(RECORD)


async def write_record(cluster, node, record):
    """As the node's kubelet could."""
    text = json.dumps(record) if isinstance(record, dict) else record
    await cluster.api.patch("Node", node.name, {"metadata": {"annotations": {RECORD: text}}})


async def is_cordoned(cluster, node):
    return (await cluster.read_node(node))["spec"].get("unschedulable", False)


async def answers(daemon, path, status):
    async def check():
        answer, text = await daemon.get(path)
        return answer == status and text

    return await eventually(check, f"{path} to answer {status}")
