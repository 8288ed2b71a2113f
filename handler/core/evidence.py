"""Turns what a drain has seen of its pods into findings, and into notes for the next leader.

Two rules keep a verdict true. A finding is derived from what is seen of the pod, not from what we
meant to do. And since a pod that has gone leaves no trace, whatever may become a finding is noted
in the record before the request that may cause it: a new leader believes the note unless the pod
disproves it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from handler.core.agents import is_agent
from handler.core.demand import Demand
from handler.core.plan import NEVER, Plan
from handler.core.pod_state import PodState
from handler.core.record import Record
from handler.core.verdict import PLAIN, UNLISTED, Finding, Findings, Reason, Wait, joined

# Anyone who reads the pods and the budgets can tell these, so the record need not.
EVIDENT = {
    *(Reason.BUDGET, Reason.ORDER, Reason.PAUSED, Reason.OTHER_TOOL, Reason.FINISH),
    *(Reason.EVICTING, Reason.TERMINATING),
}
REMOVALS = Finding.OVERRIDDEN, Finding.EVICTION_FAILED
_UNTOLD = Finding.UNWARNED, Finding.AGENTS_NOT_STOPPED
_LEFT = Finding.AGENTS_KEPT, Finding.NOT_EVICTED
# A replica that has just started knows the time only from Date headers, which are this coarse.
_CLOCK_ERROR = 2.0

Found = defaultdict[Finding, set[str]]


class Evidence:
    def __init__(self, pods: Mapping[str, PodState], inherited: Record) -> None:
        """`pods` is the drain's own, and `inherited` the record as this leader found it."""
        self._pods, self._inherited = pods, inherited
        # When this leader first saw the pods.
        self.listed_at = NEVER
        # What no pod's state shows, such as the findings of steps.
        self.noted: Found = defaultdict(set)

    def findings(self, *, final: bool) -> Found:
        """Unless `final`, also what may be about to happen."""
        found = _copied(self.noted)
        for state in self._pods.values():
            path, gone = state.entry.pod.path, state.told_at or state.ended_at
            if state.deleted and (removal := state.removal) and (gone is not None or not final):
                found[removal].add(path)
            if gone is None:
                found[Finding.NOT_SURGED].discard(path)
            if state.cut:
                found[Finding.GRACE_CUT].add(path)
            if state.returned:
                found[Finding.AGENTS_RETURNED if state.agent else Finding.RETURNED].add(path)
            late = state.outlived is not None and (state.told_at or NEVER) > state.outlived
            if late and not (state.agent and state.left):
                found[Finding.AGENTS_NOT_STOPPED if state.agent else Finding.UNWARNED].add(path)
        for path, at in self._inherited.notes.cuts.items():
            if self.may_have_been_killed(at) and path not in self._paths():
                found[Finding.GRACE_CUT].add(path)
        return found

    def removals(self) -> Found:
        """The deletes that have surely happened."""
        found: Found = defaultdict(set)
        for state in self._pods.values():
            if state.told_at is not None and (removal := state.removal):
                found[removal].add(state.entry.pod.path)
        return found

    def inherit(self, state: PodState, deadline: float | None) -> None:
        """Holds a pod that is first seen against an earlier leader's notes of it."""
        pod, noted = state.entry.pod, self._inherited.findings
        if pod.killed_at is None and not pod.ended and (state.cut_at or NEVER) < self.listed_at:
            # The request with that grace period never landed.
            state.cut_at = None
        late = any(pod.path in noted.get(kind, ()) for kind in _UNTOLD)
        # A later delete can move the time of the first forward, but never back.
        deleted = NEVER if pod.killed_at is None else pod.killed_at - (pod.granted or 0)
        if late and pod.ended and not self._inherited.verdict and deleted > (deadline or NEVER):
            state.outlived = deadline

    def may_have_been_killed(self, cut_at: float) -> bool:
        """Of a pod that went while no leader looked. If so, we cannot call its end clean."""
        return cut_at - _CLOCK_ERROR <= self.listed_at < NEVER

    def name_what_runs(self, found: Found, plan: Plan, demand: Demand, *, answers: bool) -> None:
        """`answers` says whether the kubelet does."""
        if self.listed_at == NEVER:
            found[Finding.UNWARNED].add(UNLISTED)
        for state in self._pods.values():
            path = state.entry.pod.path
            if state.ended_at is not None:
                continue
            if state.left and (state.agent or demand.deadline is None):
                found[Finding.AGENTS_KEPT].update(() if state.returned else [path])
                continue
            if state.agent:
                found[Finding.AGENTS_NOT_STOPPED].add(path)
            elif state.told_at is None:
                found[Finding.UNWARNED].add(path)
            elif answers:
                found[Finding.STILL_RUNNING].add(path)
            if not answers:
                found[Finding.UNCONFIRMED].add(path)
        for pod in (pod for pod, _ in plan.kept if not pod.ended):
            found[Finding.AGENTS_KEPT if is_agent(pod) else Finding.NOT_EVICTED].add(pod.path)

    def gone_since(self, record: Record, found: Found) -> set[str]:
        """The pods that the record's verdict left running, and that are now not."""
        if self.listed_at == NEVER:
            return set()
        left = {path for kind in _LEFT for path in record.findings.get(kind, ())}
        return left.difference(*(found.get(kind, ()) for kind in _LEFT))

    def with_earlier(
        self, record: Record, found: Found, *, ready: bool, gone: Iterable[str] | None = None
    ) -> Findings:
        """Adds the record's findings, but for those that this leader can judge for itself.

        `gone` is for a verdict. Until then, what was left running stays named for the next leader.
        """
        if not record.findings:
            return joined(found) if found else {}
        earlier, paths = _copied(record.findings), self._paths()
        for kind in REMOVALS:
            earlier[kind] -= paths
        for kind in _LEFT if gone is not None else ():
            earlier[kind] -= paths.union(gone or ())
        if ready and (unconfirmed := earlier.pop(Finding.UNCONFIRMED, None)):
            earlier[Finding.UNWARNED] -= unconfirmed
            earlier[Finding.AGENTS_NOT_STOPPED] -= unconfirmed
        if self._inherited.verdict is None:
            for kind in _UNTOLD:
                earlier[kind] -= paths
        return joined(earlier, found)

    def cuts(self) -> dict[str, float]:
        """By path, when the shortened grace periods end that are still running."""
        return {
            state.entry.pod.path: state.cut_at
            for state in self._pods.values()
            if state.cut_at is not None and state.ended_at is None and not state.cut
        }

    def waits(self, began_by: float, *, final: bool) -> dict[str, Wait]:
        """By path, the waits that are not evident: those that last, and those that ran out."""
        homeless, waits = self.noted.get(Finding.NO_CAPACITY, ()), {}
        for state in self._pods.values():
            path, wait = state.entry.pod.path, state.held_by
            if state.told_at is None and state.wait and state.wait_since <= began_by:
                wait = state.wait
            if wait and wait.reason not in EVIDENT:
                waits[path] = wait
            elif final and state.found_room and state.told_at is not None and path not in homeless:
                waits[path] = PLAIN[Reason.ROOM_FOUND]
        earlier = self._inherited.findings
        for path, wait in self._inherited.notes.waits.items():
            if any(path in earlier.get(f, ()) for f in (*REMOVALS, Finding.UNWARNED)):
                waits.setdefault(path, wait)
        return waits

    def _paths(self) -> set[str]:
        return {state.entry.pod.path for state in self._pods.values()}


def _copied(findings: Mapping[Finding, Iterable[str]]) -> Found:
    return defaultdict(set, {kind: set(names) for kind, names in findings.items()})
