"""Builds the tree of a template from its tokens."""

from dataclasses import replace

from handler.compat.templates.syntax import (
    Action,
    Block,
    Body,
    Call,
    Constant,
    Expression,
    Jump,
    Member,
    MistakeError,
    Variable,
)
from handler.compat.templates.tokens import Token, read_number, read_string, tokens_of

DEEPEST = 50
_CONSTANTS = {"true": True, "false": False, "nil": None}


def parse(text: str) -> Body:
    return _Parser(text).whole()


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = list(tokens_of(text))
        self._place = 0
        self._loops = 0

    def whole(self) -> Body:
        body, ending = self._body(0)
        if ending.kind:
            raise MistakeError(ending.at, f"this {ending.text} belongs to no if, with or range")
        return body

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._place + ahead, len(self._tokens) - 1)]

    def _take(self, kind: str | None = None) -> Token:
        token = self._peek()
        if kind and token.kind != kind:
            raise MistakeError(token.at, f"expected {kind} but found {token.text:.40}")
        self._place += 1
        return token

    def _body(self, depth: int) -> tuple[Body, Token]:
        """Reads up to and including `else`, `end` or the text's end, and returns that token."""
        parts: list[str | Action | Block | Jump] = []
        while (token := self._take()).kind:
            word = self._peek()
            if token.kind == "text":
                parts.append(token.text)
            elif word.text in {"else", "end"}:
                return tuple(parts), self._take()
            elif word.text in {"if", "with", "range"}:
                parts.append(self._block(depth + 1))
            elif word.text in {"break", "continue"}:
                if not self._loops:
                    raise MistakeError(word.at, f"{word.text} is outside any range")
                parts.append(Jump(self._take().text))
                self._take("}}")
            elif word.text in {"define", "template", "block"}:
                raise MistakeError(
                    word.at, f"{word.text} is not supported: write its text in place"
                )
            else:
                parts.append(self._action(depth, most_variables=1))
        return tuple(parts), token

    def _block(self, depth: int) -> Block:
        word = self._take()
        loop = word.text == "range"
        head = self._action(depth, most_variables=1 + loop)
        self._loops += loop
        body, ending = self._body(depth)
        self._loops -= loop
        otherwise: Body = ()
        if ending.text == "else":
            if not loop and self._peek().text == word.text:
                # A chain shares one end.
                return Block(word.text, head, body, (self._block(depth + 1),))
            self._take("}}")
            otherwise, ending = self._body(depth)
        if ending.text == "else":
            raise MistakeError(ending.at, f"this {word.text} has had its else")
        if not ending.kind:
            raise MistakeError(word.at, f"this {word.text} has no end")
        self._take("}}")
        return Block(word.text, head, body, otherwise)

    def _action(self, depth: int, most_variables: int) -> Action:
        variables: list[Variable] = []
        sign = ","
        while (
            sign == ","
            and self._peek().text.startswith("$")
            and self._peek(1).kind in {",", ":=", "="}
        ):
            name, sign = self._take(), self._take().kind
            variables.append(Variable(name.at, name.text))
        if variables and (sign == "," or len(variables) > most_variables):
            raise MistakeError(variables[-1].at, "too many variables, or no := after them")
        value = self._pipeline(depth)
        self._take("}}")
        return Action(value, tuple(variables), declares=sign == ":=")

    def _pipeline(self, depth: int) -> Expression:
        value = self._command(depth, ())
        while self._peek().kind == "|":
            self._take()
            depth += 1
            value = self._command(depth, (value,))
        return value

    def _command(self, depth: int, piped: tuple[Expression, ...]) -> Expression:
        first = self._peek()
        head, arguments = self._operand(depth), []
        callable_ = first.kind != "(" or self._peek(-1).kind != ")"
        while self._peek().kind not in {"|", ")", "}}"}:
            arguments.append(self._operand(depth))
        if isinstance(head, Constant) and head.value is None:
            raise MistakeError(first.at, "nil can only be an argument")
        if not arguments and not piped:
            return head
        if not callable_ or not isinstance(head, Call | Member):
            raise MistakeError(first.at, "only a function or a method takes arguments")
        return replace(head, arguments=(*arguments, *piped))

    def _operand(self, depth: int) -> Expression:
        value = self._term(depth)
        while self._touches() and self._peek().kind == "field":
            field = self._take()
            depth = _deeper(depth, field)
            value = Member(field.at, value, field.text[1:])
        if self._touches() and self._peek().kind not in {"|", ")", "}}"}:
            raise MistakeError(self._peek().at, f"unexpected {self._peek().text:.40}")
        return value

    def _touches(self) -> bool:
        last = self._peek(-1)
        return self._peek().at == last.at + len(last.text)

    def _term(self, depth: int) -> Expression:
        token = self._take()
        depth = _deeper(depth, token)
        match token.kind:
            case "string":
                return Constant(token.at, read_string(token))
            case "number" | "character":
                return Constant(token.at, read_number(token))
            case "name" if token.text in _CONSTANTS:
                return Constant(token.at, _CONSTANTS[token.text])
            case "name":
                return Call(token.at, token.text)
            case "variable":
                return Variable(token.at, token.text)
            case "field":
                return Member(token.at, Variable(token.at, "."), token.text[1:])
            case "(":
                value = self._pipeline(depth)
                self._take(")")
                return value
        raise MistakeError(token.at, f"expected a value but found {token.text}")


def _deeper(depth: int, token: Token) -> int:
    if depth >= DEEPEST:
        raise MistakeError(token.at, f"more than {DEEPEST} blocks, brackets and pipes deep")
    return depth + 1
