"""A group that drains its own load balancers before it fires the hook."""

import pytest

from handler.core.node import TAINT
from handler.lab.lifecycle import DEFAULT_GROUP, Instance
from handler.lab.waiting import eventually, together
from handler.settings import SettingsError, load_settings
from tests.commands.operator import Operator

DESCRIBE = "DescribeAutoScalingInstances"


def put(cluster, node, state):
    cluster.autoscaling.instances[node.instance_id] = Instance(DEFAULT_GROUP, state)


def asked_about(cluster, node):
    calls = [call for call in cluster.autoscaling.calls if call.operation == DESCRIBE]
    return sum(node.instance_id in call.params.values() for call in calls)


async def two_more_rounds(cluster, node):
    before = asked_about(cluster, node)
    await eventually(lambda: asked_about(cluster, node) > before + 2, "two more polls")


async def tainted(cluster, node):
    taints = (await cluster.read_node(node))["spec"].get("taints", ())
    return any(taint["key"] == TAINT for taint in taints)


async def test_a_terminating_instance_is_drained_before_its_hook(cluster):
    ours = {"labels": {"pool": "ours"}}
    going, staying = await cluster.add_nodes(2, **ours)
    foreign = await cluster.add_node()
    (ingress,), _ = await together(
        cluster.run_deployment("ingress", node=going), cluster.add_nodes(55, **ours)
    )
    for node, state in ((going, "Terminating"), (staying, "InService"), (foreign, "Terminating")):
        put(cluster, node, state)
    cluster.autoscaling.fail("Throttling", operation=DESCRIBE, times=1)
    await cluster.start_daemon(scale_in_poll=1, node_selector="pool=ours")

    verdict = await cluster.verdict(going)
    assert (verdict["outcome"], verdict["notices"]) == ("clean", ["drain/scale-in"])
    hook = await cluster.begin_hook(going)
    await hook.wait()

    assert ingress.ended < hook.begun
    assert hook.result == "CONTINUE"
    await two_more_rounds(cluster, staying)
    assert not await tainted(cluster, staying)
    assert not await tainted(cluster, foreign)
    assert not asked_about(cluster, foreign)


async def test_it_keeps_a_budget_and_stays_cancelled(cluster):
    going, staying = await cluster.add_nodes(2)
    (pod,) = await cluster.run_deployment("db", node=going)
    await cluster.add_budget("db", min_available=1)
    put(cluster, going, "Terminating")
    await cluster.start_daemon(scale_in_poll=1)
    await eventually(lambda: cluster.logged("eviction refused"), "the budget to refuse")

    operator = Operator(cluster)
    try:
        status = await operator.run("status", "-n", cluster.namespace)
        assert "Auto Scaling is terminating" in status.line(going.name, "draining")
        assert (await operator.run("cancel", going.name, "-n", cluster.namespace)).code == 0
    finally:
        await operator.close()

    await two_more_rounds(cluster, staying)
    assert not await tainted(cluster, going)
    assert pod.deleted is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"queue_url": "https://sqs.invalid/1/q", "scale_in_poll": "0.2s"}, "1s or more"),
        ({"source": "metadata", "node_name": "a", "scale_in_poll": "10s"}, "needs the queue"),
    ],
)
def test_a_poll_that_cannot_work_is_refused(flags, words):
    with pytest.raises(SettingsError, match=words):
        load_settings(flags)
