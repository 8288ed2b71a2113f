import asyncio

import click

from handler.app import StartupError, serve
from handler.cli._flags import given, setting_flags
from handler.settings import SettingsError, load_settings
from handler.telemetry.logs import configure_logs


@click.command()
@setting_flags()
def run(**flags: str | None) -> None:
    """Run the daemon.

    Each flag can be a SPOT_HANDLER_* variable instead. A duration is a number of seconds, or
    text such as 90s, 5m or 1h30m. A list is separated by commas.
    """
    try:
        settings = load_settings(given(flags))
        configure_logs(settings.log_format, settings.log_level)
        asyncio.run(serve(settings))
    except (SettingsError, StartupError) as error:
        raise click.ClickException(str(error)) from error
