"""Keeps pods running until they have somewhere to go: by an estimate, or by a bound placeholder."""

import asyncio
import math
from collections.abc import Callable, Iterator
from functools import partial

import structlog

from handler.core.capacity import Fit
from handler.core.drain import DrainState
from handler.core.eviction import Delays
from handler.core.placeholder import can_stand_in, karpenter_replaces, may_go
from handler.core.pod import Pod
from handler.core.pod_state import PodState
from handler.core.verdict import Finding, Reason
from handler.features.placeholders import Placeholders, Requester, Wanted
from handler.kube.capacity import survey_room
from handler.kube.client import KubeError
from handler.runtime.clock import monotonic
from handler.runtime.jobs import guard
from handler.telemetry import metrics
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Step

log = structlog.get_logger()

# How often an estimate is made again, and the part of the time that this may take up.
_AGAIN_AFTER, _DUTY = 2.0, 0.1
# After this long, a placeholder gives the answer sooner than a look at more nodes would.
_LONGEST_SURVEY = 2.0
# Each place that is found saves a placeholder, and so earns the survey the time that one takes.
_PER_PLACEHOLDER = 0.05
# Until a ReplicaSet's replacement shows among the Pending pods.
_REPLACED_WITHIN = 1.0
_REFUSED = "placeholders are refused, so pods do not wait for a new node"


def install(context: DrainContext) -> Iterator[Feature]:
    if not context.settings.waits_for_room:
        return
    placeholders = Placeholders(context) if context.settings.uses_placeholders else None
    if placeholders:
        yield Feature("placeholders", leader_job=placeholders.lead)
    estimates = Estimates(context)
    hold = partial(CapacityHold, context=context, estimates=estimates, placeholders=placeholders)
    yield Feature("capacity", step=hold, leader_job=estimates.lead)


class Estimates:
    """One estimate for all drains, so that no room is counted twice."""

    def __init__(self, context: DrainContext) -> None:
        self._context = context
        self.holds: list[CapacityHold] = []
        self.wanted = asyncio.Event()
        metrics.AWAITING_ROOM.set_function(lambda: sum(len(hold.held) for hold in self.holds))

    async def lead(self) -> None:
        clock, again = self._context.clock, math.inf
        while True:
            await clock.wait(self.wanted, again)
            began = clock.now()
            asking = {hold: pods for hold in self.holds if (pods := hold.to_estimate())}
            if asking:
                rooms = await self._estimate(asking)
                for hold, pods in asking.items():
                    hold.estimated({pod.uid: rooms.get(pod.uid, Fit.NONE) for pod in pods})
            pause = max(_AGAIN_AFTER, (clock.now() - began) / _DUTY)
            again = clock.now() + pause if self.holds else math.inf

    async def _estimate(self, asking: "dict[CapacityHold, list[Pod]]") -> dict[str, Fit]:
        context, until = self._context, monotonic() + _LONGEST_SURVEY
        pods = [pod for own in asking.values() for pod in own]
        uids = {pod.uid for pod in pods}
        ahead = [pod for hold in self.holds for pod in hold.displaced() if pod.uid not in uids]
        thorough = not all(hold.has_placeholders(own) for hold, own in asking.items())

        def enough(places: int) -> bool:
            late = monotonic() > until + places * _PER_PLACEHOLDER
            return late and (self.wanted.is_set() or not thorough)

        # A pod is held until it has an answer, so there must be one.
        with guard("capacity"):
            try:
                return await survey_room(context.kube, context.nodes, pods, ahead, enough)
            except KubeError as error:
                log.warning("cannot count the free room", error=str(error))
        return {}


class CapacityHold(Step):
    def __init__(
        self,
        state: DrainState,
        wake: Callable[[], None],
        context: DrainContext,
        estimates: Estimates,
        placeholders: Placeholders | None,
    ) -> None:
        super().__init__(state, wake)
        self._context, self._estimates, self._placeholders = context, estimates, placeholders
        self._requester = Requester(self._wanted, wake)
        self._waiting: dict[str, PodState] = {}
        self._rooms: dict[str, Fit] = {}
        # The pods that were found to have no room, and have been given none since.
        self._homeless: set[str] = set()
        self._warned = False
        self.held: frozenset[str] = frozenset()

    def reconcile(self) -> Delays:
        drain, before = self.state, self._waiting
        waiting = drain.awaiting(Reason.CAPACITY, self._context.clock.now())
        self._waiting = {each.entry.pod.uid: each for each in waiting}
        if self._waiting.keys() - before.keys():
            self._estimates.wanted.set()
        self.held = frozenset(uid for uid, each in self._waiting.items() if self._holds(each))
        for uid in [uid for uid in self._homeless if drain.told(uid)]:
            drain.note(Finding.NO_CAPACITY, [drain.pods[uid].entry.pod.path])
            self._homeless.discard(uid)
        if self._requester.refused and not self._warned:
            self._warned, why = True, next(iter(self._requester.refused.values()))
            log.warning(_REFUSED, node=drain.node.name, error=why, fix="run spot-handler doctor")
            metrics.PLACEHOLDER_REFUSALS.inc()
        if self._placeholders and self._rooms:
            self._placeholders.wake.set()
        return Delays(self.held, reason=Reason.CAPACITY)

    def _holds(self, each: PodState) -> bool:
        pod, drain = each.entry.pod, self.state
        bound = self._placeholders and self._placeholders.is_bound(pod.uid)
        room = Fit.PLAIN if bound else self._rooms.get(pod.uid)
        if room is None:
            return True
        if may_go(room, drain, placeholder=self.has_placeholders([pod])):
            if room is not Fit.NONE:
                self._homeless.discard(pod.uid)
            return False
        if pod.uid not in self._homeless and drain.asks_for_room(each):
            self._homeless.add(pod.uid)
            log.info("waiting for room", node=drain.node.name, pod=pod.path)
        return True

    def has_placeholders(self, pods: list[Pod]) -> bool:
        """Whether each of them has one, or can get one."""
        return (
            self._placeholders is not None
            and not karpenter_replaces(self.state.node)
            and all(can_stand_in(pod) and pod.uid not in self._requester.refused for pod in pods)
        )

    def to_estimate(self) -> list[Pod]:
        """Once a pod has a placeholder, the scheduler knows best."""
        placeholders, pods = self._placeholders, (s.entry.pod for s in self._waiting.values())
        return [
            pod
            for pod in pods
            if not (placeholders and pod.uid in self._rooms and placeholders.exists(pod.uid))
        ]

    def estimated(self, rooms: dict[str, Fit]) -> None:
        if not rooms.items() <= self._rooms.items():
            self._rooms |= rooms
            self.wake()

    def displaced(self) -> Iterator[Pod]:
        """The pods whose replacement does not exist yet."""
        now = self._context.clock.now()
        for each in self.state.remaining:
            pod, told_at = each.entry.pod, each.told_at or now
            to_come = now < told_at + _REPLACED_WITHIN or not _replaced_at_once(pod)
            if pod.owner and not each.agent and to_come:
                yield pod

    def _wanted(self) -> Wanted:
        drain, placeholders = self.state, self._placeholders
        asking = {
            uid: each.entry.pod
            for uid, each in self._waiting.items()
            if each.told_at is None and placeholders and self.has_placeholders([each.entry.pod])
            if placeholders.exists(uid)
            or (self._rooms.get(uid, Fit.PLAIN) is not Fit.PLAIN and drain.asks_for_room(each))
        }
        stopping = (
            each.entry.pod.uid
            for each in drain.remaining
            if each.told_at is None or not _replaced_at_once(each.entry.pod)
            if each.asked or each.told_at is not None
        )
        return Wanted(drain.node, drain.demand.deadline or math.inf, asking, frozenset(stopping))

    async def run(self) -> None:
        requesters, name = (
            self._placeholders.requesters if self._placeholders else {},
            self.state.node.name,
        )
        self._estimates.holds.append(self)
        self._estimates.wanted.set()
        requesters[name] = self._requester
        try:
            await asyncio.Future()
        finally:
            self._estimates.holds.remove(self)
            if requesters.get(name) is self._requester:
                del requesters[name]

    def close(self) -> None:
        self.reconcile()


def _replaced_at_once(pod: Pod) -> bool:
    """A ReplicaSet replaces a pod that is stopping. Other controllers may wait for its end."""
    return pod.owner is not None and pod.owner.kind == "ReplicaSet"
