"""A summary of every run that this server is not writing, without reading each on every request."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Set
from concurrent.futures import ThreadPoolExecutor

from monitor_client.protocol import limits
from monitor_server import metrics
from monitor_server.runs import summaries
from monitor_server.runs.summaries import RunSummary
from monitor_server.store.root import Store
from monitor_server.store.run import DamagedRunError, read_record

_log = logging.getLogger(__name__)

_RELIST_SECONDS = 10.0  # in a bucket; other servers announce their runs sooner
_READS_AT_ONCE = 16
_PATIENCE_SECONDS = 2.0


class Catalog:
    """A record is read once, and again only if it is damaged, running or said to have changed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored: dict[str, RunSummary] = {}
        self._stale: set[str] = set()
        self._elsewhere: dict[str, tuple[RunSummary, float]] = {}
        """What other servers last said of the runs that they are writing, and when."""
        self._listed_at = -math.inf
        self._complete = self._failing = False
        self._scanning = asyncio.Lock()
        self._refreshing: asyncio.Task[None] | None = None
        self._touched: set[str] = set()
        """Since the scan under way began, so that it must not overwrite them."""

    def summaries(self) -> dict[str, RunSummary]:
        found = dict(self._stored)
        for run_id, (live, _) in self._elsewhere.items():
            if stored := found.get(run_id):
                found[run_id] = live.model_copy(update={"config": stored.config})
        return found

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._stored

    def note(self, summary: RunSummary) -> None:
        self._stored[summary.id] = summary
        self._touched.add(summary.id)

    def forget(self, run_id: str) -> None:
        self._stored.pop(run_id, None)
        self._elsewhere.pop(run_id, None)
        self._touched.add(run_id)

    def hear(self, writing: Iterable[RunSummary], changed: Iterable[str]) -> None:
        """Takes another server's announcement."""
        for run_id in changed:
            self._stale.add(run_id)
            self._elsewhere.pop(run_id, None)
        self._elsewhere |= {summary.id: (summary, time.monotonic()) for summary in writing}

    def doubt(self, run_id: str | None = None) -> None:
        """Has one run, or all, read again when they are next wanted."""
        self._stale.update([run_id] if run_id else self._stored)
        if run_id is None:
            self._listed_at = -math.inf

    async def unattended(self, led: Set[str]) -> set[str]:
        """Runs that are running, by their record, and of which no server has spoken lately."""
        since = time.monotonic() - limits.LEASE_SECONDS
        for run_id in [id_ for id_, (_, heard) in self._elsewhere.items() if heard < since]:
            last = self._stored.get(run_id, self._elsewhere.pop(run_id)[0])
            self._stored[run_id] = last.model_copy(update={"status": "running"})
            self._stale.add(run_id)
        if (self._running() - self._elsewhere.keys() - led) & self._stale:
            await self.refresh()
        return self._running() - self._elsewhere.keys() - led

    async def refresh(self) -> None:
        """A scan. Once there is a list to show, a slow bucket is not waited for."""
        if not (self._store.shared and self._complete):
            return await self.scan()
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self.scan())
        await asyncio.wait([self._refreshing], timeout=_PATIENCE_SECONDS)
        return None

    async def scan(self) -> None:
        """Notices runs that were copied in, repaired or deleted. Keeps what it has if it fails."""
        async with self._scanning:
            relist = not self._store.shared or time.monotonic() > self._listed_at + _RELIST_SECONDS
            due, self._stale, self._touched = self._stale, set(), set()
            if relist:
                due |= {id_ for id_, summary in self._stored.items() if summary.trouble}
                due |= self._running() - self._elsewhere.keys() if self._store.shared else set()
            try:
                found = await asyncio.to_thread(self._read, due, set(self._stored), relist)
            except BaseException as error:
                self._stale |= due
                if not isinstance(error, OSError):
                    raise
                metrics.ERRORS.labels("listing").inc()
                if not self._failing:
                    _log.error("the store cannot be listed: %s", error, extra={"event": "unlisted"})
                self._failing = True
                if not self._complete:
                    raise  # a short list would say that there are no more runs
                return
            self._failing = False
            if relist:
                self._listed_at, self._complete = time.monotonic(), True
            for run_id in found.keys() - self._touched:
                if summary := found[run_id]:
                    self._stored[run_id] = summary
                else:
                    self._stored.pop(run_id, None)

    def _running(self) -> set[str]:
        return {id_ for id_, summary in self._stored.items() if summary.status == "running"}

    def _read(self, due: set[str], known: set[str], relist: bool) -> dict[str, RunSummary | None]:
        """None for a run that has gone."""
        gone: set[str] = set()
        if relist:
            present = self._store.run_ids()
            gone, due = known - present, (due & present) | (present - known)
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            found = (pool.map if self._store.shared else map)(self._read_one, due)
            summaries = dict.fromkeys(gone) | dict(zip(due, found, strict=True))
        for run_id in known.intersection(summaries):
            if summaries[run_id] is None:
                self._store.drop_cache(run_id)
        return summaries

    def _read_one(self, run_id: str) -> RunSummary | None:
        files = self._store.files(run_id)
        try:
            return summaries.of_record(run_id, read_record(files))
        except DamagedRunError as error:
            return summaries.of_damaged(run_id, str(error)) if files.exists() else None
