"""The real daemon, as a process of its own."""

import json
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from handler.lab.errors import LabError
from handler.lab.objects import Node
from handler.lab.processes import LOOPBACK, Process
from handler.lab.waiting import PATIENCE, eventually

Line = dict[str, Any]


def settings_environment(settings: Mapping[str, object]) -> dict[str, str]:
    """Spells each setting as the chart does. None leaves it unset."""

    def spell(value: object) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return json.dumps(value) if isinstance(value, bool | dict) else str(value)

    return {f"SPOT_HANDLER_{k.upper()}": spell(v) for k, v in settings.items() if v is not None}


class Daemon(Process):
    def __init__(self, name: str, port: int, log: Path, env: Mapping[str, str]) -> None:
        super().__init__([sys.executable, "-m", "handler", "run"], log, env)
        self.name = name
        self.url = f"http://{LOOPBACK}:{port}"
        self._lines: list[Line] = []
        self._bytes_read = 0

    @property
    def output(self) -> str:
        """All that it has printed, JSON or not."""
        return self.log.read_text(errors="replace")

    def logged(self, event: str | None = None, **fields: object) -> list[Line]:
        """Its JSON log lines so far that have this event and these fields."""
        self._read_new_lines()
        wanted = fields if event is None else {"event": event, **fields}
        return [line for line in self._lines if all(line.get(k) == v for k, v in wanted.items())]

    async def logs(self, event: str, *, timeout: float = PATIENCE, **fields: object) -> Line:
        """Waits for such a line, and returns the first."""

        def found() -> list[Line]:
            exited = self.exit_code is not None
            lines = self.logged(event, **fields)
            if exited and not lines:
                raise LabError(f"{self.name} exited before logging {event}:\n{self.tail()}")
            return lines

        return (await eventually(found, f"{self.name} to log {event} {fields}", timeout=timeout))[0]

    async def verdict(self, node: Node, *, timeout: float = PATIENCE) -> Line:
        return await self.logs("verdict", timeout=timeout, node=node.name)

    async def get(self, path: str) -> tuple[int, str]:
        """The status and text of one of its pages; status 0 if it does not answer."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as http,
                http.get(self.url + path) as response,
            ):
                return response.status, await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            return 0, repr(error)

    async def is_ready(self) -> bool:
        return (await self.get("/readyz"))[0] == 200

    async def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and these labels."""
        status, text = await self.get("/metrics")
        if status != 200:
            raise LabError(f"{self.name} serves no metrics: {text}")
        families = list(text_string_to_metric_families(text))
        if not any(name.startswith(family.name) for family in families):
            raise LabError(f"{self.name} has no metric {name}")
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    async def stop(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        self.send_signal(signal.SIGTERM)
        return await self.exited()

    def pause(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.send_signal(signal.SIGCONT)

    def _read_new_lines(self) -> None:
        with self.log.open("rb") as log:
            log.seek(self._bytes_read)
            *whole_lines, _ = log.read().split(b"\n")
        for text in whole_lines:
            self._bytes_read += len(text) + 1
            if text.startswith(b"{"):
                self._lines.append(json.loads(text))
