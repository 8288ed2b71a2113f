"""python -m handler.lab.chaos. docs/reliability.md describes the method."""

import asyncio
import json
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from handler.core.history import Termination
from handler.lab import chart
from handler.lab.chaos.checker import INVARIANTS, check, no_delete_could_land
from handler.lab.chaos.failover import time_failovers
from handler.lab.chaos.history import Story
from handler.lab.chaos.run import AT_ONCE, Run, run_chaos, run_planted, uncaught
from handler.lab.chaos.soak import growth, soak
from handler.lab.cluster import Cluster
from handler.lab.errors import LabError
from handler.lab.lab import Lab

# The most seconds for which work may stop.
_FAILOVER_TARGETS = {"SIGKILL": 10, "SIGTERM": 2}
_COUNT = click.IntRange(min=1)

# Gives what is wrong.
Trial = Callable[[Cluster], Awaitable[list[str]]]


@click.command()
@click.option("--seed", default=1, show_default=True, help="Fixes the stories and the faults.")
@click.option("--terminations", default=1000, type=_COUNT, show_default=True)
@click.option("--at-once", default=AT_ONCE, type=_COUNT, show_default=True)
@click.option("--planted", is_flag=True, help="Instead, plant bugs for the checker to find.")
@click.option("--failovers", type=_COUNT, help="Instead, time this many of each kind.")
@click.option(
    "--soak", "notices", type=click.IntRange(min=100), help="Instead, send this many notices."
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="A directory for the history and the daemons' logs.",
)
def main(
    *,
    seed: int,
    terminations: int,
    at_once: int,
    planted: bool,
    failovers: int | None,
    notices: int | None,
    keep: Path | None,
) -> None:
    """Run real daemons through faults, and check that nothing is lost."""
    if sum(map(bool, (planted, failovers, notices))) > 1:
        raise click.UsageError("choose one of --planted, --failovers and --soak")
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    trial: Trial = partial(_chaos, seed, terminations, at_once, keep)
    if planted:
        trial = partial(_planted, seed)
    elif failovers:
        trial = partial(_failovers, seed, failovers)
    elif notices:
        trial = partial(_soak, notices)
    try:
        problems = asyncio.run(_in_a_lab(trial, keep))
    except* LabError as failures:
        raise click.ClickException(str(failures.exceptions[0])) from failures
    if problems:
        raise click.ClickException("\n".join(problems))


async def _in_a_lab(trial: Trial, keep: Path | None) -> list[str]:
    async with Lab.start() as lab, Cluster.start(lab, chart.DIRECTORY) as cluster:
        try:
            return await trial(cluster)
        finally:
            for daemon in cluster.daemons if keep else ():
                shutil.copy(daemon.log, str(keep))


async def _chaos(
    seed: int, terminations: int, at_once: int, keep: Path | None, cluster: Cluster
) -> list[str]:
    began, done = time.monotonic(), 0

    def told(story: Story) -> None:
        nonlocal done
        for violation in check([story]):
            click.echo(f"{story.name} ({story.scenario}): {violation.evidence}")
            if keep:
                (keep / f"{story.name}.json").write_text(_as_json(story))
        done += story.terminates
        if story.terminates and done % 100 == 0:
            click.echo(f"{done} terminations after {time.monotonic() - began:.0f} s")

    run = await run_chaos(cluster, seed, terminations, told, at_once)
    if keep:
        (keep / "history.json").write_text(_as_json(run))
    click.echo(f"Seed {seed}: {run.terminations} terminations in {time.monotonic() - began:.0f} s")
    _summarise(run)
    return [f"{v.invariant} in {v.story}: {v.evidence}" for v in run.violations] + run.errors


def _as_json(history: Run | Story) -> str:
    return json.dumps(asdict(history), default=Termination.write)


def _summarise(run: Run) -> None:
    timed = [(pod, s.deadline) for s in run.stories if s.deadline for pod in s.pods]
    late = sum(not pod.signalled or pod.signalled > deadline for pod, deadline in timed)
    broken = Counter(violation.invariant for violation in run.violations)
    tallies = {
        "Stories": Counter(story.scenario for story in run.stories),
        "Faults": Counter(blow.kind for blow in run.blows),
        "Impacts": Counter(str(s.history.impact) for s in run.stories if s.history),
        "Verdicts": Counter(story.outcome for story in run.stories if story.outcome),
        "Violations": {name: broken[name] for name in INVARIANTS},
    }
    for title, tally in tallies.items():
        click.echo(f"{title}: " + ", ".join(f"{n} {name}" for name, n in sorted(tally.items())))
    click.echo(f"Hooks: {sum(len(story.hooks) for story in run.stories)}")
    click.echo(f"Pods told to stop only after their deadline: {late} of {len(timed)}")
    short = sum(story.notes_lost for story in run.stories)
    click.echo(f"Reports that fell short after an unwritable Node and a change of leader: {short}")
    hung = [story for story in run.stories if story.delete_takes]
    lost = sum(no_delete_could_land(s) and not pod.signalled for s in hung for pod in s.pods)
    click.echo(f"Pods behind a hung webhook that faults left no time for: {lost} of {len(hung)}")


async def _planted(seed: int, cluster: Cluster) -> list[str]:
    run = await run_planted(cluster, seed)
    for violation in run.violations:
        click.echo(f"{violation.story}: {violation.invariant}: {violation.evidence}")
    return [f"the checker missed the bug '{name}'" for name in uncaught(run)]


async def _failovers(seed: int, count: int, cluster: Cluster) -> list[str]:
    timed = await time_failovers(cluster, count, seed)
    for name, seconds in timed.items():
        click.echo(f"{name}: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s")
    return [
        f"work stopped for more than {target} s after {name}"
        for name, target in _FAILOVER_TARGETS.items()
        if max(timed[name]) > target
    ]


async def _soak(notices: int, cluster: Cluster) -> list[str]:
    return growth(
        await soak(cluster, notices, lambda sample: click.echo(json.dumps(asdict(sample))))
    )


if __name__ == "__main__":
    main()
