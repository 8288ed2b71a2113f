"""The Dockerfile's image, and the chart that runs it, on real kubelets."""

import json
import os
import re
from pathlib import Path

import pytest

from handler import __version__
from handler.core.node import RECORD, TAINT
from handler.lab import messages, objects
from handler.lab.processes import scratch_directory
from handler.lab.waiting import eventually, together
from tests.deploy import image
from tests.deploy.chart import ROOT, Release

pytestmark = [
    pytest.mark.machine,
    pytest.mark.skipif(os.geteuid() != 0, reason="buildah and a real kubelet need root"),
    pytest.mark.timeout(600),
]


async def check_contents(buildah):
    inspected = json.loads(await buildah("inspect", "--type", "image", image.NAME))
    assert inspected["OCIv1"]["config"]["User"] == "65532:65532"
    container = (await buildah("from", "--pull-never", image.NAME)).strip()
    assert __version__ in await buildah("run", container, "spot-handler", "--version")
    assert "run" in await buildah("run", container, "spot-handler", "--help")

    root = Path((await buildah("mount", container)).strip())
    [packages] = root.glob("opt/spot-handler/lib/python*/site-packages")
    installed = {path.name.removesuffix(".dist-info") for path in packages.glob("*.dist-info")}
    lock = (ROOT / "requirements/runtime.txt").read_text()
    locked = {f"{name.replace('-', '_')}-{v}" for name, v in re.findall(r"(\S+)==(\S+)", lock)}
    assert {name.lower() for name in installed} - locked == {f"spot_handler-{__version__}"}
    assert (packages / "handler/core").exists()
    assert not (packages / "handler/lab").exists()


@pytest.fixture
async def archive():
    with scratch_directory(in_memory=False) as directory:
        buildah = image.Buildah(directory)
        await image.build(buildah)
        await check_contents(buildah)
        await buildah("push", image.NAME, f"docker-archive:{directory}/image.tar:{image.NAME}")
        yield directory / "image.tar"


@pytest.fixture
async def release(cluster, machines):
    repository, tag = image.NAME.split(":")
    aws = await machines.aws_environment()
    release = Release(
        cluster,
        queueUrl=cluster.queue.url,
        image={"repository": repository, "tag": tag},
        extraEnv=[{"name": name, "value": value} for name, value in aws.items()],
    )
    yield release
    await release.uninstall()


async def test_the_installed_image_drains_its_own_leaders_node_on_a_spot_warning(
    archive, cluster, machines, release
):
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    await cluster.api.patch("Namespace", cluster.namespace, restricted)
    await cluster.add_namespace(apps := f"{cluster.namespace}-apps")
    pair = await together(machines.add(images=[archive]), machines.add(images=[archive]))
    await release.install()

    async def leading():
        holders = "".join(
            each["spec"]["holderIdentity"] for each in await cluster.api.items("Lease")
        )
        return [pod for pod in await release.pods() if pod["metadata"]["name"] in holders]

    [leader] = await eventually(leading, "a replica to lead")
    going, staying = sorted(pair, key=lambda each: each.node.name != leader["spec"]["nodeName"])
    [web] = await cluster.run_deployment("web", node=going.node, namespace=apps)
    await cluster.run_daemon_set("agent", namespace=apps)
    [agent] = cluster.pods("agent", node=going.node)

    await cluster.send(messages.spot_warning(going.node.instance_id))

    async def verdict():
        annotations = (await cluster.read_node(going.node))["metadata"]["annotations"]
        return json.loads(annotations.get(RECORD, "{}")).get("verdict")

    assert (await eventually(verdict, "a verdict on the Node"))["outcome"] == "clean"
    taints = (await cluster.read_node(going.node))["spec"]["taints"]
    assert {"key": TAINT, "value": "spot", "effect": "NoSchedule"} in taints
    await eventually(lambda: web.removed and agent.removed, "the pods to be gone")
    assert web.deleted < agent.deleted
    await eventually(cluster.queue.is_empty, "the message to be deleted")

    async def both_replicas_have_moved():
        pods = await release.pods()
        places = [pod["spec"].get("nodeName") for pod in pods if objects.is_ready(pod)]
        return places == [staying.node.name] * 2 and pods

    pods = await eventually(both_replicas_have_moved, "both replicas to run on the other node")
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0, 0]
