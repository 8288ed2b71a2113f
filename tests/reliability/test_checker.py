"""The chaos checker's judgement of verdicts, on histories that are written out."""

import math

import pytest

from handler.core.verdict import UNLISTED
from handler.lab.chaos.checker import check, longest_calm, notes_were_lost
from handler.lab.chaos.history import Blow, Story
from handler.lab.chaos.verdicts import disagreements
from handler.lab.kubelets import PodLife

DEADLINE = 120


def life(told, ended, *, name="p", grace=30, how="exited", evicted=True, bound=1):
    conditions = [{"type": "DisruptionTarget", "reason": "EvictionByEvictionAPI"}]
    pod = {
        "spec": {"terminationGracePeriodSeconds": 30},
        "status": {"conditions": conditions if evicted and told else []},
    }
    times = {"bound": bound, "deleted": told, "signalled": told, "ended": ended}
    return PodLife("ns", name, name, "node", "app", pod, grace=grace, how=how, **times)


def judged(pods, at, outcome, *kinds, refused_until=None):
    """Each kind of finding names the pod p."""
    story = Story("spot", "s", deadline=DEADLINE, outcome=outcome, verdict_at=at, closed=200)
    story.bound, story.findings = pods, {kind: ["ns/p"] for kind in kinds}
    story.refused_until = {"p": refused_until} if refused_until else {}
    return list(disagreements(story))


@pytest.mark.parametrize(
    ("pods", "at", "outcome", "kind", "refused_until"),
    [
        ([life(None, None)], 118, "pods_remaining", "unwarned", None),
        ([life(130, 131)], 132, "pods_remaining", "unwarned", None),
        ([life(10, None)], 118, "pods_remaining", "still_running", None),
        ([life(110, 130)], 132, "pods_remaining", "still_running", None),
        ([life(10, 30, grace=20, how="killed")], 31, "grace_cut", "grace_cut", None),
        ([life(80, 81, evicted=False)], 82, "budget_overridden", "overridden", math.inf),
        (
            [life(10, 11, name="first"), life(None, None, bound=12)],
            13,
            "agent_not_stopped",
            "agents_returned",
            None,
        ),
    ],
    ids=[
        "untold",
        "told late",
        "runs on",
        "ended late",
        "killed early",
        "past its budget",
        "came back",
    ],
)
def test_a_harm_must_be_named(pods, at, outcome, kind, refused_until):
    assert judged(pods, at, outcome, kind, refused_until=refused_until) == []
    (clean,) = judged(pods, at, "clean", refused_until=refused_until)
    assert "is clean, but ns/p" in clean
    assert f"not named under {kind}" in judged(pods, at, outcome, refused_until=refused_until)[0]


@pytest.mark.parametrize(
    ("pod", "outcome", "kind"),
    [
        (life(10, 11), "pods_remaining", "unwarned"),
        (life(10, 11), "pods_remaining", "still_running"),
        (life(10, 11), "budget_overridden", "overridden"),
        (life(10, 40, how="killed"), "grace_cut", "grace_cut"),
        (life(40, 41, grace=20), "grace_cut", "grace_cut"),
        (life(10, 11), "agent_not_stopped", "agents_not_stopped"),
        (life(10, 11), "agent_not_stopped", "agents_returned"),
        (life(10, 11), "kubelet_unreachable", "unconfirmed"),
    ],
    ids=[
        "told",
        "ended",
        "evicted",
        "killed by its own grace",
        "seen to exit",
        "stopped",
        "stayed away",
        "confirmed",
    ],
)
def test_a_pod_that_came_to_no_harm_must_not_be_named(pod, outcome, kind):
    assert judged([pod], 50, "clean", refused_until=5) == []
    assert judged([pod], 50, outcome, kind, refused_until=5) == [
        f"ns/p is named under {kind}, which is not true of it"
    ]
    assert judged([pod], 50, outcome) == [f"the verdict is {outcome}, but names no pod for it"]


@pytest.mark.parametrize(
    ("kind", "true_with", "untrue_with"),
    [("surged", 5, math.inf), ("not_surged", math.inf, 5), ("budgets", 5, None)],
)
def test_what_leaves_a_verdict_clean_must_be_true_too(kind, true_with, untrue_with):
    pods = [life(20, 21)]
    untrue = f"ns/p is named under {kind}, which is not true of it"
    assert untrue not in judged(pods, 30, "clean", kind, refused_until=true_with)
    assert untrue in judged(pods, 30, "clean", kind, refused_until=untrue_with)


def test_an_override_that_never_came_to_pass_must_not_be_named():
    pods = [life(None, None)]
    assert judged(pods, 118, "pods_remaining", "unwarned", "overridden", refused_until=math.inf)


def test_an_exit_may_be_taken_for_a_kill_once_the_time_of_the_kill_has_passed():
    assert judged([life(10, 11, grace=20)], 35, "grace_cut", "grace_cut") == []


@pytest.mark.parametrize(("delete_takes", "agrees"), [(0, False), (10, True)])
def test_the_time_of_the_kill_counts_from_when_a_slow_delete_was_sent(delete_takes, agrees):
    story = Story("spot", "s", deadline=DEADLINE, outcome="grace_cut", verdict_at=32, closed=200)
    story.bound, story.findings = [life(20, 21, grace=20)], {"grace_cut": ["ns/p"]}
    story.delete_takes = delete_takes
    assert (list(disagreements(story)) == []) == agrees


def test_an_agent_that_was_rolled_out_did_not_come_back_but_must_be_stopped():
    old = life(10, 11, name="old", evicted=False)
    assert judged([old, life(20, 21, bound=12)], 30, "clean") == []
    assert judged([old, life(None, None, bound=12)], 30, "agent_not_stopped", "agents_returned")


@pytest.mark.parametrize(
    ("at", "outcome", "true"),
    [(136, "pods_remaining", True), (118, "pods_remaining", False), (136, "clean", False)],
)
def test_a_verdict_may_say_that_it_got_no_list_only_after_its_last_effort(at, outcome, true):
    story = Story("spot", "s", deadline=DEADLINE, outcome=outcome, verdict_at=at, closed=200)
    story.bound, story.findings = [life(None, None)], {"unwarned": [UNLISTED]}
    assert (list(disagreements(story)) == []) == true


def test_only_a_webhooks_refusal_may_be_named_as_a_failed_eviction():
    story = Story("spot", "s", deadline=DEADLINE, outcome="clean", verdict_at=82, closed=200)
    story.bound, story.refused_until = [life(80, 81, evicted=False)], {"p": math.inf}
    story.findings = {"eviction_failed": ["ns/p"]}
    assert "past its budget" in next(disagreements(story))
    story.refused_by_webhook = ["p"]
    assert list(disagreements(story)) == []


@pytest.mark.parametrize(
    ("log", "lost"),
    [
        ({0: "draining", 5: "cannot update the Node", 15: "draining"}, True),
        ({0: "going on without writing the Node", 1: "draining", 9: "draining"}, True),
        ({0: "cannot update the Node", 1: "draining"}, False),
        ({0: "draining", 5: "cannot update the Node", 55: "draining"}, False),
        ({0: "draining", 9: "draining"}, False),
    ],
)
def test_notes_count_as_lost_only_if_a_second_term_soon_follows_a_failed_write(log, lost):
    lines = [{"event": log[at], "timestamp": f"2026-01-01T00:00:{at:02}Z"} for at in log]
    assert notes_were_lost(lines) == lost


@pytest.mark.parametrize("unanswered", [True, False])
def test_an_eviction_that_landed_may_be_called_failed_only_if_its_answer_was_lost(unanswered):
    story = Story("spot", "s", deadline=DEADLINE, outcome="clean", verdict_at=82, closed=200)
    story.bound, story.findings = [life(80, 81, evicted=True)], {"eviction_failed": ["ns/p"]}
    story.unanswered = unanswered
    assert (list(disagreements(story)) == []) == unanswered


def test_notes_that_were_lost_excuse_a_missing_override_but_no_false_finding():
    story = Story("spot", "s", deadline=DEADLINE, outcome="clean", verdict_at=82, closed=200)
    story.bound, story.refused_until = [life(80, 81, evicted=False)], {"p": math.inf}
    story.notes_lost = True
    assert list(disagreements(story)) == []
    story.findings = {"grace_cut": ["ns/p"]}
    assert "not true" in next(disagreements(story))


@pytest.mark.parametrize("excused", [True, False])
def test_a_slow_delete_is_excused_only_if_faults_halted_the_leader_too_often(excused):
    story = Story("hung", "s", terminates=True, deadline=DEADLINE, outcome="pods_remaining")
    story.pods, story.protected_until, story.delete_takes = [life(None, None)], {"p": 70}, 10
    blows = [Blow("", "", 75, 90, halts=True), Blow("", "", 120, 125, halts=True)]
    blows.append(Blow("", "", 100, 105, halts=excused))
    story.longest_calm = longest_calm(story, blows)
    assert story.longest_calm == (15 if excused else 30)
    assert [each.invariant for each in check([story])] == ["lost notice"] * (not excused)
