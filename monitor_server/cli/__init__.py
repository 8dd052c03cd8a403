"""The ``jax-monitor`` command."""

from monitor_server.cli.commands import main

__all__ = ["main"]
