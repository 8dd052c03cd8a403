"""All the runs of a store. Only those being written or watched are open."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakValueDictionary

from monitor_client.protocol.messages import Hello
from monitor_server import ledger, summaries
from monitor_server.open_run import OpenRun
from monitor_server.store.root import Store
from monitor_server.store.run import DamagedRunError, StoredRun, read_record
from monitor_server.summaries import RunSummary

_log = logging.getLogger(__name__)

_COMMIT_THREADS = 64
_PATROL_SECONDS = 0.5


class UnknownRunError(Exception):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"This server's store has no run with the id {run_id}.")


class BusyRunError(Exception):
    """The run's state does not allow that; the message says what to do."""


class Registry:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.on_commit: list[Callable[[OpenRun], None]] = []
        """Called on the event loop, after each commit of any run."""
        self._executor = ThreadPoolExecutor(_COMMIT_THREADS, "commit")
        self._resting: dict[str, RunSummary] = {}
        self._busy: dict[str, OpenRun] = {}
        self._open: WeakValueDictionary[str, OpenRun] = WeakValueDictionary()
        self._opening: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._scanning = asyncio.Lock()

    async def summaries(self) -> list[RunSummary]:
        """Newest first. Notices folders that were copied in, repaired or deleted."""
        await self._scan()
        found = self._resting | {id_: summaries.summary(run) for id_, run in self._busy.items()}
        return sorted(found.values(), key=lambda run: (run.started, run.id), reverse=True)

    async def get(self, run_id: str) -> OpenRun:
        """``run_id`` may be any text: it is looked up in the listing, never used as a path."""
        await self._check_known(run_id)
        return await self._load(run_id, None)

    async def read_file(self, run_id: str, key: str) -> bytes | None:
        await self._check_known(run_id)
        return await asyncio.to_thread(self.store.read_file, run_id, key)

    async def rename(self, run_id: str, name: str) -> OpenRun:
        run = await self.get(run_id)
        run.ledger.rename(name)
        await run.drain_once()
        return run

    async def stop(self, run_id: str) -> None:
        run = await self.get(run_id)
        if run.status != "running":
            raise BusyRunError(f"Run {run_id} is {run.status}, so there is nothing to stop.")
        if not run.stoppable:
            raise BusyRunError(
                f"Run {run_id} does not listen for a request to stop. Have its loop test "
                "mc.should_stop(), or end its process with Ctrl-C or SIGTERM, which keeps its rows."
            )
        run.ask_to_stop()

    async def delete(self, run_id: str) -> None:
        await self._check_known(run_id)
        async with self._opening.setdefault(run_id, asyncio.Lock()):
            run = self._busy.get(run_id)
            known = run or self._resting.get(run_id)
            if known and (known.status == "running" or (run and run.ledger.dirty)):
                raise BusyRunError(f"Run {run_id} is running. Stop it, and then delete it.")
            with suppress(FileNotFoundError):
                await asyncio.to_thread(self.store.delete, run_id)
            for known_runs in (self._resting, self._busy, self._open):
                known_runs.pop(run_id, None)

    async def admit(self, hello: Hello) -> OpenRun:
        return await self._load(hello.run, hello)

    async def patrol(self) -> None:
        """Marks silent runs as lost, those that an earlier server left running included."""
        await self._scan()
        while True:
            await asyncio.sleep(_PATROL_SECONDS)
            for run in list(self._busy.values()):
                run.check_silence()
            for run_id in [id_ for id_, run in self._resting.items() if run.status == "running"]:
                with suppress(UnknownRunError, DamagedRunError):
                    await self._load(run_id, None)

    async def close(self) -> None:
        await asyncio.gather(*(run.drain() for run in list(self._busy.values())))
        self._executor.shutdown()

    async def _check_known(self, run_id: str) -> None:
        for last_look in (False, True):
            if run_id in self._busy or run_id in self._resting:
                return
            if not last_look:
                await self._scan()
        raise UnknownRunError(run_id)

    async def _load(self, run_id: str, hello: Hello | None) -> OpenRun:
        async with self._opening.setdefault(run_id, asyncio.Lock()):
            if run_id in self._busy:
                return self._busy[run_id]
            exists = await asyncio.to_thread(self.store.has, run_id)
            run = self._open.get(run_id) if exists else None
            if run is None:
                stored = await self._read(run_id, hello if not exists else None, exists)
                run = self._open[run_id] = OpenRun(
                    stored, self._executor, self._file, self.on_commit
                )
            self._file(run)
            return run

    async def _read(self, run_id: str, hello: Hello | None, exists: bool) -> StoredRun:
        folder = self.store.root / run_id
        if hello:
            return await asyncio.to_thread(StoredRun.create, folder, ledger.first_record(hello))
        if not exists:
            self._resting.pop(run_id, None)
            raise UnknownRunError(run_id)
        try:
            return await asyncio.to_thread(StoredRun.open, folder)
        except DamagedRunError as error:
            self._resting[run_id] = summaries.of_damaged(run_id, str(error))
            raise

    def _file(self, run: OpenRun) -> None:
        if run.busy:
            self._busy[run.id] = run
            self._resting.pop(run.id, None)
        else:
            self._resting[run.id] = summaries.summary(run)
            self._busy.pop(run.id, None)

    async def _scan(self) -> None:
        async with self._scanning:
            before = dict(self._resting)
            sound = {id_ for id_, run in before.items() if not run.trouble} | set(self._busy)
            try:
                present, new = await asyncio.to_thread(self._read_summaries, sound)
            except OSError as error:
                _log.error("the store cannot be listed: %s", error)
                return
            for run_id in before.keys() - present:
                self._resting.pop(run_id, None)
            for run_id, summary in new.items():
                if run_id not in self._busy and self._resting.get(run_id) is before.get(run_id):
                    self._resting[run_id] = summary

    def _read_summaries(self, known: set[str]) -> tuple[set[str], dict[str, RunSummary]]:
        present, new = self.store.run_ids(), {}
        for run_id in present - known:
            try:
                new[run_id] = summaries.of_record(run_id, read_record(self.store.root / run_id))
            except DamagedRunError as error:
                new[run_id] = summaries.of_damaged(run_id, str(error))
        return present, new
