"""Runs one node's drain: feeds the state machine, and sends what it decides."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import structlog

from handler.core.demand import Demand
from handler.core.drain import LAST_EFFORT, DrainState, Ending
from handler.core.eviction import Delays, Request, Status, Verb
from handler.core.node import Node
from handler.core.plan import Entry
from handler.core.pod import Budget
from handler.core.record import MOST_NOTICES, Record
from handler.core.record_format import NewerRecordError
from handler.kube.client import KubeError
from handler.kube.nodes import NodeGoneError
from handler.kube.pods import NodePods
from handler.runtime.jobs import guard
from handler.runtime.retry import Retry
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Observer, Step

log = structlog.get_logger()

_REPLAN = 2.0
# A drain whose evictions only await their turn gains little from a new plan.
_REPLAN_PER_DRAIN = 0.015
_WAIT_FOR_BUDGETS = 1.0
_WAIT_TO_CUT = 3.0
_HAND_OVER = 1.0
# For a replica that is about to lose its own power.
_LAST_LOOK = 0.75
# From this long before a pod is to be deleted, we find out how long a delete takes.
_REHEARSE_BEFORE = 180.0


def tell(features: Sequence[Feature], news: Callable[[Observer], None]) -> None:
    for feature in features:
        if feature.observer:
            with guard(feature.name):
                news(feature.observer)


class Drain:
    def __init__(
        self, context: DrainContext, features: Sequence[Feature], node: Node, demand: Demand
    ) -> None:
        self._context, self._features, self._clock = context, features, context.clock
        self.state = DrainState(node, demand, context.policy, context.clock.now())
        self._wake, self._unsaved, self._saved = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._gathering: asyncio.TimerHandle | None = None
        self._steps: dict[str, Step] = {}
        self._requests: dict[str, asyncio.Task[None]] = {}
        self._backlog: list[str] = []
        # The paths of the budgets of the pods whose eviction has failed.
        self._refused_by: set[str] = set()

    async def run(self) -> None:
        try:
            await self._run_stages()
        except asyncio.CancelledError:
            await self._hand_over()
            raise

    async def _run_stages(self) -> None:
        context, state = self._context, self.state
        self._observe_node()
        if not state.ending:
            if state.node.record.verdict is None:
                tell(self._features, lambda observer: observer.started(state.node, state.demand))
            urgency = state.demand.deadline or math.inf
            with context.budgets.listening(self._budget_changed):
                settled_by = context.storm.settled_by(urgency - self._clock.now())
                if context.storm.has_begun:
                    # Before the list, which would slow the cordons of a large storm threefold.
                    await context.storm.settle(settled_by)
                async with context.pods.follow(state.node.name, self._wake_soon, urgency) as pods:
                    if await self._await_pods(pods):
                        await context.storm.settle(settled_by)
                        await self._stop_pods(pods)
        await self._give_verdict()

    async def _await_pods(self, pods: NodePods) -> bool:
        """False if the drain is over before the node's pods are known."""
        clock, state, began = self._clock, self.state, self._clock.now()
        while not pods.listed:
            self._observe_node()
            # Even a deleted Node's verdict has to say what was on it.
            deadline = began if state.ending else state.demand.deadline or math.inf
            give_up = max(deadline, began) + LAST_EFFORT
            if state.ending is Ending.CANCELLED or clock.now() >= give_up:
                return False
            await clock.wait(self._wake, give_up)
        give_up = clock.now() + _WAIT_FOR_BUDGETS
        while not self._context.budgets.listed and clock.now() < give_up:
            await clock.wait(self._wake, give_up)
        state.hosts_us = any(pod.path == self._context.own_pod for pod in pods.by_uid.values())
        return True

    async def _stop_pods(self, pods: NodePods) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._observe(pods)
            beside = [tasks.create_task(self._save(), name="save the drain's notes")]
            for feature in self._features:
                with guard(feature.name, node=self.state.node.name):
                    if feature.step:
                        self._steps[feature.name] = feature.step(self.state, self.wake)
                        beside.append(tasks.create_task(self._run(feature.name), name=feature.name))
            self._context.storm.drains += 1
            try:
                await self._follow_plan(pods, tasks)
            finally:
                self._context.storm.drains -= 1
                self._count_backlog([])
                for task in (*beside, *self._requests.values()):
                    task.cancel()

    async def _follow_plan(self, pods: NodePods, tasks: asyncio.TaskGroup) -> None:
        context, state = self._context, self.state
        while True:
            await context.storm.turn_to_plan(state.demand.deadline or math.inf)
            now = self._observe(pods)
            if state.ending:
                return
            delays = [self._reconcile(name) for name in list(self._steps)]
            decision = state.decide(now, delays, paused=context.paused())
            if decision.done:
                if any(each.told_at is not None for each in state.remaining):
                    # A watch that has stalled would have us name pods that have ended.
                    await pods.list_again(_LAST_LOOK if state.hosts_us else LAST_EFFORT)
                    self._observe(pods)
                # The watch can tell of a pod's end before its eviction has been answered.
                if unanswered := [task for uid, task in self._requests.items() if state.told(uid)]:
                    await asyncio.wait(unanswered, timeout=1)
                return
            if state.unsaved:
                self._saved.clear()
                self._unsaved.set()
            elif not self._unsaved.is_set():
                self._saved.set()
            for request in decision.requests:
                if earlier := self._requests.get(uid := request.entry.pod.uid):
                    earlier.cancel()
                self._requests[uid] = tasks.create_task(self._send(request), name="eviction")
            await self._clock.wait(self._wake, min(decision.wake_at, now + self._replan_after()))

    def _replan_after(self) -> float:
        """The backlog moves the plan without waking it."""
        if not self._backlog:
            return math.inf
        storm = self._context.storm
        queued = all(
            each.request or each.told_at for each in self.state.remaining if not each.agent
        )
        return max(_REPLAN, 10 * storm.pace, storm.drains * _REPLAN_PER_DRAIN if queued else 0)

    async def _send(self, request: Request) -> None:
        state, pod = self.state, request.entry.pod
        if request.entry.needs_fence and pod.critical:
            log.warning(
                "a system-critical agent is fenced: its successor stays Pending until the Node "
                "goes, which fails kOps' validation",
                node=state.node.name,
                pod=pod.path,
            )
        known, deadline = state.pods.get(pod.uid, request), state.demand.deadline or math.inf
        now, save_wait = self._clock.now(), request.save_wait
        if request.entry.grace(now) is not None:
            save_wait = max(save_wait, min(_WAIT_TO_CUT, (deadline - now) / 8))
        if save_wait:
            # Telling the pod outranks the record. Python 3.11's wait_for can lose a cancellation.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(save_wait):
                    await self._saved.wait()
        answer = await self._context.evictor.send(
            request, deadline, lambda: self._noted(known.entry)
        )
        del self._requests[pod.uid]
        if state.answered(request, answer, self._clock.now()):
            refused = answer.status in {Status.REFUSED, Status.DENIED}
            (log.info if answer.status is Status.REFUSED else log.warning)(
                "eviction refused" if refused else "eviction failed",
                node=state.node.name,
                pod=pod.path,
                budgets=[budget.path for budget in answer.budgets],
                error=answer.error,
            )
        if answer.status is Status.ACCEPTED:
            tell(self._features, lambda o: o.signalled(state.node, state.demand, request, answer))
        (self.wake if request.verb is Verb.LAST_TRY else self._wake_soon)()

    def _noted(self, entry: Entry) -> Entry:
        """A cut that the record does not tell of could pass for a clean stop, so none is made."""
        nodes, node = self._context.nodes, self.state.node
        # A record that is only in our memory tells a next leader nothing.
        cuts = {} if nodes.unwritten(node) else (nodes.latest(node) or node).record.notes.cuts
        noted = entry.pod.path in cuts or len(cuts) >= MOST_NOTICES
        uncut = entry.grace(self._clock.now()) is None
        return entry if noted or uncut else replace(entry, stop_by=math.inf)

    async def _save(self) -> None:
        retry = Retry("cannot update the Node", node=self.state.node.name)
        while await self._unsaved.wait():
            self._unsaved.clear()
            # A Node that has gone ends the drain in a moment.
            with contextlib.suppress(NodeGoneError, NewerRecordError):
                await retry.call(partial(self._write, self.state.noted), KubeError)
            if not self._unsaved.is_set():
                self._saved.set()

    async def _give_verdict(self) -> None:
        context, state = self._context, self.state
        for name, step in self._steps.items() if state.ending is not Ending.CANCELLED else ():
            with guard(name, node=state.node.name):
                step.close()
        report = state.conclude(self._clock.now())
        # Observers first: if we crash in between, the next leader tells them again.
        if report.news:
            tell(self._features, lambda observer: observer.concluded(report))
        if state.ending is not Ending.NODE_DELETED:
            # The sweep would stop us before we have completed the hook.
            may_sweep = not (state.hosts_us or context.paused())
            change = partial(state.recorded, report=report, may_sweep=may_sweep)
            retry = Retry("cannot record the verdict", node=state.node.name)
            await retry.call(partial(self._write, change), KubeError)

    async def _hand_over(self) -> None:
        """The outage that kept an override out of the record may also have cost us the Lease."""
        state = self.state
        if state.handed_over(state.node.record) is not state.node.record:
            with contextlib.suppress(KubeError, NodeGoneError, NewerRecordError, TimeoutError):
                async with asyncio.timeout(_HAND_OVER):
                    await self._context.nodes.update(state.node, state.handed_over)

    async def _write(self, change: Callable[[Record], Record]) -> None:
        """A leader that was frozen must not write what it knew over what its successor knows."""
        leading = self._context.leading
        await self._context.nodes.update(self.state.node, lambda r: change(r) if leading() else r)

    def _observe_node(self) -> None:
        self.state.observe_node(self._context.nodes.latest(self.state.node), self._clock.now())

    def _observe(self, pods: NodePods) -> float:
        context, now = self._context, self._clock.now()
        self._observe_node()
        others = (pod for pod in pods.by_uid.values() if pod.path != context.own_pod)
        budgets_of = context.budgets.of if context.budgets.listed else None
        pace, slow, storm = (
            context.evictor.seconds_per_eviction,
            context.evictor.slow,
            context.storm,
        )
        latencies = slow.latencies(storm.waiting)
        self.state.observe(others, budgets_of, now, storm.backlog, pace, latencies)
        untold = [each for each in self.state.remaining if each.told_at is None]
        self._count_backlog([each.entry.pod.namespace for each in untold])
        self._refused_by = {b.path for each in untold if each.failure for b in each.entry.budgets}
        for each in untold:
            entry = each.entry
            stuck = each.failure or (each.request and slow.holds(entry.pod.namespace, Verb.EVICT))
            if stuck and entry.override_at < now + _REHEARSE_BEFORE:
                slow.expect_delete(entry.pod)
        return now

    def _reconcile(self, name: str) -> Delays:
        with guard(name, node=self.state.node.name):
            return self._steps[name].reconcile()
        del self._steps[name]
        return Delays()

    async def _run(self, name: str) -> None:
        with guard(name, node=self.state.node.name):
            return await self._steps[name].run() if name in self._steps else None
        self._steps.pop(name, None)
        return self.wake()

    def _count_backlog(self, namespaces: list[str]) -> None:
        """Takes the namespace of each pod that is yet to be told."""
        if namespaces != self._backlog:
            self._context.storm.recount(self._backlog, namespaces)
            self._backlog = namespaces

    def wake(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        self._wake.set()

    def _wake_soon(self) -> None:
        """For what changes many times a second. The plan's own times are never put off."""
        if not self.state.pods:
            self.wake()
        elif not self._gathering:
            self._gathering = asyncio.get_running_loop().call_later(
                self._context.storm.pace, self.wake
            )

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        if self._gathering:
            return
        if old is None and new is None:
            self._wake_soon()
        elif old and new and old.selector == new.selector:
            if new.path in self._refused_by:
                self._wake_soon()
        elif any(
            budget.selects(each.entry.pod)
            for budget in (old, new)
            if budget and budget.namespace in self._backlog
            for each in self.state.pods.values()
        ):
            self._wake_soon()
