"""In a bucket, other servers change runs too, and a listing is slow. This catalog allows for it."""

import asyncio
import math
import time
from collections.abc import Iterable, Set
from concurrent.futures import ThreadPoolExecutor

from monitor_core.protocol import limits
from monitor_core.store.root import Store
from monitor_server.runs.catalog import Catalog
from monitor_server.runs.summaries import RunSummary

_RELIST_SECONDS = 10.0  # other servers announce their runs sooner
_READS_AT_ONCE = 16
_PATIENCE_SECONDS = 2.0


class SharedCatalog(Catalog):
    """A record is also read again if it is running, or is said to have changed."""

    _audit_seconds = 600.0  # each takes requests, which may be paid for

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._stale: set[str] = set()
        self._elsewhere: dict[str, tuple[RunSummary, float]] = {}
        """What other servers last said of the runs that they are writing, and when."""
        self._listed_at = -math.inf
        self._refreshing: asyncio.Task[None] | None = None

    def summaries(self) -> dict[str, RunSummary]:
        found = super().summaries()
        for run_id, (live, _) in self._elsewhere.items():
            if stored := found.get(run_id):
                found[run_id] = live.model_copy(update=stored.unsent)
        return found

    async def has(self, run_id: str) -> bool:
        return run_id in self._stored or await asyncio.to_thread(self._store.has, run_id)

    def forget(self, run_id: str) -> None:
        super().forget(run_id)
        self._elsewhere.pop(run_id, None)
        self._stale.add(run_id)  # another server may have restored it since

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

    async def unattended(self, writing: Set[str]) -> set[str]:
        """A server that has not spoken of a run lately is taken to have left it."""
        since = time.monotonic() - limits.LEASE_SECONDS
        for run_id in [id_ for id_, (_, heard) in self._elsewhere.items() if heard < since]:
            last = self._stored.get(run_id, self._elsewhere.pop(run_id)[0])
            self._stored[run_id] = last.model_copy(update={"status": "running"})
            self._stale.add(run_id)
        if (self._unannounced() - writing) & self._stale:
            await self.refresh()
        return self._unannounced() - writing

    async def refresh(self) -> None:
        """Once there is a list to show, a slow bucket is not waited for."""
        if not self._complete:
            await self.scan()
            return
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self.scan())
        await asyncio.wait([self._refreshing], timeout=_PATIENCE_SECONDS)

    async def scan(self) -> None:
        async with self._scanning:
            due, self._stale, updated = self._stale, set(), False
            if relist := time.monotonic() > self._listed_at + _RELIST_SECONDS:
                due |= self._damaged() | self._unannounced()
            try:
                updated = await self._update(due, relist)
            finally:
                if not updated:
                    self._stale |= due
            if updated and relist:
                self._listed_at = time.monotonic()

    def _unannounced(self) -> set[str]:
        return self._running() - self._elsewhere.keys()

    def _read(self, due: set[str], known: set[str], relist: bool) -> dict[str, RunSummary | None]:
        if relist:  # a server may have deleted one, and died before it could say so
            due = due | (known & self._store.ever_binned())
        return super()._read(due, known, relist)

    def _read_each(self, run_ids: Iterable[str]) -> Iterable[RunSummary | None]:
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            return list(pool.map(self._read_one, run_ids))
