"""One termination, drawn. The bars are ASCII, so that they survive a ticket or a chat."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from handler.admin.history import impact_so_far
from handler.admin.remedies import remedies
from handler.admin.words import count, some, span
from handler.cli._output import IMPACT_STYLES, Output, printable
from handler.core.capacity import NO_POOL
from handler.core.history import (
    Impact,
    PodTimeline,
    Termination,
    impact_in_words,
    severity,
    workload_in_words,
)
from handler.core.times import write_time
from handler.core.verdict import Finding, Outcome, Wait

_WIDEST_BAR, _NARROWEST_BAR, _NOTE = 48, 20, 40
_SHORT_DEADLINE = 300
_SHORTEST_WAIT = 2
_ENDINGS: dict[str, str] = {
    Finding.UNWARNED: "no SIGTERM in time",
    Finding.UNCONFIRMED: "end not confirmed",
    Finding.STILL_RUNNING: "still running",
    Finding.OVERRIDDEN: "deleted after a refused eviction",
    Finding.EVICTION_FAILED: "deleted after a failed eviction",
    Finding.GRACE_CUT: "killed early",
    Finding.AGENTS_NOT_STOPPED: "not stopped",
    Finding.AGENTS_RETURNED: "came back",
}


@dataclass(frozen=True)
class _Row:
    label: str
    # Each from, until and its character. Later ones are drawn over earlier ones.
    stretches: Sequence[tuple[float, float, str]]
    note: str
    style: str = ""


@dataclass(frozen=True)
class _Scale:
    start: float
    end: float
    deadline: float | None
    width: int

    def _column(self, at: float) -> int:
        share = (at - self.start) / (self.end - self.start)
        return round(min(max(share, 0), 1) * (self.width - 1))

    def bar(self, stretches: Iterable[tuple[float, float, str]]) -> str:
        cells = [" "] * self.width
        for since, until, character in stretches:
            first = self._column(since)
            for column in range(first, max(self._column(until), first + 1)):
                cells[column] = character
            if until > self.end:
                cells[-1] = ">"
        if self.deadline is not None and self.deadline <= self.end:
            column = self._column(self.deadline)
            cells[column] = "|" if cells[column] == " " else "!"
        return "".join(cells)

    def axis(self) -> str:
        last = f"+{span(self.end - self.start)}"
        return "0s".ljust(self.width - len(last)) + last


def show_termination(out: Output, name: str, termination: Termination) -> None:
    style = IMPACT_STYLES.get(impact_so_far(termination), "")
    out.say((impact_in_words(termination), f"bold {style}"))
    out.say()
    out.table(("", ""), _facts(name, termination))
    pods = sorted(termination.pods, key=lambda p: (p.agent, p.told is None, p.told or 0, p.pod))
    if rows := [*_workload_rows(termination), *(_pod_row(termination, pod) for pod in pods)]:
        out.say()
        _draw(out, termination, rows)
    if (unlisted := termination.pod_count - len(pods)) > 0:
        out.say(f"Not stored: {count(unlisted, 'more pod')}, which fared no worse.")
    elif termination.incomplete:
        out.say(("Some pods or workloads are missing from this account.", "yellow"))
    if found := remedies(termination):
        out.say()
        out.say(("What to change", "bold"))
    texts: dict[str, list[str]] = {}
    for remedy in found:
        texts.setdefault(some(remedy.subjects), []).append(remedy.text)
    for subjects, own in texts.items():
        out.say("  ", (subjects, "yellow"))
        for text in own:
            out.say("    ", text)


def _offset(termination: Termination, at: float) -> str:
    return ("+" if at > termination.started - 0.5 else "-") + span(abs(at - termination.started))


def _facts(name: str, termination: Termination) -> list[tuple[str, str]]:
    where = (termination.instance, termination.instance_type, termination.zone)
    pool = f", pool {termination.pool}" * (termination.pool not in {"", NO_POOL})
    limit = termination.deadline
    deadline = "no deadline" if limit is None else f"deadline at {_offset(termination, limit)}"
    notices = [
        f"{notice.cause} at {_offset(termination, notice.issued)}"
        + (f" ({said})" if (said := ", ".join(filter(None, (notice.name, notice.detail)))) else "")
        for notice in termination.notices
    ]
    if termination.outcome is None:
        drain = "under way" if termination.impact is None else "no leader gave a verdict"
    else:
        at = termination.verdict_at
        drain = "" if at is None else f"ended at {_offset(termination, at)}: "
        drain += termination.summary or termination.outcome
    return [
        ("Name", name),
        ("Node", f"{termination.node} ({', '.join(filter(None, where))}{pool})"),
        ("Began", f"{write_time(int(termination.started))}, for {termination.cause}; {deadline}"),
        *([("Notices", "; ".join(notices))] if notices else []),
        ("Drain", drain),
    ]


def _workload_rows(termination: Termination) -> list[_Row]:
    hurt = [each for each in termination.workloads if each.impact != Impact.NONE]
    rows = []
    for each in sorted(hurt, key=lambda each: (severity(each.impact), -(each.down_seconds or 0))):
        label = f"{each.kind} {each.workload.path}"
        note = workload_in_words(each).removeprefix(f"{label} ")
        mark = "#" if each.impact == Impact.OUTAGE else "?"
        down = [(since, until, mark) for since, until in each.down]
        rows.append(_Row(label, down, note, IMPACT_STYLES.get(each.impact, "")))
    return rows


def _pod_row(termination: Termination, pod: PodTimeline) -> _Row:
    start, unseen = termination.started, float("inf")
    if termination.outcome in {None, Outcome.CANCELLED}:
        # Nothing says that it will run on.
        unseen = termination.verdict_at or termination.observed or start
    stretches = [(start, pod.told or pod.ended or unseen, ".")]
    if pod.told is not None:
        stretches.append((pod.told, pod.ended or unseen, "="))
    times = ["no SIGTERM" if pod.told is None else f"SIGTERM {_offset(termination, pod.told)}"]
    if pod.ended is not None:
        times.append(f"ended {_offset(termination, pod.ended)}")
    notes = [", ".join(times), *["agent"] * pod.agent]
    bad = [
        words for kind, words in _ENDINGS.items() if pod.pod in termination.findings.get(kind, ())
    ]
    notes += bad
    if bad and pod.granted is not None and pod.granted < pod.grace:
        notes.append(f"grace {span(pod.granted)} of {span(pod.grace)}")
    # Every pod is held for a moment while the drain looks at it, which explains nothing.
    if pod.waited and (pod.told is None or pod.told >= start + _SHORTEST_WAIT):
        notes.append(str(Wait(pod.waited)))
    return _Row(pod.pod, stretches, "; ".join(notes), "yellow" if bad else "")


def _end(termination: Termination) -> float:
    """Neither a hook's two days nor a long outage may squeeze the pods into one column."""
    start, deadline = termination.started, termination.deadline
    moments = [at for pod in termination.pods for at in (pod.told, pod.ended) if at is not None]
    end = max(start + 10, termination.verdict_at or 0, *moments)
    if deadline is not None and deadline - start <= max(_SHORT_DEADLINE, 3 * (end - start)):
        end = max(end, deadline)
    recovered = max((until for w in termination.workloads for _, until in w.down), default=0)
    return max(end, min(recovered, start + max(120, 2 * (end - start))))


def _draw(out: Output, termination: Termination, rows: Sequence[_Row]) -> None:
    room = out.width - max(len(printable(row.label)) for row in rows) - 4
    beside = room >= _NARROWEST_BAR
    width = max(_NARROWEST_BAR, min(_WIDEST_BAR, room - _NOTE if beside else out.width - 2))
    scale = _Scale(termination.started, _end(termination), termination.deadline, width)
    if beside:
        drawn = [(row.label, (scale.bar(row.stretches), row.style), row.note) for row in rows]
        out.table(("", scale.axis(), ""), drawn)
    else:
        out.say("  ", (scale.axis(), "bold"))
        for row in rows:
            out.say(row.label, (f": {row.note}", "dim"))
            out.say("  ", (scale.bar(row.stretches).rstrip(), row.style))
    key = "# down  . running  = stopping  > goes on"
    if scale.deadline is not None and scale.deadline <= scale.end:
        key += "  | deadline  ! past it"
    out.say((key, "dim"))
