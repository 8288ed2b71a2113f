"""Turns another handler's set-up into our chart's values."""

from collections.abc import Mapping, Sequence

from handler.compat.migration.helm_values import from_values
from handler.compat.migration.lifecycle_manager import from_flags
from handler.compat.migration.result import Migration, MigrationError
from handler.compat.migration.saved import Saved, merged, read_saved
from handler.settings import SettingsError

__all__ = ["Migration", "MigrationError", "migration_of"]


def migration_of(files: Mapping[str, bytes], flags: Sequence[str], queue_url: str) -> Migration:
    """Later files win, as with Helm. `flags` are lifecycle-manager's."""
    saved = [read_saved(name, content) for name, content in files.items()]
    saved += [Saved({}, tuple(flags))] if flags else []
    values: dict[str, object] = {}
    for each in saved:
        values = merged(values, each.values)
    arguments = [each.flags for each in saved if each.flags is not None]
    if arguments and len(arguments) < len(saved):
        raise MigrationError("these are two handlers' set-ups: migrate one at a time")
    try:
        if arguments:
            return from_flags([word for words in arguments for word in words], values, queue_url)
        return from_values(values, queue_url)
    except SettingsError as error:
        raise MigrationError(str(error)) from None
