"""One termination's impact, through the drains that its notices open. The first comes at T0."""

from dataclasses import replace

import pytest

from handler.core.impact import TerminationImpact, may_cost_more, new_termination
from handler.core.notice import Cause, Notice
from handler.core.pod import Owner
from handler.core.policy import Policy, RebalanceAction
from handler.core.readiness import Readiness
from handler.core.record import Record
from tests.core.builders import (
    INSTANCE,
    T0,
    demand,
    drain_state,
    hook,
    maintenance,
    pod,
    rebalance,
    spot,
)

ONLY_CORDONS = Policy(cordon_only=True, rebalance=RebalanceAction.DRAIN)
DRAINS = Policy(rebalance=RebalanceAction.DRAIN)


def replica(name, ready=-1000, deleted=None):
    """Of the StatefulSet that its name begins with."""
    times = {"ready_changed": T0 + ready, "created": T0 + ready}
    if deleted is not None:
        times |= {"killed_at": T0 + deleted + 30, "granted": 30}
    return pod(name, owner=Owner("StatefulSet", name.partition("-")[0], "set"), **times)


class Leader:
    def __init__(self, policy, record=None):
        self.policy, self.readiness, self.impact = policy, {}, None
        self.record = record or Record(INSTANCE, started=T0, admitted=True)

    def readiness_of(self, workload, completes):
        return self.readiness.setdefault(workload.name, Readiness(workload, completes=completes))

    def drain(self, notice, pods, at=0):
        self.record, now = self.record.add(notice), T0 + at
        wanted = demand(*self.record.notices.values(), policy=self.policy, now=now)
        self.state = drain_state(wanted, policy=self.policy, now=now, record=self.record)
        if self.impact is None:
            status = new_termination(self.state.node, wanted, T0)
            self.impact = TerminationImpact(status, self.readiness_of)
        if pods is not None:
            self.state.observe(pods, lambda _: (), now)
            if may_cost_more(self.state):
                self.impact.take_drain(self.state, now)

    def verdict(self, at):
        report = self.state.conclude(T0 + at)
        self.record = self.state.recorded(self.record, report)
        if report.news:
            self.impact.take_report(report)
        else:
            self.impact.conclude_from(replace(self.state.node, record=self.record), T0 + at)

    def sees(self, *pods, at):
        for name, readiness in self.readiness.items():
            readiness.take_list([p for p in pods if p.name.startswith(name)], (), T0 + at)
            readiness.take_controller(readiness.controller, T0 + at)
        self.impact.advance(T0 + at)
        report = self.impact.report(T0 + at)
        return report.impact, [(w.name, w.impact, w.down_seconds) for w in report.workloads]


@pytest.mark.parametrize(
    ("evicted_at", "term", "impact"), [(-10, 0, "unknown"), (-40, 0, "none"), (-10, -20, "none")]
)
def test_an_eviction_before_our_term_and_the_record_shows_a_gap(evicted_at, term, impact):
    leader, notice = Leader(DRAINS), replace(spot(), issued=T0 - 30)
    db = replace(replica("db-0", deleted=evicted_at), evicted=True)
    leader.drain(notice, None)
    leader.impact.term = T0 + term
    leader.drain(notice, [db])
    leader.verdict(1)
    assert leader.sees(db, at=2) == (impact, [])


def test_a_pod_that_a_recommendation_left_is_followed_when_the_warning_comes():
    leader = Leader(DRAINS)
    leader.drain(rebalance(), [replica("web-0"), replica("db-0")])
    leader.verdict(5)
    leader.sees(replica("web-0", deleted=1), at=6)
    leader.drain(spot(T0 + 10), [replica("db-0")], at=10)
    leader.verdict(15)
    found = leader.sees(
        replica("db-0", deleted=11), replica("db-1", 61), replica("web-1", 21), at=70
    )
    assert found == ("outage", [("db", "outage", 50), ("web", "outage", 20)])


@pytest.mark.parametrize(("notice", "down"), [(spot(T0 + 60), 20), (hook(T0 + 50), 140)])
def test_pods_that_are_never_evicted_go_with_the_notice_after_a_recommendation(notice, down):
    leader = Leader(ONLY_CORDONS)
    leader.drain(rebalance(), [replica("db-0")])
    leader.verdict(1)
    assert leader.sees(at=2) == ("none", [])
    leader.drain(notice, [replica("db-0")], at=60)
    leader.verdict(60)
    assert leader.sees(replica("db-1", 200), at=210) == ("outage", [("db", "outage", down)])


def test_a_notice_after_the_power_has_gone_loses_no_pod_again():
    leader, bare = Leader(DRAINS), pod("bare", created=T0 - 100)
    leader.drain(spot(), [bare])
    leader.verdict(1)
    assert leader.sees(at=121) == ("outage", [("bare", "outage", None)])
    stored = leader.impact.report(T0 + 121)
    later = Leader(DRAINS, leader.record)
    later.drain(Notice(Cause.STATE_CHANGE, T0 + 121, T0 + 122), [bare], at=121)
    later.impact.take_stored(stored)
    later.verdict(122)
    assert later.sees(at=130) == ("outage", [("bare", "outage", None)])


@pytest.mark.parametrize("leader_changes", [False, True])
def test_a_warning_that_is_read_after_its_deadline_counts_from_the_deadline(leader_changes):
    leader, late = Leader(DRAINS), spot(T0 - 135)
    leader.drain(late, [pod("bare", created=T0 - 100), replica("db-0")])
    leader.verdict(1)
    if leader_changes:
        stored, leader = leader.impact.report(T0 + 1), Leader(DRAINS, leader.record)
        leader.drain(late, None, at=2)
        leader.impact.take_stored(stored)
        leader.impact.conclude_from(leader.state.node, T0 + 2)
    assert leader.sees(replica("db-0"), replica("db-1", 25), at=30) == (
        "outage",
        [("db", "outage", 40), ("bare", "outage", None)],
    )


def state_change(at):
    return Notice(Cause.STATE_CHANGE, T0 + at, T0 + at)


def test_a_second_state_change_and_a_new_leader_do_not_erase_the_outage():
    first, db = Leader(ONLY_CORDONS), replica("db-0")
    first.drain(state_change(-15), [db])
    first.verdict(1)
    first.sees(db, at=2)
    first.drain(state_change(30), [db], at=30)
    first.verdict(31)
    stored, second = first.impact.report(T0 + 31), Leader(ONLY_CORDONS, first.record)
    second.drain(state_change(30), None, at=32)
    second.impact.take_stored(stored)
    second.impact.conclude_from(second.state.node, T0 + 32)
    assert second.sees(db, replica("db-1", 50), at=60) == ("outage", [("db", "outage", 65)])


@pytest.mark.parametrize(("finished", "impact"), [(True, "none"), (False, "degraded")])
def test_a_late_notice_leaves_no_doubt_about_a_jobs_pod(finished, impact):
    leader, job = Leader(DRAINS), pod("job-a", owner=Owner("Job", "job", "job"), completes=True)
    job = replace(job, created=T0 - 100, ready=False, ready_changed=T0 - 1)
    job = replace(job, finished=finished, ended=finished)
    leader.drain(state_change(-10), [job])
    leader.verdict(1)
    assert leader.sees(job, at=10)[0] == impact


def test_a_late_state_change_leaves_no_doubt_about_a_pod_that_a_scale_in_has_counted():
    leader, db = Leader(ONLY_CORDONS), replica("db-0")
    leader.drain(hook(), [db])
    leader.verdict(1)
    db, leader = replace(db, ready=False, ready_changed=T0 + 45), Leader(DRAINS, leader.record)
    leader.drain(state_change(5), [db], at=55)
    leader.verdict(56)
    assert not leader.impact.report(T0 + 57).incomplete


@pytest.mark.parametrize("policy", [DRAINS, ONLY_CORDONS])
@pytest.mark.parametrize(("unready_at", "impact"), [(-20, "unknown"), (-500, "none")])
def test_a_pod_that_went_with_its_machine_before_the_drain_is_not_called_unhurt(
    policy, unready_at, impact
):
    leader, db = Leader(policy), replace(replica("db-0", unready_at), ready=False)
    leader.drain(spot(T0 - 180), [db])
    leader.verdict(1)
    assert leader.sees(db, at=2) == (impact, [])


def test_a_leader_that_comes_after_the_verdict_keeps_what_was_stored():
    first = Leader(DRAINS)
    first.drain(spot(), [replica("db-0")])
    first.verdict(1)
    stored = first.impact.report(T0 + 2)
    begun = new_termination(first.state.node, demand(rebalance()), T0)
    second = TerminationImpact(begun, Leader(DRAINS).readiness_of)
    second.take_stored(stored)
    assert stored.deadline
    changing = {"workloads", "observed"}
    assert second.report(T0 + 3).model_dump(exclude=changing) == stored.model_dump(exclude=changing)


def test_replicas_are_counted_at_the_warning_if_the_recommendation_only_tainted():
    leader = Leader(Policy(rebalance=RebalanceAction.TAINT))
    leader.record = leader.record.add(rebalance())
    leader.drain(spot(T0 + 600), [replica("web-0")], at=600)
    leader.verdict(605)
    # The other replica has been replaced since the recommendation.
    pods = replica("web-0", deleted=601), replica("web-1", 300), replica("web-2", 640)
    assert leader.sees(*pods, at=650)[0] == "degraded"


def test_a_new_leader_that_reopens_the_drain_keeps_the_outage_of_the_first():
    first = Leader(DRAINS)
    first.drain(rebalance(), [replica("web-0"), replica("web-1")])
    first.verdict(5)
    first.sees(replica("web-0", deleted=1), at=6)
    stored = first.impact.report(T0 + 6)
    second = Leader(DRAINS, first.record)
    second.drain(spot(T0 + 60), [replica("web-1")], at=60)
    second.impact.take_stored(stored)
    second.verdict(65)
    second.sees(replica("web-1", deleted=61), replica("web-2", 71), replica("web-3", 71), at=80)
    (web,) = second.impact.report(T0 + 80).workloads
    assert (web.down_seconds, web.degraded_seconds) == (10, 70)


def test_a_pod_that_is_left_to_maintenance_may_have_been_down():
    leader = Leader(ONLY_CORDONS)
    leader.drain(maintenance(T0 + 60), [replica("db-0")])
    leader.verdict(1)
    assert leader.sees(at=2) == ("unknown", [("db", "unknown", None)])


def test_a_drain_that_never_saw_the_pods_does_not_call_them_unhurt():
    leader = Leader(DRAINS)
    leader.drain(spot(), None)
    leader.verdict(135)
    assert leader.sees(at=136) == ("unknown", [])


def test_a_jobs_pod_that_its_node_ended_is_lost_work():
    leader = Leader(ONLY_CORDONS)
    running = pod("job-a", owner=Owner("Job", "job", "job"), completes=True, created=T0 - 100)
    leader.drain(spot(), [running])
    leader.verdict(1)
    failed = replace(running, finished=True, ended=True, disruption_target=True)
    leader.sees(failed, at=119)
    assert leader.sees(at=125) == ("degraded", [("job", "degraded", None)])


def test_a_leader_that_never_saw_the_pods_does_not_tell_the_next_that_it_did():
    stored = None
    for at, sees in ((0, True), (40, False)):
        leader = Leader(DRAINS)
        leader.drain(spot(), [replica("web-0")] if sees else None, at=at)
        if sees:
            leader.sees(replica("web-0"), at=at)
        else:
            leader.impact.take_stored(stored)
        stored = leader.impact.report(T0 + at)
    assert stored.observed == T0
