"""When each of a workload's pods served. The times are the objects' own, so any leader agrees."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from handler.core.history import ReadySpan
from handler.core.plan import NEVER
from handler.core.pod import Pod
from handler.core.workload import Workload

# At each time, how many pods serve from then on.
Counts = Sequence[tuple[float, int]]
# A workload is read again this soon after one of its pods has stopped.
_READ_WITHIN = 3.0
# A watch can have stalled for this long before anyone knows it.
_UNNOTICED_STALL = 15.0


@dataclass(frozen=True, slots=True)
class Controller:
    """What a read of the workload itself tells."""

    # The top controller, for reports.
    top: Workload
    api_version: str = ""
    uid: str = ""
    selector: str = ""
    replicas: int | None = None
    failed: bool = False
    complete: bool = False


class Readiness:
    """One for each workload, shared by all the terminations that displace it."""

    def __init__(self, workload: Workload, *, completes: bool) -> None:
        """For pods that run to completion, a span is the time that one ran."""
        self.workload, self.completes = workload, completes or workload.kind in {"Pod", "Job"}
        self.controller = Controller(workload)
        self.read_at = -NEVER
        # Whether the spans cover all of its pods. Work is lost whatever its other pods do.
        self.listed = self.completes
        # While it is not listed: until when its pods were seen.
        self.seen_at = NEVER
        # By uid, in order.
        self.spans: dict[str, list[ReadySpan]] = {}
        # From when it wanted how many replicas.
        self.wanted: list[tuple[float, int]] = []
        self._counts: dict[bool, Counts] = {}
        # By uid, the newest version seen.
        self._versions: dict[str, int] = {}

    def see(self, pod: Pod, now: float) -> bool:
        """True if the pod has just been found to have stopped serving."""
        # Lists and watches overtake each other, and times in whole seconds cannot order them.
        if pod.version < self._versions.get(pod.uid, 0) and not pod.ended:
            return False
        self._versions[pod.uid] = pod.version
        deleted = NEVER if pod.killed_at is None else pod.killed_at - (pod.granted or 0)
        runs = not (pod.pending or pod.finished) if self.completes else pod.ready
        since = pod.created if self.completes else pod.ready_changed
        known = spans = self.spans.get(pod.uid, [])
        if runs and not (spans and since <= spans[-1].since):
            if spans and spans[-1].until is None:
                # It was not Ready for a moment that we missed.
                spans[-1].until = since
            spans = self.spans[pod.uid] = [*spans[-9:], ReadySpan(uid=pod.uid, since=since)]
            self._counts = {}
        elif runs and pod.serves and (spans[-1].until, spans[-1].until_latest) == (since, None):
            # It stopped being Ready, and became so again, in the second in which it first was.
            spans[-1].until, self._counts = None, {}
        if self.completes and spans and pod.finished_by_itself:
            del self.spans[pod.uid]
            return False
        unready = NEVER if runs or self.completes else pod.ready_changed
        if not spans or (((span := spans[-1]).until or NEVER) <= now and not span.until_latest):
            # The first news of its end is the exact one: later deletes move the timestamp.
            return False
        # A state from before it served says nothing of when it stopped.
        times = [at for at in (deleted, unready) if at >= span.since or not known]
        stop = min([*times, now if pod.ended or deleted < NEVER else NEVER])
        return stop < NEVER and self.close(span, stop)

    def close(self, span: ReadySpan, at: float, latest: float | None = None) -> bool:
        if span.until is not None and (span.until_latest or span.until) <= at:
            return False
        span.until, span.until_latest, self._counts = max(at, span.since), latest, {}
        return True

    def take_list(
        self, pods: Sequence[Pod], known: Iterable[str], now: float, *, surges: bool = False
    ) -> None:
        """Those of the pods `known` that are missing went unseen, since we lost sight of them.

        With `surges`, a Deployment's pod may have served on after its replacement was made.
        """
        present, seen = {pod.uid for pod in pods}, min(self.seen_at, now)
        gone = [self.spans[uid][-1] for uid in known if uid in self.spans and uid not in present]
        unknown = sorted(pod.created for pod in pods if pod.uid not in self.spans)
        recent = [at for at in unknown if at >= seen - _UNNOTICED_STALL]
        births = [at for at in recent if at >= int(seen)] or recent
        for span in (span for span in gone if span.until is None):
            # Its replacement dates its end: a ReplicaSet makes one at once, the others later.
            born = births.pop(0) if births else None
            at_once = self.workload.kind in {"Deployment", "ReplicaSet", "Rollout"}
            since = seen - _UNNOTICED_STALL if born and born < int(seen) else seen
            latest = born if born and not (surges and at_once) else now
            self.close(span, born if born and at_once else since, latest)
        for pod in pods:
            self.see(pod, now)
        self.listed, self.seen_at = True, NEVER

    def lose_sight(self, at: float) -> None:
        self.listed, self.seen_at = False, min(self.seen_at, at)
        # A restore of etcd takes versions back.
        self._versions.clear()

    def take_stored(self, stored: Iterable[ReadySpan], seen_at: float) -> None:
        for span in stored:
            spans = self.spans.setdefault(span.uid, [])
            if (own := next((s for s in spans if s.since == span.since), None)) is None:
                spans.append(span)
                spans.sort(key=lambda each: each.since)
            elif span.until is not None:
                self.close(own, span.until, span.until_latest)
        self._counts = {}
        self.lose_sight(seen_at)

    def take_controller(self, controller: Controller, now: float) -> None:
        replicas = controller.replicas
        if replicas is not None and not (self.wanted and self.wanted[-1][1] == replicas):
            # A scale-down stops a pod at once, and we read of it a moment later.
            since = max(self.read_at - 1, now - _READ_WITHIN)
            stops = (end_of(spans[-1], latest=False) for spans in self.spans.values())
            changed = min((at for at in stops if since <= at <= now), default=now)
            # In a rollout more pods are Ready than it wants, and it will not get back to that.
            self.wanted.append((changed if self.wanted or not replicas else -NEVER, replicas))
        self.controller, self.read_at = controller, now

    def counts(self, *, latest: bool) -> Counts:
        """With `latest`, each pod that went unseen served for as long as it can have."""
        if latest not in self._counts:
            changes: Counter[float] = Counter()
            for span in (span for spans in self.spans.values() for span in spans):
                changes[span.since] += 1
                changes[end_of(span, latest=latest)] -= 1
            times = sorted(changes)
            self._counts[latest] = list(
                zip(times, accumulate(map(changes.__getitem__, times)), strict=True)
            )
        return self._counts[latest]


def end_of(span: ReadySpan, *, latest: bool) -> float:
    return NEVER if span.until is None else (latest and span.until_latest) or span.until
