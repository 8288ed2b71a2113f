"""One chaos run: stories, many at a time, against two replicas and their nemesis."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from handler.lab import objects
from handler.lab.chaos.checker import Violation, check, longest_calm, notes_were_lost
from handler.lab.chaos.history import Blow, Story
from handler.lab.chaos.nemesis import Nemesis
from handler.lab.chaos.planted import BUGS
from handler.lab.chaos.scenarios import SCENARIOS, Scenario, hook_that_needs_heartbeats
from handler.lab.chaos.stage import WITH_AGENT, Stage, behind_webhooks, fenced_namespace
from handler.lab.chaos.wiring import Wires
from handler.lab.cluster import Cluster
from handler.lab.waiting import together

AT_ONCE = 40
# An eviction that is cut off half-way can use up its budget's room for two minutes.
_PATIENCE = 300.0
_PATIENCE_WITH_BUGS = 30.0


@dataclass(frozen=True)
class Run:
    stories: list[Story]
    blows: list[Blow]
    # The daemons' lines of level error: each is an exception that was not expected.
    errors: list[str]

    @property
    def violations(self) -> list[Violation]:
        return check(self.stories)

    @property
    def terminations(self) -> int:
        return sum(story.terminates for story in self.stories)


async def run_chaos(
    cluster: Cluster,
    seed: int,
    terminations: int,
    told: Callable[[Story], None] = lambda _: None,
    at_once: int = AT_ONCE,
) -> Run:
    """The seed fixes the stories and the faults. How they interleave is up to the machine."""
    stories: list[Story] = []
    plays = enumerate(_drawn(seed, scenarios_for(terminations)))
    drawn = 0

    async def play_on() -> None:
        nonlocal drawn
        while drawn < terminations:
            number, play = next(plays)
            drawn += 1
            stories.append(story := Story(play.__name__, f"s{number}"))
            await _play(play, Stage(cluster, story, f"{seed}/{number}", _PATIENCE))
            if story.delete_takes:
                story.longest_calm = longest_calm(story, nemesis.blows)
            if check([story]):
                story.notes_lost = notes_were_lost(cluster.logged(node=story.name))
                failed = cluster.logged("eviction failed", node=story.name)
                story.unanswered = any("cannot reach" in str(line["error"]) for line in failed)
            drawn -= not story.terminates
            told(story)

    async with _replicas(cluster, seed, bugs=False) as nemesis, asyncio.TaskGroup() as tasks:
        harm = tasks.create_task(nemesis.run())
        await together(*(play_on() for _ in range(at_once)))
        harm.cancel()
    return _run(cluster, stories, nemesis)


async def run_planted(cluster: Cluster, seed: int) -> Run:
    """One story for each planted bug, named after it, with no other fault."""
    plays = {play.__name__: play for play in SCENARIOS}
    stories = [Story(play, name, f"i-{name}") for name, (play, _) in BUGS.items()]
    stages = [Stage(cluster, s, f"{seed}/{s.name}", _PATIENCE_WITH_BUGS) for s in stories]
    async with _replicas(cluster, seed, bugs=True) as nemesis:
        await together(*(_play(plays[stage.story.scenario], stage) for stage in stages))
    return _run(cluster, stories, nemesis)


def uncaught(run: Run) -> list[str]:
    """The planted bugs that the checker missed."""
    found = {(violation.story, violation.invariant) for violation in run.violations}
    return [name for name, (_, invariant) in BUGS.items() if (name, invariant) not in found]


def scenarios_for(terminations: int) -> list[Scenario]:
    """A short run leaves out the one that takes minutes."""
    short = terminations <= AT_ONCE
    return [play for play in SCENARIOS if not (short and play is hook_that_needs_heartbeats)]


def _drawn(seed: int, plays: list[Scenario]) -> Iterator[Scenario]:
    # Every one comes once before any comes again, so that a short run has them all.
    yield from plays
    draw = random.Random(seed)
    while True:
        yield draw.choices(plays, [SCENARIOS[play] for play in plays])[0]


async def _play(play: Scenario, stage: Stage) -> None:
    await play(stage)
    await stage.read_history()
    await stage.clear()


@asynccontextmanager
async def _replicas(cluster: Cluster, seed: int, *, bugs: bool) -> AsyncIterator[Nemesis]:
    await cluster.api.create(objects.daemon_set("agent", spec={"nodeSelector": WITH_AGENT}))
    await cluster.add_namespace(fenced_namespace(cluster))
    if cluster.has_chart:
        await cluster.install_fence(fenced_namespace(cluster))
    # moto's first call to EC2 takes seconds, in which it serves no queue.
    await cluster.cloud.run_instance()
    async with (
        behind_webhooks(cluster),
        Wires.start(cluster, seed) as one,
        Wires.start(cluster, seed + 1) as other,
    ):
        nemesis = Nemesis([one, other], seed, bugs=bugs)
        await nemesis.start()
        yield nemesis
        nemesis.check_alive()


def _run(cluster: Cluster, stories: list[Story], nemesis: Nemesis) -> Run:
    return Run(stories, nemesis.blows, [str(line) for line in cluster.logged(level="error")])
