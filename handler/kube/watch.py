"""Follows a collection: a list, then watches, and a new list when the server has forgotten."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

import orjson

from handler.kube.client import Json, KubeClient, KubeError, Pool
from handler.runtime.clock import monotonic
from handler.runtime.retry import Retry

# Each request is ended by the server after this long. One that lasts longer has stalled.
_SPAN = 10
_STALL = 4
# At rest, a request lasts between these. Bookmarks come each minute, if anything has changed.
_LONG_SPAN, _LONG_SILENCE = (300, 360), 70.0
# The next notice of a storm is likely to come within this time.
_LINGER = 5.0


class ChangeWatch:
    """Calls `gap` at the start and after changes were missed, and `changed` in between.

    `gap` gets the version from which changes follow.
    `changed` gets the event's type (ADDED, MODIFIED or DELETED) and the object.
    """

    def __init__(
        self,
        kube: KubeClient,
        path: str,
        gap: Callable[[int], None],
        changed: Callable[[str, Json], None],
        params: Mapping[str, str] | None = None,
    ) -> None:
        self._kube = kube
        self._path = path
        self._params = dict(params or {})
        self._gap = gap
        self._changed = changed
        self._users = 0
        self._used = asyncio.Event()
        self._version = 0
        self.synced = asyncio.Event()
        self.failures = 0
        self._heard_at = 0.0
        # For a watch of one object: whether a stall may go unnoticed for a minute or so.
        self.at_rest: Callable[[], bool] = lambda: False
        # Why the objects may be out of date, if they may.
        self.problem: KubeError | None = KubeError("not listed yet")

    @contextmanager
    def needed(self) -> Iterator[None]:
        self._users += 1
        self._used.set()
        try:
            yield
        finally:
            self._users -= 1

    async def run_on_demand(self) -> None:
        """Runs only while it is `needed`, and then forgets what it knew."""
        while self._users or await self._used.wait():
            try:
                async with asyncio.TaskGroup() as tasks:
                    work = tasks.create_task(self.run(), name=f"watch {self._path}")
                    while self._users or self._used.is_set():
                        self._used.clear()
                        await asyncio.sleep(_LINGER)
                    work.cancel()
            finally:
                self._reset()

    def _reset(self) -> None:
        self._version, self.problem = 0, KubeError("not listed yet")
        self.synced.clear()

    async def run(self) -> None:
        retry, doubtful = Retry("cannot watch", path=self._path), False
        while True:
            try:
                if doubtful and self._version and await self.latest() < self._version:
                    self._version = 0
                if not self._version:
                    self._version = await self._begin()
                    self.synced.set()
                began, version = monotonic(), self._version
                if self.at_rest() and not self.problem:
                    await self._follow_at_rest()
                else:
                    await self._follow(_SPAN)
                # After a restore of etcd, a watch from a future version is accepted, and silent.
                doubtful = self._version == version
                retry.succeeded()
                # A proxy that ends each watch at once must not cause a busy loop.
                await asyncio.sleep(began + 0.5 - monotonic())
            except KubeError as error:
                # 410: too old. "Too large": a server that is behind, or a restored etcd.
                if error.status == 410 or "ResourceVersionTooLarge" in error.causes:
                    self._version = 0
                self.problem, self.failures, doubtful = error, self.failures + 1, True
                await retry.pause(error, quiet=error.status == 410)

    async def latest(self) -> int:
        """The collection's version now, for the cost of reading one object."""
        return _version_of(await self._first_page())

    async def _first_page(self) -> Json:
        # Under a label selector, the server might read the whole collection to fill a page.
        params = {k: v for k, v in self._params.items() if k != "labelSelector"} | {"limit": "1"}
        return await self._kube.request("GET", self._path, params=params, pool=Pool.LIST)

    async def _begin(self) -> int:
        version = await self.latest()
        self._gap(version)
        return version

    async def _follow_at_rest(self) -> None:
        self._heard_at = monotonic()
        following = asyncio.create_task(self._follow(random.randint(*_LONG_SPAN)), name="watch")
        try:
            while self.at_rest():
                if (await asyncio.wait([following], timeout=_SPAN / 2))[0]:
                    return following.result()
                if monotonic() - self._heard_at > _LONG_SILENCE and await self._has_missed():
                    return None
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)

    async def _has_missed(self) -> bool:
        """Silence proves nothing, since no server has to send bookmarks."""
        version, page = self._version, await self._first_page()
        self._heard_at = monotonic()
        if _version_of(page) < version:
            self._version = 0
        return not self._version or any(
            _version_of(item) > self._version for item in page.get("items") or ()
        )

    async def _follow(self, span: int) -> None:
        params = self._params | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": str(self._version),
            "timeoutSeconds": str(span),
        }
        async with self._kube.stream(self._path, params, span + _STALL) as events:
            self.problem = None
            async for event in events:
                item = event.get("object")
                if not isinstance(item, dict):
                    raise KubeError("something other than the API server answered the watch")
                if event["type"] == "ERROR":
                    raise KubeError.from_answer(item.get("code", 500), orjson.dumps(item))
                if event["type"] != "BOOKMARK":
                    self._changed(event["type"], item)
                self._version, self._heard_at = _version_of(item), monotonic()


class Watch(ChangeWatch):
    """Calls `listed` with all objects at the start and after a gap."""

    def __init__(
        self,
        kube: KubeClient,
        path: str,
        listed: Callable[[AsyncIterator[Json]], Awaitable[None]],
        changed: Callable[[str, Json], None],
        params: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(kube, path, lambda _: None, changed, params)
        self._listed = listed

    async def _begin(self) -> int:
        version = 0

        async def objects() -> AsyncIterator[Json]:
            nonlocal version
            async for page in self._kube.pages(self._path, self._params, pool=Pool.LIST):
                version = _version_of(page)
                for item in page["items"]:
                    yield item

        await self._listed(objects())
        return version


def _version_of(item: Json) -> int:
    return int(item["metadata"]["resourceVersion"])
