import asyncio
import platform
import signal
import sys
from importlib.util import find_spec

import click
from rich.console import Console

LAB_MODULES = ("handler.lab", "cryptography", "flask", "flask_cors", "moto", "rattler")
PIPED_WIDTH = 200


@click.command()
def demo() -> None:
    """Watch two nodes drain in a local cluster.

    It needs Linux and the lab extra, but no AWS account, root or Docker.
    """
    if platform.system() != "Linux":
        raise click.ClickException("the demo needs Linux, where Kubernetes' servers run")
    if missing := [name for name in LAB_MODULES if not find_spec(name)]:
        raise click.ClickException(
            f"the demo needs the lab extra ({missing[0]} is missing): run `make demo` in a "
            "checkout, or install spot-handler again with [lab], as in `pip install '.[lab]'`"
        )
    try:
        asyncio.run(_play())
    except asyncio.CancelledError:
        raise click.Abort from None


async def _play() -> None:
    from handler.kube.client import KubeError  # noqa: PLC0415 - only once the extra is known
    from handler.lab.demo import play  # noqa: PLC0415
    from handler.lab.errors import LabError  # noqa: PLC0415

    # asyncio already turns Ctrl-C into a cancellation, which stops the lab in order.
    if task := asyncio.current_task():
        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
    try:
        await play(Console(highlight=False, width=None if sys.stdout.isatty() else PIPED_WIDTH))
    except (LabError, KubeError) as error:
        raise click.ClickException(str(error)) from error
