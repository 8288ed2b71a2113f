"""Calls to the API server, with raw JSON: the library's models cost five times as much."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from enum import IntEnum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import aiohttp
import orjson
from kubernetes_asyncio.client import ApiClient

from handler.core.times import read_time
from handler.kube.access import Access
from handler.kube.errors import KubeError
from handler.kube.resend import LONGEST_WRITE, send_until_answered
from handler.kube.throttle import PROMPT, Throttle
from handler.runtime.clock import Clock, monotonic
from handler.runtime.semaphore import PrioritySemaphore
from handler.telemetry import metrics

__all__ = ["MERGE_PATCH", "STRATEGIC_PATCH", "Json", "KubeClient", "KubeError", "Pool", "find"]

Json = dict[str, Any]
JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_PAGE = 100
_REQUESTS = metrics.API_REQUESTS.labels("kubernetes")


class Pool(IntEnum):
    """Each has connections of its own. When the server throttles, they are served in this order."""

    LEASE = auto()
    WATCH = auto()
    CONTROL = auto()
    # What a drain cannot start without: a node's pods, and the lists that begin a watch.
    LIST = auto()
    READ = auto()
    # Writes in a tenant's namespace, which its webhooks may hold.
    WORKLOAD = auto()
    EVICTION = auto()
    EVENT = auto()


# The callers of the other pools have limits of their own.
_CONNECTIONS = {Pool.LEASE: 2, Pool.CONTROL: 24, Pool.READ: 8, Pool.WORKLOAD: 24, Pool.EVENT: 4}
_HEALTH_CHECK = 2.0
# A drain may have only seconds left, and cannot begin without its lists.
_LIST_AGAIN_AFTER = 4.0


def _connections(pool: Pool) -> float:
    return _CONNECTIONS.get(pool, math.inf)


class _Call(NamedTuple):
    method: str
    path: str
    params: Mapping[str, str] | None = None
    body: Any = None
    content_type: str = JSON
    accept: str = JSON
    pool: Pool = Pool.CONTROL
    optional: bool = False


class KubeClient:
    def __init__(
        self, access: Access, clients: Mapping[Pool, ApiClient], clock: Clock | None
    ) -> None:
        self._clock_to_set = clock
        self._access = access
        self._clients = clients
        self._turns = {pool: PrioritySemaphore(partial(_connections, pool)) for pool in Pool}
        self._throttle = Throttle()
        self._answered_at = -math.inf
        self.server = access.server

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, kubeconfig: Path | None = None, context: str | None = None, clock: Clock | None = None
    ) -> AsyncIterator[Self]:
        """The first answer sets `clock`: a drain may resume before AWS has told the time."""
        access = await Access.find(kubeconfig, context)
        async with AsyncExitStack() as stack:
            renewing = asyncio.create_task(access.keep_fresh(), name="renew the token")
            stack.push_async_callback(asyncio.wait, [renewing])
            stack.callback(renewing.cancel)
            clients = {pool: await stack.enter_async_context(access.client()) for pool in Pool}
            yield cls(access, clients, clock)

    async def request(  # noqa: PLR0913 - each is a part of an HTTP request
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: Any = None,
        content_type: str | None = None,
        accept: str = JSON,
        pool: Pool = Pool.CONTROL,
        timeout: float = 10,
        optional: bool = False,
        brief: bool = False,
    ) -> Json:
        """A PATCH is a merge patch, unless `content_type` says otherwise.

        A read ends at `timeout`, which starts at its turn. A write is sent again then, and is
        waited for as long as admission can take, unless it is `brief`. A list that a drain needs
        is treated likewise. If it is `optional`, the lack of its right is not counted as an error.
        """
        content_type = content_type or (MERGE_PATCH if method == "PATCH" else JSON)
        call = _Call(method, path, params, body, content_type, accept, pool, optional)
        if pool is Pool.LIST:
            timeout = _LIST_AGAIN_AFTER
        elif method == "GET":
            async with self._turns[pool].turn():
                return await self._answer(call, timeout)
        async with self._turns[pool].turn(patience=lambda: PROMPT):
            if brief:
                return await self._answer(call, timeout)
            send = partial(self._answer, call, LONGEST_WRITE)
            # A list may be slow because the server is, and each copy makes that worse.
            backoff = 2 if pool is Pool.LIST else 1
            return await send_until_answered(send, timeout, self._check_reachable, backoff)

    async def _answer(self, call: _Call, timeout: float) -> Json:
        with self._reaching(timeout):
            async with asyncio.timeout(timeout), await self._response(call) as response:
                answer: Json = orjson.loads(await response.read())
                return answer

    async def _check_reachable(self) -> None:
        if monotonic() < self._answered_at + _HEALTH_CHECK:
            return
        try:
            await self._answer(_Call("GET", "/version", optional=True), _HEALTH_CHECK)
        except KubeError as error:
            if not error.status:
                raise

    async def pages(
        self,
        path: str,
        params: Mapping[str, str] | None = None,
        accept: str = JSON,
        pool: Pool = Pool.READ,
    ) -> AsyncGenerator[Json, None]:
        """A consistent LIST, in pages so that neither memory nor the event loop takes it whole."""
        query = {"limit": str(_PAGE), **(params or {})}
        while True:
            page = await self.request(
                "GET", path, params=query, accept=accept, pool=pool, timeout=15
            )
            page["items"] = page.get("items") or []
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    @asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, str], timeout: float
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """The events of one watch request, which may last `timeout` in all."""
        call = _Call("GET", path, params, pool=Pool.WATCH)
        with self._reaching(timeout):
            async with asyncio.timeout(timeout), await self._response(call) as response:
                yield _events(response)

    async def _response(self, call: _Call) -> aiohttp.ClientResponse:
        return await self._throttle.call(call.pool, partial(self._send, call))

    async def _send(self, call: _Call) -> aiohttp.ClientResponse:
        """Gives a successful response, whose body is yet to be read."""
        headers = {"Accept": call.accept, "Content-Type": call.content_type}
        if authorization := self._access.authorization:
            headers["Authorization"] = authorization
        _REQUESTS.inc()
        sent, url = monotonic(), self.server + call.path
        # Not `call_api`, which would first copy every header and the body.
        response: aiohttp.ClientResponse = await self._clients[call.pool].request(
            call.method, url, call.params, headers, body=call.body, _preload_content=False
        )
        self._answered_at = monotonic()
        if response.history or response.status >= 300:
            async with response:
                error = await self._refusal(response)
            raise error if call.optional and error.status == 403 else _counted(error)
        if clock := self._clock_to_set:
            with suppress(ValueError):
                clock.correct(read_time(response.headers.get("Date")), sent, monotonic())
                self._clock_to_set = None
        return response

    async def _refusal(self, response: aiohttp.ClientResponse) -> KubeError:
        if response.history:
            # A redirected eviction turns into a GET, whose success would prove nothing.
            status = response.history[0].status
            return KubeError(f"{self.server} redirects (HTTP {status})", status)
        if response.status == 401:
            self._access.rejected()
        retry_after = response.headers.get("Retry-After", "")
        return KubeError.from_answer(response.status, await response.read(), retry_after)

    @contextmanager
    def _reaching(self, timeout: float) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientHttpProxyError as error:
            # Its own text has the proxy's password.
            reason = f"the proxy answered {error.status}"
            raise _counted(KubeError(f"cannot reach {self.server}: {reason}")) from None
        except (TimeoutError, aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            reason = str(error) or f"no answer in {timeout:g} s"
            raise _counted(KubeError(f"cannot reach {self.server}: {reason}")) from error


async def find(kube: KubeClient, path: str) -> Json | None:
    """Reads an object that may not exist."""
    try:
        return await kube.request("GET", path, pool=Pool.READ)
    except KubeError as error:
        if error.status == 404:
            return None
        raise


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    # aiohttp's own line reader refuses a line as long as a large object.
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield orjson.loads(line)


def _counted(error: KubeError) -> KubeError:
    if error.kind:
        metrics.API_ERRORS.labels("kubernetes", error.kind).inc()
    return error
