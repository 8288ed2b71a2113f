"""Judges the impact in a NodeTermination by the kubelets' histories."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from handler.core.history import Impact
from handler.core.recovery import PRECISION
from handler.lab.chaos.history import Story
from handler.lab.kubelets import PodLife


def seconds_with_fewer(lives: Sequence[PodLife], count: int) -> float:
    """From the first stop of one of a workload's pods to the last start."""
    spans = [
        (life.ready, min(life.deleted or math.inf, life.ended or math.inf))
        for life in lives
        if life.ready
    ]
    first, last = min(end for _, end in spans), max(start for start, _ in spans)
    times = sorted({at for span in spans for at in span if first <= at <= last})
    return sum(
        until - at
        for at, until in pairwise(times)
        if sum(start <= at < end for start, end in spans) < count
    )


def wrong_impacts(story: Story) -> Iterator[str]:
    if not story.expects_history:
        return
    if (status := story.history) is None or status.impact is None:
        yield "no impact was reported"
        return
    reported = {each.name: each for each in status.workloads}
    may_lack = status.incomplete or story.notes_lost
    for name, seconds in story.seconds_down.items():
        each = reported.pop(name, None)
        said = each.down_seconds if each else 0
        if each is None and may_lack:
            continue
        if said is not None and abs(said - seconds) > PRECISION:
            yield f"{name} was down for {seconds:.1f} s, not {said}"
        elif each and seconds > PRECISION and each.impact in {Impact.NONE, Impact.DEGRADED}:
            yield f"{name} was down for {seconds:.1f} s, and is called {each.impact}"
        elif each and not seconds and said is None and each.impact == Impact.OUTAGE:
            yield f"{name} was never down, and is called an outage"
    bare = {life.name for life in story.bound if "ownerReferences" not in life.pod["metadata"]}
    bare -= {life.name for life in story.bound if life.workload in story.seconds_down}
    for name in bare:
        if not (reported.pop(name).lost if name in reported else may_lack):
            yield f"{name} was lost, and is not named"
    yield from (f"{name} is named, and was not there" for name in reported)
