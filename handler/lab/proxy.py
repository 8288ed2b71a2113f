"""A proxy that injects faults between a daemon and the API server or AWS."""

import asyncio
import random
import re
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any
from urllib.parse import parse_qs

import aiohttp
from aiohttp import web

from handler.lab.certificates import Certificates
from handler.lab.processes import LOOPBACK

_OF_ONE_HOP = frozenset({"connection", "content-length", "host", "transfer-encoding"})
_REMEMBERED = 10_000


class Harm(StrEnum):
    # The connection is cut before the request is passed on. Open watches are cut too.
    DROP = "drop"
    # The request takes effect, and the connection is cut in place of the answer.
    LOSE_ANSWER = "lose answer"
    # Nothing more comes on the connection, even after the fault, until the client gives up.
    STALL = "stall"
    SLOW = "slow"
    THROTTLE = "throttle"
    # A 503 from a load balancer, in HTML.
    FAIL = "fail"
    # A 401 from Kubernetes, or AccessDenied from AWS.
    DENY = "deny"
    # A watch asks for a version so old that the API server itself answers 410.
    FORGET = "forget"


@dataclass(frozen=True)
class Seen:
    at: float
    # AWS's name for the operation, or else the method, the path and the query.
    operation: str
    # Its Authorization header.
    credential: str
    harm: Harm | None


@dataclass(eq=False)
class Fault:
    harm: Harm
    matching: str
    share: float
    seconds: float
    hits: int = 0


class Proxy:
    def __init__(self, upstream: str, http: aiohttp.ClientSession, seed: int) -> None:
        self.url = ""
        self.seen: deque[Seen] = deque(maxlen=_REMEMBERED)
        self._upstream = upstream
        self._http = http
        self._random = random.Random(seed)
        self._faults: list[Fault] = []
        # The requests under way: what each is, and what has befallen it since it began.
        self._open: dict[asyncio.Future[Harm], str] = {}

    @classmethod
    @asynccontextmanager
    async def start(
        cls, upstream: str, certificates: Certificates | None = None, seed: int = 0
    ) -> AsyncIterator["Proxy"]:
        """With the lab's certificates it speaks TLS on both sides, and reads what passes."""
        serving, trust = None, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if certificates:
            serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            serving.load_cert_chain(certificates.certificate, certificates.key)
            trust.load_verify_locations(certificates.authority)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding",),
        ) as http:
            proxy = cls(upstream, http, seed)
            server = web.Server(proxy._serve, access_log=None, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=0.05)
            await runner.setup()
            try:
                await web.TCPSite(runner, LOOPBACK, 0, ssl_context=serving).start()
                proxy.url = f"http{'s' if serving else ''}://{LOOPBACK}:{runner.addresses[0][1]}"
                yield proxy
            finally:
                await runner.cleanup()

    @contextmanager
    def fault(
        self, harm: Harm, matching: str = "", *, share: float = 1, seconds: float = 1
    ) -> Iterator[Fault]:
        """Harms this share of the requests whose operation or credential has `matching`.

        `matching` is a regular expression, and `seconds` is how slow SLOW is.
        """
        fault = Fault(harm, matching, share, seconds)
        self._faults.append(fault)
        if harm in {Harm.DROP, Harm.STALL, Harm.FAIL, Harm.FORGET}:
            for struck, description in self._open.items():
                if not struck.done() and self._strikes(fault, description):
                    struck.set_result(harm)
        try:
            yield fault
        finally:
            self._faults.remove(fault)

    def _strikes(self, fault: Fault, description: str) -> bool:
        struck = (
            bool(re.search(fault.matching, description)) and self._random.random() < fault.share
        )
        fault.hits += struck
        return struck

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.read()
        operation, credential = _operation(request, body), request.headers.get("Authorization", "")
        description = f"{operation} {credential}"
        fault = next((f for f in self._faults if self._strikes(f, description)), None)
        harm = fault.harm if fault else None
        self.seen.append(Seen(time.time(), operation, credential, harm))
        if harm in {Harm.THROTTLE, Harm.FAIL, Harm.DENY}:
            return _refusal(harm, request)
        if fault and harm is Harm.SLOW:
            await asyncio.sleep(fault.seconds)
        if harm not in {Harm.DROP, Harm.STALL}:
            struck: asyncio.Future[Harm] = asyncio.get_running_loop().create_future()
            self._open[struck] = description
            relay = asyncio.create_task(self._relay(request, body, harm))
            either: list[asyncio.Future[Any]] = [relay, struck]
            try:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                del self._open[struck]
                relay.cancel()
            if not relay.done():
                harm = struck.result()
            elif (response := relay.result()) is not None:
                return response
        if harm is Harm.STALL:
            await asyncio.Future()
        if request.transport:
            request.transport.abort()
        return web.Response()

    async def _relay(
        self, request: web.BaseRequest, body: bytes, harm: Harm | None
    ) -> web.StreamResponse | None:
        """None if the client is to get no answer, or no more of it."""
        target = request.rel_url
        watches = target.query.get("watch") == "true"
        if watches and harm is Harm.FORGET:
            target = target.update_query(resourceVersion="1")
        sent = {k: v for k, v in request.headers.items() if k.lower() not in _OF_ONE_HOP}
        with suppress(aiohttp.ClientError, ConnectionError):
            async with self._http.request(
                request.method, f"{self._upstream}{target}", data=body or None, headers=sent
            ) as answer:
                if harm is Harm.LOSE_ANSWER:
                    return None
                headers = {k: v for k, v in answer.headers.items() if k.lower() not in _OF_ONE_HOP}
                if not watches:
                    whole = await answer.read()
                    return web.Response(body=whole, status=answer.status, headers=headers)
                stream = web.StreamResponse(status=answer.status, headers=headers)
                await stream.prepare(request)
                async for chunk in answer.content.iter_any():
                    await stream.write(chunk)
                return stream
        return None


def _operation(request: web.BaseRequest, body: bytes) -> str:
    if target := request.headers.get("X-Amz-Target"):
        return target.rpartition(".")[2]
    if body.startswith(b"Action="):
        return parse_qs(body.decode())["Action"][0]
    return f"{request.method} {request.path_qs}"


def _refusal(harm: Harm, request: web.BaseRequest) -> web.Response:
    """In the dialect of the service that was asked."""
    if harm is Harm.FAIL:
        return web.Response(text="<h1>Service Unavailable</h1>", status=503)
    throttles, text = harm is Harm.THROTTLE, f"injected: {harm}"
    if request.path.startswith("/api"):
        status = 429 if throttles else 401
        body = {"kind": "Status", "message": text, "code": status}
        return web.json_response(body, status=status, headers={"Retry-After": "1"})
    code, status = ("Throttling", 400) if throttles else ("AccessDenied", 403)
    if "X-Amz-Target" in request.headers:
        return web.json_response({"__type": code, "message": text}, status=status)
    error = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>"
    if "/ec2/" in request.headers.get("Authorization", ""):
        return web.Response(text=f"<Response><Errors>{error}</Errors></Response>", status=status)
    return web.Response(text=f"<ErrorResponse>{error}</ErrorResponse>", status=status)
