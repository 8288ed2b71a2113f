"""One leader's term: the real state machine, driven as termination/drain.py drives it."""

from dataclasses import replace

from handler.core.demand import demand_of, needs_drain
from handler.core.drain import DrainState
from handler.core.eviction import Answer, Delays, Status, Verb
from handler.core.node import Node
from handler.core.pod import Pod
from handler.core.record_format import read_record, write_record
from handler.core.verdict import Reason
from tests.simulation.scenario import NEVER

TIMEOUTS = {Verb.EVICT: 15, Verb.LAST_TRY: 3, Verb.DELETE: 5}


class Leader:
    def __init__(self, world, verdicts):
        self.world, self.verdicts, self.alive = world, verdicts, True
        # All that it knows of earlier leaders has been through the stored format.
        self.node = replace(world.node, record=read_record(write_record(world.node.record)))
        self.state, self.pods, self.budgets, self._listed_at = None, {}, {}, NEVER
        self._wake_at, self._saving, self._unsent, self._concluding = NEVER, False, [], False
        world.watchers = [self._heard]
        self._wake()

    def _heard(self, change):
        if isinstance(change, Node):
            self.node = self.world.node
        elif isinstance(change, Pod):
            if change.uid in self.pods or not change.ended:
                self.pods[change.uid] = change
        else:
            self.budgets[change[0]] = change[1]
        self._wake()

    def _wake(self, at=None):
        world, now = self.world, self.world.now
        if not self.alive or self._concluding or at not in {None, self._wake_at}:
            return
        if not (self.state or self._begin()):
            return
        state = self.state
        state.observe_node(self.node, now)
        state.observe(self.pods.values(), self._budgets_of if now >= self._listed_at else None, now)
        for pod in self.pods.values():
            world.lives[pod.uid].end_seen |= pod.ended
        decision = state.decide(now, [delays := self._delays()])
        for uid in sorted(delays.pods):
            if state.asks_for_room(state.pods[uid]):
                world.ask_for_room(uid)
        if decision.done:
            self._concluding = True
            self._record_verdict(state.conclude(now), now)
            return
        if state.unsaved and not self._saving:
            self._save()
        for request in decision.requests:
            self._queue(request)
        if decision.wake_at != self._wake_at:
            self._wake_at = decision.wake_at
            world.at(decision.wake_at, self._wake, decision.wake_at)

    def _queue(self, request):
        world = self.world
        life = world.lives[request.entry.pod.uid]
        if request.verb is Verb.DELETE:
            life.delete_decided = min(life.delete_decided, world.now)
        life.requests.append([world.now, NEVER])
        self._unsent.append(request)
        world.after(request.save_wait * self._saving, self._send, request)

    def _begin(self):
        world = self.world
        if not needs_drain(self.node, world.policy, world.now):
            return False
        if world.during(world.scenario.outages):
            world.after(1, self._wake)
            return False
        demand = demand_of(self.node, self.node.record, world.policy, world.now)
        self.state = DrainState(self.node, demand, world.policy, world.now)
        self.pods = {uid: life.pod for uid, life in world.lives.items() if life.ended == NEVER}
        self.budgets = {workload: world.budgets(workload) for workload in world.scenario.pods}
        # The list of budgets can come well after the pods'.
        self._listed_at = world.now + world.rng.choice([0, 0, 2, 8]) * bool(world.scenario.failures)
        world.at(self._listed_at, self._wake)
        world.log("a leader begins the drain")
        return True

    def _budgets_of(self, pod):
        listed = self.world.now >= self._listed_at
        return self.budgets[self.world.lives[pod.uid].workload] if listed else ()

    def _delays(self):
        waiting, lives = self.state.awaiting(Reason.CAPACITY, self.world.now), self.world.lives
        uids = (each.entry.pod.uid for each in waiting)
        held = (uid for uid in uids if self.world.now < lives[uid].room_at)
        return Delays(frozenset(held), reason=Reason.CAPACITY)

    def _write(self, change, done, again):
        world = self.world
        if world.during(world.scenario.outages) or self._fails():
            world.after(0.5, lambda: self.alive and again())
            return

        def lands():
            # A write carries the Node's version, so a late one from a dead leader does no harm.
            if self.alive or not world.watchers:
                world.write(change)
                for pod in self.pods.values():
                    world.lives[pod.uid].end_recorded |= pod.ended
                self.node = world.node
                done()

        world.after(world.rng.uniform(0.005, 0.1), lands)

    def _save(self):
        state, self._saving = self.state, True
        if self._concluding or state is None:
            self._saving = False
            return

        def saved():
            self._saving = False
            self._wake()
            for request in [] if self._saving else list(self._unsent):
                self._send(request)

        self._write(lambda r: r if self._concluding else state.noted(r), saved, self._save)

    def _record_verdict(self, report, at):
        def recorded():
            stored = self.world.node.record.verdict
            assert stored is None or stored.outcome is report.outcome, "the verdict was dropped"
            # A verdict that is no news keeps the earlier one's time.
            self.verdicts.append(replace(report, at=at))
            self.world.log(f"the verdict: {report.summary}")
            if report.demand.holds_hook:
                self.world.power_cut = min(self.world.power_cut, self.world.now)
            self.state, self._concluding, self._unsent = None, False, []

        state = self.state
        self._write(
            lambda record: state.recorded(record, report),
            recorded,
            lambda: self._record_verdict(report, at),
        )

    def _fails(self):
        scenario = self.world.scenario
        return self.world.now < scenario.calm_at and self.world.rng.random() < scenario.failures

    def _fault(self):
        if self.world.during(self.world.scenario.outages):
            return self.world.rng.choice(["throttled", "dropped"])
        if self._fails():
            return self.world.rng.choice(["throttled", "dropped", "lost", "slow"])
        return "none"

    def _send(self, request):
        world, state, uid = self.world, self.state, request.entry.pod.uid
        if not self.alive or self._concluding or request not in self._unsent:
            return
        self._unsent.remove(request)
        if state.pods[uid].request is not request:
            return
        world.lives[uid].unnoted |= bool(request.save_wait) and self._saving
        grace, budgets = state.pods[uid].entry.grace(world.now), self._budgets_of(request.entry.pod)
        fault = self._fault()
        world.log(f"{request.verb.name} {uid}, grace {grace}, fault {fault}")

        times = world.lives[uid].requests[-1]

        def answer(status):
            times[1] = world.now
            if self.alive and self.state is state:
                state.answered(request, Answer(status, budgets, "", grace), world.now)
                self._wake()

        def arrives():
            status = world.remove(uid, request.verb, grace)
            if fault != "lost":
                world.after(0.01, answer, status)

        if fault == "throttled":
            world.after(0.01, answer, Status.FAILED)
        elif fault != "dropped":
            world.after(world.rng.uniform(0.005, 2.5 if fault == "slow" else 0.05), arrives)
        if fault in {"dropped", "lost"}:
            world.after(TIMEOUTS[request.verb], answer, Status.UNANSWERED)
