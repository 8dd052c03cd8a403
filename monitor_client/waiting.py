"""Two ways to wait that cannot hang: an event, and a timer that runs out when nothing advances."""

import threading
import time

from monitor_core import interrupts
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
        # Free while it is set. A SimpleQueue would wait for ever if its timeout ran out too soon.
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        if self._unset.locked():
            with interrupts.suppress(RuntimeError):  # another has set it meanwhile
                self._unset.release()

    def wait(self, seconds: float) -> None:
        self._unset.acquire(timeout=max(seconds, 0.0))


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
