"""Runs a watch only while a drain needs it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

# The next notice of a storm is likely to come within this time.
_LINGER = 5.0


class OnDemand:
    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._users = 0
        self._used = asyncio.Event()

    @contextmanager
    def needed(self) -> Iterator[None]:
        self._users += 1
        self._used.set()
        try:
            yield
        finally:
            self._users -= 1

    async def run(self) -> None:
        while await self._used.wait():
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work(), name="watch on demand")
                while self._users or self._used.is_set():
                    self._used.clear()
                    await asyncio.sleep(_LINGER)
                work.cancel()
