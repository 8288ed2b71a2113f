"""Sprig's functions for dates, and the methods of Go's times and durations."""

import time
from collections.abc import Callable
from datetime import UTC, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from handler.compat.templates.function import Function, Text
from handler.compat.templates.times import SECOND, Duration, Month, Time, Weekday
from handler.compat.templates.values import fits, type_name


def _zone(name: str) -> tzinfo | None:
    if name in {"", "UTC", "Local"}:
        return None if name == "Local" else UTC
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r:.60} is not a time zone such as Europe/Paris") from None


def _in_zone(when: Time, zone: str) -> Time:
    # The zero time has no earlier day to move to.
    return when if when == Time() else Time(when.moment.astimezone(_zone(zone)))


def _time(value: Any) -> Time:
    if isinstance(value, Time):
        return value
    if fits(type(value), int):
        return Time.at(value)
    raise ValueError(f"it needs a time or a number of seconds, not {type_name(type(value))}")


def _date(layout: str, when: Any, zone: str = "Local") -> str:
    return _in_zone(_time(when), zone).format(layout)


def _now() -> Time:
    return _in_zone(Time.at(time.time()), "Local")


def _between(one: Time, other: Time) -> Duration:
    return Duration(one.nanoseconds - other.nanoseconds)


def _ago(when: Any) -> str:
    return str(_between(_now(), _time(when)).rounded(SECOND, nearest=True))


def _reading(how: Callable[[Any], Any], gives: type = int) -> Function:
    return Function(how, (), gives)


_IN_ZONE = Function(_date, (str, object, Text(_zone)), str)
_MODIFY = Function(lambda by, when: when.plus(Duration.read(by)), (Text(Duration.read), Time), Time)

TIME_FUNCTIONS = {
    "now": Function(_now, (), Time),
    "date": Function(_date, (str, object), str),
    "dateInZone": _IN_ZONE,
    "date_in_zone": _IN_ZONE,
    "dateModify": _MODIFY,
    "date_modify": _MODIFY,
    "htmlDate": Function(lambda when: _date("2006-01-02", when), (object,), str),
    "unixEpoch": Function(lambda when: str(when.nanoseconds // SECOND), (Time,), str),
    "ago": Function(_ago, (object,), str),
}

# A method is run with its owner before its arguments.
METHODS: dict[type, dict[str, Function]] = {
    Time: {
        "Format": Function(Time.format, (str,), str),
        "String": _reading(str, str),
        "UTC": _reading(lambda when: _in_zone(when, "UTC"), Time),
        "Local": _reading(lambda when: _in_zone(when, "Local"), Time),
        "IsZero": _reading(lambda when: when == Time(), bool),
        "Unix": _reading(lambda when: when.nanoseconds // SECOND),
        "UnixMilli": _reading(lambda when: when.nanoseconds // 10**6),
        "UnixNano": _reading(lambda when: when.nanoseconds),
        "Year": _reading(lambda when: when.moment.year),
        "Month": _reading(lambda when: Month(when.moment.month), Month),
        "Day": _reading(lambda when: when.moment.day),
        "Weekday": _reading(lambda when: Weekday(when.moment.isoweekday() % 7), Weekday),
        "Hour": _reading(lambda when: when.moment.hour),
        "Minute": _reading(lambda when: when.moment.minute),
        "Second": _reading(lambda when: when.moment.second),
        "Add": Function(Time.plus, (int,), Time),
        "Sub": Function(_between, (Time,), Duration),
        "Before": Function(lambda one, other: _between(one, other) < 0, (Time,), bool),
        "After": Function(lambda one, other: _between(one, other) > 0, (Time,), bool),
        "Equal": Function(lambda one, other: one == other, (Time,), bool),
    },
    Duration: {
        "String": _reading(str, str),
        "Seconds": _reading(lambda span: span / SECOND, float),
        "Minutes": _reading(lambda span: span / (60 * SECOND), float),
        "Hours": _reading(lambda span: span / (3600 * SECOND), float),
        "Round": Function(lambda span, to: span.rounded(to, nearest=True), (int,), Duration),
        "Truncate": Function(lambda span, to: span.rounded(to, nearest=False), (int,), Duration),
    },
    Month: {"String": _reading(str, str)},
    Weekday: {"String": _reading(str, str)},
}
