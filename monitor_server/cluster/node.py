"""One server's part in a cluster: its pieces put together, and its announcements to the others."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from pydantic import BaseModel

from monitor_core.store.root import Store
from monitor_server import metrics
from monitor_server.cluster import forwarding
from monitor_server.cluster.bus import AnnouncingBus, Bus, BusError, LocalBus
from monitor_server.cluster.folder import FolderRegistry
from monitor_server.cluster.folder_bus import FolderBus
from monitor_server.cluster.leases import round_seconds
from monitor_server.cluster.registry import BucketCatalog, SharedRegistry
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0
_STORE_THREADS = 128


class ClusterNode:
    def __init__(self, store: Store, valkey: AnnouncingBus | None) -> None:
        self.registry: SharedRegistry
        self._announcer: _Announcer
        self._bus: Bus
        if root := store.folder:
            self._bus = FolderBus(root)
            self._multiplexer = Multiplexer(self._bus)
            self.registry = FolderRegistry(store, root, self._bus, self._multiplexer)
            self._announcer = _FolderAnnouncer(self.registry)
        else:
            self._bus, catalog = valkey or LocalBus(), BucketCatalog(store)
            self._multiplexer = Multiplexer(self._bus)
            self.registry = SharedRegistry(store, catalog, self._bus, self._multiplexer)
            self._announcer = _BusAnnouncer(self.registry, catalog, self._bus)
        self.actions = forwarding.ForwardingActions(self.registry, self._multiplexer)
        self.ingest = forwarding.ForwardingIngest(self.registry, self._multiplexer)
        self._check: asyncio.Task[bool] | None = None
        self._checked_at = -math.inf

    def start(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the jobs that must run for as long as the server does."""
        # Threads that wait for the store must not starve the rest.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_STORE_THREADS))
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


class _Announcer(ABC):
    """Tells the other servers which runs this one writes, and hears the same from them."""

    def __init__(self, registry: SharedRegistry) -> None:
        self.bus_trouble: str | None = None
        self._registry = registry

    async def announce(self) -> None:
        """Releases the runs that are no longer led, and tells the other servers how all stand."""
        rested = self._registry.leases.held - self._registry.writing.keys()
        with suppress(BusError):
            for run_id in rested:
                await self._registry.release(run_id)
        await self._tell(rested)

    async def keep_announcing(self) -> None:
        unused = self._registry.leases.unused
        while True:
            seen = unused.count
            await self.announce()
            if unused.count == seen:
                await unused.wait(round_seconds())

    @abstractmethod
    async def listen(self) -> None: ...

    @abstractmethod
    async def _tell(self, released: set[str]) -> None: ...


class _FolderAnnouncer(_Announcer):
    _registry: FolderRegistry

    async def listen(self) -> None:
        await self._registry.keep_reading_news()

    async def _tell(self, released: set[str]) -> None:
        self._registry.publish()


class _Announcement(BaseModel):
    sender: str
    writing: list[RunSummary]
    changed: set[str]
    """Runs whose record is to be read again."""


class _BusAnnouncer(_Announcer):
    def __init__(
        self, registry: SharedRegistry, catalog: BucketCatalog, bus: AnnouncingBus
    ) -> None:
        super().__init__(registry)
        self._catalog = catalog
        self._bus = bus
        self._changed: set[str] = set()
        registry.on_commit.append(self._note_commit)

    async def _tell(self, released: set[str]) -> None:
        changed, self._changed = self._changed | released, set()
        writing = [summaries.summary(run) for run in self._registry.writing.values()]
        if writing or changed:
            announcement = _Announcement(sender=self._bus.address, writing=writing, changed=changed)
            try:
                await self._bus.announce(announcement.model_dump_json().encode())
            except BusError:
                self._changed |= changed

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
            self._catalog.take_announcement(announcement.writing, announcement.changed)
            for run_id in announcement.changed:
                self._registry.invalidate(run_id)
