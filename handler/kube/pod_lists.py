"""Lists the pods of many nodes, each as they are now, without reading all pods for each.

Before Kubernetes 1.31, or on an older etcd, a consistent list of one node's pods reads every pod
of the cluster from etcd. So in a storm, the version of one consistent read vouches for the API
server's cache: the nodes that were waiting when it began are listed from there, at that version
or later. The cache would block if asked for a version that it has not reached, and only the pods'
watch shows how far it has come.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable

from handler.core.pod import Pod
from handler.runtime.clock import monotonic
from handler.runtime.semaphore import PrioritySemaphore

_LISTS, _CONSISTENT_LISTS = 8, 2
# Where a consistent list takes longer than the first, a storm waits up to the second for the cache.
_SLOW_LIST, _LONGEST_WAIT = 0.1, 2.0
_STORM_LASTS = 5.0

Listed = tuple[list[Pod], int]


class PodLists:
    def __init__(
        self, send: Callable[[str, int], Awaitable[Listed]], latest: Callable[[], Awaitable[int]]
    ) -> None:
        """`send` takes a node, and the oldest version that will do: 0 for the latest."""
        self._send, self._latest = send, latest
        self._turns = PrioritySemaphore(lambda: _LISTS)
        self._consistent_turns = PrioritySemaphore(lambda: _CONSISTENT_LISTS)
        # For each list that is wanted, a version that is recent enough for it.
        self._wanted: dict[object, float] = {}
        self._heard, self._moved = 0, asyncio.Event()
        # The version at which the watch was last waited for in vain.
        self._silent_at = -1
        self._list_takes, self._storm_until = 0.0, -math.inf

    def heard(self, version: int) -> None:
        """Takes the version of the watch's last change, or 0 after a gap."""
        self._heard = version
        self._moved.set()

    async def of(self, node: str, urgency: float) -> Listed:
        """Nodes of the lowest `urgency` are listed first."""
        self._wanted[ticket := object()] = math.inf
        try:
            async with self._turns.turn(urgency):
                if not await self._cache_has(ticket):
                    async with self._consistent_turns.turn(urgency):
                        if not await self._cache_has(ticket):
                            return await self._consistent(node)
                return await self._send(node, int(self._wanted[ticket]))
        finally:
            del self._wanted[ticket]

    async def _consistent(self, node: str) -> Listed:
        began, tickets = monotonic(), list(self._wanted)
        pods, version = await self._send(node, 0)
        self._list_takes = monotonic() - began
        self._vouch(tickets, version)
        return pods, version

    async def _cache_has(self, ticket: object) -> bool:
        if len(self._wanted) > _LISTS:
            self._storm_until = monotonic() + _STORM_LASTS
        storm = monotonic() < self._storm_until and self._list_takes > _SLOW_LIST
        if storm and self._heard != self._silent_at:
            if self._wanted[ticket] == math.inf:
                self._vouch(list(self._wanted), await self._latest())
            try:
                async with asyncio.timeout(min(self._list_takes, _LONGEST_WAIT)):
                    while self._heard < self._wanted[ticket]:
                        self._moved.clear()
                        await self._moved.wait()
            except TimeoutError:
                self._silent_at = self._heard
        return self._wanted[ticket] <= self._heard

    def _vouch(self, tickets: Iterable[object], version: int) -> None:
        for ticket in self._wanted.keys() & tickets:
            self._wanted[ticket] = min(self._wanted[ticket], version)
