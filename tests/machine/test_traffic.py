"""A one-replica service on real kubelets, and a client that keeps calling it."""

import asyncio
import contextlib
import random
import time

import aiohttp
import pytest

from handler.kube.watch import Watch
from handler.lab import messages, objects
from handler.lab.waiting import eventually, together
from tests.traffic.scenery import SURGE, paths

pytestmark = pytest.mark.machine

# Like most servers, it takes longer to start than it goes on serving after SIGTERM.
SERVER = """
    trap 'sleep 3; exit' TERM
    sleep 5
    hostname > /tmp/index.html
    httpd -f -h /tmp &
    wait
"""
CONTAINER = {
    "command": ["sh", "-c", SERVER],
    "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 10},
}


class Client:
    """Picks an endpoint as kube-proxy does: a ready one, or else one that is still serving."""

    def __init__(self, cluster, network):
        self.answers = []
        self.failures = []
        self._network = network
        self._slices = {}
        self._relays = {}
        path = cluster.api.path("EndpointSlice")
        self._watch = Watch(cluster.api.kube, path, self._listed, self._changed)

    async def _listed(self, slices):
        async for each in slices:
            self._changed("ADDED", each)

    def _changed(self, kind, each):
        self._slices[each["metadata"]["name"]] = kind != "DELETED" and each["endpoints"]

    def addresses(self, condition):
        endpoints = (endpoint for each in self._slices.values() for endpoint in each or ())
        return [each["addresses"][0] for each in endpoints if each["conditions"].get(condition)]

    async def _call(self, http):
        addresses = self.addresses("ready") or self.addresses("serving")
        if not addresses:
            raise ConnectionRefusedError("the Service has no endpoint")
        address = random.choice(addresses)
        if address not in self._relays:
            self._relays[address] = await self._network.reach(address, 80)
        async with http.get(f"http://{self._relays[address]}", raise_for_status=True) as response:
            return (await response.text()).strip()

    async def _keep_calling(self):
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector) as http:
            while True:
                try:
                    async with asyncio.timeout(10):
                        self.answers.append(await self._call(http))
                except (OSError, aiohttp.ClientError) as error:
                    self.failures.append((time.time(), repr(error)))
                await asyncio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def calling(self):
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(self._watch.run())]
            await eventually(lambda: self.addresses("ready"), "an endpoint")
            running.append(tasks.create_task(self._keep_calling()))
            await eventually(lambda: self.answers, "a first answer")
            yield
            for task in running:
                task.cancel()


async def interrupt(cluster, machines, **settings):
    """Takes the machine of the one pod. Gives that pod, the client and the verdict."""
    pod = cluster.pods("web")[-1]
    (machine,) = (each for each in machines.started if each.node.name == pod.node)
    cluster.queue = await cluster.add_queue()
    daemon = await cluster.start_daemon(**settings)
    client = Client(cluster, machines.network)
    async with client.calling():
        await cluster.send(messages.spot_warning(machine.node.instance_id))
        verdict = await cluster.verdict(machine.node)
        await machine.cut_power()
        before = len(client.answers)
        await eventually(lambda: len(client.answers) > before + 20, "answers after the power cut")
    await daemon.stop()
    assert (client.answers[0], client.answers[-1]) == (pod.name, cluster.pods("web")[-1].name)
    assert verdict["outcome"] == "clean"
    outage = client.failures[-1][0] - client.failures[0][0] if client.failures else 0
    print(f"{len(client.answers)} answered, {len(client.failures)} failed over {outage:.1f} s")  # noqa: T201
    return pod, client, verdict


async def test_a_spot_interruption_drops_requests_without_surge_and_none_with_it(cluster, machines):
    await together(*(machines.add() for _ in range(3)))
    await cluster.api.create(objects.service("web"))
    await cluster.run_deployment("web", container=CONTAINER)

    _, control, _ = await interrupt(cluster, machines)
    pod, client, verdict = await interrupt(cluster, machines, **SURGE)

    assert control.failures
    assert client.failures == []
    assert verdict["surged"] == paths(pod)
