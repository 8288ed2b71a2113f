"""The invariants. Each is a pure function of one story."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from handler.core.drain import LAST_EFFORT
from handler.core.times import read_time
from handler.lab.chaos.history import Blow, Story
from handler.lab.chaos.impacts import wrong_impacts
from handler.lab.chaos.verdicts import disagreements
from handler.lab.daemon import Line

# For a replica to take the Lease, list the pods and make its last try.
_TO_BEGIN = 8.0
# The longest fault, and a failover.
_STILL_UNWRITTEN = 25.0


@dataclass(frozen=True)
class Violation:
    invariant: str
    story: str
    evidence: str


def _by(at: float | None, limit: float) -> bool:
    return at is not None and at <= limit


def _lost_notice(story: Story) -> Iterator[str]:
    if story.terminates and story.node_deleted is None:
        for pod in story.pods:
            # The verdict must still name it.
            if not (_by(pod.signalled, story.closed) or no_delete_could_land(story)):
                yield f"{pod.name} was never told to stop"
        if story.outcome in {None, "cancelled"}:
            yield f"its verdict is {story.outcome}"


def no_delete_could_land(story: Story) -> bool:
    return bool(story.delete_takes) and story.longest_calm < story.delete_takes + _TO_BEGIN


def longest_calm(story: Story, blows: Iterable[Blow]) -> float:
    """The longest time for a delete in which no fault halted the leader."""
    since, end = max(story.protected_until.values()), (story.deadline or 0) + LAST_EFFORT
    longest = 0.0
    for blow in sorted(blows, key=lambda each: each.began):
        if blow.halts and blow.began < end:
            longest, since = max(longest, blow.began - since), max(since, blow.ended)
    return max(longest, end - since)


def notes_were_lost(lines: Iterable[Line]) -> bool:
    """Whether, by the log of one node, a term took its drain over just after a write had failed."""
    failed_at, drained = -math.inf, False
    for line in sorted(lines, key=lambda each: str(each["timestamp"])):
        event, at = line["event"], read_time(line["timestamp"])
        if event in {"cannot update the Node", "going on without writing the Node"}:
            failed_at = at
        elif event == "the Node is written after all":
            failed_at = -math.inf
        elif event == "draining" and drained and at < failed_at + _STILL_UNWRITTEN:
            return True
        drained = drained or event == "draining"
    return False


def _early_hook(story: Story) -> Iterator[str]:
    for action in story.hooks:
        ended = action.ended or 0
        if action.how == "completed" and ended <= story.closed:
            running = [pod.name for pod in story.pods if not _by(pod.ended, ended)]
            if running and not _by(story.node_deleted, ended):
                yield f"{action.hook.name} was completed while {', '.join(running)} ran"


def _hanging_hook(story: Story) -> Iterator[str]:
    for action in story.hooks:
        if not _by(action.ended, story.closed):
            yield f"{action.hook.name} was still held"
        elif (action.how, action.result) != ("completed", "CONTINUE"):
            yield f"{action.hook.name} {action.how} with {action.result}"


def _early_override(story: Story) -> Iterator[str]:
    for pod in story.pods:
        until = story.protected_until.get(pod.uid, 0)
        if pod.deleted and pod.deleted < min(until, story.closed):
            yield f"{pod.name} was deleted {until - pod.deleted:.1f} s too soon"


def _foreign_touched(story: Story) -> Iterator[str]:
    yield from (f"the Node {name} was written to" for name in story.foreign_writes)
    yield from (f"{p.name} was deleted" for p in story.foreign_pods if _by(p.deleted, story.closed))
    for action in story.foreign_hooks:
        if action.how == "completed":
            yield f"{action.hook.name} was completed"
        elif action.heartbeats:
            yield f"{action.hook.name} got a heartbeat"


def _leaked_pod(story: Story) -> Iterator[str]:
    yield from (f"{name} is in no ReplicaSet" for name in story.strays)


def _stopped_early(story: Story) -> Iterator[str]:
    for pod in story.pods:
        until = story.held_until.get(pod.uid, 0)
        if pod.deleted and pod.deleted < min(until, story.closed):
            yield f"{pod.name} was stopped {until - pod.deleted:.1f} s too soon"


def _leaked_placeholder(story: Story) -> Iterator[str]:
    yield from (f"{name} stands for no pod" for name in story.placeholders)


INVARIANTS: dict[str, Callable[[Story], Iterator[str]]] = {
    "lost notice": _lost_notice,
    "hook completed early": _early_hook,
    "hook left hanging": _hanging_hook,
    "budget overridden early": _early_override,
    "foreign object touched": _foreign_touched,
    "released pod leaked": _leaked_pod,
    "pod stopped with nowhere to go": _stopped_early,
    "placeholder leaked": _leaked_placeholder,
    "impact disagrees with the kubelets": wrong_impacts,
    "verdict disagrees with the kubelets": disagreements,
}


def check(stories: Iterable[Story]) -> list[Violation]:
    return [
        Violation(name, story.name, evidence)
        for story in stories
        for name, invariant in INVARIANTS.items()
        for evidence in invariant(story)
    ]
