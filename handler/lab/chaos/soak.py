"""Feeds one daemon wave after wave of notices, and weighs it at rest in between."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

from handler.lab import messages, objects
from handler.lab.cluster import Cluster
from handler.lab.daemon import Daemon
from handler.lab.waiting import eventually, together

NOTICES_PER_NODE = 10
_NODES_PER_WAVE = 50
_SAMPLES = 5
# Watches on demand have ended by then, and idle connections, which aiohttp sweeps every 15 s.
_REST = 36.0
# What a sample may exceed the first by. A few series appear only with a rare ending.
# Memory steps up with the most TLS connections that were ever open at once.
_ALLOWED = {"megabytes": 10, "tasks": 3, "sockets": 4, "series": 4}


@dataclass(frozen=True)
class Sample:
    notices: int
    megabytes: float
    tasks: int
    sockets: int
    series: int


async def soak(cluster: Cluster, notices: int, told: Callable[[Sample], None]) -> list[Sample]:
    await cluster.cloud.run_instance()
    daemon, sent = await cluster.start_daemon(), 0
    samples: list[Sample] = []
    hooks = [cluster.autoscaling.put_hook(name) for name in ("drain", "drain-too")]
    while sent < notices:
        count = min(_NODES_PER_WAVE, -(-notices // _SAMPLES // NOTICES_PER_NODE))
        nodes = await cluster.add_nodes(count)
        await together(*(cluster.run_pod(node.name, node=node) for node in nodes))
        bodies, actions = [], []
        for node in nodes:
            instance, stranger = node.instance_id, objects.new_instance_id()
            first, second = (cluster.autoscaling.begin(instance, hook) for hook in hooks)
            actions += [first, second]
            bodies += [
                messages.scheduled_change(instance, starts_in=86400, name=instance),
                messages.rebalance_recommendation(instance),
                *[messages.spot_warning(instance)] * 2,
                first.event(),
                first.notification(),
                messages.via_sns(second.notification()),
                messages.state_change(instance),
                messages.spot_warning(stranger),
                messages.state_change(stranger),
            ]
        await cluster.send(*bodies)
        await together(*(action.wait(300) for action in actions))
        await eventually(cluster.queue.is_empty, "the queue to be empty", timeout=300)
        await cluster.api.delete("Node")
        sent += len(bodies)
        if sent * _SAMPLES >= (len(samples) + 1) * notices:
            await asyncio.sleep(_REST)
            samples.append(await _weigh(daemon, sent))
            told(samples[-1])
    return samples


def growth(samples: list[Sample]) -> list[str]:
    """What has not stayed flat."""
    base, last = samples[0], samples[-1]
    return [
        f"{name} grew from {getattr(base, name)} to {getattr(last, name)}"
        for name in (field.name for field in fields(Sample) if field.name in _ALLOWED)
        if getattr(last, name) > getattr(base, name) + _ALLOWED[name]
    ]


async def _weigh(daemon: Daemon, notices: int) -> Sample:
    sockets = await asyncio.to_thread(_sockets, daemon.pid)
    _, page = await daemon.get("/metrics")
    return Sample(
        notices,
        round(await daemon.metric("process_resident_memory_bytes") / 1e6, 1),
        int(await daemon.metric("spot_handler_tasks")),
        sockets,
        sum(not line.startswith("#") for line in page.splitlines()),
    )


def _sockets(pid: int) -> int:
    return sum(path.is_socket() for path in Path(f"/proc/{pid}/fd").iterdir())
