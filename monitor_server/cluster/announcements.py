"""Servers tell each other which runs they are writing, and which have changed in the store."""

import asyncio
import logging
from contextlib import aclosing

from pydantic import BaseModel

from monitor_server import metrics
from monitor_server.cluster.bus import Bus, BusError
from monitor_server.cluster.leases import round_seconds
from monitor_server.cluster.registry import SharedRegistry
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)


class _Announcement(BaseModel):
    sender: str
    writing: list[RunSummary]
    changed: set[str]
    """Runs whose record is to be read again."""


class Announcer:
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
                news = _Announcement(sender=self._bus.address, writing=writing, changed=changed)
                await self._bus.announce(news.model_dump_json().encode())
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
                        self._hear(message) if message else self._rejoin()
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
            self._registry.notice(None)
        self.bus_trouble = None

    def _hear(self, message: bytes) -> None:
        news = _Announcement.model_validate_json(message)
        if news.sender != self._bus.address:
            self._registry.catalog.hear(news.writing, news.changed)
            for run_id in news.changed:
                self._registry.notice(run_id)
