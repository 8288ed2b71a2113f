"""Times how long work stops when the leader does."""

import asyncio
import random
import signal
import time

from handler.lab import messages
from handler.lab.cluster import Cluster
from handler.lab.daemon import Daemon
from handler.lab.waiting import eventually


async def time_failovers(cluster: Cluster, count: int, seed: int) -> dict[str, list[float]]:
    """By signal, the seconds from sending it to the next leader's first eviction."""
    draw, leader = random.Random(seed), await cluster.start_daemon()
    seconds: dict[str, list[float]] = {"SIGKILL": [], "SIGTERM": []}
    for name in list(seconds) * count:
        await leader.logs("leading")
        follower = await cluster.start_daemon()
        # At any point between two renewals.
        await asyncio.sleep(draw.random())
        seconds[name].append(await time_failover(cluster, leader, signal.Signals[name]))
        leader = follower
    return seconds


async def time_failover(cluster: Cluster, leader: Daemon, number: signal.Signals) -> float:
    """A budget holds up a drain, and is lifted as the leader goes."""
    node = await cluster.add_node()
    pod = await cluster.run_pod(node.name, node=node)
    await cluster.add_budget(pod.name, min_available=1)
    await cluster.send(messages.spot_warning(node.instance_id))
    await leader.logs("eviction refused", node=node.name)
    sent = time.time()
    leader.send_signal(number)
    if number is signal.SIGTERM:
        await leader.logs("stopping")
    await cluster.api.delete("PodDisruptionBudget", pod.name)
    return await eventually(lambda: pod.deleted, "the drain to go on") - sent
