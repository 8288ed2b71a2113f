"""Judges the verdict on a Node's record by the kubelets' histories, both ways."""

import math
from collections.abc import Iterator

from handler.core.drain import LAST_EFFORT
from handler.core.verdict import UNLISTED
from handler.lab.chaos.history import Story
from handler.lab.kubelets import PodLife

# A daemon's clock may be 2 s off, and a kubelet hears a moment late. What happens this close to
# the deadline or the verdict may be reported either way.
LEEWAY = 3.0
# A successor counts once it has been Ready for this long.
_SUCCESSOR_SETTLES = 2.0
_LAST_MINUTE = 60.0


def disagreements(story: Story) -> Iterator[str]:
    if story.verdict_at is None or story.outcome == "cancelled":
        return
    pods = {f"{pod.namespace}/{pod.name}": _Pod(story, pod) for pod in story.bound}
    for name, pod in pods.items():
        for words, kinds in pod.harms():
            if "eviction_failed" in kinds and name in story.findings.get("eviction_failed", ()):
                continue
            if story.notes_lost and kinds[0] in {"overridden", "agents_returned"}:
                continue
            if story.outcome == "clean":
                yield f"the verdict is clean, but {name} {words}"
            elif "unwarned" in kinds and _gave_up_listing(story):
                continue
            elif not any(name in story.findings.get(kind, ()) for kind in kinds):
                yield f"{name} {words}, but is not named under {kinds[0]}"
    yield from _groundless(story, pods)


def _groundless(story: Story, pods: dict[str, "_Pod"]) -> Iterator[str]:
    for kind, names in story.findings.items():
        for name in names:
            if kind == "budgets":
                true = bool(story.refused_until)
            elif name == UNLISTED:
                true = _gave_up_listing(story)
            else:
                true = name in pods and kind in _TRUE_OF and _TRUE_OF[kind](pods[name])
            if not true:
                yield f"{name} is named under {kind}, which is not true of it"
    grounds = _GROUNDS.get(story.outcome or "")
    if grounds and not any(story.findings.get(kind) for kind in grounds):
        yield f"the verdict is {story.outcome}, but names no pod for it"


def _gave_up_listing(story: Story) -> bool:
    """A leader that gets no list can name no pod, and may say so once its last effort is over."""
    over = (story.deadline or math.inf) + LAST_EFFORT - LEEWAY
    return UNLISTED in story.findings.get("unwarned", ()) and (story.verdict_at or 0) >= over


def _was_evicted(life: PodLife) -> bool:
    """The API server leaves this condition on a pod whose eviction it has granted."""
    conditions = life.pod["status"].get("conditions", ())
    return any(each.get("reason") == "EvictionByEvictionAPI" for each in conditions)


class _Pod:
    """One pod's history up to the end of its story. What had not happened by then is at inf."""

    def __init__(self, story: Story, life: PodLife) -> None:
        def when(at: float | None) -> float:
            return at if at is not None and at <= story.closed else math.inf

        self._story, self._life = story, life
        self._told, self._ended = when(life.signalled), when(life.ended)
        self._verdict = story.verdict_at or math.inf
        self._due = min(self._verdict, story.deadline or math.inf)
        own_grace = life.pod["spec"]["terminationGracePeriodSeconds"]
        self._shortened = self._told < math.inf and (life.grace or 0) < own_grace

    def harms(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """What surely befell it, each with the findings that may report it."""
        story, life = self._story, self._life
        if any(self._succeeds(earlier) for earlier in story.bound):
            yield "came back", ("agents_returned", "returned")
            return
        if life.bound < self._due - LEEWAY and self._told > self._due + LEEWAY:
            yield "was not told in time", ("unwarned", "agents_not_stopped")
        elif life.bound < self._due - LEEWAY and self._ended > self._due + LEEWAY:
            yield "ran on", ("still_running", "unwarned", "agents_not_stopped")
        elif self._shortened and life.how == "killed" and self._ended < math.inf:
            yield "had its grace period cut", ("grace_cut", "still_running", "agents_not_stopped")
        if self._told < min(story.refused_until.get(life.uid, 0), self._verdict + LEEWAY):
            if life.uid in story.refused_by_webhook:
                # No leader need have heard the refusal.
                yield "was deleted past a webhook", ("overridden", "eviction_failed")
            else:
                yield "was deleted past its budget", ("overridden",)

    def _succeeds(self, earlier: PodLife) -> bool:
        # A pod that its own controller replaced, as in a rollout, was not evicted.
        return (
            earlier.workload == self._life.workload
            and (earlier.deleted or math.inf) < self._life.bound
            and _was_evicted(earlier)
        )

    def overridden(self) -> bool:
        return self._life.uid in self._story.refused_until and self.deleted()

    def deleted(self) -> bool:
        return self._told < math.inf and not _was_evicted(self._life)

    def eviction_failed(self) -> bool:
        # A pod that has gone no longer shows whether the eviction or the delete came first.
        unknowable = self._story.unanswered and self._ended <= self._verdict + LEEWAY
        return self.deleted() or (self._told < math.inf and unknowable)

    def grace_cut(self) -> bool:
        # A leader that first looks after the time of the kill cannot know of an earlier exit.
        # Its predecessor's note counts that time from when the delete was sent.
        sent = self._told - self._story.delete_takes
        unknowable = sent + (self._life.grace or 0) <= self._verdict + LEEWAY
        return self._shortened and (self._life.how == "killed" or unknowable)

    def unwarned(self) -> bool:
        return self._told > self._due - LEEWAY

    def still_running(self) -> bool:
        return self._told <= self._verdict + LEEWAY and self.not_stopped()

    def not_stopped(self) -> bool:
        return self._ended > self._due - LEEWAY

    def returned(self) -> bool:
        life = self._life
        return any(
            earlier.workload == life.workload and (earlier.deleted or math.inf) < life.bound
            for earlier in self._story.bound
        )

    def no_capacity(self) -> bool:
        # A placeholder is bound a moment after its node has come, or later if the API is slow.
        deadline = self._story.deadline or math.inf
        return self._life.uid in self._story.held_until and self._told > deadline - _LAST_MINUTE

    def surged(self) -> bool:
        return self._story.refused_until.get(self._life.uid, math.inf) < self._told

    def not_surged(self) -> bool:
        ready = self._story.refused_until.get(self._life.uid, -math.inf)
        return self._told < ready + _SUCCESSOR_SETTLES + LEEWAY


# No story gives grounds for any other finding.
_TRUE_OF = {
    "overridden": _Pod.overridden,
    "eviction_failed": _Pod.eviction_failed,
    "grace_cut": _Pod.grace_cut,
    "unwarned": _Pod.unwarned,
    "still_running": _Pod.still_running,
    "agents_not_stopped": _Pod.not_stopped,
    "agents_returned": _Pod.returned,
    "returned": _Pod.returned,
    "no_capacity": _Pod.no_capacity,
    "surged": _Pod.surged,
    "not_surged": _Pod.not_surged,
}
_GROUNDS = {
    "budget_overridden": ("overridden",),
    "grace_cut": ("grace_cut",),
    "pods_remaining": ("unwarned", "still_running"),
    "agent_not_stopped": ("agents_not_stopped", "agents_returned"),
    "kubelet_unreachable": ("unconfirmed",),
}
