"""What commands print. Text from a cluster is never taken for markup or for a terminal's codes."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Wide enough that a pipe gets each row on one line.
_PIPED_WIDTH = 10_000

# A text, or a text and its style.
Cell = str | tuple[str, str]


def _text(cell: Cell) -> Text:
    words, style = (cell, "") if isinstance(cell, str) else cell
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in words)
    return Text(shown, style=style)


def printable(words: str) -> str:
    return _text(words).plain


class Output:
    """With JSON, the document is all that goes to standard output."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        width = None if sys.stdout.isatty() else _PIPED_WIDTH
        self._console = Console(highlight=False, width=width, stderr=as_json)

    def say(self, *cells: Cell) -> None:
        """One line, left for the terminal to wrap, so that a command in it can be copied."""
        self._console.print(Text.assemble(*map(_text, cells)), soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        """The last column is the one to wrap. Empty headings leave out the header."""
        table = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*map(_text, row))
        with self._console.capture() as captured:
            self._console.print(table)
        self._console.file.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())
        self._console.file.flush()

    def document(self, value: Any, *, one_line: bool = False) -> None:
        if self.as_json:
            text = json.dumps(value, default=dataclasses.asdict, indent=None if one_line else 2)
            sys.stdout.write(f"{text}\n")
            sys.stdout.flush()
