"""Seeded terminations in virtual time. `make simulate` runs more, and replays a seed."""

from dataclasses import replace

import pytest

from handler.core import drain, plan
from handler.core.drain import DrainState
from tests.simulation.run import terminate

BATCH = 500


def broken(seeds):
    return [f"seed {seed}: {each}" for seed in seeds for each in terminate(seed)[1]]


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_no_promise_is_broken(first):
    assert broken(range(first, first + BATCH)) == []


def test_an_agent_that_an_earlier_leader_stopped_does_not_come_back_unnamed():
    assert broken([24428, 52209, 61784]) == []


def test_a_seed_replays():
    for seed in range(20):
        one, other = [], []
        assert terminate(seed, one) == terminate(seed, other)
        assert one == other


def changing_entries(**changes):
    def make_plan(*parts, **more):
        real = plan.make_plan(*parts, **more)
        return replace(real, entries=tuple(replace(entry, **changes) for entry in real.entries))

    return drain, "make_plan", make_plan


BUGS = {
    "every_pod_is_told_in_time": changing_entries(override_at=plan.NEVER),
    "agents_stop_last_and_stay_stopped": changing_entries(wave=(0,)),
    "budgets_are_kept_while_there_is_time": changing_entries(override_at=0),
    "the_verdict_is_true": (DrainState, "noted", lambda _, record: record),
    "pods_serve_until_they_have_room": (drain, "HOLD_LIMIT", 0),
}


@pytest.mark.parametrize("promise", BUGS)
def test_each_check_catches_a_planted_bug(promise, monkeypatch):
    monkeypatch.setattr(*BUGS[promise])
    assert any(promise in each for seed in range(BATCH) for each in broken([seed]))
