"""Starts our daemon with the variables that aws-node-termination-handler's chart would set."""

import json
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from handler.compat.options import PEER
from handler.lab.metadata import Metadata
from handler.lab.processes import LOOPBACK, reserved_port
from handler.lab.waiting import eventually

TAG = {f"{PEER}/managed": ""}


@dataclass
class Post:
    # With the host, if it came to us as to a proxy.
    target: str
    headers: dict
    body: dict


class Peer:
    def __init__(self, cluster, stack):
        self.cluster, self.stack = cluster, stack
        self.posts = []
        self.sink = ""

    @classmethod
    async def start(cls, cluster, stack):
        peer = cls(cluster, stack)
        runner = web.ServerRunner(web.Server(peer._receive), shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, LOOPBACK, 0).start()
        peer.sink = f"http://{LOOPBACK}:{runner.addresses[0][1]}"
        return peer

    async def _receive(self, request):
        body = json.loads(await request.text())
        self.posts.append(Post(request.raw_path, dict(request.headers), body))
        return web.Response(text="ok")

    async def post_about(self, node):
        def found():
            return [post for post in self.posts if node.instance_id in json.dumps(post.body)]

        return (await eventually(found, f"a post about {node.name}"))[0]

    def port(self):
        return self.stack.enter_context(reserved_port())

    async def metadata_of(self, node):
        return await self.stack.enter_async_context(Metadata.start(node.instance_id))

    async def on_node(self, node, metadata, **variables):
        return await self._start(
            NODE_NAME=node.name, INSTANCE_METADATA_URL=metadata.url, **variables
        )

    async def on_queue(self, **variables):
        return await self._start(
            NODE_NAME="elsewhere",
            ENABLE_SQS_TERMINATION_DRAINING="true",
            QUEUE_URL=self.cluster.queue.url,
            # Unused, but it keeps a mistake on loopback.
            INSTANCE_METADATA_URL=f"http://{LOOPBACK}:{self.port()}",
            **variables,
        )

    async def _start(self, **variables):
        usual = {"NAMESPACE": self.cluster.namespace, "POD_NAME": "handler", "JSON_LOGGING": "true"}
        usual |= {"ENABLE_SQS_TERMINATION_DRAINING": "false", "TAINT_NODE": "true"}
        unset = dict.fromkeys(("queue_url", "cluster_name", "namespace", "pod_name", "log_format"))
        env = {name: str(value) for name, value in (usual | variables).items()}
        fast = {} if "QUEUE_URL" in env else {"metadata_interval": 0.2}
        return await self.cluster.start_daemon(env=env, **unset, **fast)

    async def events(self, name, *reasons):
        """Its Events about a node or a pod, by reason, once all of these are there."""

        async def found():
            events = await self.cluster.events(name)
            theirs = {e["reason"]: e for e in events if e["source"]["component"] == PEER}
            return theirs if theirs.keys() >= set(reasons) else None

        return await eventually(found, f"the Events {reasons} about {name}")


async def page(port, path):
    async with aiohttp.ClientSession() as http, http.get(f"http://{LOOPBACK}:{port}{path}") as got:
        return got.status, await got.text()


async def sample(port, name, **labels):
    _, text = await page(port, "/metrics")
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return sum(found) if found else None


async def ended(pod):
    await eventually(lambda: pod.ended, f"{pod.name} to end")
    assert pod.how == "exited"
