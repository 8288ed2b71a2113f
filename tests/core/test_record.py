import json
from dataclasses import replace
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handler.core.demand import returned
from handler.core.node import RECORD
from handler.core.notice import Cause, Notice
from handler.core.record import MOST_NOTICES, Mark, Record
from handler.core.record_format import (
    DamagedRecordError,
    NewerRecordError,
    read_record,
    write_record,
)
from handler.core.verdict import Finding, Outcome, Verdict
from tests.core.builders import (
    INSTANCE,
    T0,
    StoredNode,
    hook,
    maintenance,
    rebalance,
    seeded,
    spot,
)

TIMES = st.integers(0, 5).map(lambda seconds: T0 + seconds)
NOTICES = st.one_of(
    TIMES.map(spot),
    TIMES.map(rebalance),
    st.builds(hook, TIMES, st.sampled_from([300, 3000]), st.sampled_from(["a", "b"])),
    st.builds(maintenance, st.sampled_from([T0 + 600, T0 + 9000]), TIMES),
    st.builds(
        lambda at, state: Notice(Cause.STATE_CHANGE, at, at, detail=state),
        TIMES,
        st.sampled_from(["stopping", "stopped"]),
    ),
)
NEWS = st.one_of(
    st.tuples(st.just(Record.add), NOTICES),
    st.tuples(st.just(Record.add), NOTICES),
    st.tuples(st.just(Record.undo), NOTICES),
    st.tuples(st.just(returned), TIMES),
)

# As the first release wrote it. Every later one must read it whole.
VERSION_1 = (
    '{"version":1,"instance":"i-0a1b2c3d4e5f60001","notices":[{"cause":"lifecycle_hook",'
    '"issued":"2026-03-02T10:00:00Z","deadline":"2026-03-02T10:50:00Z","name":"drain",'
    '"group":"workers"},{"cause":"rebalance","issued":"2026-03-02T10:00:00Z",'
    '"expires":"2026-03-02T10:30:00Z"}],"ended":{"drain":"2026-03-02T09:59:00Z"},'
    '"released":{"lifecycle_hook/drain":"2026-03-02T10:00:00Z"},'
    '"started":"2026-03-02T10:00:00.250Z","boot_id":"first","admitted":true,'
    '"marks":["cordon","fence"],"findings":{"overridden":["shop/web"]},'
    '"verdict":{"outcome":"budget_overridden","at":"2026-03-02T10:00:09Z",'
    '"covers":{"lifecycle_hook/drain":"2026-03-02T10:00:00Z"}}}'
)


def merged(news):
    return reduce(lambda record, item: item[0](record, item[1]), news, Record(INSTANCE))


@seeded(400)
@given(st.lists(NEWS, min_size=1, max_size=8), st.data())
def test_any_order_and_any_duplicates_give_one_record(news, data):
    duplicates = data.draw(st.lists(st.sampled_from(news), max_size=6))
    shuffled = data.draw(st.permutations(news + duplicates))
    assert write_record(merged(shuffled)) == write_record(merged(news))
    assert read_record(write_record(merged(news))) == merged(news)


@seeded()
@given(st.lists(NOTICES, min_size=1, max_size=6), st.data())
def test_any_order_gives_the_same_marks_and_a_repeat_writes_nothing(notices, data):
    # A later notice can put a maintenance off, and undoing that takes a verdict.
    notices = [n for n in notices if n.cause is not Cause.MAINTENANCE] or [spot()]
    one, other = StoredNode(), StoredNode()
    for node, order in ((one, notices), (other, data.draw(st.permutations(notices)))):
        for notice in order:
            node.add(notice)
    assert one.json == other.json
    assert [one.add(notice) for notice in notices] == [None] * len(notices)


def test_an_undone_notice_stays_undone_and_a_later_one_does_not():
    record = Record(INSTANCE).add(rebalance()).undo(rebalance())
    assert not record.add(rebalance()).notices
    assert record.add(rebalance(T0 + 1)).notices


def test_a_full_record_drops_the_furthest_maintenance_and_never_a_warning():
    record = Record(INSTANCE).add(hook(hold=48 * 3600))
    for number in range(2 * MOST_NOTICES):
        record = record.add(replace(maintenance(T0 + number), name=str(number)))
    record = record.add(spot())
    assert len(record.notices) == MOST_NOTICES
    assert {"spot", "lifecycle_hook/drain", "maintenance/0"} <= set(record.notices)


def test_a_second_action_of_the_same_hook_is_held_anew():
    verdict = Verdict(Outcome.CLEAN, T0, {hook().slot: T0})
    record = replace(Record(INSTANCE).add(hook()).release(hook()), verdict=verdict)
    assert record.add(hook()).hooks == []
    again = hook(T0 + 600)
    assert record.add(again).hooks == [again]
    assert not record.add(again).covers(again)


def test_version_1_is_read_whole():
    assert read_record(VERSION_1) == Record(
        INSTANCE,
        {"lifecycle_hook/drain": hook(), "rebalance": rebalance()},
        ended={"drain": T0 - 60},
        released={"lifecycle_hook/drain": T0},
        started=T0 + 0.25,
        boot_id="first",
        admitted=True,
        marks=frozenset({Mark.CORDON, Mark.FENCE}),
        findings={Finding.OVERRIDDEN: ("shop/web",)},
        verdict=Verdict(Outcome.BUDGET_OVERRIDDEN, T0 + 9, {"lifecycle_hook/drain": T0}),
    )
    assert write_record(read_record(VERSION_1)) == VERSION_1


def test_a_newer_version_is_told_from_a_damaged_one():
    with pytest.raises(NewerRecordError, match="version 2"):
        read_record('{"version":2,"notices":"in some new form"}')


@pytest.mark.parametrize(
    "change",
    [
        {"version": True},
        {"notices": [{"cause": "spot", "issued": "2026-03-02T10:00:00Z"}]},
        {"notices": [{"cause": "meteor", "issued": "2026-03-02T10:00:00Z"}]},
        {"notices": [{"cause": "drain", "issued": "2026-03-02T10:00:00Z"}] * 33},
        {"started": "9999-12-31T23:59:59Z"},
        {"started": 1e300},
        {"marks": ["everything"]},
        {"verdict": {"outcome": "clean"}},
    ],
)
def test_a_forged_record_is_refused(change):
    with pytest.raises(DamagedRecordError):
        read_record(json.dumps(json.loads(VERSION_1) | change))


def test_a_record_counts_only_on_the_instance_that_it_names():
    stored = StoredNode(providerID="aws:///us-east-1a/i-0fffffffffffffff0")
    stored.json["metadata"]["annotations"][RECORD] = VERSION_1
    assert stored.node.record.empty
    assert stored.update() is None


@pytest.mark.parametrize(
    ("spec", "instance"),
    [
        ({"providerID": f"aws:///us-east-1a/{INSTANCE}"}, INSTANCE),
        ({"providerID": f"aws:////{INSTANCE}"}, INSTANCE),
        ({"providerID": f"aws:///{INSTANCE}"}, INSTANCE),
        ({"providerID": "aws:///us-east-1a/0f1e-9d8c/fargate-ip-10-0-1-2.ec2.internal"}, ""),
        ({"providerID": f"kind://docker/{INSTANCE}"}, ""),
        ({"providerID": "aws://" + "/" * 200 + "x"}, ""),
        ({"providerID": ""}, ""),
        ({"taints": [{"key": "virtual-kubelet.io/provider", "effect": "NoSchedule"}]}, ""),
    ],
)
def test_only_a_provider_id_makes_a_node_an_instance(spec, instance):
    assert StoredNode(**spec).node.instance == instance
