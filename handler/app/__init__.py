"""Wires the daemon's parts together, owns their tasks, and stops them."""

from handler.app.daemon import Daemon, StartupError
from handler.app.serving import serve

__all__ = ["Daemon", "StartupError", "serve"]
