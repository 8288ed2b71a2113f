"""Measures what the chart's resources are based on: `python -m tests.deploy.footprint`."""

import asyncio
import re
import sys
import time
from pathlib import Path

from handler.lab import messages, objects
from handler.lab.cluster import Cluster
from handler.lab.lab import Lab
from handler.lab.waiting import eventually
from tests.deploy.chart import CHART

NODES, RECLAIMED, PODS_EACH, IDLE_SECONDS = 1000, 100, 30, 30


async def report(daemon, phase, work):
    cpu, began = await daemon.metric("process_cpu_seconds_total"), time.monotonic()
    await work
    cpu, took = await daemon.metric("process_cpu_seconds_total") - cpu, time.monotonic() - began
    [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())
    sys.stdout.write(f"{phase}: {int(peak) / 1024:.0f} MiB, {cpu:.2f} CPU s in {took:.0f} s\n")


async def storm(cluster, nodes):
    await cluster.send(*(messages.spot_warning(node.instance_id) for node in nodes))
    await eventually(lambda: len(cluster.logged("verdict")) >= len(nodes), timeout=180)


async def main():
    async with Lab.start() as lab, Cluster.start(lab, CHART) as cluster:
        nodes = await cluster.add_nodes(10)
        daemon = await cluster.start_daemon()
        await report(daemon, "idle, 10 nodes", asyncio.sleep(IDLE_SECONDS))
        await daemon.stop()

        while len(nodes) < NODES:
            nodes += await cluster.add_nodes(10)
        for node in nodes[:RECLAIMED]:
            pods = [objects.pod(f"{node.name}-{n}", node=node) for n in range(PODS_EACH)]
            await asyncio.gather(*map(cluster.api.create, pods))
        await eventually(
            lambda: sum(pod.is_ready for pod in cluster.pods()) == RECLAIMED * PODS_EACH
        )
        daemon = await cluster.start_daemon()
        await report(daemon, f"idle, {NODES} nodes", asyncio.sleep(IDLE_SECONDS))
        await report(daemon, f"{RECLAIMED} reclaimed", storm(cluster, nodes[:RECLAIMED]))


if __name__ == "__main__":
    asyncio.run(main())
