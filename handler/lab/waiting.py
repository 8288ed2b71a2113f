import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, overload

from handler.lab.errors import LabError

T = TypeVar("T")

PATIENCE = 90.0


@overload
async def eventually(
    check: Callable[[], Awaitable[T | None]], what: str = ..., *, timeout: float = ...
) -> T: ...
@overload
async def eventually(
    check: Callable[[], T | None], what: str = ..., *, timeout: float = ...
) -> T: ...
async def eventually(check: Callable[[], Any], what: str = "", *, timeout: float = PATIENCE) -> Any:
    """The first true value that `check` returns. It may be async."""
    pause = 0.01
    try:
        async with asyncio.timeout(timeout) as bound:
            while True:
                value = check()
                if inspect.isawaitable(value):
                    value = await value
                if value:
                    return value
                await asyncio.sleep(pause)
                pause = min(pause * 1.3, 0.2)
    except TimeoutError:
        if not bound.expired():
            raise
        raise LabError(f"waited {timeout:g} s for {what or check}") from None


async def together(*steps: Coroutine[Any, Any, T]) -> list[T]:
    """Like gather, but the first failure cancels the other steps before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(step) for step in steps]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]
