"""The benchmark's command."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

import click

from handler.lab import control_plane
from handler.lab.bench import confinement, plot, report
from handler.lab.bench.contestants import LIFECYCLE_MANAGER, NTH, Contestant, contestants
from handler.lab.bench.seeding import seeded
from handler.lab.bench.trials import run_trial
from handler.lab.bench.works import WORKS, Work
from handler.lab.errors import LabError
from handler.lab.messages import WARNING_SECONDS, timestamp
from handler.lab.programs import find_program

RESULTS, PLOT = "results.jsonl", "pods-warned.png"
_PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True)
_DISTURBED = 0.2  # cores

Entries = Sequence[tuple[Work, Contestant]]


@click.command(context_settings={"show_default": True})
@click.option(
    "--work",
    "-w",
    "works",
    type=click.Choice(list(WORKS)),
    multiple=True,
    help="Repeatable. Default: all.",
)
@click.option("--contestant", "-c", "names", multiple=True, help="Repeatable. Default: all.")
@click.option("--nth", type=_PROGRAM, help="The program of aws-node-termination-handler.")
@click.option("--lifecycle-manager", type=_PROGRAM, help="The program of lifecycle-manager.")
@click.option("--repeats", type=click.IntRange(0), default=3, help="0 only reports the saved runs.")
@click.option("--nodes", type=click.IntRange(1, 5000), help="In place of each work's own number.")
@click.option("--pods", type=click.IntRange(1, 100), help="On each node, likewise.")
@click.option(
    "--cut-off",
    type=click.IntRange(1, WARNING_SECONDS),
    default=WARNING_SECONDS,
    help="Seconds after which a run is stopped.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/bench",
    help="Runs are added to those saved here.",
)
def main(  # noqa: PLR0913 - one for each option
    *,
    works: Sequence[str],
    names: Sequence[str],
    nth: str | None,
    lifecycle_manager: str | None,
    repeats: int,
    nodes: int | None,
    pods: int | None,
    cut_off: int,
    out: Path,
) -> None:
    """Measure spot-handler, the floor, kubectl drain, and the peers whose programs are given."""
    programs = {NTH: nth, LIFECYCLE_MANAGER: lifecycle_manager}
    known = contestants({name: Path(path) for name, path in programs.items() if path})
    if unknown := [name for name in names if name not in known]:
        raise click.UsageError(
            f"there is no contestant {unknown[0]}: choose from {', '.join(known)}, "
            "or give a peer's program with --nth or --lifecycle-manager"
        )
    entries = [
        (WORKS[work].resized(nodes, pods), known[name])
        for work in works or WORKS
        for name in names or known
        if work in known[name].works
    ]
    if not entries:
        raise click.UsageError(
            f"{names[0]} takes part only in {', '.join(sorted(known[names[0]].works))}"
        )
    try:
        report.load(out / RESULTS)
        if repeats:
            _measure(entries, repeats, cut_off, out)
        _report(out)
    except (LabError, OSError) as error:
        raise click.ClickException(str(error)) from error


def _measure(entries: Entries, repeats: int, cut_off: int, out: Path) -> None:
    for directory in ("clusters", "logs"):
        (out / directory).mkdir(parents=True, exist_ok=True)
    if any(contestant.is_peer for _, contestant in entries):
        _fetch_programs()
        confinement.leave_the_network()
    # In rounds, so that a drift of the machine's speed meets every contestant alike.
    for _ in range(repeats):
        for work, contestant in entries:
            asyncio.run(_run(work, contestant, cut_off, out))


def _fetch_programs() -> None:
    """While there is a network, and in a child, since fetching leaves threads behind."""
    if child := os.fork():
        if os.waitpid(child, 0)[1]:
            raise LabError("the lab's programs could not be fetched")
        return
    status = 1
    try:
        for program in (*control_plane.PROGRAMS, "kubectl", "helm"):
            asyncio.run(find_program(program))
        status = 0
    except LabError as error:
        click.echo(error, err=True)
    finally:
        os._exit(status)


async def _run(work: Work, contestant: Contestant, cut_off: int, out: Path) -> None:
    began, name = time.monotonic(), f"{work.title}-{contestant.name}"
    etcd = await seeded(work, out / "clusters")
    result = await run_trial(work, etcd, contestant, cut_off, out / "logs" / f"{name}.log")
    with (out / RESULTS).open("a") as saved:
        saved.write(json.dumps({"at": timestamp(), **result}) + "\n")
    noise = result["disturbance"]
    warning = f"; other programs used {noise:.1f} cores" if noise > _DISTURBED else ""
    click.echo(f"{name}: done in {time.monotonic() - began:.0f} s{warning}", err=True)


def _report(out: Path) -> None:
    runs = report.load(out / RESULTS)
    if not runs:
        raise LabError(f"no run is saved in {out}: leave out --repeats 0")
    click.echo(report.tables(runs))
    groups = report.grouped(runs)
    if storms := [size for size in groups if size[0] == "storm"]:
        plot.draw(groups[max(storms)], out / PLOT)
        click.echo(f"The plot is {out / PLOT}", err=True)


if __name__ == "__main__":
    main()
