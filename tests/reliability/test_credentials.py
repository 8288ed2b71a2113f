import json
import re
import sys
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from kubernetes_asyncio.config import incluster_config

from handler.kube.client import KubeClient, KubeError
from handler.lab import messages
from handler.lab.processes import LOOPBACK
from handler.lab.proxy import Harm
from handler.lab.waiting import eventually
from tests.reliability.scenery import answers, busy_node, completed_after

# The SDK renews credentials that have less than ten minutes left, and fails if it cannot.
SHORT_LIFE = 300


async def new_token(cluster):
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    path = cluster.api.path("ServiceAccount", "default/token")
    return (await cluster.api.request("POST", path, body=request))["status"]["token"]


async def assert_rotates(cluster, wires, file, kubeconfig=None):
    old, new = await new_token(cluster), await new_token(cluster)
    file.write_text(old)
    async with KubeClient.connect(kubeconfig) as kube:

        async def accepted():
            try:
                return await kube.request("GET", "/api")
            except KubeError as error:
                if error.status != 401:
                    raise

        assert await accepted()
        with wires.kube.fault(Harm.DENY, re.escape(old)):
            assert not await accepted()
            file.write_text(new)
            await eventually(accepted, "the new token to be used")
    assert wires.kube.seen[-1].credential.split()[-1] == new


async def test_a_rotated_service_account_token_is_picked_up(cluster, wires, tmp_path, monkeypatch):
    authority = cluster.control_plane.certificates.authority
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(authority))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", LOOPBACK)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", wires.kube.url.rpartition(":")[2])
    await assert_rotates(cluster, wires, tmp_path / "token")


async def test_an_exec_plugin_is_run_again_when_its_token_is_refused(cluster, wires, tmp_path):
    version = "client.authentication.k8s.io/v1"
    plugin = f"""
import json, pathlib
status = {{"token": pathlib.Path({str(tmp_path / "token")!r}).read_text(),
           "expirationTimestamp": {messages.timestamp(time.time() + 3600)!r}}}
print(json.dumps({{"apiVersion": {version!r}, "kind": "ExecCredential", "status": status}}))
"""
    path = cluster.control_plane.write_kubeconfig(tmp_path / "config", server=wires.kube.url)
    config = json.loads(path.read_text())
    command = {"apiVersion": version, "command": sys.executable, "args": ["-c", plugin]}
    config["users"][0]["user"] = {"exec": command}
    path.write_text(json.dumps(config))
    await assert_rotates(cluster, wires, tmp_path / "token", path)


class Issuer:
    """Stands in for STS and for the Pod Identity agent. Its keys are named after the token."""

    def __init__(self):
        self.failing = False
        self.refusals = 0

    @asynccontextmanager
    async def serving(self):
        runner = web.ServerRunner(web.Server(self.answer), shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, 0).start()
            yield f"http://{LOOPBACK}:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def answer(self, request):
        token = (await request.post()).get("WebIdentityToken") or request.headers["Authorization"]
        if self.failing:
            self.refusals += 1
            error = (
                "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>"
            )
            return web.Response(status=400, text=error)
        keys = {
            "AccessKeyId": f"KEY{token.removeprefix('identity-')}",
            "SecretAccessKey": "an-issued-secret",
            "Expiration": messages.timestamp(time.time() + SHORT_LIFE),
        }
        if request.method == "GET":
            return web.json_response(keys | {"Token": "an-issued-token"})
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        text = f"<Credentials>{fields}<SessionToken>an-issued-token</SessionToken></Credentials>"
        for part in ("Result", "Response"):
            text = f"<AssumeRoleWithWebIdentity{part}>{text}</AssumeRoleWithWebIdentity{part}>"
        return web.Response(text=text)


def irsa(url, file):
    return {
        "AWS_ROLE_ARN": f"arn:aws:iam::{messages.ACCOUNT}:role/spot-handler",
        "AWS_WEB_IDENTITY_TOKEN_FILE": file,
        "AWS_ENDPOINT_URL_STS": url,
    }


def pod_identity(url, file):
    return {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/v1/credentials",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": file,
    }


@pytest.mark.parametrize("source", [irsa, pod_identity])
async def test_a_role_is_renewed_without_instance_metadata_and_outlasts_its_issuer(
    cluster, wires, tmp_path, source
):
    file, issuer = tmp_path / "token", Issuer()
    file.write_text("identity-1")
    node, pod = await busy_node(cluster)

    async def signs_with(key):
        await cluster.send(messages.hook_test_notification())
        return any(f"Credential={key}/" in seen.credential for seen in wires.cloud.seen)

    async with issuer.serving() as url:
        no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
        daemon = await wires.start_daemon(no_keys | source(url, str(file)), log_level="debug")
        assert await signs_with("KEY1")

        issuer.failing = True
        await eventually(lambda: signs_with("KEY1") if issuer.refusals else signs_with("none"))
        await completed_after(await cluster.begin_hook(node), pod)
        await daemon.logs("cannot renew the AWS credentials")

        file.write_text("identity-2")
        issuer.failing = False
        await eventually(lambda: signs_with("KEY2"), "the new keys to be used")
        await answers(daemon, "/readyz", 200)
    assert not re.search("identity-[12]|an-issued", daemon.output)


async def test_without_an_issuer_at_start_a_replica_waits_unready(cluster, tmp_path):
    file, issuer = tmp_path / "token", Issuer()
    file.write_text("identity-1")
    issuer.failing = True
    async with issuer.serving() as url:
        no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
        daemon = await cluster.start_daemon(wait=False, env=no_keys | pod_identity(url, str(file)))
        await daemon.logs("cannot read the queue")
        assert "queue" in await answers(daemon, "/readyz", 503)
        assert (await daemon.get("/healthz"))[0] == 200
        issuer.failing = False
        await answers(daemon, "/readyz", 200)
