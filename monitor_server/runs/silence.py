"""A run is lost when its writers fall silent without an ending, and found when one speaks again.

This module holds that rule. It has no clock: the caller says what time it is.
"""

from monitor_core.protocol import limits
from monitor_core.protocol.messages import Hello
from monitor_server.runs.ledger import Ledger


class Silence:
    """The methods that return a bool say whether they changed the run's status."""

    def __init__(self) -> None:
        self._lost_at = 0.0

    def expect_writer(self, now: float) -> None:
        """Gives the writers of a run that was left running the time to connect again."""
        self._lost_at = now + limits.DISCONNECTED_SECONDS

    def hear(self, ledger: Ledger, hello: Hello, now: float) -> bool:
        if not ledger.is_unfinished(hello.writer):
            return False
        self._lost_at = now + limits.SILENT_SECONDS
        return hello.live and ledger.set_lost(False)

    def hang_up(self, ledger: Ledger, hello: Hello, now: float) -> None:
        """Says that the run's last connection has closed. A spool's process will not be back."""
        if hello.writer in ledger.newest():
            self._lost_at = now + (limits.DISCONNECTED_SECONDS if hello.live else 0)

    def check(self, ledger: Ledger, now: float) -> bool:
        return now > self._lost_at and ledger.set_lost(True)
