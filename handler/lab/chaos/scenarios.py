"""The things that can happen to an instance. To add one, write it here under `@scenario`."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from handler.core.deployment import HASH
from handler.core.plan import LARGEST_BACKLOG_MARGIN, SECONDS_PER_EVICTION
from handler.core.policy import Policy
from handler.lab import messages, objects
from handler.lab.chaos.stage import (
    HEARTBEAT_TIMEOUT,
    HUNG_NODE,
    OTHER_POOL,
    OUR_HOOKS,
    OUR_TAG,
    WEBHOOKS,
    Stage,
    fenced_namespace,
)
from handler.lab.chart import PLACEHOLDERS
from handler.lab.kubelets import PodLife
from handler.lab.objects import Node

Scenario = Callable[[Stage], Awaitable[None]]
# Each with its weight in the draw.
SCENARIOS: dict[Scenario, int] = {}

# A daemon's clock is within two seconds of AWS's, and its margin grows with 200 waiting pods.
_LEEWAY = 2 + min(200 * SECONDS_PER_EVICTION, LARGEST_BACKLOG_MARGIN)
_LEFT_ALONE_FOR = 8.0
_SLOW_BACKLOG = 10.0


def scenario(weight: int) -> Callable[[Scenario], Scenario]:
    def register(play: Scenario) -> Scenario:
        SCENARIOS[play] = weight
        return play

    return register


@scenario(20)
async def spot(stage: Stage) -> None:
    node = await stage.busy_node()
    await stage.post(stage.warning())
    await stage.settled(node)


@scenario(20)
async def scale_in(stage: Stage) -> None:
    node = await stage.busy_node()
    await stage.post(*map(stage.hold, OUR_HOOKS[: stage.random.randint(1, 2)]))
    await stage.settled(node)


@scenario(15)
async def reclaim(stage: Stage) -> None:
    """All that one reclaim brings, beside another system's hook."""
    node = await stage.busy_node()
    recommendation = messages.rebalance_recommendation(node.instance_id)
    await stage.post(
        recommendation, stage.warning(), stage.hold(), stage.hold("backup", ours=False)
    )
    await stage.settled(node)


@scenario(6)
async def spot_against_a_budget(stage: Stage) -> None:
    await _warned_and_overridden(stage, *await _blocked_node(stage))


async def _warned_and_overridden(
    stage: Stage, node: Node, pod: PodLife, early_by: float = 0
) -> None:
    warning = stage.warning(seconds_left=stage.random.randint(60, 75) + early_by)
    last_moment = messages.deadline_of(warning) - Policy().margin - 30
    stage.story.protected_until[pod.uid] = last_moment - early_by - _LEEWAY
    await stage.post(warning)
    await stage.settled(node)


@scenario(4)
async def spot_against_a_deaf_pod(stage: Stage) -> None:
    """It ignores SIGTERM, and its own grace period would outlast the machine."""
    await _spot_with_a_long_grace_period(stage, objects.NEVER, stage.random.randint(25, 33))


@scenario(4)
async def spot_against_a_long_grace_period(stage: Stage) -> None:
    """Its grace period is shortened, and it exits well within that."""
    await _spot_with_a_long_grace_period(stage, stage.random.uniform(0.5, 4), seconds_left=50)


async def _spot_with_a_long_grace_period(stage: Stage, shutdown: float, seconds_left: int) -> None:
    node = await stage.busy_node()
    stage.story.pods.append(await stage.pod(node, grace=60, shutdown=shutdown))
    await stage.post(stage.warning(seconds_left))
    await stage.settled(node)


@scenario(3)
async def spot_against_a_pod_that_opts_out(stage: Stage) -> None:
    node, pod = await _blocked_node(stage, {"spot-handler/override-budget": "never"})
    stage.story.pods.remove(pod)
    stage.story.protected_until[pod.uid] = math.inf
    await stage.post(stage.warning(seconds_left=stage.random.randint(30, 40)))
    await stage.settled(node)


@scenario(4)
async def agent_rolled_out(stage: Stage) -> None:
    """It tolerates every taint, and is replaced while a budget holds up the drain.

    Outside the fence, the new pod's successor then comes back.
    """
    story, cluster = stage.story, stage.cluster
    node, pod = await _blocked_node(stage)
    namespace = stage.random.choice([cluster.namespace, fenced_namespace(cluster)])
    name = stage.owns("DaemonSet", f"fluent-bit-{story.name}", namespace)
    here = {"nodeSelector": {objects.HOSTNAME_LABEL: node.name}}
    await cluster.run_daemon_set(name, namespace=namespace, tolerate_all=True, spec=here)
    await stage.post(stage.hold())
    await stage.cordoned(node)
    await asyncio.sleep(stage.random.uniform(0, 3))
    newer = {"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}}
    await cluster.api.patch("DaemonSet", name, newer, namespace)
    await stage.until(lambda: any(agent.is_ready for agent in cluster.pods(name)[1:]))
    story.pods += cluster.pods(name)
    await asyncio.sleep(stage.random.uniform(0, 3))
    await _lift_budget(stage, node, pod)
    await stage.settled(node)


@scenario(3)
async def evictions_behind_a_slow_webhook(stage: Stage) -> None:
    """It answers after 2 s, or hangs until it fails open."""
    node = await stage.busy_node()
    namespace = stage.tenant(stage.random.choice(["slow-evictions", "hung-evictions"]))
    stage.story.pods.append(await stage.pod(node, namespace=namespace, shutdown=1))
    await stage.post(stage.warning() if stage.random.random() < 0.5 else stage.hold())
    await stage.settled(node)


@scenario(2)
async def evictions_refused_by_a_webhook(stage: Stage) -> None:
    node, stage.story.terminates = await stage.node(), True
    pod = await stage.pod(node, namespace=stage.tenant("refused-evictions"), grace=30)
    stage.story.pods.append(pod)
    stage.story.refused_until[pod.uid] = math.inf
    stage.story.refused_by_webhook.append(pod.uid)
    await _warned_and_overridden(stage, node, pod)


@scenario(2)
async def override_behind_a_hung_webhook(stage: Stage) -> None:
    node, pod = await _blocked_node(stage, namespace=stage.tenant("hung-deletes"))
    stage.story.delete_takes = WEBHOOKS["hung-deletes"].timeout
    await _warned_and_overridden(stage, node, pod, early_by=stage.story.delete_takes + 1)


@scenario(3)
async def node_behind_a_hung_webhook(stage: Stage) -> None:
    node = await stage.node(labels=HUNG_NODE)
    stage.story.terminates = True
    stage.story.pods.append(await stage.pod(node, shutdown=1))
    await stage.post(stage.warning() if stage.random.random() < 0.5 else stage.hold())
    await stage.settled(node)


@scenario(6)
async def hook_against_a_budget(stage: Stage) -> None:
    await _hook_blocked_for(stage, stage.random.uniform(3, 15))


@scenario(2)
async def hook_that_needs_heartbeats(stage: Stage) -> None:
    await _hook_blocked_for(stage, HEARTBEAT_TIMEOUT + 10)


async def _hook_blocked_for(stage: Stage, seconds: float) -> None:
    node, pod = await _blocked_node(stage)
    await stage.post(stage.hold())
    await asyncio.sleep(seconds)
    await _lift_budget(stage, node, pod)
    await stage.settled(node)


async def _lift_budget(stage: Stage, node: Node, pod: PodLife) -> None:
    stage.story.protected_until[pod.uid] = stage.story.refused_until[pod.uid] = time.time()
    await stage.cluster.api.delete("PodDisruptionBudget", node.name)


@scenario(5)
async def node_deleted(stage: Stage) -> None:
    stage.story.instance = await stage.cluster.cloud.run_instance(OUR_TAG)
    node = await stage.node()
    stage.story.terminates = True
    stage.story.pods.append(await stage.pod(node, shutdown=25))
    await stage.post(stage.hold())
    await asyncio.sleep(stage.random.uniform(0, 3))
    stage.story.node_deleted = time.time()
    await stage.cluster.api.delete("Node", node.name)
    await stage.settled()


@scenario(3)
async def never_joined(stage: Stage) -> None:
    stage.story.instance = await stage.cluster.cloud.run_instance(OUR_TAG)
    await stage.post(stage.hold())
    await stage.settled()


@scenario(4)
async def another_cluster(stage: Stage) -> None:
    tags = {**OUR_TAG, "kubernetes.io/cluster/elsewhere": "owned"}
    stage.story.instance = await stage.cluster.cloud.run_instance(tags)
    await stage.post(stage.warning(), stage.hold(ours=False))
    await asyncio.sleep(_LEFT_ALONE_FOR)


@scenario(4)
async def another_pool(stage: Stage) -> None:
    node = await stage.node(labels=OTHER_POOL)
    stage.story.foreign_pods.append(await stage.pod(node))
    before = (await stage.cluster.read_node(node))["metadata"]["resourceVersion"]
    await stage.post(stage.warning(), stage.hold(ours=False))
    await asyncio.sleep(_LEFT_ALONE_FOR)
    if (await stage.cluster.read_node(node))["metadata"]["resourceVersion"] != before:
        stage.story.foreign_writes.append(node.name)


@scenario(8)
async def surge(stage: Stage) -> None:
    """A Deployment of one replica, whose budget lets it go only once it has a successor."""
    story, cluster = stage.story, stage.cluster
    home = {"home": story.name}
    node = await stage.node(labels=home)
    name = stage.owns("Deployment", story.name)
    story.terminates = True
    story.pods += await cluster.run_deployment(
        name, start=stage.random.uniform(0, 3), spec={"nodeSelector": home}
    )
    await stage.node("-spare", labels=home)
    await cluster.add_budget(stage.owns("PodDisruptionBudget", name), min_available=1)
    await stage.post(stage.warning() if stage.random.random() < 0.5 else stage.hold())
    await stage.settled(node)
    ready = [pod.ready for pod in cluster.pods(name)[1:] if pod.ready]
    last_moment = (story.deadline or math.inf) - Policy().margin - 30 - _LEEWAY
    story.protected_until[story.pods[0].uid] = min([*ready, last_moment])
    story.refused_until[story.pods[0].uid] = min(ready, default=math.inf)
    for pod in await cluster.api.items("Pod", labels=f"app={name},!{HASH}"):
        if "deletionTimestamp" not in pod["metadata"]:
            story.strays.append(pod["metadata"]["name"])


@scenario(10)
async def full_pool_gets_a_node(stage: Stage) -> None:
    """The node is launched only once a placeholder asks for it."""
    node, pod = await _full_pool(stage)
    await stage.post(stage.warning() if stage.random.random() < 0.5 else stage.hold())

    async def asked_or_gone() -> bool:
        return bool(pod.deleted or await _placeholders(stage, node))

    await stage.until(asked_or_gone)
    await asyncio.sleep(stage.random.uniform(2, 10))
    stage.story.held_until[pod.uid] = min(time.time(), _latest_moment(stage))
    await stage.node("-spare", labels={"home": stage.story.name})
    await _until_no_placeholder(stage, node)


@scenario(4)
async def full_pool_gets_no_node(stage: Stage) -> None:
    node, pod = await _full_pool(stage)
    await stage.post(stage.warning(seconds_left=stage.random.randint(60, 75)))
    stage.story.held_until[pod.uid] = _latest_moment(stage)
    await _until_no_placeholder(stage, node)
    await asyncio.sleep(stage.random.uniform(0, 15))
    await stage.node("-late", labels={"home": stage.story.name})


async def _full_pool(stage: Stage) -> tuple[Node, PodLife]:
    story, home = stage.story, {"home": stage.story.name}
    node, name = await stage.node(labels=home), stage.owns("StatefulSet", f"{story.name}-db")
    story.terminates = True
    story.pods += await stage.cluster.run_stateful_set(
        name, start=stage.random.uniform(4, 8), spec={"nodeSelector": home}
    )
    return node, story.pods[0]


def _latest_moment(stage: Stage) -> float:
    # An eviction that timed out makes the daemon reckon with a slow server.
    return (stage.story.deadline or math.inf) - Policy().margin - 30 - _LEEWAY - _SLOW_BACKLOG


async def _placeholders(stage: Stage, node: Node) -> list[str]:
    found = (pod["metadata"] for pod in await stage.cluster.api.items("Pod", PLACEHOLDERS))
    return [each["name"] for each in found if each["annotations"]["spot-handler/node"] == node.name]


async def _until_no_placeholder(stage: Stage, node: Node) -> None:
    async def none_is_left() -> bool:
        stage.story.placeholders = await _placeholders(stage, node)
        return not stage.story.placeholders

    await stage.settled(node)
    await stage.until(none_is_left)


async def _blocked_node(
    stage: Stage, annotations: dict[str, str] | None = None, namespace: str = ""
) -> tuple[Node, PodLife]:
    node, namespace = await stage.node(), namespace or stage.cluster.namespace
    pod = await stage.pod(node, namespace=namespace, grace=30, annotations=annotations or {})
    stage.story.refused_until[pod.uid] = math.inf
    stage.story.terminates = True
    stage.story.pods.append(pod)
    name = stage.owns("PodDisruptionBudget", node.name, namespace)
    await stage.cluster.api.create(
        objects.budget(name, min_available=1, selector={"app": pod.name}, namespace=namespace)
    )
    return node, pod
