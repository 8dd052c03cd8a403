"""A run that is being written or watched: when to commit it, and when to call it lost."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress

from pydantic import BaseModel, Field

from monitor_client.protocol import limits
from monitor_server.lags import Lags
from monitor_server.ledger import Ledger
from monitor_server.store.record import Status
from monitor_server.store.run import DamagedRunError, StoredRun

_log = logging.getLogger(__name__)

_COMMIT_SECONDS = 2.0
_REST_PER_WORK = 30  # the server often shares its cores with the loop
_LONGEST_REST_SECONDS = 30.0
_RETRY_SECONDS = 1.0


class Signal:
    """Wakes every task that waits on it."""

    def __init__(self) -> None:
        self.count = 0
        self._event = asyncio.Event()

    def fire(self) -> None:
        self.count += 1
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class ProcessState(BaseModel):
    index: int
    host: str
    rows: int
    connected: bool
    lag: float = Field(description="Seconds behind the most advanced process.")


class OpenRun:
    """Lives on the event loop. Only its commits run on another thread."""

    def __init__(
        self,
        stored: StoredRun,
        executor: Executor,
        on_change: Callable[["OpenRun"], None],
        on_commit: Sequence[Callable[["OpenRun"], None]],
    ) -> None:
        self.id = stored.folder.name
        self.ledger = Ledger(stored)
        self.trouble: str | None = None
        self.changed = Signal()
        self.committed = Signal()
        self.superseded = False
        self.lags = Lags()
        self.connections: Counter[str] = Counter()
        """How many each writer has."""
        self.viewers = 0
        self.listeners: set[object] = set()
        """The connections whose loop would heed a request to stop."""
        self._executor = executor
        self._on_change = on_change
        self._on_commit = on_commit
        self._lost_at = time.monotonic() + limits.DISCONNECTED_SECONDS
        self._next_commit = 0.0
        self._hurry = Signal()
        self._committer: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        """An ending shows only once it is on disk, so that whoever sees it can read the run."""
        status = self.ledger.record.status
        written = self.ledger.stored.attributes["status"] == status
        return status if written or self.trouble else "running"

    @property
    def busy(self) -> bool:
        return bool(+self.connections or self.ledger.dirty or self.status == "running")

    @property
    def stoppable(self) -> bool:
        return bool(self.listeners) and self.status == "running"

    @property
    def stopping(self) -> bool:
        asked = (each.asked_to_stop and not each.ending for each in self.ledger.newest().values())
        return self.status == "running" and any(asked)

    @property
    def processes(self) -> list[ProcessState]:
        found = [
            ProcessState(
                index=entry.origin.process.index,
                host=entry.origin.host,
                rows=entry.rows,
                connected=self.connections[writer] > 0,
                lag=0 if entry.ending else self.lags.of(writer),
            )
            for writer, entry in self.ledger.newest().items()
            if entry.origin.process
        ]
        return sorted(found, key=lambda process: process.index)

    def ask_to_stop(self) -> None:
        self.ledger.ask_to_stop()
        self.committed.fire()  # so that its writers hear of it
        self.touch()

    def should_stop(self, writer: str) -> bool:
        return self.ledger.record.commit.writers[writer].asked_to_stop

    def expect_within(self, seconds: float) -> None:
        self._lost_at = time.monotonic() + seconds

    def check_silence(self) -> None:
        if self.ledger.record.status == "running" and time.monotonic() > self._lost_at:
            self.ledger.set_lost(True)
            self.touch()

    def touch(self) -> None:
        """Call after any change to the ledger."""
        if self.ledger.dirty and self._committer is None:
            self._committer = asyncio.create_task(self._commit_while_dirty())
        if self._pressed():
            self._hurry.fire()
        self._on_change(self)
        self.changed.fire()

    async def drain(self) -> None:
        """Commits what is in memory, unless the store cannot be written."""
        while self.ledger.dirty and not self.trouble:
            self.ledger.urgent = True
            self.touch()
            await self.committed.wait(_RETRY_SECONDS)

    async def drain_once(self) -> None:
        """Waits until what is in memory now is committed, or the store cannot be written."""
        version = self.ledger.version
        self.touch()
        while self.ledger.settled_version < version and not self.trouble:
            await self.committed.wait(_RETRY_SECONDS)

    def _pressed(self) -> bool:
        held = max(self.ledger.charges.values(), default=0)
        return self.ledger.urgent or held >= limits.WINDOW_BYTES // 2

    async def _commit_while_dirty(self) -> None:
        try:
            while self.ledger.dirty:
                if self.trouble:
                    await asyncio.sleep(_RETRY_SECONDS)
                elif not self._pressed():
                    await self._hurry.wait(self._next_commit - time.monotonic())
                await self._commit()
                self.committed.fire()
                self.touch()
        finally:
            self._committer = None

    async def _commit(self) -> None:
        pending, started = self.ledger.pending(), time.monotonic()
        commit = self.ledger.stored.commit
        try:
            await asyncio.get_running_loop().run_in_executor(
                self._executor, commit, pending.attributes, pending.rows, pending.trim
            )
        except Exception as error:
            self.ledger.retry(pending)
            if self.trouble is None:
                _log.error("run %s cannot be written: %s", self.id, explain(error))
            self.trouble = explain(error)
            return
        self.ledger.settle(pending)
        self.trouble = None
        for notify in self._on_commit:
            asyncio.get_running_loop().call_soon(notify, self)
        rest = _REST_PER_WORK * (time.monotonic() - started)
        self._next_commit = time.monotonic() + min(
            max(rest, _COMMIT_SECONDS), _LONGEST_REST_SECONDS
        )


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Make room in the server's store, or check its permissions"
    return str(error).rstrip(".") if isinstance(error, DamagedRunError) else repr(error)
