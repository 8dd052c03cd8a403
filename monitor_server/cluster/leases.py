"""What a server does unasked: it keeps its leases, tells the others of its runs, and sees to runs
whose writer or server has fallen silent."""

import asyncio
import logging
import time
from contextlib import aclosing, suppress

from pydantic import BaseModel

from monitor_client.protocol import limits
from monitor_server import metrics
from monitor_server.cluster.messaging.bus import BusError
from monitor_server.runs import summaries
from monitor_server.runs.registry import ElsewhereError, Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary
from monitor_server.store.files import SupersededError
from monitor_server.store.run import DamagedRunError

_log = logging.getLogger(__name__)

_ROUNDS_PER_LEASE = 10


class _Announcement(BaseModel):
    sender: str
    writing: list[RunSummary]
    changed: set[str]
    """Runs whose record is to be read again."""


class Patrol:
    def __init__(self, registry: Registry) -> None:
        self.bus_trouble: str | None = None
        self._registry = registry
        self._changed: set[str] = set()
        self._adopt_from = 0.0
        registry.on_commit.append(lambda run: self._changed.add(run.id) if run.leading else None)

    async def run(self) -> None:
        jobs = [self._keep_leases(), self._report(), self._watch_for_silence(), self._listen()]
        await asyncio.gather(*jobs)

    async def hand_back(self) -> None:
        """Releases the runs that are no longer led, and tells the other servers how all stand."""
        registry = self._registry
        rested = registry.leased - registry.led.keys()
        changed, self._changed = self._changed | rested, set()
        try:
            for run_id in rested:
                await registry.release(run_id)
            if registry.store.shared and (registry.led or changed):
                writing = [summaries.summary(run) for run in registry.led.values()]
                news = _Announcement(sender=registry.bus.address, writing=writing, changed=changed)
                await registry.bus.announce(news.model_dump_json().encode())
        except BusError:
            self._changed |= changed

    async def _report(self) -> None:
        while True:
            seen = self._registry.rested.count
            await self.hand_back()
            if self._registry.rested.count == seen:
                await self._registry.rested.wait(_round())

    async def _keep_leases(self) -> None:
        """Without the bus, runs are written on: it is the store that shuts a stale server out."""
        registry = self._registry
        while True:
            await asyncio.sleep(_round())
            ids, led = list(registry.leased), dict(registry.led)
            with suppress(BusError):
                holders = await registry.bus.lease(ids) if ids else []
                for run_id, holder in zip(ids, holders, strict=True):
                    if holder != registry.bus.address and run_id in led:
                        led[run_id].cede()
                    elif run_id not in registry.leased:  # released meanwhile, and so taken again
                        registry.leased.add(run_id)

    async def _watch_for_silence(self) -> None:
        """Marks silent runs as lost, those that another server left running included."""
        registry, listed = self._registry, False
        while True:
            for run in list(registry.led.values()):
                run.check_silence()
            with suppress(OSError):
                if not listed:
                    await registry.catalog.scan()
                    listed = True
                unattended = await registry.catalog.unattended(registry.led.keys())
                if time.monotonic() >= self._adopt_from and not self.bus_trouble:
                    await asyncio.gather(*map(self._adopt, unattended))
            await asyncio.sleep(_round())

    async def _adopt(self, run_id: str) -> None:
        with suppress(ElsewhereError, SupersededError, UnknownRunError, DamagedRunError, OSError):
            (await self._registry.lead(run_id)).touch()

    async def _listen(self) -> None:
        registry = self._registry
        while True:
            try:
                async with aclosing(registry.bus.listen()) as announcements:
                    async for message in announcements:
                        self._hear(message) if message else self._rejoin()
            except BusError as error:
                if not self.bus_trouble:
                    metrics.ERRORS.labels("valkey").inc()
                    _log.error("%s", error, extra={"event": "valkey away"})
                self.bus_trouble = str(error)
                await asyncio.sleep(_round())

    def _rejoin(self) -> None:
        if self.bus_trouble:
            _log.warning("Valkey answers again", extra={"event": "valkey back"})
            # Valkey may have lost the leases. Their holders get the time to take them again.
            self._adopt_from = time.monotonic() + limits.LEASE_SECONDS
            self._registry.notice(None)
        self.bus_trouble = None

    def _hear(self, message: bytes) -> None:
        news = _Announcement.model_validate_json(message)
        if news.sender != self._registry.bus.address:
            self._registry.catalog.hear(news.writing, news.changed)
            for run_id in news.changed:
                self._registry.notice(run_id)


def _round() -> float:
    return limits.LEASE_SECONDS / _ROUNDS_PER_LEASE
