"""Follows one termination's workloads until they are whole, and says what it cost."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from handler.core.capacity import pool_of
from handler.core.demand import Demand, rebalance_action
from handler.core.drain import DrainState, Report
from handler.core.history import (
    MOST_PODS,
    MOST_WORKLOADS,
    Impact,
    PodTimeline,
    StoredNotice,
    Termination,
    WorkloadImpact,
    severity,
)
from handler.core.node import Node
from handler.core.notice import SUDDEN, Cause, Notice
from handler.core.plan import NEVER
from handler.core.pod import Pod
from handler.core.pod_state import PodState
from handler.core.policy import Policy, RebalanceAction
from handler.core.readiness import Readiness
from handler.core.record import Record
from handler.core.recovery import Recovery
from handler.core.verdict import Finding, Findings, Outcome, Reason, in_words
from handler.core.workload import Workload, workload_of

# Gives the one that all terminations share; the flag is for pods that run to completion.
ReadinessOf = Callable[[Workload, bool], Readiness]
_MOST_SPANS = 200
_END_THE_MACHINE = SUDDEN | {Cause.LIFECYCLE_HOOK}


def new_termination(node: Node, demand: Demand, started: float) -> Termination:
    return Termination(
        node=node.name,
        instance=node.instance,
        instance_type=node.instance_type,
        zone=node.zone,
        pool=pool_of(node),
        cause=demand.cause,
        started=started,
    )


def first_drain_at(node: Node, demand: Demand, policy: Policy, started: float) -> float:
    """A recommendation that only taints can mark the node long before."""
    if rebalance_action(node, policy) is RebalanceAction.DRAIN:
        return started
    orders = (n.issued for n in demand.notices if n.cause is not Cause.REBALANCE)
    return max(started, min(orders, default=0))


def _covers_the_end(record: Record, notices: Iterable[Notice]) -> bool:
    """Whether the verdict has counted the pods that go with the machine."""
    return any(n.cause in _END_THE_MACHINE and record.covers(n) for n in notices)


def may_cost_more(drain: DrainState) -> bool:
    """One reclaim brings several notices, and the later ones mostly find nothing to stop."""
    record = drain.node.record
    if record.verdict is None or not all(each.agent for each in drain.remaining):
        return True
    # Pods that are never evicted go with the machine, once a notice says that it goes.
    ending = [n for n in drain.demand.notices if n.cause in _END_THE_MACHINE]
    return bool(ending) and not _covers_the_end(record, ending)


def reopening(node: Node) -> set[tuple[str, float]]:
    """The notices that came after a verdict which may have left pods running."""
    record = node.record
    notices = record.notices.values()
    if not record.verdict or _covers_the_end(record, notices):
        return set()
    return {(notice.cause, notice.issued) for notice in notices if not record.covers(notice)}


def _stopped_before_the_record(pod: Pod, demand: Demand, until: float) -> bool:
    """As happens when a leader drains a Node that it cannot write, and then dies."""
    if pod.killed_at is None or not (pod.evicted or pod.deleted_by_us):
        return False
    issued = min((n.issued for n in demand.notices if n.deadline), default=until)
    return int(issued) <= pod.killed_at - (pod.granted or 0) < int(until)


def _power_goes_at(notices: Iterable[Notice | StoredNotice]) -> float:
    return min((n.deadline for n in notices if n.cause in SUDDEN and n.deadline), default=NEVER)


def _went_with_the_machine(pod: Pod, power_went: float) -> bool:
    if pod.of_daemon_set or pod.pending or pod.finished_by_itself:
        return False
    return pod.killed_at is None and not pod.ready and pod.ready_changed >= power_went


class TerminationImpact:
    def __init__(self, status: Termination, readiness_of: ReadinessOf) -> None:
        self.status, self._readiness_of = status, readiness_of
        self.recoveries: dict[Workload, Recovery] = {}
        self.drain: DrainState | None = None
        # Set once no drain will add to it.
        self.concluded_at: float | None = None
        # The notices with which an earlier leader may have reopened the drain, and those that
        # it wrote of.
        self.reopened_by: set[tuple[str, float]] = set()
        self._stored_notices: set[tuple[str, float]] = set()
        # An earlier leader is known to have acted, and may have written nothing of it.
        self.has_gap = False
        # When this leader's term began.
        self.term = status.started
        self._finished: list[WorkloadImpact] = []
        self._known: set[str] = set()
        self._waited: dict[str, str] = {}
        self._node_deleted = False
        self._last_drained = 0.0

    def take_drain(self, drain: DrainState, now: float) -> bool:
        """True if it has pods that were not known before."""
        if drain is not self.drain:
            # The pods that an earlier drain left running are followed again.
            self._known.clear()
        self.drain, self.concluded_at, self._last_drained = drain, None, now
        node, demand, known = drain.node, drain.demand, len(self._known)
        if _power_goes_at(n for n in demand.notices if node.record.covers(n)) <= now:
            # The API still shows the pods that have been counted as gone with the machine.
            return False
        began = first_drain_at(node, demand, drain.policy, self.status.started)
        # A later notice has reopened a drain that has a verdict.
        noticed = now if node.record.verdict else min(began, now)
        # A notice can be read after its deadline.
        power_goes = _power_goes_at(demand.notices)
        counted = _covers_the_end(node.record, demand.notices)
        power_went = power_goes if power_goes < noticed and not counted else NEVER
        noticed = min(noticed, power_goes)
        unseen_until = min(began, self.term)
        for each in drain.pods.values():
            if each.wait and each.wait.reason not in {Reason.EVICTING, Reason.TERMINATING}:
                self._waited[each.entry.pod.uid] = each.wait.reason
            if (pod := each.entry.pod).uid not in self._known:
                self._meet(pod, noticed, power_went, now)
                self.has_gap |= _stopped_before_the_record(pod, demand, unseen_until)
        for pod, _ in drain.plan.kept:
            if pod.uid not in self._known:
                self._meet(pod, noticed, power_went, now)
        return len(self._known) > known

    def _meet(self, pod: Pod, noticed: float, power_went: float, now: float) -> None:
        self._known.add(pod.uid)
        has_served = False
        if not (pod.of_daemon_set or pod.ended):
            recovery = self._recovery(workload_of(pod), noticed, completes=pod.completes)
            recovery.here.add(pod.uid)
            recovery.in_doubt.discard(pod.uid)
            controller, own = recovery.readiness.controller, pod.owner or pod
            if not controller.uid and own.name == controller.top.name:
                recovery.readiness.controller = replace(controller, uid=own.uid)
            recovery.readiness.see(pod, now)
            has_served = pod.uid in recovery.readiness.spans
        # Nothing tells since when such a pod had served.
        self.has_gap |= _went_with_the_machine(pod, power_went) and not has_served

    def _recovery(self, workload: Workload, noticed: float, *, completes: bool) -> Recovery:
        if workload not in self.recoveries:
            self.recoveries[workload] = Recovery(self._readiness_of(workload, completes), noticed)
        return self.recoveries[workload]

    def take_stored(self, stored: Termination) -> None:
        """Adds what an earlier leader, or an earlier drain, has written."""
        status, noticed = self.status, min(stored.started, _power_goes_at(stored.notices))
        for each in stored.workloads:
            if (progress := each.progress) is None:
                self._finished.append(each)
                continue
            workload = Workload(each.namespace, progress.kind, progress.name)
            recovery = self._recovery(workload, noticed, completes=progress.completes)
            # A later notice can have replaced the one whose deadline ended a span.
            ends = (span.until for span in progress.spans if span.here and span.until)
            recovery.had, recovery.noticed = progress.had, min([noticed, *ends])
            recovery.here |= {span.uid for span in progress.spans if span.here}
            recovery.readiness.take_stored(progress.spans, stored.observed or stored.started)
        self._take_timelines(stored.pods)
        status.pod_count = max(status.pod_count, stored.pod_count)
        status.incomplete = stored.incomplete
        self._stored_notices |= {(notice.cause, notice.issued) for notice in stored.notices}
        if status.outcome is None:
            status.outcome, status.verdict_at = stored.outcome, stored.verdict_at
            status.summary, status.findings = stored.summary, stored.findings
        if not status.notices:
            status.notices = stored.notices
            status.cause, status.deadline = stored.cause, stored.deadline

    def take_report(self, report: Report) -> None:
        if not (self.drain or self.recoveries) and report.fresh.get(Finding.UNWARNED):
            # The drain was over before it showed us the pods.
            self.status.incomplete = True
        self._describe()
        self._take_verdict(report.outcome, report.at, report.findings)
        self.status.summary, self._node_deleted = report.summary[:2000], report.node_deleted
        self.drain = None

    def conclude_from(self, node: Node | None, now: float) -> None:
        """Where no drain of this leader's will give the verdict. `node` is None if it has gone."""
        self._describe()
        if node and (verdict := node.record.verdict) and verdict.at != self.status.verdict_at:
            self._take_verdict(verdict.outcome, verdict.at, node.record.findings)
        self.drain, self.concluded_at = None, self.status.verdict_at or now

    def _take_verdict(self, outcome: Outcome, at: float, findings: Findings) -> None:
        status = self.status
        status.outcome, status.verdict_at, self.concluded_at = outcome, at, at
        status.summary = in_words(outcome, findings)[:2000]
        status.findings = {kind: list(names) for kind, names in findings.items()}

    def _describe(self) -> None:
        if (drain := self.drain) is None:
            return
        status, demand = self.status, drain.demand
        status.cause, status.deadline = demand.cause, demand.deadline
        status.notices = [
            StoredNotice(
                cause=n.cause, issued=n.issued, deadline=n.deadline, name=n.name, detail=n.detail
            )
            for n in demand.notices[:8]
        ] or status.notices
        self._take_timelines([self._timeline(each) for each in drain.pods.values()])

    def _timeline(self, each: PodState) -> PodTimeline:
        pod = each.entry.pod
        cut = each.cut_at and each.told_at and round(each.cut_at - each.told_at)
        return PodTimeline(
            pod=pod.path,
            agent=each.agent,
            grace=pod.grace,
            granted=None if each.told_at is None else pod.granted or int(cut or pod.grace),
            told=each.told_at,
            ended=each.ended_at,
            waited=self._waited.get(pod.uid, ""),
        )

    def _take_timelines(self, timelines: list[PodTimeline]) -> None:
        status, by_pod = self.status, {each.pod: each for each in self.status.pods}
        for each in timelines:
            old = by_pod.get(each.pod, each)
            by_pod[each.pod] = old.model_copy(update=each.model_dump(exclude_defaults=True))
        named = {name for names in status.findings.values() for name in names}
        worst = sorted(by_pod.values(), key=lambda p: (p.pod not in named, -(p.told or 1e12)))
        status.pods, status.pod_count = worst[:MOST_PODS], max(status.pod_count, len(by_pod))

    def _machine_goes_at(self) -> float | None:
        """None if it may live on, or if nothing tells when it goes."""
        status, ends = self.status, [_power_goes_at(self.status.notices)]
        if status.outcome == Outcome.CANCELLED:
            return None
        if verdict_at := status.verdict_at:
            hooks = (n for n in status.notices if n.cause == Cause.LIFECYCLE_HOOK)
            # A drain that finds nothing to do keeps the time of the verdict before it.
            ends += (max(verdict_at, hook.issued, self._last_drained) for hook in hooks)
            ends += [verdict_at] if self._node_deleted else []
        return min((at for at in ends if at < NEVER), default=None)

    def advance(self, now: float) -> list[tuple[Recovery, WorkloadImpact]]:
        """Gives the workloads whose impact has just become final."""
        if self.concluded_at is None:
            return []
        finished, goes_at = [], self._machine_goes_at()
        maintained = any(notice.cause == Cause.MAINTENANCE for notice in self.status.notices)
        may_go = maintained and self.status.outcome != Outcome.CANCELLED
        for workload, recovery in list(self.recoveries.items()):
            # Only the list shows which of its pods an earlier leader told to stop.
            if recovery.readiness.listed:
                recovery.end_with_the_machine(goes_at, may_go=may_go)
            if recovery.is_over(self.concluded_at, now):
                del self.recoveries[workload]
                if recovery.own_spans or recovery.in_doubt:
                    finished.append((recovery, recovery.impact(now)))
        self._finished += (impact for _, impact in finished)
        return finished

    @property
    def is_over(self) -> bool:
        return self.concluded_at is not None and not self.recoveries

    def so_far(self, now: float) -> list[WorkloadImpact]:
        """The worst first."""
        found, spans = list(self._finished), 0
        for recovery in self.recoveries.values():
            found.append(each := recovery.impact(now))
            each.progress = recovery.progress(others=spans < _MOST_SPANS)
            spans += len(each.progress.spans)
        return sorted(found, key=lambda each: (severity(each.impact), -(each.down_seconds or 0)))

    def report(self, now: float) -> Termination:
        self._describe()
        status, found = self.status.model_copy(), self.so_far(now)
        seen = (each.readiness.seen_at for each in self.recoveries.values() if each.is_serving)
        status.workloads, status.observed = found[:MOST_WORKLOADS], min([now, *seen])
        status.incomplete |= any(each.progress for each in found[MOST_WORKLOADS:])
        status.incomplete |= self.has_gap
        status.incomplete |= bool(self.reopened_by) and not self.reopened_by & self._stored_notices
        status.down_seconds = max((w.down_seconds or 0 for w in found), default=0) or None
        status.impact = None
        if self.is_over:
            least = Impact.UNKNOWN if status.incomplete else Impact.NONE
            status.impact = min([least, *(each.impact for each in found)], key=severity)
        return status
