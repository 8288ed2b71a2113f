"""Holds each recorded terminate hook until a verdict covers it, its Node goes or its time is up.

It runs on every replica. The leader makes the calls; when there is none, as when the API server
is down, all do.
"""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

import structlog

from handler.aws.autoscaling import Action, AutoScaling
from handler.aws.ec2 import Ec2
from handler.aws.errors import AwsError
from handler.core.backoff import Backoff
from handler.core.node import Node
from handler.core.notice import LONGEST_HOOK, Notice
from handler.core.policy import Policy
from handler.core.record import Record
from handler.core.record_format import NewerRecordError
from handler.hooks.heartbeats import Heartbeats, Pulse, settled
from handler.kube.client import KubeError
from handler.kube.nodes import NodeGoneError, Nodes
from handler.telemetry.clock import Clock

log = structlog.get_logger()

# Even a hook that comes with no time left is held while its pods are told to stop.
_SHORTEST_HOLD = 10.0
_RECHECK = 1.0


class HookKeeper:
    def __init__(
        self,
        nodes: Nodes,
        heartbeats: Heartbeats,
        autoscaling: AutoScaling,
        ec2: Ec2,
        policy: Policy,
        clock: Clock,
        responsible: Callable[[], bool],
    ) -> None:
        self._nodes = nodes
        self._heartbeats = heartbeats
        self._autoscaling = autoscaling
        self._ec2 = ec2
        self._policy = policy
        self._clock = clock
        self._responsible = responsible
        # By instance and slot.
        self._held: dict[str, dict[str, asyncio.Event]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            with self._nodes.listening(partial(self._changed, tasks)):
                await asyncio.Future()

    def _changed(self, tasks: asyncio.TaskGroup, old: Node | None, new: Node | None) -> None:
        node = new or old
        if node is None:
            return
        for wake in self._held.get(node.instance, {}).values():
            wake.set()
        for hook in node.record.hooks if new and self._nodes.is_ours(node) else ():
            if self._policy.handles_hook(hook.name):
                held = self._held.setdefault(node.instance, {})
                if hook.slot not in held:
                    held[hook.slot] = asyncio.Event()
                    tasks.create_task(self._keep(node.instance, hook), name=f"hook {node.name}")

    async def _keep(self, instance: str, first: Notice) -> None:
        hook: Notice | None = first
        # Counted from here, since the record's own times may be forged.
        limit = self._clock.now() + (self._policy.hook_hold or LONGEST_HOOK)
        while hook:
            try:
                await self._hold(instance, hook, limit)
            except Exception:
                log.exception("holding a hook failed", instance=instance, hook=hook.name)
                await asyncio.sleep(_RECHECK)
            # A newer action may have taken the slot meanwhile.
            hooks = (h for node in self._nodes.of_instance(instance) for h in node.record.hooks)
            hook = next((h for h in hooks if h.slot == first.slot), None)
        del self._held[instance][first.slot]
        if not self._held[instance]:
            del self._held[instance]

    async def _hold(self, instance: str, hook: Notice, limit: float) -> None:
        action, wake = Action(instance, hook.group, hook.name), self._held[instance][hook.slot]
        earliest = self._clock.now() + _SHORTEST_HOLD
        pulse = Pulse(action, hook.issued, limit, wake.set, self._responsible)
        async with self._heartbeats.keeping(pulse):
            while not pulse.gone:
                nodes = self._nodes.of_instance(instance)
                holders = [node for node in nodes if node.record.holds(hook)]
                if nodes and not holders:
                    return
                if pulse.timeouts:
                    limit = min(limit, hook.issued + pulse.timeouts.overall)
                    await self._tighten(holders, hook, hook.issued + pulse.timeouts.overall)
                recorded = [node.record.notices[hook.slot].deadline or 0 for node in holders]
                # One Node's word does not count against another's of the same instance.
                agreed = not any(n.ready and not n.record.holds(hook) for n in nodes)
                pulse.limit = min(limit, max(recorded, default=limit)) if agreed else limit
                done = agreed and all(node.record.covers(hook) for node in holders)
                out_at = max(pulse.limit - 0.5, earliest)
                # With its Node goes the record, so whoever sees that acts at once.
                if not nodes or (self._responsible() and (done or self._clock.now() >= out_at)):
                    result = "completed" if done else "out_of_time"
                    until = hook.issued + (pulse.timeouts.overall if pulse.timeouts else 3000)
                    await self._heartbeats.complete(action, "terminate", result, until)
                    break
                await self._clock.wait(wake, self._next_look(out_at))
            else:
                await self._lost(action, hook)
                return
        await self._write(instance, partial(Record.release, hook=hook))

    def _next_look(self, out_at: float) -> float:
        now = self._clock.now()
        return out_at if now < out_at < now + _RECHECK else now + _RECHECK

    async def _tighten(self, holders: list[Node], hook: Notice, deadline: float) -> None:
        for node in holders:
            if (node.record.notices[hook.slot].deadline or 0) > deadline:
                with contextlib.suppress(KubeError, NodeGoneError, NewerRecordError):
                    await self._nodes.update(
                        node, partial(Record.tighten, notice=hook, deadline=deadline)
                    )

    async def _lost(self, action: Action, hook: Notice) -> None:
        """The action is over without us: the machine is going now, or the notice was stale."""
        settled(action, "terminate", "gone")
        if await self._staying(action.instance):
            await self._write(action.instance, partial(Record.undo, notice=hook))
        else:
            now = self._clock.now()
            await self._write(action.instance, lambda r: r.tighten(hook, now).release(hook))

    async def _staying(self, instance: str) -> bool:
        backoff = Backoff(0.5, 5)
        while True:
            try:
                state = await self._autoscaling.state(instance)
                if state is not None:
                    return not state.startswith(("Terminat", "Warmed"))
                found = await self._ec2.instance(instance)
            except AwsError as error:
                if error.kind == "denied" or not self._nodes.of_instance(instance):
                    return False
                await asyncio.sleep(backoff.failed())
            else:
                return found is not None and found.up

    async def _write(self, instance: str, change: Callable[[Record], Record]) -> None:
        backoff = Backoff()
        for node in self._nodes.of_instance(instance):
            while self._nodes.latest(node):
                try:
                    await self._nodes.update(node, change)
                except (NodeGoneError, NewerRecordError):
                    await asyncio.sleep(_RECHECK)
                except KubeError as error:
                    await asyncio.sleep(backoff.failed(error.retry_after))
                    continue
                break
