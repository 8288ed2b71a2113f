"""Reads a Node's marks."""

from handler.lab.waiting import eventually

OURS = "spot-handler/terminating"


async def marks(cluster, node):
    """Its taints' keys, and "cordon" if it is cordoned."""
    spec = (await cluster.read_node(node))["spec"]
    cordon = {"cordon"} if spec.get("unschedulable") else set()
    return {taint["key"] for taint in spec.get("taints", ())} | cordon


async def until_marked(cluster, node, *wanted):
    """Waits until it has these marks and no other."""

    async def agree():
        return await marks(cluster, node) == set(wanted)

    await eventually(agree, f"{node.name} to have the marks {wanted}")


def writes(cluster):
    return [
        (request["verb"], request["requestURI"])
        for request in cluster.requests()
        if request["verb"] not in {"get", "list", "watch"}
    ]
