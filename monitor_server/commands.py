"""The commands that act on runs."""

import argparse
from collections.abc import Callable

from monitor_client import notices, remote, settings

Command = Callable[[argparse.Namespace], int]


def add_to(add: Callable[[str, Command, str], argparse.ArgumentParser]) -> None:
    sub = add("stop", _stop, "Ask a run to stop, if it listens for that.")
    sub.add_argument("run", metavar="ID")
    sub.add_argument("--server", metavar="URL", help="default: JAX_MONITOR_URL")


def _stop(arguments: argparse.Namespace) -> int:
    try:
        server = settings.server(arguments.server)
        remote.request(server, "POST", f"{remote.run_path(arguments.run)}/stop")
    except (OSError, ValueError) as error:
        notices.say(f"error: {error}")
        return 1
    notices.say(f"asked run {arguments.run} to stop.")
    return 0
