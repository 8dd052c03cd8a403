"""One server's part in a cluster: its pieces put together, and its announcements to the others."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from pydantic import BaseModel

from monitor_core.store.root import Store
from monitor_server import metrics
from monitor_server.cluster import forwarding
from monitor_server.cluster.bus import Bus, BusError, LocalBus
from monitor_server.cluster.leases import round_seconds
from monitor_server.cluster.registry import SharedRegistry
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0
_BUCKET_THREADS = 128


class ClusterNode:
    def __init__(self, store: Store, bus: Bus | None) -> None:
        self._bus = bus or LocalBus()
        self._multiplexer = Multiplexer(self._bus)
        self.registry = SharedRegistry(store, self._bus, self._multiplexer)
        self.actions = forwarding.ForwardingActions(self.registry, self._multiplexer)
        self.ingest = forwarding.ForwardingIngest(self.registry, self._multiplexer)
        self._announcer = Announcer(self.registry, self._bus)
        self._check: asyncio.Task[bool] | None = None
        self._checked_at = -math.inf

    def start(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the jobs that must run for as long as the server does."""
        # Threads that wait for a bucket must not starve the rest.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BUCKET_THREADS))
        return [
            self.registry.leases.keep(self.registry.led),
            self._announcer.keep_announcing(),
            self._announcer.listen(),
            self._multiplexer.serve(partial(forwarding.answer, self.registry)),
        ]

    async def why_not_ready(self) -> str | None:
        if self._announcer.bus_trouble:
            return "Valkey does not answer"
        now = time.monotonic()
        if self._check is None or (self._check.done() and now > self._checked_at + _CHECK_SECONDS):
            self._check, self._checked_at = asyncio.create_task(self._check_store()), now
        await asyncio.wait([check := self._check], timeout=_CHECK_SECONDS)
        return None if check.done() and check.result() else "the store does not answer"

    async def leave(self) -> None:
        """After the drain, gives up the leases and sends the last receipts of relayed writers."""
        await self._announcer.announce()
        await self._multiplexer.flush()

    async def close(self) -> None:
        await self._bus.close()

    async def _check_store(self) -> bool:
        with suppress(OSError):
            await asyncio.to_thread(self.registry.store.check)
            return True
        return False


class _Announcement(BaseModel):
    sender: str
    writing: list[RunSummary]
    changed: set[str]
    """Runs whose record is to be read again."""


class Announcer:
    """Tells the other servers which runs this one writes, and which have changed in the store."""

    def __init__(self, registry: SharedRegistry, bus: Bus) -> None:
        self.bus_trouble: str | None = None
        self._registry = registry
        self._bus = bus
        self._changed: set[str] = set()
        registry.on_commit.append(self._note_commit)

    async def announce(self) -> None:
        """Releases the runs that are no longer led, and tells the other servers how all stand."""
        registry = self._registry
        rested = registry.leases.held - registry.writing.keys()
        changed, self._changed = self._changed | rested, set()
        try:
            for run_id in rested:
                await registry.release(run_id)
            if registry.writing or changed:
                writing = [summaries.summary(run) for run in registry.writing.values()]
                announcement = _Announcement(
                    sender=self._bus.address, writing=writing, changed=changed
                )
                await self._bus.announce(announcement.model_dump_json().encode())
        except BusError:
            self._changed |= changed

    async def keep_announcing(self) -> None:
        unused = self._registry.leases.unused
        while True:
            seen = unused.count
            await self.announce()
            if unused.count == seen:
                await unused.wait(round_seconds())

    async def listen(self) -> None:
        while True:
            try:
                async with aclosing(self._bus.listen()) as announcements:
                    async for message in announcements:
                        self._on_announcement(message) if message else self._rejoin()
            except BusError as error:
                if not self.bus_trouble:
                    metrics.ERRORS.labels("valkey").inc()
                    _log.error("%s", error, extra={"event": "valkey away"})
                self.bus_trouble = str(error)
                self._registry.leases.lose_bus()
                await asyncio.sleep(round_seconds())

    def _note_commit(self, run: LiveRun) -> None:
        if self._registry.writing.get(run.id) is run:
            self._changed.add(run.id)

    def _rejoin(self) -> None:
        if self.bus_trouble:
            _log.warning("Valkey answers again", extra={"event": "valkey back"})
            self._registry.leases.regain_bus()
            self._registry.invalidate(None)
        self.bus_trouble = None

    def _on_announcement(self, message: bytes) -> None:
        announcement = _Announcement.model_validate_json(message)
        if announcement.sender != self._bus.address:
            self._registry.catalog.take_announcement(announcement.writing, announcement.changed)
            for run_id in announcement.changed:
                self._registry.invalidate(run_id)
