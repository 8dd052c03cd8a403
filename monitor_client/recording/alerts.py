"""This module prints the findings that the server tells of, and awaits those of a run's end."""

import time

from monitor_client.recording import terminal
from monitor_client.recording.sender import Sender
from monitor_client.stalls import POLL_SECONDS
from monitor_core.names import one_line
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Receipt
from monitor_core.protocol.records import Cause, Scope


class Alerts:
    """A server tells of every finding again on each new connection."""

    def __init__(self) -> None:
        self._printed: set[tuple[Scope, int]] = set()
        self._causes: dict[object, Scope] = {}

    def hear(self, receipt: Receipt) -> None:
        for alert in receipt.alerts or ():
            if (key := (alert.scope, alert.attempt)) not in self._printed:
                self._printed.add(key)
                if alert.scope not in list(self._causes.values()):
                    _print(f"found {alert.scope.kind}: {alert.text} {alert.advice}")

    def tell(self, cause: Cause) -> None:
        """The client has found this itself, and so needs no server to say it."""
        if cause.place not in self._causes:
            self._causes[cause.place] = cause.scope
            if not cause.pending:
                _print(*f"found {cause.scope.kind}: {cause.story}".split("\n", 1), cause.advice)


def _print(*lines: str) -> None:
    terminal.say("\n    ".join(one_line(line).rstrip() for line in lines))


def await_last(sender: Sender, deadline: float) -> None:
    """Call once the run's ending is acknowledged. The server says when it has no more."""
    deadline = min(deadline, time.monotonic() + limits.LAST_FINDINGS_SECONDS)
    while sender.state.examining and not sender.stopped:
        if (left := deadline - time.monotonic()) <= 0:
            return
        sender.changed.wait(min(left, POLL_SECONDS))
