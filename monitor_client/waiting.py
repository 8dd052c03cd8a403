"""Two ways to wait that cannot hang: an event, and a timer that runs out when nothing advances."""

import time
from queue import Empty, SimpleQueue

from monitor_core.protocol import limits

POLL_SECONDS = 0.05
# A longer gap between two looks means that this process was suspended or starved, which says
# nothing about the thing that it waits for.
_LONGEST_GAP_SECONDS = 0.5


class SignalSafeEvent:
    """An event that a signal handler cannot deadlock, as it can a ``threading.Event``.

    It wakes one waiter, perhaps spuriously. So each checks its own condition, with a timeout.
    """

    def __init__(self) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # written in C, and re-entrant

    def set(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self._wakeups.get(timeout=max(seconds, 0.0))
        except Empty:
            return


class StallTimer:
    """Runs out if a marker of progress stays the same, and starts again whenever it changes."""

    def __init__(self, marker: object, idle: float = 0.0, seconds: float | None = None) -> None:
        self._seconds = limits.STALL_SECONDS if seconds is None else seconds
        self._marker = marker
        self._looked = time.monotonic()
        self._idle = idle

    def expired(self, marker: object) -> bool:
        """Whether ``marker`` has stayed the same for too long."""
        now = time.monotonic()
        gap = min(now - self._looked, _LONGEST_GAP_SECONDS)
        self._idle = self._idle + gap if marker == self._marker else 0.0
        self._marker, self._looked = marker, now
        return self._idle > self._seconds
