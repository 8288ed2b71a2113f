"""`handler.core.progress` of release 0.1.0, on top of the state machine that replaced it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from handler.core.demand import Demand
from handler.core.drain import DrainState
from handler.core.eviction import Delays, Request, Verb
from handler.core.node import Node
from handler.core.plan import Entry, Plan
from handler.core.pod_state import FailedEviction
from handler.core.policy import Policy
from handler.core.record import Record
from handler.core.verdict import Finding


class Holds(Delays):
    def __or__(self, other: Delays) -> "Holds":
        return Holds(self.pods | other.pods, self.agents or other.agents)


@dataclass(frozen=True, slots=True)
class Moves:
    evictions: tuple[tuple[Entry, bool], ...]
    step: str
    done: bool
    wake_at: float


@dataclass
class Progress(DrainState):
    """Its caller sends the evictions, and tells of them through the fields."""

    policy: Policy
    started: float
    repeats: bool = False
    signalled: dict[str, float] = field(default_factory=dict)
    in_flight: dict[str, bool] = field(default_factory=dict)
    setbacks: dict[str, FailedEviction] = field(default_factory=dict)
    findings: defaultdict[Finding, set[str]] = field(default_factory=lambda: defaultdict(set))
    stopped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    spared: set[str] = field(default_factory=set)

    def signal(self, entry: Entry, at: float, deadline: float | None) -> None:
        self.setbacks.pop(entry.pod.uid, None)
        self.signalled.setdefault(entry.pod.uid, at)
        if deadline is not None and at > deadline and not entry.pod.of_daemon_set:
            self.findings[Finding.UNWARNED].add(entry.pod.path)

    def review(self, plan: Plan, demand: Demand, *, node_ready: bool, now: float) -> None:
        if not hasattr(self, "node"):
            record = Record("", started=self.started)
            node = Node("", "", 0, 0, "", {}, (), False, True, "", "", record)  # noqa: FBT003
            super().__init__(node, demand, self.policy, now)
        self.node, self.demand = replace(self.node, ready=node_ready), demand
        for entry in (entry for entry in plan.entries if entry.pod.uid not in self.pods):
            self._meet(entry)
        for uid, pod in self.pods.items():
            verb = Verb.LAST_TRY if self.in_flight.get(uid) else Verb.EVICT
            pod.request = Request(pod.entry, verb) if uid in self.in_flight else None
            pod.asked, pod.failure = pod.asked or uid in self.in_flight, self.setbacks.get(uid)
            pod.told_at = self.signalled.get(uid)
        self._take(plan, now)
        self.signalled |= {u: p.told_at for u, p in self.pods.items() if p.told_at is not None}
        report = self.conclude(now)
        self.stopped |= {"workloads": list(report.workloads), "agents": list(report.agents)}
        for kind, names in self._evidence.findings(final=True).items():
            self.findings[kind] |= names

    def live(self, plan: Plan) -> list[Entry]:
        left = {uid for uid, pod in getattr(self, "pods", {}).items() if pod.left}
        return [e for e in plan.entries if not e.pod.ended and e.pod.uid not in left]

    def moves(
        self, plan: Plan, demand: Demand, holds: Holds, now: float, *, paused: bool = False
    ) -> Moves:
        self.review(plan, demand, node_ready=not hasattr(self, "node") or self.node.ready, now=now)
        made = self.decide(now, [holds], paused=paused)
        evictions = tuple((each.entry, each.verb is not Verb.EVICT) for each in made.requests)
        return Moves(evictions, made.step, made.done, made.wake_at)

    def close(self, plan: Plan, *, kubelet_answers: bool) -> None:
        self.plan = plan
        self._evidence.name_what_runs(self.findings, plan, self.demand, answers=kubelet_answers)
