"""A parsed template. `at` is an offset into its text."""

from dataclasses import dataclass


class TemplateError(Exception):
    """One line that says what is wrong, and where."""


class MistakeError(Exception):
    """Becomes a TemplateError where the text is known."""

    def __init__(self, at: int, why: str) -> None:
        super().__init__(why)
        self.at = at

    def within(self, text: str, name: str) -> TemplateError:
        line, column = text.count("\n", 0, self.at) + 1, self.at - text.rfind("\n", 0, self.at)
        return TemplateError(f"{name}, line {line}, column {column}: {self}")


@dataclass(frozen=True, slots=True)
class Constant:
    at: int
    value: str | int | float | bool | None


@dataclass(frozen=True, slots=True)
class Variable:
    """Dot is the variable named "."."""

    at: int
    name: str


@dataclass(frozen=True, slots=True)
class Call:
    at: int
    name: str
    arguments: tuple["Expression", ...] = ()


@dataclass(frozen=True, slots=True)
class Member:
    """A field, a map's key or a method."""

    at: int
    owner: "Expression"
    name: str
    arguments: tuple["Expression", ...] = ()


# A pipeline is nested calls: each stage is the last argument of the next.
Expression = Constant | Variable | Call | Member


@dataclass(frozen=True, slots=True)
class Action:
    """Prints its value, unless it declares or assigns variables."""

    value: Expression
    variables: tuple[Variable, ...] = ()
    declares: bool = False


@dataclass(frozen=True, slots=True)
class Block:
    """`if`, `with` or `range`."""

    keyword: str
    head: Action
    body: "Body"
    otherwise: "Body"


@dataclass(frozen=True, slots=True)
class Jump:
    """`break` or `continue`."""

    keyword: str


Body = tuple[str | Action | Block | Jump, ...]
