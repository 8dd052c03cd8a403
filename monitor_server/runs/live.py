"""A run that the server has open, because it is being written or looked at.

It passes what writers send to the run's ledger, and wakes everyone who waits for a change.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager

from pydantic import BaseModel, Field

from monitor_core.health.findings import Report
from monitor_core.protocol.frame import Frame
from monitor_core.protocol.messages import (
    Alert,
    Controls,
    Convergence,
    FitSummary,
    Heartbeat,
    Hello,
)
from monitor_core.store.record import FrozenRun, Status
from monitor_server.concurrency import Signal
from monitor_server.runs.committer import RETRY_SECONDS, Committer
from monitor_server.runs.ledger import Ledger
from monitor_server.runs.writers import ConnectedWriter, LostTimer, ProcessState, Writers

_log = logging.getLogger(__name__)


class Occurrence(BaseModel):
    """A finding, with the attempts that tell it from an earlier one of the same scope."""

    alert: Alert
    since: int
    """The attempt in which it arose. A resumed run may have kept the rows that show it."""


class Diagnosis(BaseModel):
    """What the health checks leave with a run, for its writers and for notices."""

    report: Report = Field(default_factory=Report)
    occurrences: list[Occurrence] = Field(default_factory=list)
    """One for each finding of the report."""
    summaries: list[FitSummary] = Field(default_factory=list)
    convergence: Convergence | None = None
    lacks_draws: bool = False
    final: bool = False
    """Whether the run has ended, and was examined to that end."""

    @property
    def change_key(self) -> object:
        """Changes when writers and viewers must be woken."""
        alerts = [(each.alert.scope, each.alert.attempt) for each in self.occurrences]
        return self.final, self.convergence, alerts, [each.fit for each in self.summaries]


class Activity(BaseModel):
    """What the server that writes a run knows of it besides its record."""

    status: Status
    trouble: str | None
    supported_controls: frozenset[str]
    processes: list[ProcessState]
    report: Report | None = None


class LiveRun:
    """Lives on the event loop. Only its commits run on another thread.

    None of its parts refers back to it, so it is closed as soon as nobody holds it.
    """

    def __init__(
        self,
        ledger: Ledger,
        executor: Executor,
        on_change: Callable[["LiveRun"], None],
        on_commit: Sequence[Callable[["LiveRun"], None]],
    ) -> None:
        self.id = ledger.stored.files.id
        self.ledger = ledger
        self.committer = Committer(executor)
        self.changed = Signal()
        self.committed = Signal()
        """Also fires for anything else that a receipt tells the writers."""
        self.superseded = False
        """Set for good once it is out of date and cannot catch up. Ask the registry again."""
        self.damage: str | None = None
        """What its last audit found. Its sound arrays can be read, but nothing is written."""
        self.viewers = 0
        self.messages = 0
        """How many its writers have sent."""
        self.diagnosis: Diagnosis | None = None
        """The latest that this server has made."""
        self._writers = Writers()
        self._lost_timer = LostTimer()
        self._on_change = on_change
        self._on_commit = on_commit
        self._committing: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        """An ending shows only once it is on disk, so that whoever sees it can read the run.

        One that cannot be written leaves the run lost, with its last rows in the writer's spool.
        """
        status = self.ledger.record.status
        if status == "running" and self.damage and not self._writers.connected:
            return "lost"  # and so its record stays, since it is not written
        if status in ("running", self.ledger.stored.attributes["status"]):
            return status
        return "lost" if self.trouble else "running"

    @property
    def trouble(self) -> str | None:
        return self.damage or self.committer.trouble

    @property
    def activity(self) -> Activity:
        return Activity(
            status=self.status,
            trouble=self.trouble,
            supported_controls=self._writers.supported_controls
            if self.status == "running"
            else frozenset(),
            processes=self._writers.processes(self.ledger),
            report=self.diagnosis.report if self.diagnosis else None,
        )

    @property
    def report_of_leader(self) -> Report | None:
        """What another server, which is writing the run, has found."""
        return None

    @property
    def busy(self) -> bool:
        return bool(self._writers.connected or self.ledger.dirty or self.status == "running")

    @property
    def watched(self) -> bool:
        return self.viewers > 0

    @property
    def has_writers(self) -> bool:
        return bool(self._writers.connected)

    @property
    def live_writers(self) -> list[Hello]:
        """Those that are connected from their own process, and not through ``sync``."""
        return [writer.hello for writer in self._writers.connected if writer.hello.live]

    def freeze(self) -> FrozenRun:
        return self.ledger.freeze(self.status)

    @contextmanager
    def viewer(self) -> Iterator[None]:
        """Counts a browser that has the run open."""
        self.viewers += 1
        self.committed.fire()
        try:
            yield
        finally:
            self.viewers -= 1

    @contextmanager
    def writer(self, hello: Hello) -> Iterator[ConnectedWriter]:
        """Counts a writer's connection."""
        self._writers.connected.add(writer := ConnectedWriter(hello))
        try:
            self.ledger.add_writer(hello)
            self.on_message(writer)
            self.touch()
            yield writer
        finally:
            self._writers.connected.remove(writer)
            if not self._writers.connected:
                self._lost_timer.on_disconnect(self.ledger, hello, time.monotonic())
            self.touch()

    def on_message(self, writer: ConnectedWriter, heartbeat: Heartbeat | None = None) -> None:
        """Call for each message, since a large frame can take longer than a silence may."""
        self.messages += 1
        if self._lost_timer.on_message(self.ledger, writer.hello, time.monotonic()):
            self.touch()
        if heartbeat and heartbeat.heeds != writer.supported_controls:
            writer.supported_controls = heartbeat.heeds
            self.touch()

    def accept(self, writer: ConnectedWriter, frame: Frame, nbytes: int) -> None:
        known = set(self.ledger.exceeded)
        # A spool that an ended process left may be older than the limits, and must arrive whole.
        self.ledger.accept(writer.hello.writer, frame, nbytes, limited=writer.hello.live)
        for limit in self.ledger.exceeded - known:
            _log.warning(
                "run %s is over the limit of %s. Further ones are left out, and their rows count "
                "as dropped. Use fixed names, and number the chains 0, 1, 2 and so on.",
                self.id,
                limit,
                extra={"event": "limit", "run": self.id},
            )
        if not writer.hello.live:  # sync waits for it, and a killed process asked for no flush
            self.ledger.urgent = True
        if writer.hello.origin.process:
            self._writers.lags.note(writer.hello.writer, frame, time.time())
        self.touch()

    def ask(self, controls: Controls) -> None:
        self.ledger.ask(controls)
        self.committed.fire()
        self.touch()

    def publish(self, diagnosis: Diagnosis) -> None:
        before, self.diagnosis = self.diagnosis, diagnosis
        if not before or before.change_key != diagnosis.change_key:
            self.committed.fire()
            self.changed.fire()

    def start_writing(self) -> None:
        self._lost_timer.expect_writer(time.monotonic())

    def check_silence(self) -> None:
        if self._lost_timer.check(self.ledger, time.monotonic()):
            self.touch()

    def supersede(self) -> None:
        """Ends its connections. Writers send again what was not acknowledged."""
        self.superseded = True
        self.committer.hurry()
        self.committed.fire()
        self.touch()

    def touch(self) -> None:
        """Call after any change to the ledger."""
        self.committer.on_change(self.ledger)
        if self.ledger.dirty and self._committing is None and not self.superseded:
            self._committing = asyncio.create_task(self._commit_while_dirty())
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
            await self.committed.wait(RETRY_SECONDS)

    async def _commit_while_dirty(self) -> None:
        try:
            while self.ledger.dirty and not self.superseded:
                await self.committer.until_due(self.ledger)
                if not self.superseded:
                    await self._commit()
                self.committed.fire()
                self.touch()
        finally:
            self._committing = None

    async def _commit(self) -> None:
        if await self.committer.commit(self.ledger):
            self._notify_of_commit()

    def _notify_of_commit(self) -> None:
        for notify in self._on_commit:
            asyncio.get_running_loop().call_soon(notify, self)
        self.committed.fire()
