"""Splits a template into its text and the words of its actions."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from handler.compat.templates.syntax import MistakeError

_BLANKS = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_CLOSE = re.compile(r"([ \t\r\n]-)?\}\}")
_WORD = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*"|`[^`]*`)
      | (?P<character>'(?:[^'\\\n]|\\.)+')
      | (?P<number>[+-]?\.?\d(?:[eE][+-]|[\w.])*)
      | (?P<field>\.\w+)
      | (?P<variable>\$\w*|\.)
      | (?P<name>\w+)
      | (?P<sign>:=|[=|(),])""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)")
_SHORT_ESCAPES = dict(zip("abfnrtv\\\"'", "\a\b\f\n\r\t\v\\\"'", strict=True))


@dataclass(frozen=True, slots=True)
class Token:
    # A group of _WORD, a sign itself, "text", "{{", "}}", or "" at the end.
    kind: str
    text: str
    at: int


def tokens_of(text: str) -> Iterator[Token]:
    at, trim = 0, False
    while True:
        opening = _OPEN.search(text, at)
        plain = text[at : opening.start() if opening else None]
        plain = plain.lstrip(_BLANKS) if trim else plain
        if plain := plain.rstrip(_BLANKS) if opening and opening[1] else plain:
            yield Token("text", plain, at)
        if opening is None:
            yield Token("", "", len(text))
            return
        if text.startswith("/*", opening.end()):
            closing = _comment(text, opening)
        else:
            closing = yield from _action(text, opening)
        at, trim = closing.end(), bool(closing[1])


def _comment(text: str, opening: re.Match[str]) -> re.Match[str]:
    end = text.find("*/", opening.end() + 2)
    if end < 0 or not (closing := _CLOSE.match(text, end + 2)):
        raise MistakeError(opening.start(), "this comment does not end with */}}")
    return closing


def _action(text: str, opening: re.Match[str]) -> Generator[Token, None, re.Match[str]]:
    yield Token("{{", "{{", opening.start())
    at = opening.end()
    while not (closing := _CLOSE.match(text, at)):
        if at == len(text) or (text[at] == "}" and "}}" not in text[at:]):
            raise MistakeError(opening.start(), "this {{ has no }}")
        if text[at] in _BLANKS:
            at += 1
        elif word := _WORD.match(text, at):
            yield Token(word["sign"] or str(word.lastgroup), word[0], at)
            at = word.end()
        else:
            raise MistakeError(at, _stray(text[at]))
    yield Token("}}", "}}", at)
    return closing


def _stray(character: str) -> str:
    if character in "\"'`":
        return f"this {character} is not closed"
    hints = {
        "\\": "inside {{ }}, quotes take no backslash",
        "-": 'for a key with a dash, write index .NodeLabels "the-key"',
        "/": 'for a key with a slash, write index .NodeLabels "the/key"',
    }
    hint = f": {hints[character]}" if character in hints else ""
    return f"unexpected {character}{hint}"


def read_string(token: Token) -> str:
    if token.text.startswith("`"):
        return token.text[1:-1].replace("\r", "")
    read = bytearray()
    for place, part in enumerate(_ESCAPE.split(token.text[1:-1])):
        if place % 2 == 0:
            read += part.encode(errors="replace")
        elif part in _SHORT_ESCAPES:
            read += _SHORT_ESCAPES[part].encode()
        elif len(part) == 3:
            read.append(int(part[1:], 16) if part[0] == "x" else int(part, 8))
        elif len(part) > 3 and (code := int(part[1:], 16)) <= 0x10FFFF:
            read += chr(code).encode(errors="replace")
        else:
            raise MistakeError(token.at, f"this string has the unknown escape \\{part}")
    return read.decode(errors="replace")


def read_number(token: Token) -> int | float:
    text = token.text
    if token.kind == "character":
        if len(character := read_string(token)) != 1:
            raise MistakeError(token.at, "write a string in double quotes")
        return ord(character)
    try:
        if re.fullmatch(r"[+-]?0\d+", text):
            number = int(text, 8)
        elif re.search("[.eE]", text) and "x" not in text.lower():
            return float(text)
        else:
            number = int(text, 0)
    except ValueError:
        raise MistakeError(token.at, f"{text:.40} is not a number") from None
    if not -(2**63) <= number < 2**63:
        raise MistakeError(token.at, f"{text:.40} does not fit in 64 bits")
    return number
