"""This registry writes a run only while it holds the lease, and follows the runs that it shows."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import cast

from monitor_core.store.files import Files, OutageError, SupersededError
from monitor_core.store.root import Store
from monitor_core.store.run import DamagedRunError, StoredRun
from monitor_server.cluster.bus import Bus
from monitor_server.cluster.catalog import SharedCatalog
from monitor_server.cluster.follower import Follower
from monitor_server.cluster.leases import ElsewhereError, Leases
from monitor_server.cluster.replica import ReplicaLedger
from monitor_server.cluster.shared_run import SharedRun
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError


class SharedRegistry(Registry):
    """To ``acquire`` a run raises ElsewhereError, or SupersededError if another was quicker."""

    catalog: SharedCatalog

    def __init__(self, store: Store, bus: Bus, multiplexer: Multiplexer) -> None:
        super().__init__(store, SharedCatalog(store))
        self.leases = Leases(bus)
        self._bus = bus
        self._multiplexer = multiplexer
        self._followers: dict[str, Follower] = {}

    @property
    def led(self) -> Mapping[str, SharedRun]:
        return cast("Mapping[str, SharedRun]", self.writing)

    async def adopt(self, run_id: str) -> None:
        if self.leases.reliable:
            with suppress(ElsewhereError, SupersededError):
                await super().adopt(run_id)

    def notice(self, run_id: str | None) -> None:
        """Says that another server has changed a run or, with None, may have changed any."""
        self.catalog.doubt(run_id)
        for id_, follower in self._followers.items():
            if run_id in (id_, None):
                follower.nudge()

    async def release(self, run_id: str) -> None:
        """Gives up the lease of a run that is no longer led."""
        if not (lock := self._lock(run_id)).locked() and run_id not in self.writing:
            async with lock:
                await self.leases.release(run_id)

    async def close(self) -> None:
        """Does not wait for commits under way, since a bucket fences a late one."""
        for follower in self._followers.values():
            follower.task.cancel()
        self._executor.shutdown(wait=False)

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
                self._follow(_shared(run))
        elif run.status != "running":
            with suppress(OutageError):  # what is in memory can still be shown
                await self._audit(run)
        if follower := self._followers.get(run_id):
            await follower.catch_up()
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
            self.catalog.doubt(run.id)
        elif run.viewers:
            self._follow(_shared(run))
        self.leases.unused.fire()

    def _followed(self, run_id: str) -> LiveRun | None:
        follower = self._followers.get(run_id)
        return follower.run if follower and not follower.run.superseded else None

    def _follow(self, run: SharedRun) -> None:
        known = self._followers.get(run.id)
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
