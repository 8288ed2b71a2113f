import pytest

from handler.lab.chaos.checker import INVARIANTS
from handler.lab.chaos.planted import BUGS
from handler.lab.chaos.run import run_chaos, run_planted, scenarios_for, uncaught
from handler.lab.chaos.soak import Sample, growth


# A story that is stuck gives up after 300 s, and only then can the checker name it.
@pytest.mark.timeout(480)
async def test_a_short_chaos_run_breaks_no_invariant(cluster):
    run = await run_chaos(cluster, seed=1, terminations=30)

    assert {story.scenario for story in run.stories} == {s.__name__ for s in scenarios_for(30)}
    assert run.blows
    assert {"clean", "pods_remaining"} <= {story.outcome for story in run.stories}
    assert (run.violations, run.errors) == ([], [])


async def test_the_checker_catches_a_planted_bug_of_each_kind(cluster):
    assert {invariant for _, invariant in BUGS.values()} == set(INVARIANTS)
    assert uncaught(await run_planted(cluster, seed=1)) == []


def test_the_soak_tells_growth_from_noise():
    first = Sample(2000, 110, 22, 9, 320)

    assert growth([first, Sample(4000, 111, 22, 10, 321)]) == []
    assert len(growth([first, Sample(4000, 130, 50, 30, 340)])) == 4
