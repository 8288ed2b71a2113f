"""Draws a dashboard's panels with matplotlib, from its own layout, colours and query results."""

import re
from collections import defaultdict

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tests.deploy.prometheus import STEP

COLOURS = {
    "green": "#56a64b",
    "yellow": "#e0b400",
    "orange": "#ff780a",
    "light-red": "#ff7383",
    "red": "#e02f44",
    "dark-red": "#ad0317",
    "purple": "#a352cc",
    "blue": "#3274d9",
}
STYLE = {"font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
INCHES_ACROSS, INCHES_PER_LINE = 16, 0.25


def colour(panel, legend):
    for override in panel["fieldConfig"]["overrides"]:
        if re.fullmatch(override["matcher"]["options"].strip("/"), legend):
            return COLOURS[override["properties"][0]["value"]["fixedColor"]]
    return COLOURS.get(panel["fieldConfig"]["defaults"]["color"].get("fixedColor"))


def written(value, unit):
    if unit == "percentunit":
        return f"{value:.1%}"
    return f"{value:.3g} s" if unit == "s" else f"{value:g}"


def stat(axes, panel, data, span):
    defaults = panel["fieldConfig"]["defaults"]
    [(legend, [(_, value)])] = data.items()
    steps = defaults["thresholds"]["steps"]
    reached = [step["color"] for step in steps if step["value"] is None or value >= step["value"]]
    text = legend if panel["options"]["textMode"] == "name" else written(value, defaults["unit"])
    axes.text(0, 0.5, text, size=22, color=COLOURS[reached[-1]], va="center")
    axes.set_axis_off()


def bargauge(axes, panel, data, span):
    for line, (legend, [(_, value)]) in enumerate(data.items()):
        axes.barh(line, value, height=0.8, color=colour(panel, legend), alpha=0.35)
        axes.text(0, line, f" {legend}   {value:g}", va="center")
    axes.set_ylim(max(len(data), 7) - 0.5, -0.5)
    axes.set_axis_off()


def timeseries(axes, panel, data, span):
    start, end = span
    defaults = panel["fieldConfig"]["defaults"]
    style = defaults["custom"]["drawStyle"]
    stacked = defaultdict(float)
    for legend, points in data.items():
        times, values = [at - start for at, _ in points], [value for _, value in points]
        look = {"label": legend, "color": colour(panel, legend)}
        if style == "bars":
            axes.bar(times, values, STEP * 0.8, [stacked[at] for at in times], **look)
            for at, value in zip(times, values, strict=True):
                stacked[at] += value
        elif style == "points":
            axes.plot(times, values, "o", alpha=0.7, **look)
        else:
            axes.step(times, values, where="post", **look)
    axes.set(xlim=(0, end - start), ylim=(0, axes.get_ylim()[1] * 1.1))
    axes.xaxis.set_major_formatter("+{x:g} s")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=defaults["unit"] == "none"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: written(y, defaults["unit"])))
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.15), ncols=5, frameon=False, fontsize=7,
                columnspacing=0.6, handletextpad=0.3, borderaxespad=0)  # fmt: skip


def draw(dashboard, results, span, path):
    """`results` holds each panel's data by its title."""
    lines = max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in dashboard["panels"]) + 1
    painters = {"stat": stat, "bargauge": bargauge, "timeseries": timeseries}
    with rc_context(STYLE):
        figure = Figure(figsize=(INCHES_ACROSS, lines * INCHES_PER_LINE))
        for panel in dashboard["panels"]:
            x, y, width, height = (panel["gridPos"][key] for key in "xywh")
            is_row = panel["type"] == "row"
            heading = {"size": 12, "weight": "bold"} if is_row else {"size": 10}
            figure.text((x + 0.2) / 24, 1 - (y + 1.1) / lines, panel["title"], **heading)
            if not is_row:
                left, below = (0.9, 1.6) if panel["type"] == "timeseries" else (0.2, 0)
                corner = ((x + left) / 24, 1 - (y + height - below) / lines)
                size = ((width - left - 0.4) / 24, (height - below - 1.5) / lines)
                axes = figure.add_axes((*corner, *size))
                painters[panel["type"]](axes, panel, results[panel["title"]], span)
        figure.savefig(path, dpi=90)
