"""A follower keeps a run current that another server is writing, or may begin to write."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from monitor_server.cluster import replication
from monitor_server.cluster.bus import Bus, BusError
from monitor_server.cluster.shared_run import SharedRun
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.duplex import Closed

_LINGER_SECONDS = 10.0
_CURRENT_SECONDS = 1.0
_POLL_SECONDS = 1.0
_RETRY_SECONDS = 0.1


class Follower:
    """Lives while the run has viewers, and for a while after it was last asked for."""

    def __init__(
        self,
        run: SharedRun,
        bus: Bus,
        multiplexer: Multiplexer,
        reload: Callable[[], Awaitable[None]],
    ) -> None:
        self.run = run
        self._bus = bus
        self._multiplexer = multiplexer
        self._reload = reload
        self._wanted_at = time.monotonic()
        self._current = asyncio.Event()
        self._nudged = asyncio.Event()
        self._mirroring = False
        self.task = asyncio.create_task(self._follow())

    async def catch_up(self) -> None:
        """Returns with the leader's view or, if that is slow to come, with the store's."""
        self._wanted_at = time.monotonic()
        await _wait(self._current, _CURRENT_SECONDS)

    def nudge(self) -> None:
        """Says that the run may have changed in the store, or have a new leader."""
        if not self._mirroring:
            self._current.clear()
        self._nudged.set()

    def _wanted(self) -> bool:
        lately = time.monotonic() < self._wanted_at + _LINGER_SECONDS
        return not self.run.superseded and (lately or self.run.viewers > 0)

    async def _follow(self) -> None:
        while self._wanted():
            try:
                holder = await self._bus.holder(self.run.id)
                settled = self.run.status != "running"
            except BusError:
                holder, settled = None, False
            if holder and holder != self._bus.address:
                await self._mirror(holder)
                settled = False
            elif not self._nudged.is_set():
                self._current.set()
                await _wait(self._nudged, _POLL_SECONDS)
            if self._nudged.is_set() or not settled:
                self._nudged.clear()
                try:
                    await self._reload()
                except OSError:
                    self._current.set()
                    await asyncio.sleep(_POLL_SECONDS)
                    self._nudged.set()

    async def _mirror(self, holder: str) -> None:
        def go_on() -> bool:
            self._mirroring = True
            self._current.set()
            return self._wanted()

        with suppress(Closed):
            async with self._multiplexer.open(holder) as tunnel:
                await replication.follow(tunnel, self.run, go_on)
        if not self._mirroring:
            self._current.set()
            await asyncio.sleep(_RETRY_SECONDS)
        self._mirroring = False
        if self.run.ledger.has_tail:  # nobody will say what became of those rows
            self.run.supersede()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
