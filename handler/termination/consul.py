"""Forces a Consul member to leave if its agent could not, once its instance is down."""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import aiohttp
import structlog

from handler.aws.ec2 import Ec2
from handler.aws.errors import AwsError
from handler.core.node import Node
from handler.kube.nodes import Nodes
from handler.settings import Settings, SettingsError
from handler.telemetry import metrics
from handler.telemetry.clock import Clock

log = structlog.get_logger()

_PERIOD = 3.0
# After the Node has gone.
_PATIENCE = 900.0
_LEFT, _FAILED = 3, 4  # Serf's member states


@dataclass
class _Departing:
    node: Node
    until: float | None = None
    settled: bool = False


class ForceLeave:
    def __init__(self, settings: Settings, nodes: Nodes, ec2: Ec2, clock: Clock) -> None:
        self._settings = settings
        self._nodes = nodes
        self._ec2 = ec2
        self._clock = clock
        self._departing: dict[str, _Departing] = {}
        try:
            self._tls = ssl.create_default_context(cafile=settings.consul_ca_file)
            if settings.consul_cert_file:
                self._tls.load_cert_chain(settings.consul_cert_file, settings.consul_key_file)
        except OSError as error:
            raise SettingsError(
                f"SPOT_HANDLER_CONSUL_CA_FILE, _CERT_FILE and _KEY_FILE must be PEM files: {error}"
            ) from error

    async def run(self, leading: Callable[[], bool]) -> None:
        """Every replica keeps the list, since a Node is often deleted before Consul notices."""
        connector = aiohttp.TCPConnector(ssl=self._tls)
        async with aiohttp.ClientSession(connector=connector) as session:
            with self._nodes.listening(self._changed):
                while True:
                    await asyncio.sleep(_PERIOD)
                    now = self._clock.now()
                    self._departing = {
                        uid: d for uid, d in self._departing.items() if now < (d.until or now + 1)
                    }
                    if leading() and any(self._awaited()):
                        await self._round(session)

    def _changed(self, old: Node | None, new: Node | None) -> None:
        if new and any(notice.forced for notice in new.record.notices.values()):
            if new.record.started and self._nodes.is_ours(new):
                self._departing.setdefault(new.uid, _Departing(new)).node = new
        elif new:
            self._departing.pop(new.uid, None)
        elif old and old.uid in self._departing:
            self._departing[old.uid].until = self._clock.now() + _PATIENCE

    def _awaited(self) -> list[_Departing]:
        return [
            departing
            for departing in self._departing.values()
            if not departing.settled and (departing.node.record.verdict or departing.until)
        ]

    async def _round(self, session: aiohttp.ClientSession) -> None:
        try:
            members = await self._call(session, "GET", "members")
            for departing in self._awaited():
                await self._settle(session, departing, members)
        except (aiohttp.ClientError, OSError, ValueError, KeyError, TypeError) as error:
            status = error.status if isinstance(error, aiohttp.ClientResponseError) else 0
            kind = {0: "unreachable", 401: "denied", 403: "denied"}.get(status, "other")
            metrics.API_ERRORS.labels("consul", kind).inc()
            reason = f"HTTP {status}" if status else type(error).__name__
            log.warning("cannot ask Consul", address=self._settings.consul_address, error=reason)
            await asyncio.sleep(5 * _PERIOD)
        except AwsError as error:
            log.warning("cannot tell whether an instance is down", error=str(error))
            await asyncio.sleep(5 * _PERIOD)

    async def _settle(self, session: aiohttp.ClientSession, of: _Departing, members: Any) -> None:
        node = of.node
        names = {node.name, node.labels.get("kubernetes.io/hostname")}
        found = [m for m in members if m["Name"] in names or m["Addr"] == node.address]
        # Only a failed member: one that is alive may be a new machine under the old name.
        failed = [member["Name"] for member in found if member["Status"] == _FAILED]
        if not failed:
            # An agent that came back after leaving is alive again, and will fail.
            of.settled = of.until is not None and all(m["Status"] == _LEFT for m in found)
            return
        instance = await self._ec2.instance(node.instance)
        if instance is not None and instance.down:
            for name in failed:
                await self._call(session, "PUT", f"force-leave/{quote(name, safe='')}")
                metrics.FORCE_LEAVES.inc()
                log.info("forced a Consul member to leave", node=node.name, member=name)
            of.settled = True

    async def _call(self, session: aiohttp.ClientSession, method: str, path: str) -> Any:
        settings, headers = self._settings, {}
        if settings.consul_token_file:
            token = await asyncio.to_thread(settings.consul_token_file.read_text, "utf-8-sig")
            headers["X-Consul-Token"] = token.strip()
        elif settings.consul_token:
            headers["X-Consul-Token"] = settings.consul_token.get_secret_value()
        metrics.API_REQUESTS.labels("consul").inc()
        async with session.request(
            method,
            f"{settings.consul_address}/v1/agent/{path}",
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=5),
            raise_for_status=True,
            allow_redirects=False,
        ) as response:
            return await response.json(content_type=None)
