"""Writes the table of settings in docs/migration.md: `python -m tests.compat.settings_table`."""

import re
from pathlib import Path

from handler.compat.options import OPTIONS
from handler.settings import variable

GUIDE = Path(__file__).parents[2] / "docs/migration.md"
HEADING = "| Flag | Standing | Our setting | Note |\n|---|---|---|---|\n"


def table():
    rows = []
    for name, option in OPTIONS.items():
        flag = f"`{name}`"
        if option.variable != name.replace("-", "_").upper():
            flag += f" (`{option.variable}`)"
        ours = option.fills and f"`{variable(option.fills).removeprefix('SPOT_HANDLER_')}`"
        note = re.sub(r"--[a-z-]+|\b[A-Z]+(_[A-Z]+)+", r"`\g<0>`", option.note)
        rows.append(f"| {flag} | {option.standing} | {ours} | {note} |\n")
    return HEADING + "".join(rows)


if __name__ == "__main__":
    old = re.compile(re.escape(HEADING) + r"(\|.*\n)*")
    GUIDE.write_text(old.sub(lambda _: table(), GUIDE.read_text()))
