"""This module lets a caller wait for as long as something advances, and no longer."""

import time

from monitor_core.protocol import limits

POLL_SECONDS = 0.05
# A longer gap between two looks means that this process was suspended or starved, which says
# nothing about the thing that it waits for.
_LONGEST_GAP_SECONDS = 0.5


class StallTimer:
    """Starts again whenever a marker of progress changes."""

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
