"""This module measures how fast frames come in, so that other work can give way to a burst."""

import asyncio
import math
import time

from monitor_core.protocol.limits import MIB

_MEMORY_SECONDS = 0.5
_HEAVY_BYTES_A_SECOND = 8 * MIB
_POLL_SECONDS = 0.1


class Traffic:
    def __init__(self) -> None:
        self._bytes = 0.0
        self._at = time.monotonic()

    def add(self, nbytes: int) -> None:
        now = time.monotonic()
        self._bytes = self._bytes * math.exp((self._at - now) / _MEMORY_SECONDS) + nbytes
        self._at = now

    @property
    def heavy(self) -> bool:
        self.add(0)
        return self._bytes / _MEMORY_SECONDS > _HEAVY_BYTES_A_SECOND

    async def lull(self, seconds: float) -> None:
        """Waits until it is light, or for this long."""
        deadline = time.monotonic() + seconds
        while self.heavy and (left := deadline - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(_POLL_SECONDS, left))
