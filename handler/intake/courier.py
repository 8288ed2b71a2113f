"""Takes one piece of news to its Node, or settles it without one, however long that takes."""

import asyncio
import contextlib
from dataclasses import dataclass

import structlog

from handler.aws.autoscaling import Action
from handler.aws.errors import AwsError
from handler.core.backoff import Backoff
from handler.core.messages import Going, Launching, News, Running, Withdrawn
from handler.core.notice import LONGEST_HOOK, SUDDEN, Cause
from handler.core.policy import Policy
from handler.core.record_format import NewerRecordError
from handler.hooks.heartbeats import Heartbeats, Pulse, settled
from handler.intake.inbox import Delivery
from handler.intake.ownership import Ownership, Proof
from handler.intake.recorder import Recorder
from handler.intake.staleness import Staleness
from handler.kube.census import Census
from handler.kube.client import KubeError
from handler.kube.nodes import NodeGoneError, Nodes
from handler.settings import Settings
from handler.telemetry import metrics
from handler.telemetry.clock import Clock

log = structlog.get_logger()

# A hook that is not on its Node after this long is heartbeated from here.
_PROMPT = 1.0
_LOOK_AGAIN = 0.25


class _NotYetError(Exception):
    """The Node may be about to appear or to become Ready."""


@dataclass(frozen=True)
class Courier:
    settings: Settings
    policy: Policy
    clock: Clock
    nodes: Nodes
    census: Census
    ownership: Ownership
    staleness: Staleness
    recorder: Recorder
    heartbeats: Heartbeats
    fifo: bool

    async def deliver(self, news: News, delivery: Delivery) -> bool:
        """Returns when the message is no longer needed for it. False if it is someone else's."""
        action = _action_of(news)
        if action is None:
            result = await self._persist(news, delivery, None)
        elif not self.policy.handles_hook(action.hook) or (
            isinstance(news, Launching) and not self.settings.launch_hooks
        ):
            result = "foreign"
        else:
            result = await self._hold_hook(news, action, delivery)
        if action and result == "foreign":
            settled(action, _transition(news), result)
        if isinstance(news, Going | Withdrawn):
            metrics.NOTICES.labels(news.notice.cause, result).inc()
            if result in {"stale", "no_node", "ignored"}:
                cause = news.notice.cause.value
                log.info("notice dropped", instance=news.instance, cause=cause, reason=result)
        return result != "foreign"

    async def _hold_hook(self, news: News, action: Action, delivery: Delivery) -> str:
        if isinstance(news, Launching):
            issued, limit = news.issued, news.issued + self.settings.launch_hold
        else:
            issued, limit = delivery.received, delivery.received + LONGEST_HOOK
            limit = min(limit, issued + (self.policy.hook_hold or LONGEST_HOOK))
        claimed = asyncio.Event()
        pulse = Pulse(action, issued, limit, lambda: None, claimed.is_set)
        async with self.heartbeats.keeping(pulse), asyncio.TaskGroup() as tasks:
            claim = tasks.create_task(self._claim(news.instance, claimed), name="claim a hook")
            result = await self._persist(news, delivery, pulse)
            claim.cancel()
        return result

    async def _claim(self, instance: str, claimed: asyncio.Event) -> None:
        """Starts the heartbeats of a hook that is held up, unless it is likely someone else's."""
        while not claimed.is_set():
            await asyncio.sleep(_PROMPT)
            if nodes := self.nodes.of_instance(instance):
                ours = any(self.nodes.is_ours(node) for node in nodes)
            else:
                proof = Proof.NONE
                with contextlib.suppress(AwsError):
                    proof = await self.ownership.proof(instance)
                # Blind, we take what is on our own queue for ours: a heartbeat decides nothing.
                blind = self.nodes.watch.problem is not None and not self.settings.queue_shared
                ours = proof is Proof.OURS or (proof is Proof.NONE and blind)
            if ours:
                claimed.set()
            else:
                await asyncio.sleep(2 * _PROMPT)

    async def _persist(self, news: News, delivery: Delivery, pulse: Pulse | None) -> str:
        backoff = Backoff()
        while True:
            if pulse and (ending := await self._overtaken(news, pulse)):
                return ending
            try:
                if isinstance(news, Launching):
                    return await self._launch(news, delivery)
                return await self._record(news, delivery)
            except _NotYetError:
                await self._await_node(news, pulse)
            except (KubeError, AwsError, NodeGoneError, NewerRecordError) as error:
                wait = backoff.failed(error.retry_after if isinstance(error, KubeError) else None)
                # At start-up the first list takes a moment.
                starting = not self.nodes.watch.synced.is_set() and backoff.failures < 8
                if backoff.worth_logging and not starting:
                    log.warning("notice held back", instance=news.instance, error=str(error))
                await self._pause(wait)

    async def _pause(self, seconds: float) -> None:
        if self.nodes.watch.synced.is_set():
            await asyncio.sleep(seconds)
        else:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.nodes.watch.synced.wait(), seconds)

    async def _overtaken(self, news: News, pulse: Pulse) -> str | None:
        """Ends the wait of a hook that is over, or whose time is up before it could be recorded."""
        if pulse.gone:
            settled(pulse.action, _transition(news), "gone")
            return "stale"
        if not pulse.beating() or self.clock.now() < pulse.limit:
            return None
        if isinstance(news, Launching):
            # Neither result is safe to choose for a machine that never became Ready.
            settled(pulse.action, "launch", "out_of_time")
        elif any(self.nodes.is_ours(node) for node in self.nodes.of_instance(news.instance)):
            await self.heartbeats.complete(pulse.action, "terminate", "out_of_time", pulse.limit)
        return "stale"

    async def _record(self, news: Going | Withdrawn | Running, delivery: Delivery) -> str:
        if isinstance(news, Running) and self.nodes.watch.synced.is_set():
            # Most of these are for instances that have no Node yet.
            nodes = self.nodes.of_instance(news.instance)
        else:
            nodes = await self.census.nodes_of(news.instance)
        if not nodes and isinstance(news, Going):
            return await self._without_node(news)
        results = []
        for node in filter(self.nodes.is_ours, nodes):
            if isinstance(news, Going) and await self.staleness.of(
                news.notice, node, self.clock.now()
            ):
                results.append("stale")
            else:
                results.append(await self.recorder.record(news, node, delivery.received))
        return "recorded" if "recorded" in results else next(iter(results), "foreign")

    async def _without_node(self, news: Going) -> str:
        notice, action = news.notice, _action_of(news)
        may_join = (
            notice.cause in SUDDEN and self.clock.now() < (notice.deadline or 0) and not self.fifo
        )
        if not (action or may_join or self.settings.queue_shared):
            return "foreign"
        try:
            ours = await self.ownership.proof(news.instance) is Proof.OURS
        except AwsError as error:
            if action and error.kind != "denied":
                raise
            log.warning("cannot tell whose it is", instance=news.instance, error=str(error))
            ours = False
        if not ours:
            return "foreign"
        if may_join:
            raise _NotYetError
        if action:
            # The proof took time, in which the Node may have appeared.
            if self.nodes.of_instance(news.instance):
                raise _NotYetError
            until = notice.issued + LONGEST_HOOK
            await self.heartbeats.complete(action, "terminate", "completed", until)
        return "no_node"

    async def _launch(self, news: Launching, delivery: Delivery) -> str:
        nodes = await self.census.nodes_of(news.instance)
        if nodes and not any(self.nodes.is_ours(node) for node in nodes):
            return "foreign"
        proof = Proof.OURS if nodes else await self.ownership.proof(news.instance)
        if news.into_warm_pool or any(node.ready for node in nodes):
            if proof is not Proof.OURS:
                return "foreign"
            action = Action(news.instance, news.group, news.hook)
            await self.heartbeats.complete(
                action, "launch", "completed", news.issued + LONGEST_HOOK
            )
            return "recorded"
        # Without proof, a Node that appears will be the proof.
        if proof is Proof.THEIRS or (proof is Proof.NONE and self.settings.queue_shared):
            return "foreign"
        if self.clock.now() > news.issued + self.settings.launch_hold and proof is Proof.NONE:
            return "foreign"
        if self.fifo:
            # In flight, it would keep every warning behind it waiting.
            delivery.settle(None)
        raise _NotYetError

    async def _await_node(self, news: News, pulse: Pulse | None) -> None:
        """Waits, by the index alone, for the Node to change or for the news to lose its point."""
        if isinstance(news, Launching):
            until = news.issued + self.settings.launch_hold
        else:
            until = (news.notice.deadline or 0) if isinstance(news, Going) else 0
        while True:
            await asyncio.sleep(_LOOK_AGAIN)
            nodes = self.nodes.of_instance(news.instance)
            there = any(node.ready or not isinstance(news, Launching) for node in nodes)
            if there or self.clock.now() > until or (pulse and pulse.gone):
                return


def _action_of(news: News) -> Action | None:
    if isinstance(news, Launching):
        return Action(news.instance, news.group, news.hook)
    if isinstance(news, Going) and news.notice.cause is Cause.LIFECYCLE_HOOK:
        return Action(news.instance, news.notice.group, news.notice.name)
    return None


def _transition(news: News) -> str:
    return "launch" if isinstance(news, Launching) else "terminate"
