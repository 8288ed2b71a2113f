"""The real machines themselves."""

import aiohttp
import pytest

from handler.lab.waiting import eventually, together

pytestmark = pytest.mark.machine

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
SERVER = "echo hello > /tmp/index.html; exec httpd -f -h /tmp"


async def test_pods_reach_each_other_and_the_lab_until_the_power_goes(cluster, machines):
    first, second = await together(machines.add(), machines.add())
    server = await cluster.run_pod(
        "server", node=first.node, container={"command": ["sh", "-c", SERVER]}
    )
    address = server.pod["status"]["podIP"]
    aws = (await machines.aws_environment())["AWS_ENDPOINT_URL"]
    script = f"""
        wget -qO /dev/null {aws}/moto-api/ && echo reached AWS
        nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT -e echo && echo reached Kubernetes
        while sleep 0.2; do busybox timeout 2 wget -qO- {address} || echo silence; done
    """
    client = await cluster.run_pod(
        "client",
        node=second.node,
        container={
            "command": ["sh", "-c", script],
            "readinessProbe": {"exec": {"command": ["test", "-s", TOKEN]}, "periodSeconds": 1},
        },
        spec={"automountServiceAccountToken": True},
    )

    await eventually(lambda: "hello" in second.logs(client), "an answer across machines")
    assert "reached AWS" in second.logs(client)
    assert "reached Kubernetes" in second.logs(client)
    relay = await machines.network.reach(address, 80)
    async with aiohttp.ClientSession() as http, http.get(f"http://{relay}") as response:
        assert await response.text() == "hello\n"

    await first.cut_power()

    await eventually(lambda: second.logs(client).endswith("silence"), "the server to fall silent")
    assert not server.deleted
