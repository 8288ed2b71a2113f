"""text/template's own functions."""

import operator
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus

from handler.compat.templates.function import Function, Text
from handler.compat.templates.printing import check_format, print_, printf, println
from handler.compat.templates.times import Time
from handler.compat.templates.values import Labels, as_bytes, fits, type_name

_HTML = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "'": "&#39;", '"': "&#34;", "\0": "\ufffd"}


def _family(value: Any) -> type:
    families = (bool, int, float, str, Time, type(None))
    if family := next((family for family in families if isinstance(value, family)), None):
        return family
    raise ValueError(f"cannot compare {type_name(type(value))}")


def _compare(how: Callable[[Any, Any], bool], one: Any, other: Any) -> bool:
    families = {_family(one), _family(other)}
    if how is operator.eq:
        sound = len(families - {type(None)}) <= 1
    else:
        sound = families in ({int}, {float}, {str})
    if not sound:
        raise ValueError(f"cannot compare {type_name(type(one))} with {type_name(type(other))}")
    return how(one, other)


def _equal(one: Any, *others: Any) -> bool:
    return any(_compare(operator.eq, one, other) for other in others)


def _ordering(how: Callable[[Any, Any], bool]) -> Function:
    return Function(lambda one, other: _compare(how, one, other), (object, object), bool)


def _items(value: Any) -> Any:
    if not isinstance(value, str | list | dict):
        raise ValueError(f"{type_name(type(value))} has no items")  # noqa: TRY004 - bad input
    # Go counts and cuts strings in bytes.
    return as_bytes(value) if isinstance(value, str) else value


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        items = _items(value)
        if not fits(type(key), str if isinstance(items, dict) else int):
            raise ValueError(f"cannot index {type_name(type(value))} by {type_name(type(key))}")
        if isinstance(items, dict):
            value = items.get(key, "" if isinstance(items, Labels) else None)
        elif 0 <= key < len(items):
            value = items[key]
        else:
            raise ValueError(f"there is no item {key} among {len(items)}")
    return value


def _slice(value: Any, *bounds: int) -> Any:
    """Sprig replaces the built-in with one for lists alone. This takes strings as well."""
    items = _items(value)
    start, end = (*bounds, *(0, len(items))[len(bounds) :])[:2]
    if isinstance(items, dict) or not 0 <= start <= end <= len(items):
        raise ValueError(f"cannot take {start}:{end} of {type_name(type(value))} of {len(items)}")
    part = items[start:end]
    return part.decode(errors="ignore") if isinstance(part, bytes) else type(value)(part)


def _utf16_escapes(character: str) -> str:
    units = character.encode("utf-16-be", errors="replace").hex(" ", 2).upper().split()
    return "".join(f"\\u{unit}" for unit in units)


def _js(*values: Any) -> str:
    return "".join(
        _utf16_escapes(each) if each in "<>&=" or not each.isprintable() else each
        for each in re.sub(r"""(["'\\])""", r"\\\1", print_(*values))
    )


def _html(*values: Any) -> str:
    return print_(*values).translate(str.maketrans(_HTML))


def _decider(*, stops_at: bool) -> Function:
    def decide(*values: Any) -> Any:
        return next((value for value in values if bool(value) is stops_at), values[-1])

    return Function(decide, (object,), object, more=object, escapes=True)


# The truth at which each leaves its other arguments unevaluated.
SHORT_CIRCUITS = {"and": False, "or": True}

BUILTINS = {
    **{name: _decider(stops_at=truth) for name, truth in SHORT_CIRCUITS.items()},
    "not": Function(operator.not_, (object,), bool),
    "eq": Function(_equal, (object, object), bool, more=object),
    "ne": Function(lambda one, other: not _equal(one, other), (object, object), bool),
    **{name: _ordering(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "len": Function(lambda value: len(_items(value)), (object,), int),
    "index": Function(_index, (object,), object, more=object, escapes=True),
    "slice": Function(_slice, (object,), object, more=int),
    "print": Function(print_, (), str, more=object, escapes=True),
    "println": Function(println, (), str, more=object, escapes=True),
    "printf": Function(printf, (Text(check_format),), str, more=object, escapes=True),
    "html": Function(_html, (), str, more=object),
    "js": Function(_js, (), str, more=object, escapes=True),
    "urlquery": Function(lambda *all_: quote_plus(as_bytes(print_(*all_))), (), str, more=object),
}
