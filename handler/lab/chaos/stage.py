"""What a scenario acts with: its own nodes and pods, and a post that is not to be relied on."""

import asyncio
import contextlib
import inspect
import json
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from handler.core.history import KIND, Termination, termination_name
from handler.core.node import RECORD
from handler.core.times import read_time
from handler.kube.client import find
from handler.lab import messages
from handler.lab.admission import HANGS, Webhook, of_namespace
from handler.lab.chaos.history import Story
from handler.lab.chaos.impacts import seconds_with_fewer
from handler.lab.chaos.verdicts import LEEWAY
from handler.lab.cluster import Cluster
from handler.lab.errors import LabError
from handler.lab.kubelets import PodLife
from handler.lab.lifecycle import Action, Hook
from handler.lab.messages import Message
from handler.lab.objects import Node, PodOptions
from handler.lab.waiting import eventually

OUR_HOOKS = ("drain", "drain-too")
OUR_TAG = {"team": "chaos"}
OTHER_POOL = {"pool": "other"}
WITH_AGENT = {"agent": "true"}
SETTINGS: dict[str, Any] = {
    "hook_names": OUR_HOOKS,
    "node_selector": "pool!=other",
    "owner_tag": "team=chaos",
    "keep_serving": True,
    "values": {"keepServing": {"enabled": True}, "history": {"enabled": True}},
}
# Longer than the faults can keep a message in the queue, where no daemon could save its hook.
HEARTBEAT_TIMEOUT = 120
_LONGEST_DELAY = 6.0
HUNG_NODE = {"admission": "hangs"}
# Each is called for a namespace of its own.
WEBHOOKS = {
    "slow-evictions": Webhook("evictions", takes=2),
    "hung-evictions": Webhook("evictions", HANGS),
    "refused-evictions": Webhook("evictions", refuses=True),
    "hung-deletes": Webhook("deletes", HANGS),
}


@contextlib.asynccontextmanager
async def behind_webhooks(cluster: Cluster) -> AsyncIterator[None]:
    webhooks = [Webhook("nodes", HANGS, labels=HUNG_NODE)]
    for name, webhook in WEBHOOKS.items():
        await cluster.add_namespace(namespace := f"{cluster.namespace}-{name}")
        webhooks.append(replace(webhook, labels=of_namespace(namespace)))
    async with contextlib.AsyncExitStack() as stack:
        for webhook in webhooks:
            installed = webhook.installed(cluster.api, cluster.control_plane.certificates)
            await stack.enter_async_context(installed)
        yield


def fenced_namespace(cluster: Cluster) -> str:
    return f"{cluster.namespace}-fenced"


class Stage:
    def __init__(self, cluster: Cluster, story: Story, seed: str, patience: float) -> None:
        self.cluster = cluster
        self.story = story
        self.random = random.Random(seed)
        self._patience = patience
        self._nodes: list[Node] = []
        self._objects: list[tuple[str, str, str]] = []

    async def node(self, suffix: str = "", **options: Any) -> Node:
        """With no suffix, the one that the story is about."""
        story = self.story
        instance = "" if suffix else story.instance
        node = await self.cluster.add_node(story.name + suffix, instance_id=instance, **options)
        story.instance = story.instance or node.instance_id
        self._nodes.append(node)
        return node

    async def busy_node(self) -> Node:
        """Ours, with a few pods that take their time, and sometimes an agent."""
        with_agent = self.random.random() < 0.25
        node = await self.node(labels=WITH_AGENT if with_agent else None)
        self.story.terminates = True
        for _ in range(self.random.randint(1, 2)):
            self.story.pods.append(await self.pod(node, shutdown=self.random.uniform(0.5, 4)))
        if with_agent and await self.until(lambda: self.cluster.pods("agent", node=node)):
            self.story.pods += self.cluster.pods("agent", node=node)
        return node

    async def pod(self, on: Node, **options: Unpack[PodOptions]) -> PodLife:
        name = self.owns("Pod", f"{on.name}-{len(self._objects)}", options.get("namespace", ""))
        options["node"] = on
        return await self.cluster.run_pod(name, **options)

    def tenant(self, webhook: str) -> str:
        """The namespace for which one of the `WEBHOOKS` is called."""
        return f"{self.cluster.namespace}-{webhook}"

    def owns(self, kind: str, name: str, namespace: str = "") -> str:
        self._objects.append((kind, name, namespace or self.cluster.namespace))
        return name

    def hold(self, name: str = OUR_HOOKS[0], *, ours: bool = True) -> Message:
        """Auto Scaling holds the instance. Gives the notice, in one of its shapes."""
        autoscaling = self.cluster.autoscaling
        # When a hook lapses with ABANDON, the instance's other hooks are skipped.
        hook: Hook = autoscaling.put_hook(
            name, heartbeat_timeout=HEARTBEAT_TIMEOUT, default_result="CONTINUE"
        )
        action: Action = autoscaling.begin(self.story.instance, hook)
        (self.story.hooks if ours else self.story.foreign_hooks).append(action)
        return self.random.choice([action.event, action.notification])()

    def warning(self, seconds_left: float = messages.WARNING_SECONDS) -> Message:
        warning = messages.spot_warning(self.story.instance, seconds_left=seconds_left)
        self.story.deadline = messages.deadline_of(warning)
        return warning

    async def post(self, *notices: Message) -> None:
        """Each arrives once or more, some of them late, and so in any order."""
        copies = sorted(
            (self.random.choice([0, self.random.uniform(0, _LONGEST_DELAY)]), number)
            for number in range(len(notices))
            for _ in range(self.random.choice([1, 1, 2, 3]))
        )
        began = time.monotonic()
        for delay, number in copies:
            await asyncio.sleep(began + delay - time.monotonic())
            wrap = self.random.random() < 0.2
            await self.cluster.send(messages.via_sns(notices[number]) if wrap else notices[number])

    async def until(self, check: Callable[[], object]) -> bool:
        """False if patience runs out. It is for the checker to say what that means."""
        give_up = time.monotonic() + self._patience
        while not (await found if inspect.isawaitable(found := check()) else found):
            if time.monotonic() > give_up:
                return False
            await asyncio.sleep(1 if inspect.isawaitable(found) else 0.25)
        return True

    async def cordoned(self, node: Node) -> None:
        async def is_cordoned() -> bool:
            return bool((await self.cluster.read_node(node))["spec"].get("unschedulable"))

        with contextlib.suppress(LabError):  # the checker will say that the notice was lost
            await eventually(is_cordoned, timeout=self._patience)

    async def settled(self, node: Node | None = None) -> None:
        """Waits for the pods to end, the hooks to be released and the Node's verdict."""
        story = self.story
        awaited: Sequence[PodLife | Action] = [*(story.pods if node else ()), *story.hooks]
        in_time = await self.until(lambda: all(each.ended for each in awaited))
        give_up = time.monotonic() + (self._patience if in_time else 0)
        while node:
            annotations = (await self.cluster.read_node(node))["metadata"].get("annotations", {})
            record = json.loads(annotations.get(RECORD, "{}"))
            story.bound = self.cluster.pods(node=node)
            if verdict := record.get("verdict"):
                story.outcome, story.verdict_at = verdict["outcome"], read_time(verdict["at"])
                story.history_name = termination_name(story.instance, read_time(record["started"]))
                story.findings = record.get("findings", {}) | record.get("more_findings", {})
            if story.outcome or time.monotonic() > give_up:
                return
            await asyncio.sleep(1)

    async def read_history(self) -> None:
        """Waits until the workloads of a drained node have recovered, and their impact is known."""
        story, cluster = self.story, self.cluster
        if not (story.outcome and cluster.has_chart):
            return

        async def is_known() -> bool:
            if item := await find(cluster.api.kube, cluster.api.path(KIND, story.history_name)):
                story.history = Termination.model_validate(item["status"])
            # A later notice reopens a recommendation's drain, whose impact was final.
            if not (status := story.history) or (story.deadline and status.cause == "rebalance"):
                return False
            return bool(status.impact and (status.verdict_at or 0) > last_stop - LEEWAY)

        last_stop = min(
            max((pod.deleted or 0 for pod in story.pods), default=0), story.verdict_at or 0
        )
        names = [name for kind, name, _ in self._objects if kind in {"Deployment", "StatefulSet"}]
        await self.until(lambda: all(cluster.pods(name)[-1].is_ready for name in names))
        story.expects_history = True
        story.seconds_down = {name: seconds_with_fewer(cluster.pods(name), 1) for name in names}
        await self.until(is_known)

    async def clear(self) -> None:
        self.story.closed = time.time()
        for node in self._nodes:
            self.cluster.cut_power(node)
            await self.cluster.api.delete("Node", node.name)
        left = {
            ("Pod", life.name, life.namespace)
            for node in self._nodes
            for life in self.cluster.pods(node=node)
            if not life.removed
        }
        for kind, name, namespace in [*(o for o in self._objects if o[0] != "Pod"), *left]:
            await self.cluster.api.delete(kind, name, namespace=namespace, grace=0)
