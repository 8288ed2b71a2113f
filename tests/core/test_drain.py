"""The drain's state machine, one situation at a time. tests/simulation has the random ones."""

from dataclasses import replace

import pytest

from handler.core.drain import HOLD_LIMIT
from handler.core.eviction import Answer, Delays, Status, Verb
from handler.core.notice import Cause, Notice
from handler.core.plan import NEVER, Latency, make_plan
from handler.core.pod import SYSTEM_CRITICAL, Budget, Owner
from handler.core.pod_state import AGENT_BUDGET_WAIT
from handler.core.policy import Policy, RebalanceAction
from handler.core.record_format import read_record, write_record
from handler.core.simulate import Simulation, current_waits
from handler.core.verdict import Finding, Outcome, Reason
from tests.core.builders import (
    EVERYTHING,
    T0,
    agent,
    demand,
    drain_state,
    hook,
    maintenance,
    pod,
    rebalance,
    spot,
)

WEEK, HOURS = 604_800, 8 * 3600
FULL = Budget("shop", "full", healthy=2, desired=2, expected=2)
KEEP_SERVING = Policy(keep_serving=True)
DRAIN = Notice(Cause.DRAIN, T0)


def owned(name, **fields):
    return pod(name, owner=Owner("StatefulSet", name, name), **fields)


def play(pods, notice, *, budgets=None, policy=None, held=None, ready=True):
    """By name, when each pod is told and with what grace period; and the verdict."""
    state = drain_state(demand(notice, policy=policy), policy=policy, ready=ready)
    simulation = Simulation(state, pods, lambda each: (budgets or {}).get(each.name, ()))
    delays = [Delays(frozenset(each.uid for each in pods), reason=held)] if held else []
    report = simulation.run(T0, delays=delays)
    return {uid: (each.told_at - T0, each.grace) for uid, each in simulation.pods.items()}, report


def step(state, pods, now, budgets=()):
    state.observe(pods, lambda _: budgets, now)
    return state.decide(now)


def next_leader(state, now):
    record = read_record(write_record(state.noted(state.node.record)))
    return drain_state(state.demand, now=now, record=record)


@pytest.mark.parametrize("notice", [hook(hold=HOURS), maintenance(T0 + 3600), spot()])
@pytest.mark.parametrize("grace", [30, 3600, WEEK])
def test_a_budget_is_kept_for_half_of_the_time_whatever_the_grace_period(notice, grace):
    told, report = play([pod("db", grace=grace)], notice, budgets={"db": [FULL]})
    assert told["db"][0] >= (notice.deadline - T0) / 2 - 10
    assert report.findings[Finding.OVERRIDDEN] == ("shop/db",)


@pytest.mark.parametrize(("asked", "deleted_at"), [("", 50), ("10s", 100), ("nonsense", 50)])
def test_a_shutdown_time_keeps_the_budget_that_much_longer(asked, deleted_at):
    member = pod("db", grace=300, wishes={"shutdown-time": asked})
    told, _ = play([member], spot(), budgets={"db": [FULL]})
    assert told["db"] == (deleted_at, 110 - deleted_at)


@pytest.mark.parametrize("status", [Status.DENIED, Status.FAILED, Status.UNANSWERED])
@pytest.mark.parametrize("guarded", [True, False])
def test_a_delete_that_no_budget_granted_is_an_override(status, guarded):
    state, web, now = drain_state(demand(spot())), pod("web"), T0
    budgets = (replace(FULL, room=1),) * guarded
    while not state.told("web"):
        decision = step(state, [web], now, budgets)
        for request in decision.requests:
            accepted = request.verb is Verb.DELETE
            state.answered(request, Answer(Status.ACCEPTED if accepted else status, budgets), now)
        now = now if decision.requests else decision.wake_at
    step(state, [replace(web, ended=True)], now + 1)
    overrides = guarded or status is Status.DENIED
    report = state.conclude(now + 1)
    assert report.outcome == ("budget_overridden" if overrides else "clean")
    assert report.findings == {"overridden" if overrides else "eviction_failed": ("shop/web",)}


def test_a_budget_that_refused_counts_although_our_watch_missed_it_and_later_evictions_fail():
    state, web, now = drain_state(demand(spot())), pod("web"), T0
    statuses = iter([Status.REFUSED])
    while not state.told(web.uid):
        decision = step(state, [web], now)
        for request in decision.requests:
            status = Status.ACCEPTED if request.verb is Verb.DELETE else Status.FAILED
            state.answered(request, Answer(next(statuses, status)), now)
        now = now if decision.requests else decision.wake_at
    assert state.conclude(now).findings["overridden"] == ("shop/web",)


def deleted_with_no_list_of_budgets():
    state, web, now = drain_state(demand(spot()), now=T0 + 113), pod("web"), T0 + 113
    for status in (Status.UNANSWERED, Status.ACCEPTED):
        state.observe([web], None, now := now + 2.5)
        (request,) = state.decide(now).requests
        state.answered(request, Answer(status), now)
    assert (request.verb, request.overrides) == (Verb.DELETE, False)
    return state, replace(web, ended=True, ready=False), now


@pytest.mark.parametrize(("budgets", "finding"), [((), "eviction_failed"), ([FULL], "overridden")])
def test_a_delete_is_judged_once_the_budgets_are_listed(budgets, finding):
    state, ended, now = deleted_with_no_list_of_budgets()
    state.observe([ended], None, now + 3)
    assert not state.decide(now + 3).done
    assert step(state, [ended], now + 4, budgets).done
    assert state.conclude(now + 4).findings == {finding: ("shop/web",)}


def test_a_delete_that_can_never_be_judged_is_not_called_clean():
    state, ended, now = deleted_with_no_list_of_budgets()
    state.observe([ended], None, now + 10)
    assert state.decide(now + 10).done
    assert state.conclude(now + 10).outcome is Outcome.BUDGET_OVERRIDDEN


@pytest.mark.parametrize("hosts_us", [True, False])
def test_a_replica_on_the_node_gives_its_verdict_before_the_power_goes_budgets_or_not(hosts_us):
    state, ended, _ = deleted_with_no_list_of_budgets()
    state.hosts_us = hosts_us
    state.observe([ended], None, T0 + 119.5)
    assert state.decide(T0 + 119.5).done == hosts_us


def test_a_failed_eviction_outlives_its_leader_under_a_key_that_older_releases_drop():
    state, ended, now = deleted_with_no_list_of_budgets()
    step(state, [ended], now)
    assert '"findings"' not in write_record(state.noted(state.node.record))
    successor = next_leader(state, now)
    step(successor, [], now)
    assert successor.conclude(now).findings == {"eviction_failed": ("shop/web",)}


def test_a_leader_that_hands_over_corrects_its_note_of_a_delete_that_it_has_since_judged():
    state, ended, now = deleted_with_no_list_of_budgets()
    noted = state.noted(state.node.record)
    assert noted.findings == {"overridden": ("shop/web",)}
    step(state, [ended], now)
    assert state.handed_over(noted).findings == {"eviction_failed": ("shop/web",)}


@pytest.mark.parametrize(("backlog", "cut"), [(3000, True), (7000, False)])
def test_no_grace_period_is_cut_while_evictions_are_behind(backlog, cut):
    state = drain_state(demand(spot()))
    state.observe([pod("db", grace=600)], lambda _: (), T0, backlog, seconds_per_eviction=0.01)
    (request,) = state.decide(T0).requests
    assert (request.entry.grace(T0) is not None, state.unsaved) == (cut, cut)


def test_a_pod_whose_delete_never_landed_is_not_named_as_deleted():
    state, db, now = drain_state(demand(spot())), pod("db"), T0
    while not (decision := step(state, [db], now, [FULL])).done:
        for request in decision.requests:
            status = Status.UNANSWERED if request.verb is Verb.DELETE else Status.REFUSED
            state.answered(request, Answer(status, (FULL,)), now)
        now = now if decision.requests else decision.wake_at
    findings = state.conclude(now).findings
    assert findings[Finding.UNWARNED] == ("shop/db",)
    assert Finding.OVERRIDDEN not in findings


@pytest.mark.parametrize(
    ("back_at", "outcome"), [(112, "grace_cut"), (108.5, "grace_cut"), (60, "clean")]
)
@pytest.mark.parametrize("left", [[], [pod("slow", grace=600, ended=True)]])
def test_a_pod_that_ends_while_no_leader_looks_is_judged_by_its_time(back_at, outcome, left):
    first = drain_state(demand(spot()))
    (request,) = step(first, [pod("slow", grace=600)], T0).requests
    first.answered(request, Answer(Status.ACCEPTED, grace=110), T0)
    second = next_leader(first, T0 + back_at)
    assert step(second, left, T0 + back_at).done
    assert second.conclude(T0 + back_at).outcome == outcome


def test_a_cut_that_never_landed_is_forgotten_once_its_time_has_passed():
    first, slow = drain_state(demand(spot())), pod("slow", grace=600)
    step(first, [slow], T0)
    second = next_leader(first, T0 + 121)
    step(second, [slow], T0 + 121)
    third = next_leader(second, T0 + 130)
    step(third, [], T0 + 130)
    assert third.conclude(T0 + 130).findings == {"unwarned": ("shop/slow",)}


@pytest.mark.parametrize(("deleted_at", "outcome"), [(126, "pods_remaining"), (100, "clean")])
def test_a_pod_noted_as_unwarned_stays_so_unless_its_deletion_came_in_time(deleted_at, outcome):
    first, web = drain_state(demand(spot())), pod("web")
    first.observe([web], lambda _: (), T0 + 121)
    second = next_leader(first, T0 + 127)
    step(second, [replace(web, ended=True, killed_at=T0 + deleted_at, granted=0)], T0 + 127)
    assert second.conclude(T0 + 127).outcome == outcome


@pytest.mark.parametrize("pods", [[], [pod("bare")]])
def test_a_warning_gets_a_verdict_if_an_earlier_leader_stopped_what_a_recommendation_left(pods):
    policy = Policy(rebalance=RebalanceAction.DRAIN)
    first = drain_state(demand(rebalance(), policy=policy), policy=policy)
    assert step(first, pods, T0).done
    record = first.recorded(first.node.record, first.conclude(T0)).add(spot())
    second = drain_state(demand(rebalance(), spot()), now=T0 + 5, record=record)
    step(second, pods, T0 + 5)
    third = next_leader(second, T0 + 20)
    assert step(third, [], T0 + 20).done
    report = third.conclude(T0 + 20)
    assert (report.news, report.at, report.findings) == (bool(pods), T0 + 20 * len(pods), {})


def test_a_leader_that_was_frozen_changes_nothing_of_its_successors_verdict():
    frozen, successor = drain_state(demand(spot())), drain_state(demand(spot()))
    step(frozen, [pod("db")], T0, [FULL])
    report = Simulation(successor, [pod("db")], lambda _: [FULL]).run(T0)
    record = successor.recorded(successor.node.record, report)
    assert record.findings[Finding.OVERRIDDEN] == ("shop/db",)
    assert frozen.noted(record) == record
    assert frozen.recorded(record, frozen.conclude(T0 + 119)) == record


def test_a_new_leader_moves_no_override():
    db, first = pod("db", grace=WEEK), drain_state(demand(hook(hold=HOURS)))
    step(first, [db], T0, [FULL])
    second = next_leader(first, T0 + 7200)
    step(second, [db], T0 + 7200, [FULL])
    assert second.plan.entries[0].override_at == first.plan.entries[0].override_at


@pytest.mark.parametrize("reason", [Reason.CAPACITY, Reason.SURGE, Reason.ADMISSION])
def test_status_and_the_verdict_give_the_reason_that_the_leader_knows(reason):
    state, web = drain_state(demand(spot()), policy=KEEP_SERVING), owned("web")
    delays = [] if reason is Reason.ADMISSION else [Delays(frozenset(["web"]), reason=reason)]
    for now in (T0, T0 + 3, T0 + 6):
        state.observe([web], lambda _: (), now)
        for request in state.decide(now, delays).requests:
            state.answered(request, Answer(Status.DENIED, error="no"), now)
        state.decide(now, delays)
    waits = current_waits(next_leader(state, now), [web], lambda _: (), now, paused=False)
    assert waits["shop/web"].reason == reason
    assert str(waits["shop/web"]) in state.conclude(now).summary
    assert "budget" not in state.conclude(now).summary


def test_a_refused_pod_holds_up_a_later_wave_for_ten_seconds_and_the_agents_for_good():
    pods = [pod("engine"), pod("user", priority=SYSTEM_CRITICAL), agent("fluent-bit")]
    told, report = play(pods, DRAIN, budgets={"engine": [FULL]})
    assert (told["user"][0], told["fluent-bit"][0], report) == (10, NEVER, None)


@pytest.mark.parametrize(("sync_failed", "waits"), [(True, 0), (False, AGENT_BUDGET_WAIT)])
def test_a_daemon_sets_budget_holds_no_hook_for_hours(sync_failed, waits):
    budgets = {"edge": [replace(FULL, sync_failed=sync_failed)]}
    told, _ = play([agent("edge")], hook(hold=HOURS), budgets=budgets)
    assert told["edge"][0] == waits
    _, report = play([agent("edge")], DRAIN, budgets=budgets)
    assert report.findings[Finding.AGENTS_KEPT] == ("shop/edge",)


@pytest.mark.parametrize(("budgets", "ends"), [({}, 30), ({"db": [FULL]}, 295)])
def test_a_silent_kubelet_costs_a_budget_only_when_kubernetes_would_give_up(budgets, ends):
    told, report = play([pod("db")], hook(hold=HOURS), budgets=budgets, ready=False)
    assert (report.at - T0, report.outcome) == (ends, Outcome.KUBELET_UNREACHABLE)
    assert told["db"][0] == (ends if budgets else 0)


@pytest.mark.parametrize(
    ("fields", "notice", "told_at"),
    [
        ({"wishes": {"finish": "true"}}, hook(hold=HOURS), 3600),
        ({"do_not_disrupt": "karpenter.sh/do-not-disrupt"}, DRAIN, 3600),
        ({"wishes": {"finish": "true"}}, spot(), 79),
        ({"wishes": {"finish": "false"}, "do_not_disrupt": "any"}, spot(), 0),
        ({"wishes": {"finish": "true"}, "completes": False}, hook(), 0),
    ],
)
def test_work_that_can_finish_runs_until_a_limit_and_keeps_its_grace(fields, notice, told_at):
    told, _ = play([owned("job", **{"completes": True, **fields})], notice)
    assert told["job"] == (told_at, 30)


def test_a_recommendation_leaves_what_would_be_lost_and_names_it():
    pods = [owned("web"), pod("bare"), owned("marked", do_not_disrupt="any"), agent("falco")]
    told, report = play(pods, rebalance())
    assert told.keys() == {"web"}
    assert report.findings[Finding.NOT_EVICTED] == ("shop/bare", "shop/marked")
    assert report.findings[Finding.AGENTS_KEPT] == ("shop/falco",)
    told, _ = play(pods, rebalance(), policy=Policy(drop_in=True))
    assert told.keys() == {"web", "bare", "marked"}


def test_any_pod_can_ask_to_stop_with_the_agents():
    told, _ = play([owned("web"), owned("shipper", wishes={"agent": "stop"})], hook())
    assert (told["web"][0], told["shipper"][0]) == (0, 30)


@pytest.mark.parametrize("reason", [Reason.CAPACITY, Reason.LAST_REPLICA])
@pytest.mark.parametrize(
    ("notice", "fields", "told"),
    [
        (spot(), {}, (79, 30)),
        (spot(), {"grace": 90}, (19, 90)),
        (spot(), {"grace": 600}, (0, 110)),
        (spot(), {"grace": 600, "wishes": {"shutdown-time": "5s"}}, (104, 6)),
        (spot(), {"ready": False}, (0, 30)),
        (spot(), {"owner": None}, (0, 30)),
        (hook(hold=HOURS), {}, (HOLD_LIMIT, 30)),
        (hook(hold=300), {}, (259, 30)),
        (DRAIN, {}, (HOLD_LIMIT, 30)),
        (maintenance(T0 + 3600), {}, (3559, 30)),
        (rebalance(), {}, (NEVER, 30)),
        (Notice(Cause.STATE_CHANGE, T0, T0), {}, (0, 30)),
    ],
)
def test_with_no_node_coming_a_wait_ends_in_time_for_the_whole_grace(reason, notice, fields, told):
    pods = [replace(owned("db"), **fields)]
    assert play(pods, notice, policy=KEEP_SERVING, held=reason)[0]["db"] == told


@pytest.mark.parametrize(
    ("policy", "notice", "told_at"),
    [
        (Policy(capacity_hold=60), spot(), 0),
        (Policy(capacity_hold=60), hook(), 60),
        (Policy(capacity_hold=60, keep_serving=True), hook(), 60),
        (Policy(capacity_hold=60, keep_serving=True), rebalance(), 60),
    ],
)
def test_an_explicit_capacity_hold_keeps_its_meaning(policy, notice, told_at):
    assert play([owned("db")], notice, policy=policy, held=Reason.CAPACITY)[0]["db"][0] == told_at


@pytest.mark.parametrize(("seconds_each", "gets"), [(0.002, 30), (0.01, 30), (0.02, 30), (0.03, 5)])
def test_a_storm_of_held_pods_is_let_go_in_time_for_the_rate_that_is_reached(seconds_each, gets):
    """The rate is not known until the first have gone, and evictions queue behind one another."""
    held, queued, told, measured = {f"pod-{n}": owned(f"pod-{n}") for n in range(3000)}, [], [], 0
    wanted, free_at = demand(spot()), T0
    for now in (T0 + 5 * tick for tick in range(24)):
        while queued and free_at <= now:
            queued.pop()
            told.append(free_at := free_at + seconds_each)
        backlog, free_at = len(held) + len(queued), max(free_at, now)
        plan = make_plan(
            wanted,
            held.values(),
            lambda _: (),
            KEEP_SERVING,
            T0,
            backlog,
            seconds_per_eviction=measured,
        )
        queued += [held.pop(e.pod.uid) for e in plan.entries if e.wait_until < now + 5]
        measured = seconds_each if told else 0
    assert len(told) == 3000
    assert told[0] > T0 + 10
    assert told[-1] + gets <= T0 + 120


def test_a_held_workload_does_not_shorten_the_grace_period_of_a_later_wave():
    pods = [owned("web"), owned("dns", priority=SYSTEM_CRITICAL, grace=90)]
    state = drain_state(demand(spot()), policy=KEEP_SERVING)
    simulation = Simulation(state, pods, lambda _: ())
    simulation.run(T0, delays=[Delays(frozenset(["web"]), reason=Reason.CAPACITY)])
    assert simulation.pods["dns"].told_at > T0
    assert simulation.pods["dns"].grace == 90


def test_a_backlog_shortens_no_grace_period_that_still_fits():
    (entry,) = make_plan(
        demand(spot()), [owned("db")], lambda _: (), KEEP_SERVING, T0, 3000
    ).entries
    assert (entry.grace(T0 + 79), entry.grace(T0 + 90)) == (None, 20)


@pytest.mark.parametrize("evicted", [True, False])
def test_after_an_eviction_with_no_answer_the_pod_shows_who_stopped_it(evicted):
    state, old = drain_state(demand(hook())), owned("web", tolerations=EVERYTHING)
    (request,) = step(state, [old], T0).requests
    state.answered(request, Answer(Status.UNANSWERED), T0)
    old = replace(old, killed_at=T0 + 30, granted=30, evicted=evicted)
    step(state, [old], T0 + 0.1)
    new = replace(old, name="new", uid="new", created=T0, killed_at=None, evicted=False)
    assert bool(step(state, [old, new], T0 + 0.2).requests) != evicted


@pytest.mark.parametrize("order", [list, lambda pods: pods[::-1]])
@pytest.mark.parametrize("landed", [True, False])
def test_an_eviction_that_never_landed_does_not_make_a_rollouts_pod_ours(landed, order):
    state, one = drain_state(demand(hook())), owned("web", tolerations=EVERYTHING)
    other, new = (replace(one, name=name, uid=name) for name in ("other", "new"))
    for request in step(state, [one, other], T0).requests:
        state.answered(request, Answer(Status.UNANSWERED), T0)
    one = replace(one, killed_at=T0 + 30, granted=30, evicted=landed)
    decision = step(state, order([one, other, replace(new, created=T0)]), T0 + 0.1)
    assert [request.entry.pod.uid for request in decision.requests] == ["new"] * (not landed)


def test_a_new_leader_knows_an_override_by_its_condition_when_the_record_does_not():
    state, db = drain_state(demand(spot())), pod("db", killed_at=T0 + 30, granted=30)
    step(state, [replace(db, marked_by_us=True)], T0, [FULL])
    step(state, [replace(db, ended=True)], T0 + 5)
    assert state.conclude(T0 + 5).outcome is Outcome.BUDGET_OVERRIDDEN


def test_a_new_leader_knows_an_override_that_lands_after_its_first_look():
    state, db = drain_state(demand(spot())), pod("db", marked_by_us=True)
    (request,) = step(state, [db], T0, [FULL]).requests
    state.answered(request, Answer(Status.FAILED, error="Precondition failed"), T0)
    db = replace(db, killed_at=T0 + 30, granted=30)
    step(state, [db], T0 + 0.1, [FULL])
    step(state, [replace(db, ended=True)], T0 + 5)
    assert state.conclude(T0 + 5).outcome is Outcome.BUDGET_OVERRIDDEN


def test_on_a_silent_node_a_budget_with_room_for_one_of_two_is_kept_for_five_minutes():
    pods = [pod("web"), *(pod(name, priority=SYSTEM_CRITICAL) for name in "ab")]
    budgets = dict.fromkeys("ab", (replace(FULL, room=1),))
    told, _ = play(pods, hook(hold=HOURS), budgets=budgets, ready=False)
    assert (told["a"][0], told["b"][0]) == (25, 295)


@pytest.mark.parametrize("grace", [5, 30, WEEK])
def test_a_slow_delete_is_sent_early_enough_to_land_when_a_prompt_one_would(grace):
    def lands(takes):
        state, db = drain_state(demand(spot())), pod("db", grace=grace)
        state.observe([db], lambda _: [FULL], T0, latencies={"shop": Latency(0, takes, takes)})
        (entry,) = state.plan.entries
        return entry.override_at + takes, entry.grace(entry.override_at)

    assert lands(10) == lands(0)


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_webhooks_denial_stands_when_the_last_try_gets_no_answer(new_leader):
    state, web = drain_state(demand(spot())), pod("web")
    state.answered(*step(state, [web], T0).requests, Answer(Status.DENIED), T0)
    for at in (0.1, 0.2, 3):
        for request in step(state, [web], T0 + at).requests:
            state.answered(request, Answer(Status.DENIED), T0 + at)
    state = next_leader(state, T0 + 80) if new_leader else state
    state.answered(*step(state, [web], T0 + 81).requests, Answer(Status.UNANSWERED), T0 + 81)
    (delete,) = step(state, [web], T0 + 81).requests
    assert (delete.verb, delete.overrides) == (Verb.DELETE, True)


def test_a_pod_that_was_never_stopped_is_not_said_to_have_lacked_a_replacement():
    state = drain_state(demand(spot()))
    step(state, [pod("web")], T0)
    state.note(Finding.NOT_SURGED, ["shop/web"])
    assert state.conclude(T0 + 130).findings == {Finding.UNWARNED: ("shop/web",)}


def test_an_agent_that_is_told_only_after_the_deadline_was_not_stopped_in_time():
    state, consul = drain_state(demand(spot()), now=T0 + 130), agent("consul")
    (request,) = step(state, [consul], T0 + 130).requests
    state.answered(request, Answer(Status.ACCEPTED), T0 + 130)
    step(state, [replace(consul, ended=True)], T0 + 131)
    assert state.conclude(T0 + 131).findings == {Finding.AGENTS_NOT_STOPPED: (consul.path,)}
