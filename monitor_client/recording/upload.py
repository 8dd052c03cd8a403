"""This module waits for the server to acknowledge a frame, with a meter if that takes a while."""

import math
import time

from monitor_client.recording.sender import Sender
from monitor_client.recording.spool import Spool
from monitor_client.recording.terminal import Meter
from monitor_client.stalls import POLL_SECONDS, StallTimer
from monitor_core.interrupts import suppress

_QUIET_SECONDS = 2.0


class Upload:
    """Ends once frame ``number`` is in Zarr, the server is absent or stalls, or the run is gone."""

    def __init__(self, sender: Sender, spool: Spool, number: int, since: float = math.inf) -> None:
        self._sender = sender
        self._spool = spool
        self._number = number
        self._failures = sender.state.failures
        # Runs that close together are awaited in turn, but a stall is sat out only once.
        idle = max(0.0, time.monotonic() - max(since, sender.state.advanced_at))
        self._stall = StallTimer(sender.state.advanced_at, idle)
        self._started = time.monotonic()
        self._bytes = spool.nbytes
        self._meter: Meter | None = None
        sender.hurry()

    @property
    def delivered(self) -> bool:
        return self._sender.state.acked >= self._number

    @property
    def problem(self) -> str:
        return self._sender.state.problem or "the server has stalled. Check its log and its disk"

    def wait(self, deadline: float = math.inf) -> None:
        sender = self._sender
        try:
            while not (self.delivered or sender.stopped) and time.monotonic() < deadline:
                # A server that was here may be restarting; one that never was is not awaited.
                absent = not sender.state.reached and sender.state.failures > self._failures
                if absent or sender.state.deleted or self._stall.expired(sender.state.advanced_at):
                    return
                self._draw()
                sender.changed.wait(POLL_SECONDS)
        finally:
            if self._meter is not None:
                self._draw()
                with suppress(Exception):
                    self._meter.close()

    def _draw(self) -> None:
        if time.monotonic() - self._started < _QUIET_SECONDS:
            return
        with suppress(Exception):  # a broken stderr costs only the picture
            if self._meter is None:
                self._meter = Meter(
                    desc="jax-monitor: uploading", total=self._bytes, unit="B", unit_scale=True
                )
            left = 0 if self.delivered else min(self._spool.nbytes, self._bytes)
            self._meter.update(max(0, self._bytes - left - self._meter.n))
