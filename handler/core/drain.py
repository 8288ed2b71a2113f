"""The state machine of one node's drain. It owns the drain's state, its retries and its verdict.

    observe ─► decide ─► (send each request) ─► answered ─► observe ─► ... ─► conclude

The daemon, `plan`, `status`, the dry run and the simulation all run it. `pod_state` has each pod's
part of it, and `evidence` turns those parts into findings.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from handler.core.demand import Demand, demand_of
from handler.core.deployment import is_released
from handler.core.eviction import Answer, Decision, Delays, Request, Status, Verb
from handler.core.evidence import EVIDENT, REMOVALS, Evidence
from handler.core.node import TAINT, Node
from handler.core.notice import Cause
from handler.core.plan import NEVER, Entry, Latency, Plan, Role, make_plan
from handler.core.pod import Budget, Pod, refusing
from handler.core.pod_state import NOTE_WAIT_AFTER, PodState
from handler.core.policy import Policy
from handler.core.record import Mark, Notes, Record
from handler.core.surge import SETTLE, asks_for_surge
from handler.core.verdict import (
    PLAIN,
    Finding,
    Findings,
    Outcome,
    Reason,
    Verdict,
    Wait,
    in_words,
    joined,
    outcome_of,
)

# How long past a deadline we still try to tell the pods that have not been told.
LAST_EFFORT = 15.0
# A pod bound this long after the taint did not merely race with it.
SCHEDULING_RACE = 5.0
# How long to watch for the replacement of a pod that tolerates our taint; of an unfenced agent.
RETURN_WATCH_FENCED, RETURN_WATCH_UNFENCED = 3.0, 10.0
# The fence is worth waiting for even if a webhook holds the write for its default 10 s.
_SAVE_WAIT, _FENCE_WAIT, _WATCH_LAG = 1.0, 12.0, 0.5
# How long a verdict waits for the list of budgets, to judge a delete by.
_BUDGETS_WAIT = 10.0
# Evictions are behind when the time left is less than this many times what they need.
_BEHIND = 2
# A pod that still runs this close to the end of its grace period is killed by it.
_KILLED_WITHIN = 0.25
# After this long, an agent may have been replaced without our seeing it.
_ADMIT_AGENTS_AFTER = 60.0
# How long a pod waits for somewhere to go, where the machine waits for us.
HOLD_LIMIT = 600.0
# The key of a wait that is the whole node's.
NODE = ""


class Ending(Enum):
    DONE = auto()
    CANCELLED = auto()
    NODE_DELETED = auto()


@dataclass(frozen=True, slots=True)
class Report:
    node: Node
    demand: Demand
    outcome: Outcome
    at: float
    # The whole termination's, shortened.
    findings: Findings
    # Of the pods that this leader saw, and complete.
    fresh: Mapping[Finding, set[str]]
    # The pods that this leader saw end after being told to.
    workloads: Sequence[str]
    agents: Sequence[str]
    steps: Mapping[str, float]
    node_deleted: bool = False
    waits: Mapping[str, Wait] = field(default_factory=dict)
    # One reclaim brings several notices. A later one that finds nothing to do is no news.
    news: bool = True
    # What is known so far of what became of the workloads, in words.
    impact: str = ""

    @property
    def summary(self) -> str:
        deleted = "; the Node was deleted during the drain" if self.node_deleted else ""
        return in_words(self.outcome, self.findings, self.waits) + deleted


class DrainState:
    def __init__(self, node: Node, demand: Demand, policy: Policy, now: float) -> None:
        self.node, self.demand, self.policy = node, demand, policy
        self.plan = Plan((), (), now)
        self.ending: Ending | None = None
        self.impact = ""
        # Whether this replica runs on the node, and so loses its power with it.
        self.hosts_us = False
        # By uid. A pod that has ended stays.
        self.pods: dict[str, PodState] = {}
        self._record = node.record
        self._started = node.record.started or now
        # When this leader learned of the deadline, and when any leader did.
        self._began = now
        issued = (n.issued for n in demand.notices if n.deadline == demand.deadline)
        self._since = min(now, max(self._started, min(issued, default=0)))
        self._budgets_known = True
        self._unready_since: float | None = None
        # By uid, when we first asked one of this controller's pods to go.
        notes = node.record.notes
        self._owners = {owner: at for owner, at in notes.owners.items() if at >= self._since - 1}
        self._noted_owners = set(self._owners)
        self._inherited_owners = dict(self._owners)
        self._retried_owners: set[str] = set()
        self._evidence = Evidence(self.pods, node.record)
        self._surging: frozenset[str] = frozenset()
        self._fenced = self._stopping_agents = False
        self._admits_agents = notes.admits_agents
        # Whether load balancers are still to send requests to the node.
        self.in_balancers = notes.in_balancers
        self._node_wait: tuple[Wait, float] | None = None
        self._step, self._decided_at = "", now
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def observe_node(self, node: Node | None, now: float) -> None:
        """Takes in the Node as it is now. That alone can end the drain."""
        if node is None:
            self.ending = Ending.NODE_DELETED
            return
        self.node, demand = node, demand_of(node, node.record, self.policy, now)
        if demand is None or not demand.drains or node.record.started is None:
            self.ending = Ending.CANCELLED
            return
        if demand.deadline != self.demand.deadline:
            self._began = self._since = now
        if self.demand.deadline is None and demand.deadline is not None:
            # What came back while the machine might have lived on is now a pod like any other.
            self._owners.clear()
            self._noted_owners.clear()
            for pod in self.pods.values():
                pod.returned = pod.left = False
        self.demand = demand

    def observe(
        self,
        pods: Iterable[Pod],
        budgets_of: Callable[[Pod], Sequence[Budget]] | None,
        now: float,
        backlog: int = 0,
        seconds_per_eviction: float = 0,
        latencies: Mapping[str, Latency] | None = None,
    ) -> None:
        """Takes in all of the node's pods, ended ones too. `budgets_of` is None if not known."""

        def budgets(pod: Pod) -> Sequence[Budget]:
            return () if budgets_of is None or pod.ended or self.told(pod.uid) else budgets_of(pod)

        self._budgets_known = budgets_of is not None
        plan = make_plan(
            *(self.demand, pods, budgets, self.policy, self._began, backlog),
            since=self._since,
            seconds_per_eviction=seconds_per_eviction,
            latencies=latencies,
            # Each cut costs writes to the Node, which an overloaded server needs for evictions.
            cuts=backlog * seconds_per_eviction * _BEHIND < (self.demand.deadline or NEVER) - now,
        )
        self._take(plan, now)
        for state in self.pods.values():
            if state.unjudged and budgets_of:
                state.judge(state.unjudged, budgets_of(state.unjudged))

    def _take(self, plan: Plan, now: float) -> None:
        self.plan, self._evidence.listed_at = plan, min(self._evidence.listed_at, now)
        if self.node.ready:
            self._unready_since = None
        elif self._unready_since is None:
            self._unready_since = now
        # New pods last: whether one has come back depends on what became of the others.
        for entry in sorted(plan.entries, key=lambda each: each.pod.uid not in self.pods):
            state = self.pods.get(entry.pod.uid) or self._meet(entry)
            state.entry = entry
            if state.ended_at is None:
                self._review(state, now)
        if len(self.pods) > len(plan.entries):
            # A pod can ask to be kept at any time.
            for uid in self.pods.keys() - {entry.pod.uid for entry in plan.entries}:
                del self.pods[uid]

    def _meet(self, entry: Entry) -> PodState:
        pod, record = entry.pod, self._record
        state = self.pods[pod.uid] = PodState(entry, cut_at=record.notes.cuts.get(pod.path))
        state.deleted = any(pod.path in record.findings.get(kind, ()) for kind in REMOVALS)
        state.overridden = pod.path in record.findings.get(Finding.OVERRIDDEN, ())
        noted = record.notes.waits.get(pod.path)
        state.denied = noted is not None and noted.reason == Reason.ADMISSION
        self._evidence.inherit(state, self.demand.deadline)
        state.cut = pod.ended and self._evidence.may_have_been_killed(state.cut_at or NEVER)
        owner = pod.owner.uid if pod.owner else ""
        if pod.ended or owner not in self._owners or not self._may_have_stopped_one_of(pod):
            return state
        # A Node that cannot be written keeps no pod away.
        marked = self.node.unschedulable or self.node.has_taint(TAINT)
        if pod.created < int(self._inherited_owners.get(owner, 0)):
            # Not the replacement, but the pod that an earlier leader asked for.
            state.asked = state.may_return = pod.killed_at is not None
        elif entry.tolerant or not marked or pod.created > self._started + SCHEDULING_RACE:
            self._come_back(state, owner)
        return state

    def _may_have_stopped_one_of(self, new: Pod) -> bool:
        """Whether the controller of this pod may have lost another to a request of ours."""
        if new.owner and new.owner.uid in self._inherited_owners:
            return True
        asked = (s for s in self.pods.values() if s.asked and s.entry.pod.owner == new.owner)
        return any(state.request or state.told_at or state.ended_at for state in asked)

    def _come_back(self, state: PodState, owner: str) -> None:
        entry, demand = state.entry, self.demand
        if not state.agent:
            # Our verdict ends a machine that only a hook holds, so waiting would gain nothing.
            timed = demand.sudden or not demand.holds_hook
            state.returned = True
            state.left = not (timed and entry.pod.created + 1 < entry.latest < NEVER)
        elif owner in self._retried_owners or (entry.needs_fence and not self._fences(entry.pod)):
            state.returned = state.left = True
        else:
            # It was bound before the fence or the taint took effect.
            self._retried_owners.add(owner)
            # An earlier leader may have stopped this one too.
            state.asked = state.may_return = entry.pod.killed_at is not None

    def _fences(self, pod: Pod) -> bool:
        return pod.namespace in self.policy.fence_namespaces

    def _review(self, state: PodState, now: float) -> None:
        pod, deadline = state.entry.pod, self.demand.deadline
        state.evicted = state.evicted or pod.evicted
        if pod.deleted_by_us and not (state.deleted or state.delete_sent):
            # An earlier leader's note did not reach the record. The pod may have been Ready.
            state.judge(replace(pod, ready=True), None)
        failing = state.failure is not None and not (state.delete_sent or state.deleted)
        if failing and pod.killed_at is not None and not pod.evicted:
            # An eviction would have left its condition, so this is a rollout or the like.
            self._tell(state, min(now, pod.killed_at - (pod.granted or 0) + 1))
            self._retract(state)
        if pod.killed_at is not None and (state.asked or not pod.ended):
            # The timestamp is rounded down, and the grace period can be endless.
            self._tell(state, min(now, pod.killed_at - (pod.granted or 0) + 1))
        if pod.killed_at is not None and pod.granted:
            ours = deadline is not None or state.asked or state.cut_at is not None
            state.cut_at = pod.killed_at if ours and pod.granted < pod.grace else None
        if state.told_at is not None and state.cut_at is not None and self.node.ready:
            state.cut = state.cut or now >= state.cut_at - _KILLED_WITHIN
        if pod.ended:
            state.ended_at, state.failure, state.wait = now, None, None
        elif deadline is not None and now > deadline and state.outlived is None:
            state.outlived = deadline

    def _tell(self, state: PodState, at: float) -> None:
        state.failure = None
        state.told_at = at if state.told_at is None else min(state.told_at, at)
        if self.demand.deadline is not None and at > self.demand.deadline:
            state.outlived = state.outlived or self.demand.deadline

    def told(self, uid: str) -> bool:
        """Whether this pod has been told to stop, by us or by anyone."""
        return uid in self.pods and self.pods[uid].told_at is not None

    def note(self, finding: Finding, names: Iterable[str]) -> None:
        """Adds what a step has found to the verdict."""
        self._evidence.noted[finding].update(names)

    @property
    def remaining(self) -> list[PodState]:
        return [state for state in self.pods.values() if state.ended_at is None and not state.left]

    @property
    def ordered_at(self) -> float:
        """Limits on waits count from here, so that a recommendation before it uses none up."""
        orders = (n.issued for n in self.demand.notices if n.cause is not Cause.REBALANCE)
        return max(self._started, min(orders, default=0))

    def wait_ends(self, entry: Entry, reason: Reason) -> float:
        """When a wait for this reason stops counting for this workload's pod."""
        pod, demand, policy = entry.pod, self.demand, self.policy
        if reason is Reason.FINISH:
            return min(entry.wait_until, self._started + policy.finish_limit)
        if reason is Reason.SURGE and policy.keep_serving:
            asked = policy.surge or asks_for_surge(pod)
            return max(entry.wait_until, entry.latest) if asked else entry.wait_until
        if reason not in {Reason.CAPACITY, Reason.LAST_REPLICA}:
            # Earlier waves may be held to the end. That must not cut a grace period that fits.
            fits = reason is Reason.ORDER and policy.keep_serving and entry.wait_until > self._since
            return min(entry.latest, entry.wait_until) if fits else entry.latest
        # A released pod has had its replacement already.
        owned = pod.owner is not None and not is_released(pod)
        if not (owned and entry.ours and self.node.ready) or entry.role is Role.AGENT:
            return -NEVER
        if not policy.keep_serving:
            limit = -NEVER if demand.sudden or pod.pending else policy.capacity_hold or 0
            return min(entry.latest, self.ordered_at + limit)
        # Only what waits for our verdict needs a limit: a hook, or the operator.
        awaited = not demand.advisory and (demand.holds_hook or not demand.deadline)
        limit = HOLD_LIMIT if awaited else NEVER
        if reason is Reason.CAPACITY and policy.capacity_hold is not None:
            limit = policy.capacity_hold
        return min(entry.wait_until, self.ordered_at + limit) if pod.ready else -NEVER

    def has_time_to_surge(self, entry: Entry, now: float) -> bool:
        # Under a budget the first eviction is only a try, and the override is the last moment.
        last = entry.override_at if entry.budgets else self.wait_ends(entry, Reason.SURGE)
        return now + SETTLE < last

    def awaiting(self, reason: Reason, now: float) -> list[PodState]:
        """The pods that a step may delay for this reason."""
        untold = (state for state in self.remaining if state.told_at is None and not state.returned)
        return [state for state in untold if now < self.wait_ends(state.entry, reason)]

    def asks_for_room(self, state: PodState) -> bool:
        """Whether, as of the last decision, nothing else would ask for a node for this pod."""
        stays = state.wait is None or state.wait.reason in {Reason.FINISH, Reason.PAUSED}
        return not stays and state.entry.pod.uid not in self._surging

    def stops_at(self, state: PodState, now: float) -> float:
        """The latest that this pod is told to stop, as things stand."""
        entry, reason = state.entry, state.wait.reason if state.wait else Reason.EVICTING
        if state.told_at is not None or reason == Reason.EVICTING:
            return state.told_at or now
        if state.failure:
            return entry.override_at
        return self.wait_ends(entry, Reason(reason))

    def decide(
        self, now: float, delays: Sequence[Delays] = (), *, paused: bool = False
    ) -> Decision:
        self._leave_agents(now)
        live = self.remaining
        self._surging = frozenset().union(*(d.pods for d in delays if d.reason is Reason.SURGE))
        awaited = [state for state in live if now < state.stuck_at]
        workloads_watch, watch = self._return_watches()
        gate = next((PLAIN[each.reason] for each in delays if each.agents), None)
        workloads = now < workloads_watch or not all(state.agent for state in awaited)
        # The agents' turn comes only when no workload is left, however long one is refused.
        peers = (state for state in awaited if state.agent != workloads)
        wave = min(
            (state.wave for state in peers if now < state.blocks_until),
            default=(int(Role.RETURNER),) if workloads else (int(Role.AGENT) + 1,),
        )
        dead_by = NEVER if paused else self._dead_by(live)
        last_call = dead_by - self._last_call_lead
        times, requests, owed = [dead_by, last_call, workloads_watch], [], False
        for state in live:
            if wait := self._out_of_our_hands(state, paused=paused):
                times += [state.stuck_at, (state.cut_at or NEVER) - _KILLED_WITHIN]
            else:
                override_at = self._override_at(state, last_call)
                wait, until = self._delay(state, now, wave, delays, gate)
                until, override = min(until, last_call), now >= override_at
                if wait is None or now >= until:
                    if request := self._request(state, now, wait, override=override):
                        requests.append(request)
                    wait = state.failure.wait if state.failure else PLAIN[Reason.EVICTING]
                times += [until, override_at, state.blocks_until, state.budget_ends]
                owed = owed or override or not (state.failure and state.failure.refused)
            state.set_wait(wait, now)
            if wait.reason not in EVIDENT:
                times.append(state.wait_since + NOTE_WAIT_AFTER)
        step = "workloads" if workloads else "release" if gate else "agents"
        self._spend(step, gate, now)
        out_of_time = min(self.plan.verdict_by, dead_by)
        give_up = max(out_of_time, self.plan.began) + LAST_EFFORT if owed else out_of_time
        # Only the pod itself shows whether our delete or an eviction reached it first.
        unseen = (s.told_at for s in live if s.deleted and s.entry.pod.killed_at is None)
        give_up = max([give_up, *(at + _WATCH_LAG for at in unseen if at is not None)])
        told = (s.told_at for s in self.pods.values() if s.unjudged and s.told_at)
        unjudged = [min(at + _BUDGETS_WAIT, out_of_time if self.hosts_us else NEVER) for at in told]
        watch, give_up = max([watch, *unjudged]), max([give_up, *unjudged])
        # A new leader watches for workloads that come back, although agents may be stopping.
        agents_due = not gate and all(state.agent for state in awaited)
        choose_at = self._choose_marks(now, delays, agents_due=agents_due)
        times += [out_of_time, give_up, choose_at, watch]
        if self._node_wait:
            times.append(self._node_wait[1] + NOTE_WAIT_AFTER)
        done = now >= give_up or not (awaited or gate or now < watch)
        due_at = min([NEVER, *(at for at in times if at > now)])
        retries = (state.failure.retry_at for state in live if state.failure)
        wake_at = min([due_at, *(at for at in retries if at > now)])
        return Decision(tuple(requests), step, done, due_at, wake_at)

    def _leave_agents(self, now: float) -> None:
        """Leaves those running that a workload still needs, or that may not be overridden."""
        open_ended = self.demand.deadline is None
        needed = open_ended and any(
            state.left and not state.agent and state.ended_at is None
            for state in self.pods.values()
        )
        for state in self.pods.values():
            if state.agent and state.told_at is None and state.request is None:
                keeps_budget = open_ended or state.entry.pod.protects_budget
                state.left |= needed or (keeps_budget and now >= state.budget_ends)

    def _dead_by(self, live: Sequence[PodState]) -> float:
        if self._unready_since is None:
            return NEVER
        # Only an override can lose anything by a kubelet that is merely out of touch.
        refused = any(
            (state.failure and state.failure.refused) or refusing(entry.pod, entry.budgets)
            for state in live
            if state.told_at is None and not (entry := state.entry).pod.of_daemon_set
        )
        policy = self.policy
        return self._unready_since + (
            policy.dead_kubelet_budget_wait if refused else policy.dead_kubelet_wait
        )

    def _override_at(self, state: PodState, last_call: float) -> float:
        if state.entry.override_at == NEVER:
            return NEVER
        # The verdict on a dead kubelet releases the hook, which makes it a deadline.
        released_at = last_call if self.demand.holds_hook else NEVER
        guarded = state.entry.budgets and not state.entry.pod.of_daemon_set
        if guarded and self._unready_since is not None:
            # Its budget may have room for another pod only.
            patience = self._unready_since + self.policy.dead_kubelet_budget_wait
            released_at = max(released_at, patience - self._last_call_lead)
        return min(state.entry.override_at, released_at, state.budget_ends)

    @property
    def _last_call_lead(self) -> float:
        return min(5, self.policy.dead_kubelet_wait / 2)

    def _delay(
        self,
        state: PodState,
        now: float,
        wave: tuple[int, ...],
        delays: Sequence[Delays],
        gate: Wait | None,
    ) -> tuple[Wait | None, float]:
        """Why this pod is not to be asked yet, if it is not, and until when at the latest."""
        entry, pod = state.entry, state.entry.pod
        if state.returned:
            return PLAIN[Reason.RETURNED], entry.latest
        may_finish = pod.asks_to_finish and not (pod.pending or state.agent) and self.node.ready
        if may_finish and now < (until := self.wait_ends(entry, Reason.FINISH)):
            return PLAIN[Reason.FINISH], until
        if state.agent:
            return PLAIN[Reason.ORDER] if entry.wave > wave else gate, entry.latest
        reasons = [Reason.ORDER] if entry.wave > wave else []
        reasons += (each.reason for each in delays if pod.uid in each.pods)
        ends = [(PLAIN[reason], self.wait_ends(entry, reason)) for reason in reasons]
        # Once all have run out, the last to do so is what held it.
        last = max(ends, key=lambda end: end[1], default=(None, entry.latest))
        return next((end for end in ends if now < end[1]), last)

    def _choose_marks(self, now: float, delays: Sequence[Delays], *, agents_due: bool) -> float:
        """Keeps our marks from doing harm while we wait. Gives the time to choose again."""
        was_in = self.in_balancers
        self.in_balancers = was_in and any(each.in_balancers for each in delays)
        seen = (*(s.entry.pod for s in self.pods.values()), *(pod for pod, _ in self.plan.kept))
        agents = [p for p in seen if p.of_daemon_set and not p.tolerates(value=self.demand.cause)]
        late = self._started + _ADMIT_AGENTS_AFTER
        if self._stopping_agents or now >= self.plan.workloads_end or not self.demand.cordons:
            self._admits_agents = False
        elif not agents_due and any(now >= late or p.ended or p.killed_at for p in agents):
            self._admits_agents = True
        # A step may be waiting for the node to leave the load balancers.
        return now + 0.01 if was_in != self.in_balancers else late

    def _out_of_our_hands(self, state: PodState, *, paused: bool) -> Wait | None:
        if state.told_at is not None:
            return PLAIN[Reason.TERMINATING]
        if not state.entry.ours:
            return PLAIN[Reason.OTHER_TOOL]
        return PLAIN[Reason.PAUSED] if paused else None

    def _spend(self, step: str, gate: Wait | None, now: float) -> None:
        if self._step:
            self._seconds[self._step] += now - self._decided_at
        self._step, self._decided_at = step, now
        if gate is None or step != "release":
            self._node_wait = None
        elif self._node_wait is None or self._node_wait[0] != gate:
            self._node_wait = gate, now

    def _return_watches(self) -> tuple[float, float]:
        """Until when a workload may yet come back, and until when any pod may."""
        workloads = everything = -NEVER
        if self._inherited_owners and self._record.verdict is None:
            workloads = self._evidence.listed_at + RETURN_WATCH_FENCED
        for state in self.pods.values() if self._noted_owners else ():
            pod = state.entry.pod
            if state.ended_at is None or not (state.may_return and pod.owner):
                continue
            if any(s.returned and s.entry.pod.owner == pod.owner for s in self.pods.values()):
                continue
            if not state.agent:
                workloads = max(workloads, state.ended_at + RETURN_WATCH_FENCED)
            else:
                watch = RETURN_WATCH_FENCED if self._fences(pod) else RETURN_WATCH_UNFENCED
                everything = max(everything, state.ended_at + watch)
        return workloads, max(workloads, everything)

    def _request(
        self, state: PodState, now: float, wait: Wait | None, *, override: bool
    ) -> Request | None:
        entry, pod, failure = state.entry, state.entry.pod, state.failure
        if (verb := state.next_verb(now, override=override)) is None:
            return None
        # The API server refuses a second eviction after one that was granted and cut off.
        granted = len(entry.budgets) == 1 and entry.budgets[0].has_charged(pod, now)
        state.in_doubt |= state.request is not None or state.deleted
        if bypasses := verb is Verb.DELETE and not granted:
            state.judge(pod, entry.budgets if self._budgets_known else None)
        state.delete_sent |= granted or verb is Verb.DELETE
        state.asked, overrides = True, bypasses and state.overridden
        state.held_by = failure.wait if failure and verb is Verb.DELETE else wait
        if (grace := entry.grace(now)) is not None:
            state.cut_at = int(now + grace)
        admitted = pod.of_daemon_set and self.node.record.notes.admits_agents
        state.may_return |= entry.tolerant or admitted
        if pod.owner:
            self._owners.setdefault(pod.owner.uid, round(now, 3))
            if state.may_return:
                self._noted_owners.add(pod.owner.uid)
        self._fenced |= entry.needs_fence
        self._stopping_agents |= pod.of_daemon_set
        noted = bypasses or grace is not None or state.outlived or state.may_return
        save_wait = _FENCE_WAIT if entry.needs_fence or admitted else _SAVE_WAIT if noted else 0
        if self.demand.deadline is not None and now < self.demand.deadline:
            save_wait = min(save_wait, (self.demand.deadline - now) / 8)
        verb = Verb.DELETE if granted else verb
        state.request = Request(
            entry, verb, overrides, save_wait, failure.wait if failure else None
        )
        return state.request

    def answered(self, request: Request, answer: Answer, now: float) -> bool:
        """True if the pod now waits for another reason than before, which is worth a log line."""
        state = self.pods.get(request.entry.pod.uid)
        if state is None or state.request is not request:
            return False
        state.request = None
        if answer.status is Status.ACCEPTED:
            self._tell(state, now)
            if state.entry.pod.killed_at is None:
                state.cut_at = None if answer.grace is None else int(now + answer.grace)
            return False
        if state.told_at is not None or state.ended_at is not None:
            return False
        if answer.status in {Status.UNANSWERED, Status.GONE} or state.in_doubt:
            state.in_doubt = True
        else:
            self._retract(state)
        if answer.status is Status.REFUSED and answer.budgets:
            self.note(Finding.BUDGETS, (budget.path for budget in answer.budgets))
        return state.failed(request, answer, now)

    def _retract(self, state: PodState) -> None:
        """No request of ours has reached this pod, so a replacement is not our doing."""
        state.asked = state.deleted = state.overridden = state.may_return = False
        state.unjudged = None
        owner = state.entry.pod.owner
        if owner is None or owner.uid in self._inherited_owners:
            return
        if not any(each.asked and each.entry.pod.owner == owner for each in self.pods.values()):
            self._owners.pop(owner.uid, None)
            self._noted_owners.discard(owner.uid)

    def waits(self) -> dict[str, Wait]:
        """By path, why each pod has not ended, as of the last decision."""
        return {state.entry.pod.path: state.wait for state in self.remaining if state.wait}

    @property
    def unsaved(self) -> bool:
        """Whether the record lacks something that a new leader, or `status`, could not tell."""
        record = self.node.record
        noted = self.noted(record)
        kinds = (record.findings.keys() | noted.findings.keys()) - {Finding.BUDGETS}
        return (noted.notes, noted.marks) != (record.notes, record.marks) or any(
            noted.findings.get(kind) != record.findings.get(kind) for kind in kinds
        )

    def noted(self, record: Record) -> Record:
        """The record with all that is known so far, and all that may be about to happen."""
        if self._is_overtaken(record):
            return record
        found = self._evidence.findings(final=False)
        findings = self._evidence.with_earlier(record, found, ready=self.node.ready)
        marks = record.marks | {Mark.FENCE} if self._fenced else record.marks
        return replace(record, findings=findings, marks=marks, notes=self._notes(final=False))

    def handed_over(self, record: Record) -> Record:
        """The record with the deletes that have surely happened. It takes no pod's name away."""
        removals, earlier = self._evidence.removals(), dict(record.findings)
        # Such a delete was noted as an override until it could be judged.
        judged = removals.get(Finding.EVICTION_FAILED, set())
        if judged and (noted := earlier.get(Finding.OVERRIDDEN)):
            earlier[Finding.OVERRIDDEN] = tuple(path for path in noted if path not in judged)
        findings = joined(earlier, removals)
        if self._is_overtaken(record) or findings == record.findings:
            return record
        return replace(record, findings=findings)

    def _is_overtaken(self, record: Record) -> bool:
        """Whether the drain has been undone, or concluded by a leader that took our place."""
        ours = record.started is not None and record.started == self.node.record.started
        return not ours or record.verdict != self._record.verdict

    def _notes(self, *, final: bool) -> Notes:
        lasting = self._decided_at - (0 if final else NOTE_WAIT_AFTER)
        waits = self._evidence.waits(lasting, final=final)
        if self._node_wait and self._node_wait[1] <= lasting:
            waits[NODE] = self._node_wait[0]
        owners = {uid: self._owners[uid] for uid in self._noted_owners}
        lives_on = final and not self.demand.stops_agents
        return replace(
            Notes.bounded({} if final else self._evidence.cuts(), owners, waits),
            in_balancers=self.in_balancers and (lives_on or not final),
            admits_agents=lives_on or (self._admits_agents and not final),
        )

    def conclude(self, now: float) -> Report:
        """The verdict, which `recorded` then puts in the record."""
        ending, node, earlier = self.ending or Ending.DONE, self.node, self.node.record.verdict
        fresh = self._evidence.findings(final=True)
        if ending is not Ending.CANCELLED:
            answers = node.ready and ending is not Ending.NODE_DELETED
            self._evidence.name_what_runs(fresh, self.plan, self.demand, answers=answers)
        # After a recommendation's verdict, another leader may have stopped what that left running.
        first = not any(n.deadline for n in self.demand.notices if node.record.covers(n))
        reopened = earlier and first and self.demand.deadline and ending is Ending.DONE
        gone = self._evidence.gone_since(node.record, fresh) if reopened else set()
        findings = self._evidence.with_earlier(node.record, fresh, ready=node.ready, gone=gone)
        outcome = Outcome.CANCELLED if ending is Ending.CANCELLED else outcome_of(findings)
        told = [state for state in self.pods.values() if state.told_at is not None]
        acted = any(state.asked for state in told)
        if node.record.started is None:
            # Another replica has concluded it, or someone has removed the record.
            news = acted
        else:
            changed = earlier is None or (ending is Ending.DONE and outcome is not earlier.outcome)
            news = acted or changed or bool(gone)
        stopped = sorted((s.ended_at, s.entry.pod.path, s.agent) for s in told if s.ended_at)
        return Report(
            node,
            self.demand,
            outcome,
            round(now, 3) if news or earlier is None else earlier.at,
            findings,
            fresh,
            workloads=[path for _, path, agent in stopped if not agent],
            agents=[path for _, path, agent in stopped if agent],
            steps=self._seconds,
            node_deleted=ending is Ending.NODE_DELETED,
            waits=self._notes(final=True).waits,
            news=news,
            impact=self.impact,
        )

    def recorded(self, record: Record, report: Report, *, may_sweep: bool = False) -> Record:
        """The record with the verdict."""
        if self._is_overtaken(record):
            return record
        cancelled = report.outcome is Outcome.CANCELLED
        covers = {} if cancelled else {notice.slot: notice.issued for notice in self.demand.notices}
        # The sweep would override a budget that we left standing.
        refused = any(state.failure and state.failure.refused for state in self.pods.values())
        sweeps = self.policy.final_sweep and not (self.policy.cordon_only or refused or cancelled)
        return replace(
            record,
            verdict=Verdict(report.outcome, report.at, covers),
            findings=report.findings,
            notes=self._notes(final=True),
            marks=record.marks | {Mark.SWEEP} if sweeps and may_sweep else record.marks,
        )
