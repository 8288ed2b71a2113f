"""A flag for each setting."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from handler.settings import Settings, variable

_Command = TypeVar("_Command", bound=Callable[..., Any])
# A switch may stand alone or take a value.
_SWITCH: dict[str, Any] = {"is_flag": False, "flag_value": "true"}


def setting_flags(*names: str) -> Callable[[_Command], _Command]:
    """For these settings, or for all. A flag that is not given arrives as None."""

    def decorate(command: _Command) -> _Command:
        for name in reversed(names or list(Settings.model_fields)):
            field = Settings.model_fields[name]
            shown = not field.is_required() and field.default not in (None, "", (), {})
            default = f"; default: {str(field.default).lower()}" if shown else ""
            switch = field.annotation is bool
            command = click.option(
                f"--{name.replace('_', '-')}",
                name,
                **(_SWITCH if switch else {}),
                default=None,
                metavar="[BOOL]" if switch else "VALUE",
                help=f"{field.description} [{variable(name)}{default}]",
            )(command)
        return command

    return decorate


def given(flags: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in flags.items() if value is not None}
