"""Follows the workloads that drains displace, and reports what each termination cost them."""

import asyncio
import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial

from handler.core.demand import demand_of, last_demand, needs_drain
from handler.core.drain import DrainState, Report
from handler.core.eviction import Delays
from handler.core.history import Termination, impact_in_words, termination_name
from handler.core.impact import (
    TerminationImpact,
    first_drain_at,
    may_cost_more,
    new_termination,
    reopening,
)
from handler.core.node import Node
from handler.core.pod import Pod
from handler.core.readiness import Readiness
from handler.core.recovery import LONGEST_RECOVERY
from handler.core.surge import refuses_surge
from handler.core.workload import Workload, workload_of
from handler.features.history import Followed, History
from handler.features.impact_report import ImpactReporter
from handler.kube.client import Json, KubeError
from handler.kube.pods import read_pod
from handler.kube.workloads import pods_in, read_controller
from handler.notify.announcer import Announcer
from handler.runtime.retry import Retry
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Observer, Step

_TICK = 0.5
_BLIND_AFTER = 2.0
# How often a workload that is not whole is read again, and the part of the time that may take.
_READ_EVERY, _DUTY = 2.0, 0.2
# With more workloads than this, one list of their namespace is cheaper.
_FEW = 10
# A node that was marked this long before our term began may have lost pods to another leader.
_INHERITED_AFTER = 2.0
_READERS = 4

_Read = Callable[[], Awaitable[None]]


def install(context: DrainContext, announcer: Announcer | None) -> Iterator[Feature]:
    # A daemon on each node dies before its workloads recover.
    if context.settings.source != "metadata" and not context.policy.drop_in:
        history = History(context)
        follower = Follower(context, history, ImpactReporter(context, announcer))
        step = partial(Displaced, follower=follower)
        yield Feature("history", leader_job=history.write)
        yield Feature("history retention", leader_job=history.prune)
        yield Feature("impact", step, observer=follower, leader_job=follower.lead)


class Displaced(Step):
    def __init__(self, state: DrainState, wake: Callable[[], None], follower: "Follower") -> None:
        super().__init__(state, wake)
        self._follower = follower
        self._followed: Followed | None = None

    def reconcile(self) -> Delays:
        drain = self.state
        if self._followed is None and may_cost_more(drain):
            self._followed = self._follower.follow(drain.node)
        if self._followed:
            self._follower.take_drain(self._followed, drain)
        return Delays()

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            if self._followed:
                self._follower.drain_ended(self._followed)

    def close(self) -> None:
        if self._followed:
            # A drain that has nothing to wait for ends before `run` has begun.
            self._follower.drain_ended(self._followed)
            self.state.impact = self._follower.so_far(self._followed)


class Follower(Observer):
    def __init__(self, context: DrainContext, history: History, reporter: ImpactReporter) -> None:
        self._context, self._clock = context, context.clock
        self._history, self._reporter = history, reporter
        self._followed: dict[str, Followed] = {}
        # The same, by node.
        self._of_node: defaultdict[str, set[Followed]] = defaultdict(set)
        self._readiness: dict[Workload, Readiness] = {}
        self._wake, self._unread = asyncio.Event(), asyncio.Event()
        # When this term began; and until when the pods' watch is known to have missed nothing.
        self._term = self._seen = math.inf
        # By node, the notices that had reopened its drain when this term began.
        self._reopened: dict[str, set[tuple[str, float]]] = {}

    def follow(self, node: Node) -> Followed:
        now, record = self._clock.now(), node.record
        started, term = record.started or now, min(self._term, now)
        if not (followed := self._followed.get(termination_name(node.instance, started))):
            demand = demand_of(node, record, self._context.policy, now) or last_demand(node)
            status = new_termination(node, demand, started)
            began = first_drain_at(node, demand, self._context.policy, started)
            # What an earlier leader has written clears this again.
            status.incomplete = began + _INHERITED_AFTER < term and not record.verdict
            followed = self._add(status, inherited=bool(record.verdict) or started < term)
        followed.impact.reopened_by |= self._reopened.pop(node.name, set())
        return followed

    def _add(self, status: Termination, *, inherited: bool) -> Followed:
        followed = Followed(TerminationImpact(status, self._readiness_of), inherited)
        followed.impact.term = min(self._term, self._clock.now())
        self._followed[status.object_name] = followed
        self._of_node[status.node].add(followed)
        self._wake.set()
        self._unread.set()
        return followed

    def _remove(self, followed: Followed) -> None:
        status = followed.impact.status
        del self._followed[status.object_name]
        self._of_node[status.node].discard(followed)
        if not self._of_node[status.node]:
            del self._of_node[status.node]

    def _readiness_of(self, workload: Workload, completes: bool) -> Readiness:  # noqa: FBT001
        if workload not in self._readiness:
            self._readiness[workload] = Readiness(workload, completes=completes)
            self._unread.set()
        return self._readiness[workload]

    def take_drain(self, followed: Followed, drain: DrainState) -> None:
        followed.drained_at = math.inf
        if followed.impact.take_drain(drain, self._clock.now()):
            self._history.save(followed)

    def drain_ended(self, followed: Followed) -> None:
        followed.drained_at = self._clock.now()

    def so_far(self, followed: Followed) -> str:
        found = followed.impact.so_far(self._clock.now())
        status = followed.impact.status.model_copy(update={"workloads": found, "impact": None})
        followed.announced = impact_in_words(status) if found else ""
        return followed.announced

    def concluded(self, report: Report) -> None:
        if report.node.record.started is not None:
            followed = self.follow(report.node)
            followed.impact.take_report(report)
            followed.news = True
            self._history.save(followed)
            self._wake.set()

    def _pod_changed(self, item: Json, pod: Pod | None, deleted: bool) -> None:  # noqa: FBT001
        # Most changes are those of replacements that are starting, and are not worth decoding.
        if not self._readiness or (item.get("status") or {}).get("phase") == "Pending":
            return
        pod = pod or read_pod(item)
        readiness = self._readiness.get(workload := workload_of(pod))
        if readiness and readiness.see(
            replace(pod, ended=True) if deleted else pod, self._clock.now()
        ):
            for followed in self._of_node.get(pod.node, ()):
                recovery = followed.impact.recoveries.get(workload)
                if recovery and pod.uid in recovery.here:
                    self._history.save(followed)

    def _gap(self) -> None:
        for readiness in self._readiness.values():
            readiness.lose_sight(self._seen)
        self._unread.set()

    async def lead(self) -> None:
        pods = self._context.pods
        self._term = self._seen = self._clock.now()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._take_over(), name="take the history over")
                tasks.create_task(self._keep_reading(), name="read displaced workloads")
                with pods.listeners.including(self._pod_changed), pods.gaps.including(self._gap):
                    while True:
                        await self._clock.wait(self._wake, None)
                        with pods.watch.needed() if self._followed else contextlib.nullcontext():
                            await self._follow_all()
        finally:
            self._followed, self._readiness, self._term = {}, {}, math.inf
            self._of_node.clear()

    async def _take_over(self) -> None:
        """Takes up what an earlier leader was following, or died without recording."""
        nodes = self._context.nodes
        self._reopened = {node.name: found for node in nodes if (found := reopening(node))}
        if (unfinished := await self._history.unfinished()) is None:
            return
        for stored in unfinished:
            if status := stored.status:
                followed = self._followed.get(status.object_name)
                (followed or self._add(status.model_copy(), inherited=True)).take(stored)
        for node in filter(nodes.is_ours, nodes):
            verdict, name = (
                node.record.verdict,
                termination_name(node.instance, node.record.started or 0),
            )
            recent = verdict and self._term - LONGEST_RECOVERY < verdict.at < self._term
            if not (verdict and recent) or name in self._followed:
                continue
            if not await self._history.has(name, verdict.at):
                followed = self.follow(node)
                followed.impact.has_gap = followed.news = True
        async for earlier in self._history.recent():
            self._reporter.recall(earlier)

    async def _follow_all(self) -> None:
        context = self._context
        while self._followed:
            await context.storm.passed(context.evictor)
            began = self._clock.now()
            if context.pods.watch.problem is None:
                self._seen = began
            for followed in list(self._followed.values()):
                if not followed.inherited:
                    self._advance(followed, self._clock.now())
                await asyncio.sleep(0)
            used = {w for each in self._followed.values() for w in each.impact.recoveries}
            self._readiness = {w: each for w, each in self._readiness.items() if w in used}
            await asyncio.sleep((self._clock.now() - began) / _DUTY)
            await self._clock.wait(self._wake, self._clock.now() + _TICK)

    def _advance(self, followed: Followed, now: float) -> None:
        impact, context = followed.impact, self._context
        # The verdict comes a moment after the drain's end, unless another leader gave it.
        if impact.concluded_at is None and now > followed.drained_at + _TICK:
            node = context.nodes.named(impact.status.node)
            same = node and termination_name(node.instance, node.record.started or 0)
            node = node if same == impact.status.object_name else None
            if not (node and needs_drain(node, context.policy, now)):
                impact.conclude_from(node, now)
        # While the watch is broken, a workload that looks down may be whole.
        if now > self._seen + _BLIND_AFTER and now < self._seen + LONGEST_RECOVERY:
            return
        for recovery, cost in impact.advance(now):
            followed.news = True
            self._reporter.workload(impact.status, recovery.readiness, cost)
        found = impact.so_far(now)
        for each in found:
            if each.progress:
                self._reporter.so_far(each)
        short = (
            impact.concluded_at,
            [(each.impact, each.unrecovered, bool(each.progress)) for each in found],
        )
        if short != followed.written or impact.is_over:
            followed.written = short
            self._history.save(followed)
        if impact.is_over:
            self._remove(followed)
            if followed.news:
                self._reporter.termination(impact.report(now), followed.announced)

    async def _keep_reading(self) -> None:
        context, retry = self._context, Retry("cannot follow a workload", 0.25, 2)
        while True:
            await context.storm.passed(context.evictor)
            began, errors = self._clock.now(), []
            for reads in (self._unread_history, self._unread_controllers, self._unlisted_pods):
                errors += await self._read_all(reads())
                self._wake.set()
            if errors:
                took = min(self._clock.now() - began, _READ_EVERY)
                await asyncio.sleep(max(retry.delay(errors[0]), took))
                continue
            retry.succeeded()
            rest = max(_READ_EVERY / 2, (self._clock.now() - began) / _DUTY)
            await context.clock.wait(
                self._unread, self._clock.now() + rest if self._followed else None
            )

    async def _read_all(self, reads: list[_Read]) -> list[KubeError]:
        """Each reader stops at its first error, so that an outage gets few requests."""
        # In a fixed order, a few that always fail would keep the rest from being made.
        turns = iter(random.sample(reads, len(reads)))

        async def read_on() -> KubeError | None:
            for read in turns:
                await self._context.storm.passed(self._context.evictor)
                try:
                    await read()
                except KubeError as error:
                    return error
            return None

        async with asyncio.TaskGroup() as tasks:
            readers = [tasks.create_task(read_on(), name="read") for _ in range(_READERS)]
        return [error for reader in readers if (error := reader.result())]

    def _unread_history(self) -> list[_Read]:
        inherited = (each for each in self._followed.values() if each.inherited)
        return [partial(self._history.inherit, each) for each in inherited]

    def _unread_controllers(self) -> list[_Read]:
        hurt = {
            recovery.readiness
            for followed in self._followed.values()
            for recovery in followed.impact.recoveries.values()
            if recovery.needs_reads
        }
        stale = self._clock.now() - _READ_EVERY
        return [
            partial(self._read_controller, each)
            for each in self._readiness.values()
            if each.read_at == -math.inf or (each in hurt and each.read_at < stale)
        ]

    async def _read_controller(self, readiness: Readiness) -> None:
        kube, asked = self._context.kube, self._clock.now()
        found = await read_controller(kube, readiness.workload, readiness.controller)
        readiness.take_controller(found, asked)

    def _unlisted_pods(self) -> list[_Read]:
        unlisted, reads = defaultdict(list), list[_Read]()
        for each in self._readiness.values() if self._context.pods.watch.synced.is_set() else ():
            if not each.listed and each.read_at > -math.inf:
                unlisted[each.workload.namespace].append(each)
        for namespace, all_of in unlisted.items():
            apart = len(all_of) <= _FEW and all(each.controller.selector for each in all_of)
            for group in [[each] for each in all_of] if apart else [all_of]:
                selector = group[0].controller.selector if apart else ""
                reads.append(partial(self._list, namespace, selector, group))
        return reads

    async def _list(self, namespace: str, selector: str, group: list[Readiness]) -> None:
        known = {each.workload: list(each.spans) for each in group}
        found: dict[Workload, list[Pod]] = {workload: [] for workload in known}
        async for pod in pods_in(self._context.kube, namespace, selector):
            found.get(workload_of(pod), []).append(pod)
        for each in group:
            pods = found[each.workload]
            surges = self._context.settings.surges and not any(map(refuses_surge, pods))
            each.take_list(pods, known[each.workload], self._clock.now(), surges=surges)
