"""How a termination ended, and what went wrong on the way."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

MOST_NAMES = 20
# Stands in a finding for pods whose names are not known.
UNLISTED = "unknown/(the pods could not be listed)"


class Outcome(StrEnum):
    CLEAN = "clean"
    BUDGET_OVERRIDDEN = "budget_overridden"
    GRACE_CUT = "grace_cut"
    AGENT_NOT_STOPPED = "agent_not_stopped"
    PODS_REMAINING = "pods_remaining"
    KUBELET_UNREACHABLE = "kubelet_unreachable"
    CANCELLED = "cancelled"


class Finding(StrEnum):
    """A kind of fact that a verdict names pods, budgets or other things for."""

    BUDGETS = "budgets"  # refused an eviction at some time
    OVERRIDDEN = "overridden"  # deleted although the eviction was refused
    EVICTION_FAILED = "eviction_failed"  # deleted with no word on whether a webhook would refuse
    GRACE_CUT = "grace_cut"  # still running when a shortened grace period ran out
    UNWARNED = "unwarned"  # not told to stop before the deadline
    STILL_RUNNING = "still_running"  # told to stop, but not seen to end
    UNCONFIRMED = "unconfirmed"  # on a node whose kubelet does not answer
    AGENTS_NOT_STOPPED = "agents_not_stopped"
    AGENTS_RETURNED = "agents_returned"
    AGENTS_KEPT = "agents_kept"
    NOT_EVICTED = "not_evicted"  # spared by a recommendation, or by a handler that only cordons
    RETURNED = "returned"  # workloads that came back after their eviction
    SURGED = "surged"  # evicted only once a successor was ready
    NOT_SURGED = "not_surged"  # evicted without the successor that was asked for
    BALANCERS_LEFT = "balancers_left"  # had not let go of the instance in time
    VOLUMES_LEFT = "volumes_left"  # were still attached when time ran out
    NO_CAPACITY = "no_capacity"  # had nowhere to go when the wait for room ended


class Reason(StrEnum):
    """Why a pod has not ended yet."""

    BUDGET = "budget"
    ADMISSION = "admission"
    API_ERROR = "api_error"
    ORDER = "order"
    PAUSED = "paused"
    OTHER_TOOL = "other_tool"
    EVICTING = "evicting"
    TERMINATING = "terminating"
    RETURNED = "returned"
    SURGE = "surge"
    CAPACITY = "capacity"
    ROOM_FOUND = "room_found"
    LAST_REPLICA = "last_replica"
    LOAD_BALANCERS = "load_balancers"
    VOLUMES = "volumes"
    FINISH = "finish"
    HOOK_DELAY = "hook_delay"
    STEP = "step"


_REASONS: dict[str, str] = {
    Reason.BUDGET: "held up by PodDisruptionBudgets",
    Reason.ADMISSION: "refused by admission",
    Reason.API_ERROR: "eviction failing",
    Reason.ORDER: "waiting for earlier pods to stop",
    Reason.PAUSED: "evictions are paused",
    Reason.OTHER_TOOL: "waiting for the autoscaler to evict",
    Reason.EVICTING: "being evicted",
    Reason.TERMINATING: "stopping",
    Reason.RETURNED: "came back, and runs until it has to stop",
    Reason.SURGE: "waiting for a replacement pod",
    Reason.CAPACITY: "waiting for room on another node",
    Reason.ROOM_FOUND: "kept serving until another node had room",
    Reason.LAST_REPLICA: "the last Ready replica",
    Reason.LOAD_BALANCERS: "waiting for load balancers",
    Reason.VOLUMES: "waiting for volumes to detach",
    Reason.FINISH: "running until it has finished",
    Reason.HOOK_DELAY: "waiting out the hook's delay",
}


@dataclass(frozen=True, slots=True)
class Wait:
    # A Reason, or a word of a later release.
    reason: str
    # The budgets, or the API server's own words.
    detail: str = ""

    def __str__(self) -> str:
        words = _REASONS.get(self.reason, f"waiting ({self.reason})")
        return f"{words} ({self.detail})" if self.detail else words


PLAIN = {reason: Wait(reason) for reason in Reason}

Findings = Mapping[Finding, tuple[str, ...]]

# The first that applies is the outcome.
_WORST_FIRST = (
    (Finding.UNCONFIRMED, Outcome.KUBELET_UNREACHABLE),
    (Finding.UNWARNED, Outcome.PODS_REMAINING),
    (Finding.STILL_RUNNING, Outcome.PODS_REMAINING),
    (Finding.AGENTS_NOT_STOPPED, Outcome.AGENT_NOT_STOPPED),
    (Finding.AGENTS_RETURNED, Outcome.AGENT_NOT_STOPPED),
    (Finding.OVERRIDDEN, Outcome.BUDGET_OVERRIDDEN),
    (Finding.GRACE_CUT, Outcome.GRACE_CUT),
)

_WORDS = {
    Finding.UNCONFIRMED: "the kubelet never confirmed the end of",
    Finding.UNWARNED: "no SIGTERM before the deadline:",
    Finding.STILL_RUNNING: "still running:",
    Finding.AGENTS_NOT_STOPPED: "agents not stopped:",
    Finding.AGENTS_RETURNED: "agents that started again, with no fence to stop them:",
    Finding.OVERRIDDEN: "deleted after a refused eviction:",
    Finding.GRACE_CUT: "grace period cut short:",
    Finding.EVICTION_FAILED: "deleted after an eviction that was neither granted nor refused:",
    Finding.BUDGETS: "held up by PodDisruptionBudgets:",
    Finding.RETURNED: "came back after their eviction:",
    Finding.NOT_SURGED: "stopped before a replacement was Ready:",
    Finding.SURGED: "replaced before their eviction:",
    Finding.BALANCERS_LEFT: "load balancers still draining:",
    Finding.VOLUMES_LEFT: "volumes still attached:",
    Finding.NO_CAPACITY: "no room was found for",
    Finding.NOT_EVICTED: "left running:",
    Finding.AGENTS_KEPT: "agents kept:",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    at: float
    # For each slot, the issue time of the notice that was dealt with.
    covers: Mapping[str, float] = field(default_factory=dict)


def outcome_of(findings: Findings) -> Outcome:
    return next((outcome for kind, outcome in _WORST_FIRST if findings.get(kind)), Outcome.CLEAN)


def joined(*parts: Mapping[Finding, Iterable[str]]) -> dict[Finding, tuple[str, ...]]:
    """The union, with at most MOST_NAMES names of each kind."""
    kinds = {kind for part in parts for kind, found in part.items() if found}
    names = {
        kind: {name for part in parts for name in part.get(kind, ())}
        for kind in (Finding if kinds else ())
        if kind in kinds
    }
    return {kind: tuple(sorted(found)[:MOST_NAMES]) for kind, found in names.items()}


def waits_in_words(waits: Mapping[str, Wait]) -> list[str]:
    """One phrase for each reason, with the first of its details and pods."""
    paths: dict[str, list[str]] = {}
    for path, wait in sorted(waits.items()):
        paths.setdefault(wait.reason, []).append(path)
    phrases = []
    for found in paths.values():
        named = [path for path in found if path]
        more = f" and {len(named) - 3} more" if len(named) > 3 else ""
        phrases.append(f"{waits[found[0]]}: {', '.join(named[:3])}{more}".removesuffix(": "))
    return phrases


def in_words(outcome: Outcome, findings: Findings, waits: Mapping[str, Wait] | None = None) -> str:
    parts = [
        f"{words} {', '.join(findings[kind])}"
        + (" and perhaps more" if len(findings[kind]) >= MOST_NAMES else "")
        for kind, words in _WORDS.items()
        if findings.get(kind)
    ]
    return "; ".join([outcome.replace("_", " "), *parts, *waits_in_words(waits or {})])
