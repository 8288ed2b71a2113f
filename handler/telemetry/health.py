"""Serves /metrics, /healthz and /readyz."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from handler.telemetry import metrics

# Each check gives what is wrong, or None.
Checks = Mapping[str, Callable[[], object]]
Route = Callable[[web.Request], Awaitable[web.StreamResponse]]


class ListenError(Exception):
    pass


def problems(checks: Checks) -> list[str]:
    return [f"{name}: {problem}" for name, check in checks.items() if (problem := check())]


def routes(live: Checks, ready: Checks) -> dict[str, Route]:
    metrics.READY.set_function(lambda: not problems(ready))

    async def scrape(_: web.Request) -> web.Response:
        metrics.TASKS.set(len(asyncio.all_tasks()))
        body = generate_latest(metrics.REGISTRY)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return {"/metrics": scrape, "/healthz": _probe(live), "/readyz": _probe(ready)}


def _probe(checks: Checks) -> Route:
    async def answer(_: web.Request) -> web.Response:
        found = problems(checks)
        return web.Response(text="\n".join(found or ["ok"]) + "\n", status=503 if found else 200)

    return answer


@asynccontextmanager
async def serving(host: str, port: int, paths: Mapping[str, Route]) -> AsyncIterator[None]:
    application = web.Application()
    application.add_routes([web.get(path, route) for path, route in paths.items()])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ListenError(
                f"cannot listen on {host or '*'}:{port} ({reason}): "
                "change SPOT_HANDLER_HTTP_PORT or SPOT_HANDLER_HTTP_HOST"
            ) from error
        yield
    finally:
        await runner.cleanup()
