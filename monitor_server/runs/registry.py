"""All the runs of a store. Only those being written or watched are open.

A server *leads* a run while it holds the lease and writes it. It follows the others.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel

from monitor_client.protocol import limits
from monitor_client.protocol.controls import Controls
from monitor_client.protocol.messages import Hello
from monitor_server.cluster.following.follower import Follower
from monitor_server.cluster.messaging.bus import Bus, BusError, LocalBus
from monitor_server.cluster.messaging.calls import Call
from monitor_server.cluster.messaging.tunnels import Multiplexer
from monitor_server.duplex import Closed
from monitor_server.ingest import multihost
from monitor_server.runs import ledger, summaries
from monitor_server.runs.catalog import Catalog
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunSummary
from monitor_server.signals import Signal
from monitor_server.store.files import OutageError, SupersededError
from monitor_server.store.root import Store
from monitor_server.store.run import DamagedRunError, StoredRun
from monitor_server.traffic import Traffic

_log = logging.getLogger(__name__)

_COMMIT_THREADS = 64
_RETRY_SECONDS = 0.05
_LEASES_AWAITED = 3
_Result = TypeVar("_Result")


class UnknownRunError(Exception):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"This server's store has no run with the id {run_id}.")


class BusyRunError(Exception):
    """The run's state does not allow that; the message says what to do."""


class ElsewhereError(Exception):
    def __init__(self, holder: str) -> None:
        self.holder = holder


class Reply(BaseModel):
    """To a call that stops, renames or deletes."""

    summary: RunSummary | None = None
    refusal: str | None = None


class Registry:
    def __init__(self, store: Store, bus: Bus | None = None) -> None:
        self.store = store
        self.bus = bus or LocalBus()
        self.multiplexer = Multiplexer(self.bus)
        self.catalog = Catalog(store)
        self.traffic = Traffic()
        self.on_commit: list[Callable[[LiveRun], None]] = []
        """Called on the event loop, after each commit of any open run."""
        self.led: dict[str, LiveRun] = {}
        self.leased: set[str] = set()
        """The runs that are led, about to be, or still to be released."""
        self.rested = Signal()
        self.draining = False
        self._executor = ThreadPoolExecutor(_COMMIT_THREADS, "commit")
        self._open: WeakValueDictionary[str, LiveRun] = WeakValueDictionary()
        self._seating = asyncio.Lock()
        self._followers: dict[str, Follower] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def summaries(self) -> list[RunSummary]:
        """Newest first."""
        await self.catalog.refresh()
        led = {id_: summaries.summary(run) for id_, run in self.led.items()}
        found = self.catalog.summaries() | led
        return sorted(found.values(), key=lambda run: (run.started, run.id), reverse=True)

    async def get(self, run_id: str) -> LiveRun:
        """To read. ``run_id`` may be any text."""
        await self._check_known(run_id)
        run = self._in_view(run_id)
        if run is None:
            async with self._lock(run_id):
                run = self._in_view(run_id) or await self._read(run_id)
                self._follow(run)
        if follower := self._followers.get(run_id):
            await follower.catch_up()
        return await self.get(run_id) if run.superseded else run

    async def lead(self, run_id: str, hello: Hello | None = None) -> LiveRun:
        """To write, made if ``hello`` is given. Touch it at once, or it is never let go.

        Raises ElsewhereError, or SupersededError if another server was quicker.
        """
        async with self._lock(run_id):
            if run_id in self.led and not self.draining:
                return self.led[run_id]
            try:
                await self._lease(run_id)
                run = await self._read(run_id, hello, to_write=True)
            finally:
                self.rested.fire()  # releases the lease if that failed
            if follower := self._followers.pop(run_id, None):
                follower.task.cancel()
            run.lead()
            self.led[run_id] = run
            details = {"event": "leading", "run": run_id, "epoch": run.ledger.record.commit.epoch}
            _log.info("writing run %s", run_id, extra=details)
            return run

    async def seat(self, hello: Hello) -> Hello:
        """Points a process of a multi-host job to the run that it shares with the others."""
        async with self._seating:
            return await asyncio.to_thread(multihost.join_job, self.store, hello)

    async def anywhere(
        self, here: Callable[[], Awaitable[_Result]], there: Callable[[str], Awaitable[_Result]]
    ) -> _Result:
        """Does a thing here, or through the lease's holder. Outwaits a holder that has died."""
        deadline = time.monotonic() + _LEASES_AWAITED * limits.LEASE_SECONDS
        while time.monotonic() < deadline:
            try:
                return await here()
            except ElsewhereError as elsewhere:
                with suppress(Closed):
                    return await there(elsewhere.holder)
            except SupersededError:
                pass
            await asyncio.sleep(_RETRY_SECONDS)
        raise BusError("the server that writes this run does not answer. Check its log")

    async def read_file(self, run_id: str, key: str) -> bytes | None:
        await self._check_known(run_id)
        return await asyncio.to_thread(self.store.read_file, run_id, key)

    async def rename(self, run_id: str, name: str) -> RunSummary:
        summary = await self._call(Call(kind="rename", run=run_id, name=name))
        assert summary is not None
        return summary

    async def control(self, run_id: str, controls: Controls) -> None:
        await self._call(Call(kind="control", run=run_id, controls=controls))

    async def delete(self, run_id: str) -> None:
        await self._call(Call(kind="delete", run=run_id))
        self.catalog.forget(run_id)
        if run := self._open.get(run_id):
            run.supersede()

    async def answer(self, call: Call) -> Reply:
        """Carries out a stop, a rename or a delete on this server."""
        try:
            if call.kind == "delete":
                await self._delete(call.run)
                return Reply()
            run = await self.lead(call.run)
            if call.kind == "control":
                run.touch()
                _check_heeded(run, call.controls)
                run.ask(call.controls)
            else:
                run.ledger.rename(call.name)
                await run.drain()
        except BusyRunError as error:
            return Reply(refusal=str(error))
        if run.superseded:
            raise SupersededError
        return Reply(summary=summaries.summary(run))

    def notice(self, run_id: str | None) -> None:
        """Says that another server has changed a run or, with None, may have changed any."""
        self.catalog.doubt(run_id)
        for id_, follower in self._followers.items():
            if run_id in (id_, None):
                follower.nudge()

    async def release(self, run_id: str) -> None:
        """Gives up the lease of a run that is no longer led."""
        if not (lock := self._lock(run_id)).locked() and run_id not in self.led:
            async with lock:
                self.leased.discard(run_id)
                await self.bus.release(run_id)

    async def drain(self) -> None:
        """Takes no more writers, commits what is in memory, and sends the writers away."""
        self.draining = True

        async def let_go(run: LiveRun) -> None:
            await run.drain()
            run.supersede()

        await asyncio.gather(*map(let_go, list(self.led.values())))

    async def close(self) -> None:
        for follower in self._followers.values():
            follower.task.cancel()
        # A folder's lock must outlast its last commit. A bucket fences a late one.
        await asyncio.to_thread(self._executor.shutdown, wait=not self.store.shared)
        await self.bus.close()

    async def _call(self, call: Call) -> RunSummary | None:
        async def ask(holder: str) -> Reply:
            async with self.multiplexer.open(holder) as tunnel:
                await tunnel.send(call.model_dump_json())
                return Reply.model_validate_json(await tunnel.receive())

        await self._check_known(call.run)
        answer = await self.anywhere(lambda: self.answer(call), ask)
        if answer.refusal:
            raise BusyRunError(answer.refusal)
        return answer.summary

    async def _delete(self, run_id: str) -> None:
        async with self._lock(run_id):
            try:
                await self._lease(run_id)
                with suppress(DamagedRunError):
                    run = self.led.get(run_id) or await self._read(run_id)
                    if run.status == "running" or run.ledger.dirty:
                        raise BusyRunError(f"Run {run_id} is running. Stop it, and then delete it.")
                    run.supersede()
                with suppress(FileNotFoundError):
                    await asyncio.to_thread(self.store.delete, run_id)
                self.catalog.forget(run_id)
            finally:
                self.rested.fire()

    def _lock(self, run_id: str) -> asyncio.Lock:
        return self._locks.setdefault(run_id, asyncio.Lock())

    async def _check_known(self, run_id: str) -> None:
        if run_id in self.led or run_id in self.catalog:
            return
        if self.store.shared:
            known = await asyncio.to_thread(self.store.has, run_id)
        else:  # by the listing, since a disk may take two names for the same
            await self.catalog.scan()
            known = run_id in self.led or run_id in self.catalog
        if not known:
            raise UnknownRunError(run_id)

    def _in_view(self, run_id: str) -> LiveRun | None:
        """The open run, if something is keeping it current."""
        follower = self._followers.get(run_id)
        run = self.led.get(run_id) or (follower.run if follower else None)
        return run if run and not run.superseded else None

    async def _lease(self, run_id: str) -> None:
        if self.draining:
            raise OutageError("this server is shutting down")
        if (holder := (await self.bus.lease([run_id]))[0]) != self.bus.address:
            raise ElsewhereError(holder)
        self.leased.add(run_id)

    async def _read(
        self, run_id: str, hello: Hello | None = None, to_write: bool = False
    ) -> LiveRun:
        """The open run, as the store has it. Call with its lock."""
        run = self._open.get(run_id)

        def read() -> StoredRun | None:
            files = self.store.files(run_id)
            if not files.exists():
                return StoredRun.create(files, ledger.first_record(hello)) if hello else None
            if run and not run.superseded and not self.store.shared:
                return run.ledger.stored  # no other server can have changed it
            stored = StoredRun.open(files)
            if to_write:
                stored.claim()
            return stored

        try:
            stored = await asyncio.to_thread(read)
        except DamagedRunError as error:
            self.catalog.note(summaries.of_damaged(run_id, str(error)))
            raise
        if run and not (stored and run.move_on_to(stored, to_write)):
            run.supersede()
        if stored is None:
            self.catalog.forget(run_id)
            raise UnknownRunError(run_id)
        if run is None or run.superseded:
            run = self._open[run_id] = LiveRun(stored, self._executor, self._file, self.on_commit)
        self.catalog.note(summaries.summary(run))
        return run

    def _follow(self, run: LiveRun) -> None:
        known = self._followers.get(run.id)
        if not self.store.shared or run.leading or (known and known.run is run):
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

        follower = self._followers[run.id] = Follower(run, self.bus, self.multiplexer, reload)
        follower.task.add_done_callback(leave)

    def _file(self, run: LiveRun) -> None:
        """Lets go of a run once there is nothing more to write."""
        if run.leading and (run.superseded or not run.busy):
            run.leading = False
            del self.led[run.id]
            self.catalog.note(summaries.summary(run))
            if run.superseded:
                self.catalog.doubt(run.id)
            elif run.viewers:
                self._follow(run)
            self.rested.fire()


def _check_heeded(run: LiveRun, controls: Controls) -> None:
    for name in controls.asked:
        if run.status != "running":
            raise BusyRunError(f"Run {run.id} is {run.status}, so there is nothing to {name}.")
        if name not in run.heeded:
            advice = Controls.model_fields[name].description
            raise BusyRunError(f"Run {run.id} does not listen for a request to {name}. {advice}")
