"""Hands out the runs of a store, and sees to it that each is open only once.

A run stays open while it is being written, and otherwise for as long as someone holds it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from monitor_core.health.findings import Report
from monitor_core.protocol.messages import Hello
from monitor_core.store.files import Files, OutageError
from monitor_core.store.root import Store
from monitor_core.store.run import DamagedRunError, StoredRun
from monitor_server.metrics import Traffic
from monitor_server.runs import summaries
from monitor_server.runs.catalog import Catalog
from monitor_server.runs.ledger import Ledger, first_record
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_COMMIT_THREADS = 64

_WATCH_SECONDS = 0.5


class UnknownRunError(Exception):
    def __init__(self, run_id: str, place: str = "store") -> None:
        super().__init__(f"This server's {place} has no run with the id {run_id}.")


class DeletedRunError(Exception):
    """A writer has come for a run that was deleted, and would bring it back."""


class Registry:
    """Knows nothing of other servers. ``cluster`` adds that."""

    def __init__(self, store: Store, catalog: Catalog | None = None) -> None:
        self.store = store
        self.catalog = catalog or Catalog(store)
        self.traffic = Traffic()
        self.on_commit: list[Callable[[LiveRun], None]] = []
        """Called on the event loop, after each commit of any open run."""
        self.on_take_up: list[Callable[[LiveRun], None]] = []
        """Called when a run joins ``writing``."""
        self.writing: dict[str, LiveRun] = {}
        self.draining = False
        self._executor = ThreadPoolExecutor(_COMMIT_THREADS, "commit")
        self._open: WeakValueDictionary[str, LiveRun] = WeakValueDictionary()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def summaries(self, allow_stale: bool = False) -> list[RunSummary]:
        """Newest first. With ``allow_stale``, a record edited by hand may show seconds late."""
        await (self.catalog.refresh_if_changed() if allow_stale else self.catalog.refresh())
        writing = {id_: summaries.summary(run) for id_, run in self.writing.items()}
        found = self.catalog.summaries() | writing
        return sorted(found.values(), key=lambda run: (run.started, run.id), reverse=True)

    async def check_known(self, run_id: str) -> None:
        """Raises UnknownRunError. ``run_id`` may be any text."""
        if run_id not in self.writing and not await self.catalog.has(run_id):
            raise UnknownRunError(run_id)

    async def get(self, run_id: str) -> LiveRun:
        """The run, for reading. ``run_id`` may be any text."""
        await self.check_known(run_id)
        run = self.writing.get(run_id) or await self._view(run_id)
        if run.status != "running" and self.writing.get(run_id) is run:  # it has only just ended
            await self._audit(run)
            if self.writing.get(run_id) is not run:  # it was let go meanwhile, and must be followed
                return await self.get(run_id)
        return await self.get(run_id) if run.superseded else run

    def report_of_leader(self, run_id: str) -> Report | None:
        """What another server has found in a run, if that is known without opening it."""
        return None

    def was_live(self, run_id: str) -> bool:
        """Whether another server was seen to lead a run that has not ended since."""
        return False

    async def read_file(self, run_id: str, key: str) -> bytes | None:
        await self.check_known(run_id)
        return await asyncio.to_thread(self.store.read_file, run_id, key)

    async def acquire(self, run_id: str, hello: Hello | None = None) -> LiveRun:
        """The run, for writing. ``hello`` creates it. Call its ``touch``, or it stays open."""
        async with self._lock(run_id):
            if run_id in self.writing and not self.draining:
                run = self.writing[run_id]
                known = hello is None or hello.writer in run.ledger.record.commit.writers
                if hello and (hello.resumed or hello.by_id) and not known:
                    _refuse_if(await self._audit(run, to_write=True))
                if self.writing.get(run_id) is run:
                    return run
            async with self._right_to_write(run_id):
                run = await self._read(run_id, hello, to_write=True)
            self._take_up(run)
            return run

    async def adopt(self, run_id: str) -> None:
        """Takes up a run that was left running, so that it turns lost unless a writer comes."""
        with suppress(UnknownRunError, DamagedRunError, OSError):
            (await self.acquire(run_id)).touch()

    @asynccontextmanager
    async def exclusive(self, run_id: str) -> AsyncIterator[LiveRun | None]:
        """The run, or None if it is damaged, while nobody else can open it."""
        async with self.reserved(run_id):
            try:
                run = self.writing.get(run_id) or await self._read(run_id)
            except DamagedRunError:
                run = None
            yield run

    @asynccontextmanager
    async def reserved(self, run_id: str) -> AsyncIterator[None]:
        """Keeps all others from opening or making a run with this id."""
        async with self._lock(run_id), self._right_to_write(run_id):
            yield

    async def reread(self, run_id: str) -> None:
        """Call when a run has come back to the store."""
        with suppress(UnknownRunError, DamagedRunError):
            await self._view(run_id)

    def forget(self, run_id: str) -> None:
        """Call when a run is no longer in the store."""
        if run := self._open.get(run_id):
            run.supersede()
        self.catalog.forget(run_id)

    async def forget_after_reads(self, run_id: str) -> None:
        """For a run that another server has removed. A read under way would list it again."""
        async with self._lock(run_id):
            self.forget(run_id)

    async def drain(self) -> None:
        """Takes no more writers, commits what is in memory, and sends the writers away."""
        self.draining = True

        async def send_away(run: LiveRun) -> None:
            run.check_silence()  # so that a run that sync has just left is not left running
            await run.drain()
            run.supersede()

        await asyncio.gather(*map(send_away, list(self.writing.values())))

    async def close(self) -> None:
        """Does not wait for commits under way, since the store fences a late one."""
        self._executor.shutdown(wait=False)

    def _lock(self, run_id: str) -> asyncio.Lock:
        return self._locks.setdefault(run_id, asyncio.Lock())

    @asynccontextmanager
    async def _right_to_write(self, run_id: str) -> AsyncIterator[None]:
        if self.draining:
            raise OutageError("this server is shutting down")
        yield

    async def _view(self, run_id: str) -> LiveRun:
        async with self._lock(run_id):
            return self.writing.get(run_id) or await self._read(run_id)

    async def _read(
        self, run_id: str, hello: Hello | None = None, to_write: bool = False
    ) -> LiveRun:
        """The open run, as the store has it. Call with its lock."""
        run, damage = self._open.get(run_id), None

        def read() -> StoredRun | None:
            nonlocal damage
            files = self.store.files(run_id)
            if hello and hello.restore and not files.exists():
                self.store.bring_back(run_id, anew=hello.by_id and hello.live)
            if files.exists():
                stored, audits = self._load(files, run), self.store.audits
                # A running run is read at every commit, and was audited by whoever writes it.
                ended = stored.attributes["status"] != "running"
                if ended or to_write or audits.found_damage(run_id):
                    damage = audits.damage(files, stored.committed_rows, to_write)
                if to_write and not damage:
                    stored.claim()
                return stored
            if hello and not hello.restore and self.store.was_deleted(run_id):
                raise DeletedRunError
            return StoredRun.create(files, first_record(hello)) if hello else None

        try:
            stored = await asyncio.to_thread(read)
        except DamagedRunError as error:
            self.catalog.note(summaries.of_damaged(run_id, str(error)))
            raise
        if stored is None:
            self.forget(run_id)
            raise UnknownRunError(run_id)
        if run and not self._keep(run, stored, to_write and not damage):
            run.supersede()
        if run is None or run.superseded:
            run = self._open[run_id] = self._make(stored)
        self._note(run, damage)
        if to_write:
            _refuse_if(damage)
        return run

    async def _audit(self, run: LiveRun, to_write: bool = False) -> str | None:
        """Looks for damage in a run that is open already."""
        stored = run.ledger.stored
        arguments = stored.files, stored.committed_rows, to_write
        damage = await asyncio.to_thread(self.store.audits.damage, *arguments)
        if damage != run.damage and not run.superseded and run.status != "running":
            self._note(run, damage)
        return damage

    def _note(self, run: LiveRun, damage: str | None) -> None:
        if damage != run.damage:
            run.damage = damage
            run.changed.fire()
        self.catalog.note(summaries.summary(run))

    def _load(self, files: Files, run: LiveRun | None) -> StoredRun:
        """It blocks. A user may have changed a run that is open, or copied another over it."""
        if run and not run.superseded and run.ledger.stored.is_current():
            return run.ledger.stored
        return StoredRun.open(files)

    def _keep(self, run: LiveRun, stored: StoredRun, to_write: bool) -> bool:
        """Whether a run that was open already can stand for what has just been loaded."""
        return stored is run.ledger.stored

    def _make(self, stored: StoredRun) -> LiveRun:
        return LiveRun(Ledger(stored), self._executor, self._on_change, self.on_commit)

    def _take_up(self, run: LiveRun) -> None:
        run.start_writing()
        self.writing[run.id] = run
        details = {"event": "leading", "run": run.id, "epoch": run.ledger.record.commit.epoch}
        _log.info("writing run %s", run.id, extra=details)
        for notify in self.on_take_up:
            notify(run)

    def _on_change(self, run: LiveRun) -> None:
        if self.writing.get(run.id) is run and (run.superseded or not run.busy):
            self._let_go(run)

    def _let_go(self, run: LiveRun) -> None:
        del self.writing[run.id]
        self.catalog.note(summaries.summary(run))


def _refuse_if(damage: str | None) -> None:
    if damage:
        raise DamagedRunError(f"{damage}.")


async def watch_for_lost_runs(registry: Registry) -> None:
    """Marks runs as lost when their writers fall silent, also those that were left running."""
    listed = False
    while True:
        for run in list(registry.writing.values()):
            run.check_silence()
        with suppress(OSError):
            if not listed:
                await registry.catalog.scan()
                listed = True
            unattended = await registry.catalog.unattended(registry.writing.keys())
            await asyncio.gather(*map(registry.adopt, unattended))
        await asyncio.sleep(_WATCH_SECONDS)
