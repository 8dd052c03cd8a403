"""All the runs of a store. Only those being written or watched are open."""

import asyncio
import logging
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


class Registry:
    def __init__(self, store: Store) -> None:
        self.store = store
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
        if run_id not in self._busy:
            if run_id not in self._resting:
                await self._scan()
            if run_id not in self._resting:
                raise UnknownRunError(run_id)
        return await self._load(run_id, None)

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

    async def _load(self, run_id: str, hello: Hello | None) -> OpenRun:
        async with self._opening.setdefault(run_id, asyncio.Lock()):
            if run_id in self._busy:
                return self._busy[run_id]
            exists = await asyncio.to_thread(self.store.has, run_id)
            run = self._open.get(run_id) if exists else None
            if run is None:
                stored = await self._read(run_id, hello if not exists else None, exists)
                run = self._open[run_id] = OpenRun(stored, self._executor, self._file)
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
