import pytest

from handler.lab import chart
from handler.lab.errors import LabError
from handler.lab.waiting import eventually
from tests.deploy.chart import CHART

PER_NODE = {"queueUrl": "", "settings": {"source": "metadata", "metadataUrl": "127.0.0.1:1338"}}


async def test_the_daemon_set_runs_on_real_nodes_only_whatever_the_affinity(cluster):
    """The lab's stand-in kubelets start no container."""
    pools = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [p]}]} for p in "ab"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": pools}}
    marked = {"taints": [{"key": "spot-handler/terminating", "effect": "NoSchedule"}]}
    real = [
        await cluster.add_node(labels={"pool": "a"}),
        await cluster.add_node(labels={"pool": "b"}, spec=marked),
    ]
    await cluster.add_node(labels={"pool": "c"})
    await cluster.add_virtual_node(labels={"pool": "a", "type": "virtual-kubelet"})
    await cluster.add_virtual_node(
        labels={"pool": "b", "eks.amazonaws.com/compute-type": "fargate"}
    )

    values = PER_NODE | {"affinity": {"nodeAffinity": required}}
    rendered = {m["kind"]: m for m in await chart.render(CHART, cluster.namespace, values)}
    assert not rendered.keys() & {"Deployment", "PodDisruptionBudget", "Role", "RoleBinding"}
    for kind in ("ServiceAccount", "DaemonSet"):
        await cluster.api.create(rendered[kind])

    async def status():
        found = (await cluster.api.get("DaemonSet", "spot-handler"))["status"]
        return found if found["numberReady"] >= len(real) else None

    assert (await eventually(status, "the pods to be Ready"))["desiredNumberScheduled"] == len(real)
    assert {pod.node for pod in cluster.pods()} == {node.name for node in real}


async def test_a_queue_beside_instance_metadata_is_refused():
    with pytest.raises(LabError, match="queueUrl has no use"):
        await chart.render(CHART, "kube-system", PER_NODE | {"queueUrl": chart.QUEUE_URL})
