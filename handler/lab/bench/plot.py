"""Draws pods warned over time, from each contestant's middle run of a storm."""

import math
from collections.abc import Mapping
from pathlib import Path

from handler.lab.bench.contestants import FLOOR, OURS
from handler.lab.bench.report import Runs, all_pods
from handler.lab.bench.trials import CURVE_STEP, Result
from handler.lab.messages import WARNING_SECONDS

# Told apart without colour vision too.
_COLOURS = {"spot": "#0072b2", "floor": "#000000", "kubectl": "#009e73", "nth": "#d55e00"}
_DASHES = {"tuned": "--", "cached": "-.", FLOOR: ":"}


def _middle(runs: Runs) -> Result:
    ranked = sorted(runs, key=lambda run: (run["last_eviction"] or math.inf, -run["warned"]))
    return ranked[len(ranked) // 2]


def draw(contestants: Mapping[str, Runs], path: Path) -> None:
    # Imported late, since numpy starts threads, and then no namespace can be entered.
    from matplotlib.figure import Figure  # noqa: PLC0415

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, runs in contestants.items():
        run, words = _middle(runs), name.split("-")
        points = [(step * CURVE_STEP, pods) for step, pods in enumerate(run["curve"])]
        if run["last_eviction"] is None:
            points.append((run["cut_off"], run["warned"]))
        axes.plot(
            *zip(*points, strict=True),
            label=name,
            color=_COLOURS.get(words[0], "#cc79a7"),
            linestyle=_DASHES.get(words[-1], "-"),
            linewidth=2.5 if name == OURS else 1.5,
        )
    axes.set(
        title=f"{run['nodes']:,} nodes with {run['pods']} pods each, reclaimed at once",
        xlabel="Seconds since the warnings were queued",
        ylabel="Pods told to stop",
        xlim=(0, WARNING_SECONDS),
        ylim=(0, all_pods(run) * 1.02),
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120)
