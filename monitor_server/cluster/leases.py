"""A server takes a run's lease before it writes the run, and renews it until it has finished.

Leases only keep servers from wasting effort. It is the store that shuts a stale server out, so
while the bus is away, runs are written on.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import suppress

from monitor_core.protocol import limits
from monitor_server.cluster.bus import Bus, BusError
from monitor_server.cluster.shared_run import SharedRun
from monitor_server.concurrency import Signal

_ROUNDS_PER_LEASE = 10


class ElsewhereError(Exception):
    """Another server holds the run's lease."""

    def __init__(self, holder: str) -> None:
        self.holder = holder


class Leases:
    def __init__(self, bus: Bus) -> None:
        self.held: set[str] = set()
        """The ids of the runs that are led, about to be, or still to be released."""
        self.unused = Signal()
        """Fires when one of them may no longer be needed."""
        self._bus = bus
        self._reliable_from = 0.0

    @property
    def reliable(self) -> bool:
        """Whether a free lease shows that no server is writing its run."""
        return time.monotonic() >= self._reliable_from

    def lose_bus(self) -> None:
        self._reliable_from = math.inf

    def regain_bus(self) -> None:
        """The bus may have lost the leases. Their holders get the time to take them again."""
        self._reliable_from = time.monotonic() + limits.LEASE_SECONDS

    async def take(self, run_id: str) -> None:
        if (holder := (await self._bus.lease([run_id]))[0]) != self._bus.address:
            raise ElsewhereError(holder)
        self.held.add(run_id)

    async def release(self, run_id: str) -> None:
        self.held.discard(run_id)
        await self._bus.release(run_id)

    async def keep(self, led: Mapping[str, SharedRun]) -> None:
        """Renews them for ever, and cedes a run whose lease has gone to another server."""
        while True:
            await asyncio.sleep(round_seconds())
            ids, runs = list(self.held), dict(led)
            with suppress(BusError):
                holders = await self._bus.lease(ids) if ids else []
                for run_id, holder in zip(ids, holders, strict=True):
                    if holder != self._bus.address and run_id in runs:
                        runs[run_id].cede()
                    else:  # if it was released meanwhile, it has now been taken again
                        self.held.add(run_id)


def round_seconds() -> float:
    """How often a server renews its leases and announces its runs."""
    return limits.LEASE_SECONDS / _ROUNDS_PER_LEASE
