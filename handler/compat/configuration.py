"""Finds aws-node-termination-handler's flags and variables, and tells whether they are meant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from handler.compat.options import OPTIONS, SUCCESSORS, Option, Value
from handler.settings import Settings, SettingsError, variable

_WORDS = {
    **dict.fromkeys(("true", "t", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "f", "0", "no", "off"), False),
}
_SQS = "enable-sqs-termination-draining"


@dataclass(frozen=True)
class Configuration:
    given: Mapping[str, Value]
    source: str
    # It stands alone, so its defaults apply to whatever is not given.
    alone: bool

    def __getitem__(self, name: str) -> Value:
        old = next((old for old, new in SUCCESSORS.items() if new == name), name)
        return self.given.get(name, self.given.get(old, OPTIONS[name].default))

    def decides(self, name: str) -> bool:
        """Whether this option, given or by its default, has a say."""
        given = any(SUCCESSORS.get(each, each) == name for each in self.given)
        return (given or self.alone) and OPTIONS[name].source in {"", self.source}

    def on(self, name: str) -> bool:
        return self.decides(name) and bool(self[name])


def split_flags(
    arguments: Sequence[str], *, shared: bool = False
) -> tuple[dict[str, str], list[str]]:
    """Its flags and the other arguments. A flag that we have too is its own only if `shared`."""
    flags, others, left = {}, [], list(arguments)
    while left:
        argument = left.pop(0)
        # Go lets a flag have a single dash.
        name, equals, text = argument.lstrip("-").partition("=")
        if not argument.startswith("-") or name not in OPTIONS:
            others.append(argument)
        elif _ours(name) in Settings.model_fields and not shared:
            others.append(f"--{name}{equals}{text}")
        elif equals:
            flags[name] = text
        elif isinstance(OPTIONS[name].default, bool):
            flags[name] = left.pop(0) if left and left[0].lower() in _WORDS else "true"
        elif left:
            flags[name] = left.pop(0)
        else:
            raise SettingsError(f"--{name} needs a value")
    return flags, others


def find_configuration(
    theirs: Mapping[str, str], ours: Mapping[str, str], environment: Mapping[str, str]
) -> Configuration | None:
    """None unless a flag of its own, or a variable that no other program uses, is given."""
    texts = {
        name: text
        for name, option in OPTIONS.items()
        if (text := environment.get(option.variable, "").strip())
    }
    if not theirs and not any(OPTIONS[name].telling for name in texts):
        return None
    texts |= {name: ours[_ours(name)] for name in OPTIONS if _ours(name) in ours}
    given = {name: typed(OPTIONS[name], text) for name, text in {**texts, **theirs}.items()}
    source = ours.get("source") or environment.get(variable("source"), "")
    if environment.get(variable("queue_url")) or ("queue_url" in ours and _SQS not in given):
        source = source or "queue"
    chosen = source.strip().lower() or ("queue" if given.get(_SQS) else "metadata")
    return Configuration(given, chosen, alone=not source)


def typed(option: Option, value: object) -> Value:
    text = str(value).strip()
    if isinstance(option.default, bool):
        if text.lower() not in _WORDS:
            raise refusal(option.name, text, "write true or false")
        return _WORDS[text.lower()]
    if isinstance(option.default, int):
        try:
            return int(text.removesuffix(".0"))
        except ValueError:
            raise refusal(option.name, text, "write a whole number") from None
    return text


def spelled(name: str) -> str:
    return f"{OPTIONS[name].variable} (--{name})"


def refusal(name: str, value: object, fix: str) -> SettingsError:
    return SettingsError(f"{spelled(name)} cannot be {value!r:.80}: {fix}")


def _ours(name: str) -> str:
    return name.replace("-", "_")
