"""What a termination cost a workload, from its pods' own times. The notice comes at T0."""

import random
from dataclasses import replace

import pytest

from handler.core.history import Termination, impact_in_words
from handler.core.pod import Owner
from handler.core.readiness import Controller, Readiness
from handler.core.recovery import Recovery
from handler.core.workload import Workload, workload_of
from tests.core.builders import T0, pod

LONG_AGO = -1000


def seen(name, ready=LONG_AGO, deleted=None, created=None):
    """A pod that was Ready from then, as it looks once it is being deleted."""
    times = {"ready_changed": T0 + (ready or 0), "created": T0 + (created or ready or 0)}
    if deleted is not None:
        times |= {"killed_at": T0 + deleted + 30, "granted": 30}
    return pod(name, ready=ready is not None, **times)


def recovery(*pods, kind="Deployment", now=100):
    """The pods whose name begins with `old` are on the terminated node."""
    readiness = Readiness(Workload("shop", kind, "web"), completes=False)
    readiness.take_list(pods, (), T0 + now)
    readiness.take_controller(readiness.controller, T0 + now)
    found = Recovery(readiness, T0)
    found.here = {each.uid for each in pods if each.name.startswith("old")}
    return found


def cost(found, now=100):
    impact = found.impact(T0 + now)
    return impact.impact, impact.down_seconds, impact.degraded_seconds


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([seen("old", deleted=1), seen("new", 53)], ("outage", 52, 52)),
        ([seen("old", deleted=12), seen("new", 10)], ("none", 0, 0)),
        ([seen("old", deleted=10), seen("new", 10)], ("none", 0, 0)),
        ([seen("old", deleted=1), seen("other"), seen("new", 9)], ("degraded", 0, 8)),
        (
            [seen("old-a", deleted=0), seen("old-b", deleted=5), seen("a", 20), seen("b", 30)],
            ("outage", 15, 30),
        ),
        # It was down before the notice.
        ([seen("old", None, deleted=1), seen("new", 50)], ("none", None, None)),
        ([seen("old", deleted=-20), seen("new", 50)], ("none", None, None)),
        # A replica that was missing before the notice is not ours to wait for.
        ([seen("old", deleted=1), seen("sick", None), seen("new", 4)], ("outage", 3, 3)),
        # Nor is one that fails when all is whole again.
        ([seen("old", deleted=1), seen("new", 4, deleted=50)], ("outage", 3, 3)),
    ],
)
def test_seconds_down_and_degraded(pods, expected):
    found = recovery(*pods)
    assert cost(found) == expected
    assert found.is_over(T0, T0 + 100)


def test_one_that_does_not_recover_is_followed_for_fifteen_minutes():
    found = recovery(seen("old", deleted=10))
    assert not found.is_over(T0, T0 + 909)
    assert found.is_over(T0, T0 + 911)
    assert cost(found, 2000) == ("outage", 900, 900)
    assert found.impact(T0 + 2000).unrecovered


@pytest.mark.parametrize(
    ("replicas", "expected"), [(1, ("degraded", 0, 19)), (0, ("degraded", 0, 19))]
)
def test_a_scale_down_ends_the_wait(replicas, expected):
    found = recovery(seen("old", deleted=1), seen("other"))
    for count, at in ((2, 2), (replicas, 20)):
        found.readiness.take_controller(
            Controller(found.readiness.workload, replicas=count), T0 + at
        )
    assert (cost(found), found.is_over(T0, T0 + 100)) == (expected, True)


@pytest.mark.parametrize("others", [[], [seen("other")]])
def test_a_scale_down_that_takes_our_pod_is_no_cost_though_it_is_read_later(others):
    found = recovery(seen("old", deleted=50), *others)
    for count, at in ((len(others) + 1, 2), (len(others), 52)):
        found.readiness.take_controller(
            Controller(found.readiness.workload, replicas=count), T0 + at
        )
    assert cost(found) == ("none", 0, 0)


def test_a_workload_is_read_again_only_while_it_is_not_whole():
    found, reads = recovery(seen("old-a"), seen("old-b")), []
    for change in (None, seen("old-a", deleted=1), seen("new", 9), seen("old-b", deleted=20)):
        if change:
            found.readiness.see(change, T0 + 100)
        found.impact(T0 + 100)
        reads.append(found.needs_reads)
    assert reads == [False, True, False, True]


def test_a_pod_that_loses_its_power_stops_serving_then():
    found = recovery(seen("old"), seen("new", 170))
    found.end_with_the_machine(T0 + 120)
    assert cost(found, 200) == ("outage", 50, 50)
    spared = recovery(seen("old"))
    spared.end_with_the_machine(None)
    assert (cost(spared)[0], spared.is_over(T0, T0 + 100)) == ("none", True)


@pytest.mark.parametrize(
    ("kind", "created", "ready", "expected"),
    [
        ("Deployment", 20, 30, ("outage", 10, 10)),
        ("StatefulSet", 2, 30, ("outage", 29, 29)),
        ("StatefulSet", 20, 30, ("outage", None, None)),
        ("StatefulSet", 20, 20, ("unknown", None, None)),
    ],
)
def test_a_pod_that_went_unseen_is_dated_by_its_replacement(kind, created, ready, expected):
    before = recovery(seen("old"), kind=kind, now=0)
    after = recovery(kind=kind)
    after.readiness.take_stored(before.progress(others=True).spans, T0)
    after.here = before.here
    after.readiness.take_list([seen("new", ready, created=created)], ["old"], T0 + 100)
    assert cost(after) == expected


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([(True, 2), (False, 1)], ("none", 0, 0)),
        ([(True, 1), (False, 2), (True, 3)], ("none", 0, 0)),
        ([(False, 2), (True, 1)], ("outage", 88, 88)),
        ([(True, 1), (False, 2)], ("outage", 88, 88)),
    ],
)
def test_changes_within_one_second_count_in_the_order_of_their_versions(states, expected):
    found = recovery(seen("old", deleted=12))
    for ready, version in states:
        found.readiness.see(replace(seen("new", 10), ready=ready, version=version), T0 + 11)
    assert cost(found) == expected
    assert found.is_over(T0 + 13, T0 + 100) == (expected[0] == "none")


def test_a_pod_that_may_have_been_surged_is_not_dated_by_its_replacement():
    before, after = recovery(seen("old"), now=0), recovery()
    after.readiness.take_stored(before.progress(others=True).spans, T0)
    after.here = before.here
    after.readiness.take_list([seen("new", 30, created=20)], ["old"], T0 + 100, surges=True)
    assert cost(after) == ("unknown", None, None)


def test_it_agrees_with_a_count_of_each_second_in_any_order_of_events():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(1, 4)
        stops = [rng.randint(0, 40) for _ in range(count)]
        starts = [rng.randint(1, 60) for _ in range(count)]
        events = [seen(f"old-{n}") for n in range(count)]
        events += [seen(f"old-{n}", deleted=at) for n, at in enumerate(stops)]
        events += [seen(f"new-{n}", at) for n, at in enumerate(starts)]
        serving = [sum(t < at for at in stops) + sum(t >= at for at in starts) for t in range(100)]
        found = recovery(*rng.sample(events, len(events)))
        assert cost(found)[1:] == (serving.count(0), sum(each < count for each in serving))


@pytest.mark.parametrize(
    ("name", "owner", "labels", "expected"),
    [
        ("p", ("ReplicaSet", "a-b-1f"), {"pod-template-hash": "1f"}, ("Deployment", "a-b")),
        ("p", ("ReplicaSet", "a-1f"), {"rollouts-pod-template-hash": "1f"}, ("Rollout", "a")),
        ("p", ("ReplicaSet", "a"), {}, ("ReplicaSet", "a")),
        ("a-b-1f-x", None, {"spot-handler/released": "1f"}, ("Deployment", "a-b")),
        ("p", None, {}, ("Pod", "p")),
    ],
)
def test_a_pod_names_its_workload(name, owner, labels, expected):
    assert workload_of(pod(name, owner=owner and Owner(*owner, ""), labels=labels))[1:] == expected


def test_a_released_pod_whose_name_was_cut_is_still_its_deployments():
    stem = f"{'a' * 55}-5cfc9cd779-"
    labels = {"spot-handler/released": "5cfc9cd779"}
    released = pod(f"{stem[:58]}564sq", generate_name=stem, labels=labels)
    assert workload_of(released)[1:] == ("Deployment", "a" * 55)


def test_a_stored_report_is_read_whole_with_the_keys_of_a_later_release():
    impact = recovery(seen("old", deleted=1), seen("new", 53)).impact(T0 + 100)
    node = dict.fromkeys(("node", "instance", "instance_type", "zone", "pool", "cause"), "x")
    written = Termination(**node, started=T0, impact="outage", workloads=[impact]).write()
    assert written["workloads"][0]["downSeconds"] == 52
    read = Termination.model_validate(written | {"later": 1})
    assert read.write() == written
    assert impact_in_words(read) == "outage: Deployment shop/web was down for 52 s"


def test_no_later_or_older_view_of_a_pod_moves_its_end():
    views = [seen("old", -5), seen("old", None), seen("old", -5, 10), seen("old", -5, -20)]
    views[1] = replace(views[1], ready_changed=T0 - 9)
    assert cost(recovery(*views, seen("new", 17))) == ("outage", 7, 7)


def test_an_outage_during_a_stall_that_the_last_leader_never_noticed_is_still_one():
    before, after = recovery(seen("old"), kind="StatefulSet", now=0), recovery(kind="StatefulSet")
    after.readiness.take_stored(before.progress(others=True).spans, T0 + 30)
    after.here = before.here
    after.readiness.take_list([seen("new", 28, created=20)], ["old"], T0 + 100)
    assert cost(after) == ("outage", None, None)
