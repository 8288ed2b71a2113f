"""A storm's lists of pods, in virtual time, against a server whose consistent lists are slow."""

import asyncio
import random

import pytest

from handler.kube.pod_lists import PodLists
from handler.runtime.clock import monotonic
from tests.kube.store import running
from tests.virtual import in_virtual_time


class Server:
    """Its version also moves with other resources, of which the pods' cache hears nothing."""

    def __init__(self, list_takes):
        self.list_takes, self.version, self.cached = list_takes, 100, 0
        self.consistent = self.probes = 0
        self.lists = PodLists(self.send, self.latest)

    async def send(self, _, at_least):
        assert at_least <= self.cached, "the cache would block"
        version = self.cached if at_least else self.version
        self.consistent += not at_least
        await asyncio.sleep(0.01 if at_least else self.list_takes)
        return [], version

    async def latest(self):
        self.probes, version = self.probes + 1, self.version
        await asyncio.sleep(0.01)
        return version

    async def change_pods(self):
        while True:
            await asyncio.sleep(0.05)
            self.cached = self.version = self.version + 1
            self.lists.heard(self.cached)

    async def list_after(self, seconds, urgency=0):
        await asyncio.sleep(seconds)
        asked = self.version = self.version + 1
        _, version = await self.lists.of("node", urgency)
        assert version >= asked, "a pod that was bound before the cordon could be missing"


@pytest.mark.parametrize("seed", range(3))
@in_virtual_time
async def test_nodes_that_keep_coming_cost_few_consistent_lists_and_get_no_stale_one(seed):
    server, draw = Server(3), random.Random(seed)
    async with running(server.change_pods()):
        waits = [(draw.uniform(0, 10), draw.choice([100, 110, 120])) for _ in range(1000)]
        await asyncio.gather(*(server.list_after(*each) for each in waits))
    assert server.consistent <= 4


@in_virtual_time
async def test_a_silent_watch_is_waited_for_only_once():
    server, began = Server(3), monotonic()
    await asyncio.gather(*(server.list_after(0) for _ in range(40)))
    assert server.consistent == 40
    assert monotonic() - began <= 40 * 3 / 2 + 2.1


@pytest.mark.parametrize(("list_takes", "nodes", "apart"), [(3, 8, 0), (0.01, 100, 0), (3, 20, 5)])
@in_virtual_time
async def test_without_a_storm_of_slow_lists_nothing_else_is_asked(list_takes, nodes, apart):
    server = Server(list_takes)
    await asyncio.gather(*(server.list_after(n * apart) for n in range(nodes)))
    assert (server.consistent, server.probes) == (nodes, 0)
