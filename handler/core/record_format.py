"""The record as the JSON of an annotation. A kubelet can write it, so reading trusts nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from handler.core.envelope import LONGEST_FIELD
from handler.core.notice import Cause, Notice
from handler.core.record import MOST_NOTICES, Mark, Notes, Record
from handler.core.times import read_time, write_time
from handler.core.verdict import Finding, Outcome, Verdict, Wait, joined

VERSION = 1
LARGEST_RECORD = 192 * 1024
# Release 0.1.0 takes these for damage under `findings`, so they have a key of their own.
_LATER_FINDINGS = frozenset({Finding.EVICTION_FAILED})

_Time = Annotated[float, BeforeValidator(read_time)]
_Text = Annotated[str, Field(max_length=LONGEST_FIELD)]
_Names = list[Annotated[str, Field(max_length=512)]]
_Times = Annotated[
    dict[Annotated[str, Field(max_length=2 * LONGEST_FIELD)], _Time],
    Field(max_length=MOST_NOTICES),
]


class DamagedRecordError(Exception):
    pass


class NewerRecordError(Exception):
    """A later release wrote it: leave it as it is."""


class _Notice(BaseModel):
    cause: Cause
    issued: _Time
    deadline: _Time | None = None
    # Release 0.1.0 takes a drill's `deadline` for damage. It drops this, and overrides no budget.
    drill_deadline: _Time | None = None
    expires: _Time | None = None
    name: _Text = ""
    group: _Text = ""
    detail: _Text = ""


class _Verdict(BaseModel):
    outcome: Outcome
    at: _Time
    covers: _Times = {}


class _Notes(BaseModel):
    cuts: _Times = {}
    owners: _Times = {}
    waits: Annotated[
        dict[Annotated[str, Field(max_length=512)], tuple[_Text, _Text]],
        Field(max_length=MOST_NOTICES),
    ] = {}
    in_balancers: bool = False
    admits_agents: bool = False


class _Record(BaseModel):
    instance: _Text
    notices: Annotated[list[_Notice], Field(max_length=MOST_NOTICES)] = []
    ended: _Times = {}
    released: _Times = {}
    started: _Time | None = None
    boot_id: _Text = ""
    admitted: bool = False
    marks: frozenset[Mark] = frozenset()
    findings: dict[Finding, _Names] = {}
    # A kind that this release does not know is dropped.
    more_findings: dict[str, _Names] = {}
    verdict: _Verdict | None = None
    notes: _Notes | None = None
    queued: bool = False


def read_record(text: str) -> Record:
    stored = _stored(text)
    notices = list(map(_read_notice, stored.notices))
    fields = dict(stored)
    more = fields.pop("more_findings")
    converted: dict[str, Any] = {
        "notices": {notice.slot: notice for notice in notices},
        "findings": joined(stored.findings, more),
        "verdict": Verdict(**dict(stored.verdict)) if stored.verdict else None,
        "notes": _read_notes(stored.notes) if stored.notes else Notes(),
    }
    return Record(**fields | converted)


def _read_notice(stored: _Notice) -> Notice:
    notice = Notice(**{key: value for key, value in stored if key != "drill_deadline"})
    if notice.forced != (notice.deadline is not None):
        raise DamagedRecordError(f"the deadline of {notice.slot} does not suit its cause")
    if notice.cause is Cause.LIFECYCLE_HOOK and not (notice.name and notice.group):
        raise DamagedRecordError("a hook lacks its name or its group")
    return (
        replace(notice, deadline=stored.drill_deadline) if notice.cause is Cause.DRILL else notice
    )


def _read_notes(notes: _Notes) -> Notes:
    waits: dict[str, Any] = {"waits": {path: Wait(*wait) for path, wait in notes.waits.items()}}
    return Notes(**dict(notes) | waits)


def _stored(text: str) -> _Record:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise DamagedRecordError(f"not JSON: {error}") from error
    version = value.get("version") if isinstance(value, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedRecordError("it has no version")
    if version > VERSION:
        raise NewerRecordError(f"it is of version {version}, and this release reads {VERSION}")
    if len(text) > LARGEST_RECORD:
        raise DamagedRecordError(f"longer than {LARGEST_RECORD} characters")
    try:
        return _Record.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DamagedRecordError(f"{place:.80}: {first['msg']:.120}") from error


def write_record(record: Record) -> str:
    verdict, findings = record.verdict, joined(record.findings).items()
    stored = {
        "version": VERSION,
        "instance": record.instance,
        "notices": [_notice(record.notices[slot]) for slot in sorted(record.notices)],
        "ended": _times(record.ended),
        "released": _times(record.released),
        "started": _time(record.started),
        "boot_id": record.boot_id,
        "admitted": record.admitted,
        "queued": record.queued,
        "marks": sorted(record.marks),
        "findings": {kind.value: names for kind, names in findings if kind not in _LATER_FINDINGS},
        "more_findings": {kind.value: names for kind, names in findings if kind in _LATER_FINDINGS},
        "verdict": verdict
        and {"outcome": verdict.outcome, "at": _time(verdict.at), "covers": _times(verdict.covers)},
        "notes": _present(
            {
                "cuts": _times(record.notes.cuts),
                "owners": _times(record.notes.owners),
                "waits": {path: (w.reason, w.detail) for path, w in record.notes.waits.items()},
                "in_balancers": record.notes.in_balancers,
                "admits_agents": record.notes.admits_agents,
            }
        ),
    }
    return orjson.dumps(_present(stored)).decode()


def _notice(notice: Notice) -> dict[str, Any]:
    return _present(
        {
            "cause": notice.cause,
            "issued": _time(notice.issued),
            "drill_deadline" if notice.cause is Cause.DRILL else "deadline": _time(notice.deadline),
            "expires": _time(notice.expires),
            "name": notice.name,
            "group": notice.group,
            "detail": notice.detail,
        }
    )


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else write_time(seconds)


def _times(times: Mapping[str, float]) -> dict[str, str]:
    return {str(slot): write_time(times[slot]) for slot in sorted(times)}
