"""Keeps a request that has no answer open, and sends it again beside.

From outside, a slow request looks like a dead connection. A webhook that hangs takes its whole
timeout, 10 s by default, before it fails open, and a large cluster's list can take longer. The API
server drops either if its client hangs up.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from handler.kube.errors import KubeError

# The API server ends any write after 34 s, however many webhooks it has to call.
LONGEST_WRITE = 36.0
# A refusal of a copy settles nothing: the first may be what has used up a budget's room.
_SETTLES = frozenset({0, 404, 409})

_T = TypeVar("_T")


async def send_until_answered(
    send: Callable[[], Awaitable[_T]],
    again_after: float,
    check: Callable[[], Awaitable[None]],
    backoff: float = 1,
) -> _T:
    """`send` must be harmless to repeat. `check` raises if the server answers nothing at all.

    Each copy is given `backoff` times as long as the one before.
    """
    loop, copies = asyncio.get_running_loop(), None

    def overdue() -> None:
        nonlocal copies
        repeat = _repeat(send, again_after, backoff, check)
        copies = loop.create_task(repeat, name="send a request again")
        copies.add_done_callback(settled)

    def settled(_: object) -> None:
        if copies:
            first.reschedule(0)

    timer = loop.call_later(again_after, overdue)
    try:
        async with asyncio.timeout(None) as first:
            return await send()
    except TimeoutError:
        if copies is None:
            raise
        return copies.result()
    finally:
        timer.cancel()
        ending, copies = copies, None
        if ending:
            ending.cancel()
            await asyncio.gather(ending, return_exceptions=True)


async def _repeat(
    send: Callable[[], Awaitable[_T]],
    every: float,
    backoff: float,
    check: Callable[[], Awaitable[None]],
) -> _T:
    while True:
        await check()
        try:
            async with asyncio.timeout(every):
                try:
                    return await send()
                except KubeError as error:
                    if error.status in _SETTLES:
                        raise
                    await asyncio.Future()
        except TimeoutError:
            every *= backoff
