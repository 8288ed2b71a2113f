"""The plan for one node: who stops in which wave, and by when, counted back from the deadline.

A wave starts as soon as the waves before it have ended. The times here are the latest moments,
which hold whatever the earlier waves do.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from handler.core.agents import is_agent, rule_on
from handler.core.demand import Demand
from handler.core.deployment import is_released
from handler.core.pod import Budget, Pod
from handler.core.policy import Policy

NEVER = math.inf
SUDDEN_GRACE = 60.0
# The most of the time between a notice and its deadline that a grace period takes from a budget.
GRACE_SHARE = 0.5
SUDDEN_AGENT_SHARE = 20.0
# About 2.5 times what an eviction takes of a saturated two-core API server.
SECONDS_PER_EVICTION = 0.01
LARGEST_BACKLOG_MARGIN = 30.0
# With less than this, there is nothing to gain from order or from shortening a grace period.
SHORTEST_WINDOW = 4.0
# A pod that waits for its wave is still left this long for its budget to make room.
BUDGET_HEAD_START = 15.0
_CORDON = "node.kubernetes.io/unschedulable"


class Role(IntEnum):
    WORKLOAD = 0
    CRITICAL = 1
    # Tolerates our marks, so that its successor may land here again.
    RETURNER = 2
    AGENT = 3


class Latency(NamedTuple):
    """Where admission is slow: in how many seconds a namespace's requests will all have landed."""

    evictions: float = 0
    deletes: float = 0
    # How long one delete takes.
    delete: float = 0


@dataclass(frozen=True, slots=True)
class Entry:
    pod: Pod
    role: Role
    wave: tuple[int, ...]
    budgets: tuple[Budget, ...]
    # When its eviction is asked for at the latest.
    latest: float = NEVER
    # From when a refusal is answered with a graceful delete.
    override_at: float = NEVER
    # When it must have ended; its grace period is shortened to fit.
    stop_by: float = NEVER
    # False where another tool evicts it and we only wait.
    ours: bool = True
    # An agent that only the fence keeps from coming back.
    needs_fence: bool = False
    grace_limit: float = NEVER
    # The last moment at which it still gets all the time that it needs to stop.
    wait_until: float = NEVER
    # Its controller can replace it on this node in spite of our marks.
    tolerant: bool = False

    def grace(self, now: float) -> int | None:
        """The shortened grace period for a delete sent now, or None for the pod's own."""
        # Past its time, nothing is gained by cutting it off before the power does.
        room = self.stop_by - now if now < self.stop_by else NEVER
        # Never 0, which would remove the pod without telling it.
        cut = max(1, round(min(room, self.grace_limit, self.pod.grace)))
        return cut if cut < self.pod.grace else None


@dataclass(frozen=True, slots=True)
class Plan:
    entries: tuple[Entry, ...]
    # The pods that stay, each with the reason.
    kept: tuple[tuple[Pod, str], ...]
    began: float
    workloads_end: float = NEVER
    # When the verdict is given, whatever still runs.
    verdict_by: float = NEVER


def make_plan(  # noqa: PLR0913 - all that moves a pod's times
    demand: Demand,
    pods: Iterable[Pod],
    budgets_of: Callable[[Pod], Sequence[Budget]],
    policy: Policy,
    began: float,
    backlog: int = 0,
    *,
    since: float | None = None,
    seconds_per_eviction: float = 0,
    latencies: Mapping[str, Latency] | None = None,
    cuts: bool = True,
) -> Plan:
    """`began` is when this deadline became known; `backlog` counts all nodes' waiting pods.

    `since` is when an earlier leader learned of it, so that a change of leader moves no override.
    Without `cuts`, the deadline shortens no grace period.
    Pass the agents that have ended too, or the later tiers' times will move.
    """
    cast: list[tuple[Pod, Role, tuple[int, ...]]] = []
    kept = []
    for pod in (pod for pod in pods if not (pod.mirror or pod.placeholder)):
        if policy.cordon_only:
            kept.append((pod, "settings.cordonOnly is true"))
        elif not is_agent(pod):
            role = _role(pod, demand)
            if not demand.stops_agents and (reason := _spared(pod, demand, policy)):
                kept.append((pod, reason))
            # Another tool's drain leaves such a pod running to the end.
            elif demand.evicts or role is not Role.RETURNER:
                cast.append((pod, role, (int(role),)))
        elif not demand.stops_agents:
            kept.append((pod, "a recommendation stops no agent"))
        elif (ruling := rule_on(pod, policy, demand.cause)).tier is None:
            kept.append((pod, ruling.reason))
        else:
            cast.append((pod, Role.AGENT, (int(Role.AGENT), *ruling.tier)))
    tiers: dict[tuple[int, ...], float] = {}
    for pod, role, wave in sorted(cast, key=lambda part: part[2]):
        if role is Role.AGENT:
            tiers[wave] = max(tiers.get(wave, 1), pod.shutdown_time)
    times = _Times(demand, tiers, policy, began, backlog, began if since is None else since)
    times.cuts = cuts
    lead = backlog * max(seconds_per_eviction, SECONDS_PER_EVICTION)
    entries = [times.entry(*part, tuple(budgets_of(part[0])), lead) for part in cast]
    entries = _earlier(entries, latencies) if latencies else entries
    entries.sort(key=lambda entry: (entry.wave, entry.latest, entry.pod.path))
    return Plan(tuple(entries), tuple(kept), began, times.workloads_end, times.verdict_by)


def _earlier(entries: list[Entry], latencies: Mapping[str, Latency]) -> list[Entry]:
    """So that each request lands when it would have with prompt admission."""

    def moved(entry: Entry, latency: Latency) -> Entry:
        lead = max(latency.evictions, latency.deletes)
        return replace(
            entry,
            latest=entry.latest - lead,
            wait_until=entry.wait_until - lead,
            override_at=entry.override_at - latency.deletes,
            stop_by=entry.stop_by - latency.delete,
        )

    return [moved(e, slow) if (slow := latencies.get(e.pod.namespace)) else e for e in entries]


def _spared(pod: Pod, demand: Demand, policy: Policy) -> str:
    """Why a recommendation leaves this pod running, if it does."""
    if not demand.advisory or policy.drop_in or is_released(pod):
        return ""
    if pod.do_not_disrupt:
        return f"it is marked {pod.do_not_disrupt}"
    return "" if pod.owner else "nothing would replace it"


def _role(pod: Pod, demand: Demand) -> Role:
    if _tolerant(pod, demand):
        return Role.RETURNER
    return Role.CRITICAL if pod.critical else Role.WORKLOAD


def _tolerant(pod: Pod, demand: Demand) -> bool:
    if not (pod.owner and pod.tolerations and pod.tolerates(value=demand.cause)):
        return False
    return pod.of_daemon_set or not demand.cordons or pod.tolerates(_CORDON)


class _Times:
    """Shares out the time between `began` and the deadline."""

    def __init__(
        self,
        demand: Demand,
        tiers: dict[tuple[int, ...], float],
        policy: Policy,
        began: float,
        backlog: int,
        since: float,
    ) -> None:
        self._demand, self._policy = demand, policy
        self._window = NEVER if demand.deadline is None else demand.deadline - since
        self._grace_limit = NEVER if policy.grace_limit is None else policy.grace_limit
        self._slots = dict.fromkeys(tiers, (NEVER, NEVER))
        self.workloads_end = self.verdict_by = NEVER
        self.cuts, self._out_of_time, self._for_backlog = True, False, 0.0
        if demand.deadline is None:
            return
        window = demand.deadline - began
        if window < SHORTEST_WINDOW:
            self._out_of_time = True
            self.workloads_end, self.verdict_by = -NEVER, demand.deadline
            return
        # A late notice scales the margin and the agents' share down with the rest.
        for_backlog = min(backlog * SECONDS_PER_EVICTION, LARGEST_BACKLOG_MARGIN)
        margin = min(policy.margin + for_backlog, window / 4)
        self._for_backlog = max(margin - policy.margin, 0)
        wanted = sum(tiers.values())
        share = min(wanted, (window - margin) / 3, SUDDEN_AGENT_SHARE if demand.sudden else NEVER)
        self.verdict_by = demand.deadline - min(2, max(margin / 2, 1))
        self.workloads_end = start = min(demand.deadline - margin, self.verdict_by - 0.5) - share
        for wave, seconds in _fair_shares(tiers, share).items():
            self._slots[wave] = (start, start + seconds)
            start += seconds

    def entry(
        self, pod: Pod, role: Role, wave: tuple[int, ...], budgets: tuple[Budget, ...], lead: float
    ) -> Entry:
        """`lead` is what the backlog's evictions need."""
        if self._out_of_time:
            last_moment = latest = wait_until = stop_by = -NEVER
        elif role is Role.AGENT:
            last_moment, stop_by = self._slots[wave]
            latest = wait_until = last_moment
        else:
            stop_by = self.workloads_end
            longest = SUDDEN_GRACE if self._demand.sudden else NEVER
            needs = min(pod.shutdown_time, self._grace_limit)
            counted = min(needs, longest)
            # Staggered, so that the first evictions show their rate while the rest can still move.
            lead *= 1 + zlib.crc32(pod.uid.encode()) / 2**32
            wait_until = stop_by + self._for_backlog - needs - 1 - lead
            wait_until -= BUDGET_HEAD_START if any(b.expected > 1 for b in budgets) else 0
            # However long a grace period is, its budget gets a share of the time.
            share = min(counted, self._window * GRACE_SHARE)
            last_moment = stop_by - max(share, 1)
            fits = self._demand.sudden or counted < self._window
            latest = stop_by - max(counted if fits else share, 1)
            latest -= BUDGET_HEAD_START if budgets else 0
            # The backlog's margin is for telling pods. One that has waited keeps its time to stop.
            stop_by += self._for_backlog if self._policy.keep_serving else 0
        return Entry(
            pod,
            role,
            wave,
            budgets,
            latest=latest,
            override_at=NEVER if pod.protects_budget else last_moment,
            stop_by=stop_by if self.cuts else NEVER,
            ours=role is Role.AGENT
            or (self._demand.evicts and not _spared(pod, self._demand, self._policy)),
            needs_fence=pod.of_daemon_set and pod.tolerates(value=self._demand.cause),
            wait_until=wait_until,
            tolerant=_tolerant(pod, self._demand),
            grace_limit=NEVER if role is Role.AGENT else self._grace_limit,
        )


def _fair_shares(wants: dict[tuple[int, ...], float], total: float) -> dict[tuple[int, ...], float]:
    """Each tier gets what it wants or an equal part of the rest, so none can starve another."""
    shares = dict(wants)
    for done, wave in enumerate(sorted(wants, key=wants.__getitem__)):
        shares[wave] = min(wants[wave], total / (len(wants) - done))
        total -= shares[wave]
    return shares
