"""A model of one node, its controllers and the API server. It keeps its own history."""

import heapq
import itertools
from dataclasses import dataclass, field, replace

from handler.core.demand import updated
from handler.core.eviction import Status, Verb
from handler.core.node import Node
from handler.core.pod import Budget, Pod
from handler.core.policy import Policy
from handler.core.record import Mark, Record
from tests.core.builders import INSTANCE, T0
from tests.simulation.scenario import NEVER, Workload


@dataclass(eq=False)
class Life:
    workload: Workload
    pod: Pod
    born: float
    told: float = NEVER
    # By "eviction", "delete" or "rollout".
    how: str = ""
    granted: int = 0
    ended: float = NEVER
    killed: bool = False
    broke_budget: bool = False
    # It replaces a pod that we stopped.
    returned: bool = False
    # What the leaders did and saw.
    first_refused: float = NEVER
    delete_decided: float = NEVER
    unnoted: bool = False
    end_seen: bool = False
    end_recorded: bool = False
    # For each request: when it was decided on, and answered.
    requests: list[list[float]] = field(default_factory=list)
    # When its placeholder was first created.
    asked_for_room: float = NEVER

    @property
    def room_at(self):
        return self.workload.boot and self.asked_for_room + self.workload.boot

    @property
    def agent(self):
        return self.pod.of_daemon_set


class World:
    def __init__(self, scenario, rng, log):
        self.scenario, self.rng, self.log, self.now = scenario, rng, log, T0
        self.policy = Policy(
            fence_namespaces=("shop",) * scenario.fenced, keep_serving=scenario.keep_serving
        )
        self.node = Node(
            "node", "node", 1, 0, INSTANCE, {}, (), True, True, "", "", Record(INSTANCE)
        )
        self.lives, self.watchers = {}, []
        self.power_cut = scenario.deadline
        self._events, self._order = [], itertools.count()
        for workload in scenario.pods:
            self._start(workload, T0 - 1000)
        for workload in dict.fromkeys(scenario.pods):
            if workload.room == 0:
                self.after(workload.refills_in, self._change_room, workload, 1)
        for notice in scenario.notices:
            self.at(notice.issued, self.write, lambda r, n=notice: replace(r.add(n), admitted=True))
        for at, number in scenario.rollouts:
            self.at(at, self._roll, scenario.pods[number])
        self.at(scenario.kubelet_dies + 40, self._mark_unready)

    def at(self, time, action, *arguments):
        if time < NEVER:
            heapq.heappush(
                self._events, (max(time, self.now), next(self._order), action, arguments)
            )

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def step(self, horizon):
        if not self._events or self._events[0][0] > horizon:
            return False
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)
        return True

    def during(self, spans):
        return any(start <= self.now < end for start, end in spans)

    @property
    def runs(self):
        return self.now < min(self.power_cut, self.scenario.kubelet_dies)

    def budgets(self, workload):
        if workload.room is None:
            return ()
        return (Budget("shop", workload.template.name, workload.version, room=workload.room),)

    def write(self, change):
        record = updated(self.node, change, self.policy, self.now)
        self.node = replace(self.node, record=record)
        self._publish(self.node)
        for workload in (each for each in self.scenario.pods if each.template.of_daemon_set):
            self.after(self.rng.uniform(0.05, 0.5), self._sync_daemon_set, workload)

    def ask_for_room(self, uid):
        life = self.lives[uid]
        if life.workload.boot and life.asked_for_room == NEVER:
            life.asked_for_room = self.now
            self.log(f"a placeholder asks for room for {uid}")
            self.at(life.room_at, self._update, life)

    def remove(self, uid, verb, grace):
        """The API server's side of an eviction or a delete."""
        life = self.lives[uid]
        workload = life.workload
        if life.ended < NEVER:
            return Status.GONE
        if verb is not Verb.DELETE and self.during(self.scenario.webhook_down):
            life.first_refused = min(life.first_refused, self.now)
            return Status.DENIED
        if life.told < NEVER:
            return Status.ACCEPTED
        if verb is not Verb.DELETE and workload.room == 0:
            life.first_refused = min(life.first_refused, self.now)
            return Status.REFUSED
        life.broke_budget = workload.room == 0
        self._tell(life, "delete" if verb is Verb.DELETE else "eviction", grace)
        return Status.ACCEPTED

    def _tell(self, life, how, grace):
        workload, pod = life.workload, life.pod
        life.told, life.how, life.granted = self.now, how, grace or pod.grace
        self.log(f"{pod.name} is told by {how}, with {life.granted} s")
        # The API server keeps whole seconds.
        killed_at, evicted = int(self.now) + life.granted, how == "eviction"
        self._update(
            life,
            killed_at=killed_at,
            granted=life.granted,
            evicted=evicted,
            marked_by_us=how == "delete",
        )
        self.after(min(workload.shutdown, life.granted), self._end, life)
        if workload.room:
            self._change_room(workload, -1)
            self.after(workload.refills_in, self._change_room, workload, 1)
        if self.rng.random() < workload.returns:
            # Nothing tells whose replacement a pod is.
            siblings = (each for each in self.lives.values() if each.workload is workload)
            returned = any(each.how in {"eviction", "delete"} for each in siblings)
            self.after(self.rng.uniform(0.05, 0.5), self._start, workload, None, returned)

    def _end(self, life):
        if not self.runs or life.ended < NEVER:
            return
        life.ended = self.now
        life.killed = self.now >= life.told + life.granted - 1e-6
        self.log(f"{life.pod.name} {'is killed' if life.killed else 'ends'}")
        if life.told < NEVER:
            self._update(life, ended=True, granted=0, killed_at=int(life.told))
        else:
            self._update(life, ended=True)
        self.after(self.rng.uniform(0.05, 0.5), self._sync_daemon_set, life.workload)

    def _sync_daemon_set(self, workload):
        own = [life for life in self.lives.values() if life.workload is workload]
        if not workload.template.of_daemon_set or own[-1].ended == NEVER:
            return
        record = self.node.record
        fenced = Mark.FENCE in record.marks and self.scenario.fenced
        if (workload.template.tolerations or record.notes.admits_agents) and not fenced:
            self._start(workload, None, own[-1].how != "rollout" or own[-1].returned)

    def _start(self, workload, born=None, returned=False):
        born, name = born or self.now, f"{workload.template.name}-{len(self.lives)}"
        if self.runs or born < T0:
            pod = replace(workload.template, name=name, uid=name, created=int(born))
            life = self.lives[name] = Life(workload, pod, born, returned=returned)
            self.log(f"{name} starts: {workload}")
            self._publish(pod)
            self.after(workload.runs_for, self._end, life)

    def _roll(self, workload):
        for life in self.lives.values():
            if life.workload is workload and life.told == life.ended == NEVER:
                self._tell(life, "rollout", None)
                return

    def _mark_unready(self):
        self.node = replace(self.node, ready=False)
        self._publish(self.node)

    def _change_room(self, workload, by):
        workload.room, workload.version = workload.room + by, workload.version + 1
        self._publish((workload, self.budgets(workload)))

    def _update(self, life, **changes):
        life.pod = replace(life.pod, **changes)
        self._publish(life.pod)

    def _publish(self, change):
        for watcher in self.watchers:
            self.after(self.scenario.lag, watcher, change)
