"""The registry and the catalog of a store whose runs other servers change too.

The registry writes a run only while it holds the lease, and follows the runs that it shows.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import cast

from monitor_core.protocol import limits
from monitor_core.store.files import Files, OutageError, SupersededError
from monitor_core.store.root import Store
from monitor_core.store.run import DamagedRunError, StoredRun
from monitor_server.cluster.bus import Bus
from monitor_server.cluster.leases import ElsewhereError, Leases
from monitor_server.cluster.replication import Follower
from monitor_server.cluster.shared_run import ReplicaLedger, SharedRun
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.runs.catalog import Catalog
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_RELIST_SECONDS = 10.0  # other servers announce their runs sooner
_LEASES_AWAITED = 3
_READS_AT_ONCE = 16
_PATIENCE_SECONDS = 2.0


class SharedCatalog(Catalog):
    """A record is also read again if it is said to have changed."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._stale: set[str] = set()
        self._elsewhere: dict[str, RunSummary] = {}
        """What other servers last said of the runs that they are writing."""

    def summaries(self) -> dict[str, RunSummary]:
        found = super().summaries()
        for run_id, live in self._elsewhere.items():
            if stored := found.get(run_id):
                found[run_id] = live.model_copy(update=stored.unsent)
        return found

    def forget(self, run_id: str) -> None:
        super().forget(run_id)
        self._elsewhere.pop(run_id, None)
        self._stale.add(run_id)  # another server may have restored it since

    def mark_stale(self, run_id: str | None = None) -> None:
        """Has one run, or all, read again when they are next wanted."""
        self._stale.update([run_id] if run_id else self._stored)

    async def _catch_up(self, due: set[str], relist: bool) -> bool:
        """As ``_update``, with the stale records too."""
        due, self._stale, updated = due | self._stale, set(), False
        try:
            updated = await self._update(due, relist)
        finally:
            if not updated:
                self._stale |= due
        return updated


class BucketCatalog(SharedCatalog):
    """A running run that no server speaks of is read again too."""

    _audit_seconds = 600.0  # each takes requests, which may be paid for

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._heard_at: dict[str, float] = {}
        self._listed_at = -math.inf
        self._refreshing: asyncio.Task[None] | None = None

    async def has(self, run_id: str) -> bool:
        return run_id in self._stored or await asyncio.to_thread(self._store.has, run_id)

    def take_announcement(self, writing: Iterable[RunSummary], changed: Iterable[str]) -> None:
        """Takes another server's announcement."""
        for run_id in changed:
            self._stale.add(run_id)
            self._elsewhere.pop(run_id, None)
        for summary in writing:
            self._elsewhere[summary.id], self._heard_at[summary.id] = summary, time.monotonic()

    def mark_stale(self, run_id: str | None = None) -> None:
        super().mark_stale(run_id)
        if run_id is None:
            self._listed_at = -math.inf

    async def unattended(self, writing: Set[str]) -> set[str]:
        """A server that has not spoken of a run lately is taken to have left it."""
        since = time.monotonic() - limits.LEASE_SECONDS
        self._heard_at = {id_: heard for id_, heard in self._heard_at.items() if heard >= since}
        for run_id in self._elsewhere.keys() - self._heard_at.keys():
            last = self._stored.get(run_id, self._elsewhere.pop(run_id))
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
            relist = time.monotonic() > self._listed_at + _RELIST_SECONDS
            due = self._damaged() | self._unannounced() if relist else set()
            if await self._catch_up(due, relist) and relist:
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


class SharedRegistry(Registry):
    """To ``acquire`` a run raises ElsewhereError, or SupersededError if another was quicker."""

    catalog: SharedCatalog
    _catch_up_seconds = 1.0
    """How long a reader waits for the leader's view of a run, before it takes the store's."""

    def __init__(
        self, store: Store, catalog: SharedCatalog, bus: Bus, multiplexer: Multiplexer
    ) -> None:
        super().__init__(store, catalog)
        self.leases = Leases(bus)
        self._bus = bus
        self._multiplexer = multiplexer
        self._followers: dict[str, Follower] = {}

    @property
    def handover_seconds(self) -> float:
        """How long a writer or a request waits for a run's leader to answer, or to be replaced."""
        return _LEASES_AWAITED * limits.LEASE_SECONDS

    @property
    def led(self) -> Mapping[str, SharedRun]:
        return cast("Mapping[str, SharedRun]", self.writing)

    async def adopt(self, run_id: str) -> None:
        if self.leases.reliable:
            with suppress(ElsewhereError, SupersededError):
                await super().adopt(run_id)

    def invalidate(self, run_id: str | None) -> None:
        """Says that another server has changed a run or, with None, may have changed any."""
        self.catalog.mark_stale(run_id)
        for id_, follower in self._followers.items():
            if run_id in (id_, None):
                follower.invalidate()

    async def release(self, run_id: str) -> None:
        """Gives up the lease of a run that is no longer led."""
        if not (lock := self._lock(run_id)).locked() and run_id not in self.writing:
            async with lock:
                await self.leases.release(run_id)

    async def close(self) -> None:
        for follower in self._followers.values():
            follower.task.cancel()
        await super().close()

    @asynccontextmanager
    async def _right_to_write(self, run_id: str) -> AsyncIterator[None]:
        try:
            async with super()._right_to_write(run_id):
                await self.leases.take(run_id)
                yield
        finally:
            self.leases.unused.fire()

    async def _view(self, run_id: str) -> LiveRun:
        run = self._followed(run_id)
        if run is None:
            async with self._lock(run_id):
                run = self.writing.get(run_id) or self._followed(run_id) or await self._read(run_id)
                self._follow(run)
        elif run.status != "running":
            with suppress(OutageError):  # what is in memory can still be shown
                await self._audit(run)
        if follower := self._followers.get(run_id):
            await follower.catch_up(self._catch_up_seconds)
        return run

    def _load(self, files: Files, run: LiveRun | None) -> StoredRun:
        return StoredRun.open(files)

    def _keep(self, run: LiveRun, stored: StoredRun, to_write: bool) -> bool:
        return _shared(run).move_on_to(stored, to_write)

    def _make(self, stored: StoredRun) -> LiveRun:
        return SharedRun(ReplicaLedger(stored), self._executor, self._on_change, self.on_commit)

    def _take_up(self, run: LiveRun) -> None:
        if follower := self._followers.pop(run.id, None):
            follower.task.cancel()
        _shared(run).leading = True
        super()._take_up(run)

    def _let_go(self, run: LiveRun) -> None:
        _shared(run).leading = False
        super()._let_go(run)
        if run.superseded:
            self.catalog.mark_stale(run.id)
        elif run.viewers:
            self._follow(run)
        self.leases.unused.fire()

    def _followed(self, run_id: str) -> LiveRun | None:
        follower = self._followers.get(run_id)
        return follower.run if follower and not follower.run.superseded else None

    def _follow(self, live: LiveRun) -> None:
        run, known = _shared(live), self._followers.get(live.id)
        if run.leading or (known and known.run is run):
            return

        async def reload() -> None:
            async with self._lock(run.id):
                try:
                    if not run.superseded:
                        await self._read(run.id)
                except (UnknownRunError, DamagedRunError):
                    run.supersede()

        def leave(_: object) -> None:
            if self._followers.get(run.id) is follower:
                del self._followers[run.id]

        follower = self._followers[run.id] = Follower(run, self._bus, self._multiplexer, reload)
        follower.task.add_done_callback(leave)


def _shared(run: LiveRun) -> SharedRun:
    assert isinstance(run, SharedRun)
    return run
