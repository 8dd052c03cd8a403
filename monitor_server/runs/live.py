"""A run that is being written or watched: when to commit it, and when to call it lost."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager

from pydantic import BaseModel, Field

from monitor_client.protocol import limits
from monitor_client.protocol.controls import Controls
from monitor_server import metrics
from monitor_server.runs.frozen import FrozenRun
from monitor_server.runs.ledger import Ledger
from monitor_server.runs.writing.lags import Lags
from monitor_server.signals import Signal
from monitor_server.store.files import SupersededError
from monitor_server.store.record import Status
from monitor_server.store.run import DamagedRunError, StoredRun

_log = logging.getLogger(__name__)

_COMMIT_SECONDS = 2.0
_REST_PER_WORK = 30  # the server often shares its cores with the loop
_LONGEST_REST_SECONDS = 30.0
_RETRY_SECONDS = 1.0


class ProcessState(BaseModel):
    index: int
    host: str
    rows: int
    connected: bool
    lag: float = Field(description="Seconds behind the most advanced process.")


class Activity(BaseModel):
    """What only the server that leads a run knows of it."""

    status: Status
    trouble: str | None
    heeded: frozenset[str]
    processes: list[ProcessState]


class LiveRun:
    """Lives on the event loop. Only its commits run on another thread."""

    def __init__(
        self,
        stored: StoredRun,
        executor: Executor,
        on_change: Callable[["LiveRun"], None],
        on_commit: Sequence[Callable[["LiveRun"], None]],
    ) -> None:
        self.id = stored.files.id
        self.ledger = Ledger(stored)
        self.trouble: str | None = None
        self.changed = Signal()
        self.committed = Signal()
        self.leading = False
        """Whether this server writes it. If not, its ledger follows the store or another's."""
        self.superseded = False
        """Set for good once it is out of date and cannot catch up. Ask the registry again."""
        self.lags = Lags()
        self.connections: Counter[str] = Counter()
        """How many each writer has."""
        self.viewers = 0
        self.heeds: dict[object, frozenset[str]] = {}
        """For each connection, the controls that its loop would heed."""
        self._executor = executor
        self._on_change = on_change
        self._on_commit = on_commit
        self._mirrored: Activity | None = None
        self._watching_servers: set[object] = set()
        self._dirty_since: float | None = None
        self._lost_at = 0.0
        self._next_commit = 0.0
        self._hurry = Signal()
        self._committer: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        """An ending shows only once it is on disk, so that whoever sees it can read the run."""
        if self._mirrored:
            return self._mirrored.status
        status = self.ledger.record.status
        written = self.ledger.stored.attributes["status"] == status
        return status if written or self.trouble else "running"

    @property
    def busy(self) -> bool:
        return bool(+self.connections or self.ledger.dirty or self.status == "running")

    @property
    def heeded(self) -> frozenset[str]:
        if self._mirrored:
            return self._mirrored.heeded
        return frozenset().union(*self.heeds.values() if self.status == "running" else ())

    @property
    def controls(self) -> Controls:
        """What has been asked of the writers that still run."""
        writers = self.ledger.newest().values() if self.status == "running" else ()
        return next((each.controls for each in writers if not each.ending), Controls())

    @property
    def processes(self) -> list[ProcessState]:
        if self._mirrored:
            return self._mirrored.processes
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

    @property
    def activity(self) -> Activity:
        return Activity(**{name: getattr(self, name) for name in Activity.model_fields})

    @property
    def watched(self) -> bool:
        return bool(self.viewers or self._watching_servers)

    @property
    def waited(self) -> float:
        """For how many seconds something has been waiting for a commit."""
        return 0.0 if self._dirty_since is None else time.monotonic() - self._dirty_since

    def freeze(self) -> FrozenRun:
        return FrozenRun.of(self.id, self.status, self.ledger)

    @contextmanager
    def viewer(self) -> Iterator[None]:
        """Counts a browser that has the run open."""
        self.viewers += 1
        self.committed.fire()  # so that its writers hear of it
        try:
            yield
        finally:
            self.viewers -= 1

    def watch_from_afar(self, follower: object, watching: bool) -> None:
        before = self.watched
        (self._watching_servers.add if watching else self._watching_servers.discard)(follower)
        if self.watched != before:
            self.committed.fire()  # so that its writers hear of it

    def lead(self) -> None:
        self.leading = True
        self.expect_within(limits.DISCONNECTED_SECONDS)

    def mirror(self, activity: Activity | None, committed: bool) -> None:
        """Call after the ledger has followed another server's, or with None the store."""
        ended = self._mirrored and activity and self._mirrored.status != activity.status
        self._mirrored, self.trouble = activity, activity.trouble if activity else None
        if committed or ended:
            self._tell_of_commit()
        self.changed.fire()

    def move_on_to(self, stored: StoredRun, to_write: bool) -> bool:
        """Takes a newer reading of the store, unless that voids rows which were shown."""
        if self.superseded or stored is self.ledger.stored:
            return not self.superseded
        if to_write or self._mirrored or stored.attributes != self.ledger.stored.attributes:
            if not self.ledger.leads_to((later := Ledger(stored)).record):
                return False
            self.ledger = later
            self.mirror(None, committed=True)
        return True

    def supersede(self) -> None:
        """Ends its connections. Writers send again what was not acknowledged."""
        self.superseded = True
        self._hurry.fire()
        self.committed.fire()
        self.touch()

    def cede(self) -> None:
        """Says that another server has taken the run over."""
        if self.leading:
            metrics.ERRORS.labels("takeover").inc()
            details = {"event": "superseded", "run": self.id}
            _log.warning("another server has taken over run %s", self.id, extra=details)
            self.supersede()

    def ask(self, controls: Controls) -> None:
        self.ledger.ask(controls)
        self.committed.fire()  # so that its writers hear of it
        self.touch()

    def controls_of(self, writer: str) -> Controls:
        return self.ledger.record.commit.writers[writer].controls

    def expect_within(self, seconds: float) -> None:
        self._lost_at = time.monotonic() + seconds

    def check_silence(self) -> None:
        if self.ledger.record.status == "running" and time.monotonic() > self._lost_at:
            self.ledger.set_lost(True)
            self.touch()

    def touch(self) -> None:
        """Call after any change to the ledger."""
        if self.ledger.dirty and self._dirty_since is None:
            self._dirty_since = time.monotonic()
        if self.ledger.dirty and self._committer is None and not self.superseded:
            self._committer = asyncio.create_task(self._commit_while_dirty())
        if self._pressed():
            self._hurry.fire()
        self._on_change(self)
        self.changed.fire()

    async def drain(self) -> None:
        """Commits what is in memory now, unless the store cannot be written."""
        version = self.ledger.version
        while self.ledger.settled_version < version and not self.superseded:
            self.ledger.urgent = True
            self.touch()
            if self.trouble:
                return
            await self.committed.wait(_RETRY_SECONDS)

    def _pressed(self) -> bool:
        held = max(self.ledger.charges.values(), default=0)
        return self.ledger.urgent or held >= limits.WINDOW_BYTES // 2

    async def _commit_while_dirty(self) -> None:
        try:
            while self.ledger.dirty and not self.superseded:
                if self.trouble:
                    await asyncio.sleep(_RETRY_SECONDS)
                elif not self._pressed():
                    await self._hurry.wait(self._next_commit - time.monotonic())
                if not self.superseded:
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
        except SupersededError:
            self.cede()
            return
        except Exception as error:
            self.ledger.retry(pending)
            metrics.ERRORS.labels("commit").inc()
            if self.trouble is None:
                details = {"event": "unwritable", "run": self.id}
                _log.error("run %s cannot be written: %s", self.id, explain(error), extra=details)
            self.trouble = explain(error)
            return
        self.ledger.settle(pending)
        self.trouble = None
        metrics.ROWS.inc(sum(len(part[0]) for parts in pending.rows.values() for part in parts))
        metrics.ACK_LAG.observe(self.waited)
        self._dirty_since = started if self.ledger.dirty else None
        self._tell_of_commit()
        rest = _REST_PER_WORK * (time.monotonic() - started)
        self._next_commit = time.monotonic() + min(
            max(rest, _COMMIT_SECONDS), _LONGEST_REST_SECONDS
        )

    def _tell_of_commit(self) -> None:
        for notify in self._on_commit:
            asyncio.get_running_loop().call_soon(notify, self)
        self.committed.fire()


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Make room in the server's store, or check its permissions"
    return str(error).rstrip(".") if isinstance(error, DamagedRunError | OSError) else repr(error)
