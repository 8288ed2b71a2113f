"""A real Prometheus with our rules, asked what Grafana would ask it."""

import json
import re
from contextlib import asynccontextmanager

import aiohttp

from handler.lab.processes import LOOPBACK, Process, reserved_port
from tests.deploy.chart import ROOT

STEP = 3
VARIABLES = {"$cluster": ".*", "$__range": "6h", "$__interval": f"{STEP}s"}


class Prometheus:
    def __init__(self, http):
        self._http = http

    @classmethod
    @asynccontextmanager
    async def start(cls, directory, daemons):
        targets = [daemon.url.removeprefix("http://") for daemon in daemons]
        config = {
            "global": {"scrape_interval": "2s"},
            "rule_files": [str(ROOT / "dashboards/alerts.yaml")],
            "scrape_configs": [{"job_name": "handler", "static_configs": [{"targets": targets}]}],
        }
        (directory / "prometheus.json").write_text(json.dumps(config))
        with reserved_port() as port:
            command = [
                "prometheus",
                f"--config.file={directory}/prometheus.json",
                f"--storage.tsdb.path={directory}/data",
                f"--web.listen-address={LOOPBACK}:{port}",
            ]
            process = Process(command, directory / "prometheus.log")
            try:
                async with aiohttp.ClientSession(f"http://{LOOPBACK}:{port}") as http:
                    prometheus = cls(http)
                    await process.until(lambda: prometheus._sees(len(targets)), "a first scrape")
                    yield prometheus
            finally:
                process.kill()

    async def get(self, path, **params):
        async with self._http.get(f"/api/v1/{path}", params=params) as response:
            assert response.ok, (params, await response.text())
            return (await response.json())["data"]

    async def number(self, query):
        result = (await self.get("query", query=query))["result"]
        return sum(float(series["value"][1]) for series in result)

    async def firing(self):
        alerts = (await self.get("alerts"))["alerts"]
        return [alert for alert in alerts if alert["state"] == "firing"]

    async def target(self, target, start, end):
        """One query of a panel, as {legend: [(time, value), ...]}."""
        query = re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], target["expr"])
        if target["instant"]:
            data = await self.get("query", query=query, time=end)
        else:
            data = await self.get("query_range", query=query, start=start, end=end, step=STEP)
        return {
            re.sub(r"\{(\{\w+\})\}", r"\1", target["legendFormat"]).format(**series["metric"]): [
                (at, float(value)) for at, value in series.get("values") or [series["value"]]
            ]
            for series in data["result"]
        }

    async def _sees(self, replicas):
        try:
            return await self.number("spot_handler_build_info") == replicas
        except (aiohttp.ClientError, AssertionError):  # not listening, or not ready
            return False
