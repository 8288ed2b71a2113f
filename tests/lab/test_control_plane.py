import sys
from pathlib import Path

import psutil
import pytest

from handler.kube.client import KubeClient, KubeError
from handler.lab import objects
from handler.lab.processes import Process, scratch_directory
from handler.lab.waiting import eventually

PARENT = """
import time
from handler.lab.processes import Process, scratch_directory
with scratch_directory() as directory:
    child = Process(["sleep", "300"], directory / "sleep.log")
    print(child.pid, directory, flush=True)
    time.sleep(300)
"""


async def test_pods_are_still_run_after_the_api_server_restarts(cluster):
    node = await cluster.add_node()
    pod = await cluster.run_pod("leaving", node=node, shutdown=0.5)
    await cluster.api.delete("Pod", "leaving")
    await eventually(lambda: pod.signalled)

    cluster.control_plane.stop_api_server()
    with pytest.raises(KubeError):
        await cluster.read_node(node)
    await cluster.control_plane.start_api_server()

    await eventually(lambda: pod.removed)
    assert len(await cluster.run_deployment("web", 2)) == 2


async def test_daemons_have_only_the_charts_rights_and_are_audited(cluster, tmp_path):
    token = await cluster.daemon_token()
    kubeconfig = cluster.control_plane.write_kubeconfig(tmp_path / "config", token=token)

    async with KubeClient.connect(kubeconfig=kubeconfig) as kube:
        await kube.request("GET", "/api/v1/nodes")
        with pytest.raises(KubeError, match="forbidden"):
            await kube.request("GET", "/api/v1/secrets")

    await eventually(lambda: len(cluster.requests()) >= 2)
    assert {
        (r["objectRef"]["resource"], r["responseStatus"]["code"]) for r in cluster.requests()
    } == {
        ("nodes", 200),
        ("secrets", 403),
    }


async def test_the_fence_is_in_force_once_installed(cluster):
    await cluster.install_fence()
    taint = {"key": "spot-handler/terminating", "effect": "NoSchedule"}
    await cluster.add_node(
        "fenced", labels={"spot-handler/fenced": "true"}, spec={"taints": [taint]}
    )
    await cluster.add_node("open")

    await cluster.api.create(objects.daemon_set("agent", tolerate_all=True))

    async def denied():
        return "has fenced node fenced" in str(await cluster.api.items("Pod"))

    await eventually(denied)
    await eventually(lambda: cluster.pods("agent"))
    assert [pod.node for pod in cluster.pods("agent")] == ["open"]


async def test_a_killed_lab_leaves_no_process_and_the_next_removes_its_files(tmp_path):
    parent = Process([sys.executable, "-c", PARENT], tmp_path / "parent.log")
    pid, directory = (await eventually(parent.tail)).split()
    child = psutil.Process(int(pid))
    with scratch_directory():
        assert Path(directory).exists()

    parent.kill()

    await eventually(lambda: not is_running(child), "the orphan to die")
    with scratch_directory():
        await eventually(lambda: not Path(directory).exists())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
