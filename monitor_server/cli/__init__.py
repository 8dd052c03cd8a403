"""This package is the ``jax-monitor`` command."""

from monitor_server.cli.entry import main

__all__ = ["main"]
