"""An admission webhook on Nodes is down and fails closed. Evictions still work."""

import contextlib

import pytest

from handler.kube.client import KubeError
from handler.lab import messages
from handler.lab.processes import LOOPBACK, reserved_port
from handler.lab.waiting import eventually, together
from tests.reliability.scenery import busy_node, completed_after, is_cordoned, record_text

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


@contextlib.asynccontextmanager
async def unwritable(cluster, node):
    async def refused():
        try:
            await cluster.api.patch("Node", node.name, {"metadata": {"labels": {"try": "1"}}})
        except KubeError as error:
            return "failed calling webhook" in str(error)
        return False

    # Nothing listens on it.
    with reserved_port() as port:
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["nodes"]}
        webhook = {
            "name": "nodes.policy.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": {"url": f"https://{LOOPBACK}:{port}/"},
            "objectSelector": {"matchLabels": {"kubernetes.io/hostname": node.name}},
            "rules": [rule | {"operations": ["UPDATE"]}],
        }
        body = {"metadata": {"name": node.name}, "webhooks": [webhook]}
        await cluster.api.request("POST", WEBHOOKS, body=body)
        try:
            await eventually(refused, "the webhook to be in force")
            yield
        finally:
            await cluster.api.request("DELETE", f"{WEBHOOKS}/{node.name}")


async def pods_are_told_and_the_record_follows(cluster):
    node, pod = await busy_node(cluster)
    async with unwritable(cluster, node):
        await cluster.send(warning := messages.spot_warning(node.instance_id))
        assert (await cluster.verdict(node))["cause"] == "spot"
        assert (pod.how, await record_text(cluster, node)) == ("exited", None)
        assert pod.ended < messages.deadline_of(warning)
        assert not await cluster.queue.is_empty()
    await eventually(lambda: is_cordoned(cluster, node), "the Node to be written")
    assert '"verdict"' in await record_text(cluster, node)


async def a_hook_is_completed_after_the_verdict(cluster):
    node, pod = await busy_node(cluster)
    async with unwritable(cluster, node):
        await completed_after(await cluster.begin_hook(node), pod)
        assert cluster.logged("verdict", node=node.name)
        assert await record_text(cluster, node) is None


async def a_replacement_that_lands_there_again_is_not_called_clean(cluster):
    node = await cluster.add_node()
    (web,) = await cluster.run_deployment("web", node=node, grace=5, shutdown=1)
    async with unwritable(cluster, node):
        await cluster.send(messages.spot_warning(node.instance_id, seconds_left=30))
        verdict = await cluster.verdict(node)
    assert web.how == "exited"
    assert verdict["outcome"] != "clean"
    assert verdict["returned"]
    assert len(cluster.pods(web.workload)) <= 3


async def no_grace_period_is_cut_since_a_next_leader_would_not_know(cluster):
    node = await cluster.add_node()
    (web,) = await cluster.run_deployment("slow", node=node, grace=600, shutdown=1)
    async with unwritable(cluster, node):
        await cluster.send(messages.spot_warning(node.instance_id, seconds_left=30))
        await eventually(lambda: web.signalled, "the pod to be told")
    assert web.grace == 600


async def test_a_leader_that_stops_writes_what_it_kept_in_memory(cluster):
    node, _ = await busy_node(cluster)
    daemon = await cluster.start_daemon(pod_name="leader")
    async with unwritable(cluster, node):
        await cluster.send(messages.spot_warning(node.instance_id))
        await cluster.verdict(node)
        # By then its retries are seconds apart.
        await eventually(lambda: len(daemon.logged("cannot write a Node")) >= 3, "four failures")
    change = {"metadata": {"labels": {"try": "2"}}}

    async def writable():
        with contextlib.suppress(KubeError):
            return await cluster.api.patch("Node", node.name, change)

    await eventually(writable, "the webhook to go")
    await daemon.stop()
    assert '"verdict"' in await record_text(cluster, node)


@pytest.mark.cases(
    pods_are_told_and_the_record_follows,
    a_hook_is_completed_after_the_verdict,
    a_replacement_that_lands_there_again_is_not_called_clean,
    no_grace_period_is_cut_since_a_next_leader_would_not_know,
)
async def test_a_deadline_outranks_the_record(cluster, cases):
    daemons = await together(*(cluster.start_daemon(hook_hold=100) for _ in range(2)))
    if await cases(cluster):
        await eventually(cluster.queue.is_empty, "the queue to be empty")
        assert await cluster.queue.dead_letters.is_empty()
        name = "spot_handler_last_unwritten_node_timestamp_seconds"
        assert any([await each.metric(name, reason="admission") for each in daemons])
