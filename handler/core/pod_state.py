"""One pod's part of a drain: what has been asked and seen of it, and when to ask again."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from handler.core.eviction import Answer, Request, Status, Verb
from handler.core.plan import NEVER, Entry, Role
from handler.core.pod import Budget, Pod, refusing
from handler.core.verdict import PLAIN, Finding, Reason, Wait

# A pod that outlives its grace period by this much is stuck, and holds nothing up any more.
STUCK_AFTER = 60.0
# How long a DaemonSet's budget, which no other drainer consults, can hold a drain.
AGENT_BUDGET_WAIT = 300.0
# A shorter wait is not worth a write to the Node.
NOTE_WAIT_AFTER = 2.0
# A refused eviction is retried when its budget changes. This is for whatever else may change.
_RETRY_REFUSED, _RETRY_OTHERS = 15.0, 5.0
# A pod whose eviction has failed for this long may be waiting for a pod of a later wave.
_BLOCKS_LATER_WAVES = 10.0
_REFUSALS = {Status.REFUSED: Reason.BUDGET, Status.DENIED: Reason.ADMISSION}


@dataclass(frozen=True, slots=True)
class FailedEviction:
    since: float
    retry_at: float
    # How things stood when it was refused: a change may be worth a new try.
    state: object
    refused: bool
    overriding: bool
    attempts: int = 1
    verb: Verb = Verb.EVICT
    wait: Wait = PLAIN[Reason.BUDGET]


@dataclass(slots=True)
class PodState:
    entry: Entry
    request: Request | None = None
    failure: FailedEviction | None = None
    # A request of ours may have reached it.
    asked: bool = False
    in_doubt: bool = False
    # A delete that no eviction granted may have reached it; a budget or a webhook was against that.
    deleted: bool = False
    overridden: bool = False
    # The pod as it was at such a delete, until its budgets are known.
    unjudged: Pod | None = None
    # The last eviction that got an answer was refused by admission, or by a budget not known to us.
    denied: bool = False
    # A delete was sent for it, override or not.
    delete_sent: bool = False
    # The eviction API let it go, whatever was sent after that.
    evicted: bool = False
    told_at: float | None = None
    ended_at: float | None = None
    # The deadline that it was seen to outlive.
    outlived: float | None = None
    # When a shortened grace period ends, or would; and whether the pod still ran then.
    cut_at: float | None = None
    cut: bool = False
    # It replaces a pod that we stopped.
    returned: bool = False
    # It is left running, and holds nothing up.
    left: bool = False
    # Its controller can put another pod here when it has gone.
    may_return: bool = False
    wait: Wait | None = None
    wait_since: float = 0
    # The wait that only its latest moment ended.
    held_by: Wait | None = None
    # It had nowhere to go at first; the finding says if that lasted.
    found_room: bool = False
    # Its workload is known to serve from a node that stays.
    serves_elsewhere: bool = False

    @property
    def agent(self) -> bool:
        return self.entry.role is Role.AGENT

    @property
    def wave(self) -> tuple[int, ...]:
        return (int(Role.RETURNER),) if self.returned else self.entry.wave

    @property
    def stuck_at(self) -> float:
        killed_at = self.entry.pod.killed_at
        return NEVER if killed_at is None else killed_at + STUCK_AFTER

    @property
    def blocks_until(self) -> float:
        return self.failure.since + _BLOCKS_LATER_WAVES if self.failure else NEVER

    @property
    def budget_ends(self) -> float:
        """When a refusal to evict a DaemonSet's pod stops counting."""
        entry, failure = self.entry, self.failure
        if not (failure and entry.pod.of_daemon_set):
            return NEVER
        hopeless = len(entry.budgets) > 1 or any(budget.sync_failed for budget in entry.budgets)
        return failure.since + (0 if hopeless else AGENT_BUDGET_WAIT)

    @property
    def removal(self) -> Finding | None:
        """How a delete of ours is to be named. One that cannot be judged is not called harmless."""
        if self.evicted or not self.deleted:
            return None
        return Finding.OVERRIDDEN if self.overridden or self.unjudged else Finding.EVICTION_FAILED

    def judge(self, pod: Pod, budgets: Sequence[Budget] | None) -> None:
        """Takes in a delete of the pod that no eviction granted. `budgets` is None if not known."""
        refused = self.denied or bool(self.failure and self.failure.refused)
        guarded = budgets and (len(budgets) > 1 or not budgets[0].exempts(pod))
        self.deleted = True
        self.overridden |= refused or bool(guarded and not pod.pending)
        self.unjudged = pod if budgets is None and not (self.overridden or pod.pending) else None

    def set_wait(self, wait: Wait, now: float) -> None:
        if self.wait is None or wait.reason != self.wait.reason:
            lasted = now >= self.wait_since + NOTE_WAIT_AFTER
            if self.wait and self.wait.reason == Reason.CAPACITY and lasted:
                self.found_room = True
            self.wait_since = now
        self.wait = wait

    def next_verb(self, now: float, *, override: bool) -> Verb | None:
        pod, budgets, failure = self.entry.pod, self.entry.budgets, self.failure
        verb = Verb.LAST_TRY if override else Verb.EVICT
        if self.request:
            return verb if override and self.request.verb is Verb.EVICT else None
        if failure is None or (override and not failure.overriding):
            return verb
        if override and failure.verb is Verb.LAST_TRY:
            return Verb.DELETE
        changed = failure.refused and failure.state != state_of(pod, budgets)
        if changed and (
            not refusing(pod, budgets) or any(b.has_charged(pod, now) for b in budgets)
        ):
            return verb
        return verb if now >= failure.retry_at else None

    def failed(self, request: Request, answer: Answer, now: float) -> bool:
        """True if it now waits for another reason than before."""
        last, pod = self.failure, self.entry.pod
        if answer.status in _REFUSALS:
            self.denied = answer.status is Status.DENIED or not answer.budgets
        attempts, overriding = last.attempts + 1 if last else 1, request.verb is not Verb.EVICT
        pause = min(0.25 * 2 ** min(attempts, 8), 1 if overriding else _RETRY_OTHERS)
        if request.verb is Verb.DELETE and answer.status is Status.UNANSWERED:
            # An eviction in the same second would pass for having come first.
            pause = 2
        reason, detail = _REFUSALS.get(answer.status, Reason.API_ERROR), answer.error
        if answer.status is Status.REFUSED and answer.budgets:
            pause, detail = _RETRY_REFUSED, ", ".join(budget.path for budget in answer.budgets)
        self.failure = FailedEviction(
            since=last.since if last else now,
            retry_at=now + pause * _jitter(pod, attempts),
            state=state_of(pod, answer.budgets),
            refused=answer.status in _REFUSALS,
            overriding=overriding,
            attempts=attempts,
            verb=request.verb,
            wait=Wait(reason, detail[:200]),
        )
        return answer.status is not Status.GONE and not (last and last.wait.reason == reason)


def state_of(pod: Pod, budgets: tuple[Budget, ...]) -> object:
    return pod.ready, tuple(budget.version for budget in budgets)


def _jitter(pod: Pod, attempts: int) -> float:
    return 1 - 0.3 * zlib.crc32(f"{attempts}{pod.uid}".encode()) / 2**32
