"""One process's part in one run. A recorder owns its backlog, queue, writer, spool and sender."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from monitor_client import notices
from monitor_client.recording import sync, terminal
from monitor_client.recording.backlog import Backlog, Collected
from monitor_client.recording.logged import LogCounter
from monitor_client.recording.numbering import Fits
from monitor_client.recording.packed import CallSite
from monitor_client.recording.queue import DescribeCall, FlushRequest, Item, Queue
from monitor_client.recording.sender import Sender
from monitor_client.recording.sender_state import SenderState
from monitor_client.recording.spool import Spool, SpoolHeader
from monitor_client.recording.stop_on import Conditions, StopOn
from monitor_client.recording.sync import Upload
from monitor_client.recording.writer import Writer
from monitor_client.waiting import POLL_SECONDS
from monitor_core import settings
from monitor_core.interrupts import suppress
from monitor_core.protocol import limits
from monitor_core.protocol.messages import Controls, Hello, Receipt
from monitor_core.protocol.records import (
    INTERRUPTED,
    PRUNED,
    STOPPED_ON_REQUEST,
    Array,
    Cause,
    Description,
    Ending,
    RunUpdate,
)
from monitor_core.settings import Server

Replay = Callable[[threading.Event], Cause]
"""Finds the cause of a NaN. It gives up once the event is set."""

_GRACE_SECONDS = 2.0


class Recorder:
    def __init__(
        self, hello: Hello, server: Server, devices: Callable[[], tuple[str, ...]], stop_on: StopOn
    ) -> None:
        self.id = hello.run
        """In a multi-host job, the server may change it when it first answers."""
        self.server = server
        self.config = hello.origin.config
        """With the settings that have been added."""
        self._announced = threading.Event()
        self.thread: threading.Thread | None = threading.current_thread()
        self.scoped = False
        """Whether a ``with`` block will close it."""
        self.early_ending: Ending | None = None
        """How the run ends in place of ``finished``, once a control has cut its loop short."""
        self.interrupted = False
        """Whether Ctrl-C ended the latest fit, and its library may have kept that to itself."""
        self.fits = Fits()
        self.logged = LogCounter()
        self.conditions = Conditions(stop_on, lambda: self.backlog.catch_up())
        self._alerts = terminal.Alerts()
        self.replays = Replays(self.report)
        self._pid = os.getpid()
        self._devices = devices
        self._releasing = threading.RLock()
        self._warned = self._warned_of_deletion = self._awaited = False

        folder = settings.spool_root() / f"{hello.run}.{hello.writer}"
        self._queue = Queue()
        self._spool = Spool(
            folder, SpoolHeader(server=server.url, hello=hello), settings.spool_limit()
        )
        state = SenderState(hello, server.url, self._on_problem, self._announce, self._on_receipt)
        self._sender = Sender(self._spool, server, state)
        if hello.ticket is None or hello.by_id:
            self._announce(hello.run)
        self._writer = Writer(self._queue, self._spool, self._sender)
        self.system = self._writer.system
        self.backlog = Backlog(self._queue, self._find_devices, self.logged)
        write = partial(self._writer.run, partial(self.backlog.collect, self._insert))
        threading.Thread(target=write, name="jax-monitor writer", daemon=True).start()

    @property
    def url(self) -> str:
        return self.server.url_of(self.id)

    def await_id(self) -> str:
        """Gives the server a moment to say which run the processes of this job share."""
        if not (self._announced.is_set() or self._awaited):
            self._announced.wait(
                limits.JOB_SERVER_SECONDS if self.server.store else limits.STALL_SECONDS
            )
            self._awaited = True
        return self.id

    def record(self, site: CallSite, lines: Array, span: float) -> bool:
        """Takes a copy of a callback's ``lines``. False if the run has ended."""
        entered = time.time()
        self._find_devices()
        self._writer.hint.count(site, entered)
        if packer := self.logged.packer(site, lines):
            return self.backlog.add(packer, (lines.copy(),), ())
        self.backlog.drain_before(site)
        taken = True
        for own, fit, part in self._numbered(site, lines):
            if own is not site:
                self.backlog.drain_before(own)
            if self.conditions.stop_on:
                self.conditions.on_rows(own, part, entered)
            taken = not len(part) or self._queue.put(own, part, span, fit)
        return taken

    def _numbered(self, site: CallSite, lines: Array) -> Iterator[tuple[CallSite, int, Array]]:
        """In parts that each have one series and one fit."""
        for own, own_lines in self.logged.split(site, lines):
            for fit, part in self.fits.assign(own, own_lines):
                yield own, fit, part

    def _find_devices(self) -> None:
        if self._writer.devices is None:
            self._writer.devices = self._devices()

    def _insert(self, collected: Collected) -> None:
        for site, fit, part in self._numbered(collected.site, collected.lines):
            if len(part):
                times = collected.times_of(part)
                if self.conditions.stop_on:
                    self.conditions.on_rows(site, part, times)
                self._queue.insert(Item(site, part.tobytes(), times, 0.0, fit))

    def describe(self, name: str, description: Description) -> None:
        self._queue.put_metadata(DescribeCall(name, description))

    def update(self, update: RunUpdate) -> bool:
        """False if the run has ended."""
        return self._queue.put_metadata(update)

    def listen_for(self, control: str) -> Controls:
        """Tells the server that a loop now acts on ``control``, and returns its requests."""
        self._sender.set_listening(control, True)
        self.conditions.listened = True
        return self._sender.state.controls

    def stop_listening(self, control: str) -> None:
        self._sender.set_listening(control, False)

    @property
    def is_stopped(self) -> bool:
        return self.early_ending is not None and self.early_ending.status == "stopped"

    def cut_short(self, ending: Ending) -> bool:
        """Says that a loop ends early, and why. False if that was known."""
        if self.is_stopped or (self.early_ending and ending.status == "finished"):
            return False
        self.early_ending = ending
        if ending.stop_reason and ending.status == "finished":
            terminal.print_above_bars(f"stopping. {ending.stop_reason}")
        elif ending.stop_reason:  # the finding has been printed
            terminal.print_above_bars("stopping, as stop_on asks.")
        return True

    def begin_fit(self) -> None:
        """An earlier fit's convergence says nothing of this one, or of how the run ends."""
        self.conditions.begin_fit()
        self.interrupted = False
        if not self.is_stopped:
            self.early_ending = None

    def flush(self) -> None:
        if self._pid == os.getpid() and not self._sender.stopped:
            self.replays.wait()
            self._deliver(self._queue.request_flush(), math.inf)

    def end(self, ending: Ending) -> None:
        """Takes no more rows, and returns at once. The first ending counts."""
        if self._pid == os.getpid():
            stopped = self.is_stopped and ending in (STOPPED_ON_REQUEST, PRUNED)
            if self.early_ending and (stopped or ending.status == "finished"):
                ending = self.early_ending
            if self.interrupted and ending.status == "finished":
                ending = INTERRUPTED
            self._queue.request_flush(ending)

    def close(self, deadline: float = math.inf) -> None:
        """After ``end``, waits for the upload and lets go of the spool.

        If a signal handler's exception cuts it short, the upload goes on, and it can be repeated.
        """
        if (request := self._queue.last) is None or self._pid != os.getpid():
            return
        try:
            if not self._sender.stopped:
                self._deliver(request, deadline)
                if request.ending != INTERRUPTED:
                    sync.await_last_findings(self._sender, deadline)
                if request.ending and request.ending.status == "finished":
                    self.conditions.review()
        except KeyboardInterrupt:
            if request.spooled:  # the user will not wait for the upload, now or at exit
                self._release(request, deadline)
            raise
        self._release(request, deadline)

    def _release(self, request: FlushRequest, deadline: float) -> None:
        timeout = -1 if deadline == math.inf else max(0.0, deadline - time.monotonic())
        if not self._releasing.acquire(timeout=timeout):
            return
        try:
            if self._sender.stopped:
                return
            self._sender.stop()
            if request.spooled:
                self._spool.close()
        finally:
            self._releasing.release()
        if dropped := self._writer.dropped:
            besides = ", besides those in memory" if self._spool.volatile else ""
            notices.warn(f"{dropped:,} rows of run {self.id} were dropped{besides}.")

    def _deliver(self, request: FlushRequest, deadline: float) -> None:
        over = lambda: request.spooled or time.monotonic() > deadline
        self._queue.await_writer(request.event, over, patient=True)
        if not request.spooled:
            notices.warn(f"the latest rows of run {self.id} could not be saved in time.")
            return
        upload = Upload(self._sender, self._spool, request.number, request.spooled_at)
        upload.wait(deadline)
        if upload.delivered or self._sender.stopped:  # if closed meanwhile, that has warned
            return
        if request.ending and self._spool.volatile:
            notices.warn(
                f"{upload.problem}. So the rows of run {self.id} that waited in memory are "
                "dropped. To send those that the spool took: jax-monitor sync"
            )
        elif self._sender.state.deleted:
            if request.ending:
                notices.info(
                    f"run {self.id} was deleted. {sync.explain_deletion(self._spool.folder)}"
                )
        elif not self._warned:
            self._on_problem(upload.problem if time.monotonic() < deadline else "time is up")
        elif request.ending:
            notices.info(f"run {self.id} is saved. To send it to a server: jax-monitor sync")

    def _announce(self, run_id: str) -> None:
        if run_id != self.id or not self._announced.is_set():
            self.id = run_id
            notices.info(f"recording to {self.url}")
            self._announced.set()

    def report(self, cause: Cause) -> None:
        self._alerts.on_cause(cause)
        self._queue.put_metadata(cause)

    def _on_receipt(self, receipt: Receipt) -> None:
        self._alerts.on_receipt(receipt)
        self.conditions.on_receipt(receipt)

    def _on_problem(self, problem: str | None) -> None:
        self._announce(self.id)
        if problem is None:
            if self._warned:
                self._warned = self._warned_of_deletion = False
                notices.info("the server is storing rows again.")
        elif self._sender.state.deleted:
            if not self._warned_of_deletion:
                self._warned = self._warned_of_deletion = True
                notices.warn(
                    f"run {self.id} was deleted on the server, which takes no more of its rows. "
                    f"The loop goes on, and they are kept in the spool, {self._spool.folder}."
                )
        elif self._sender.state.shut_out:
            self._warned = True
            notices.warn(
                f"a later job with the same id has taken over run {self.id}, which takes no more "
                "rows from this one. Give each job an id of its own. The loop goes on, and its "
                f"rows are kept in the spool, {self._spool.folder}."
            )
            self.conditions.cannot_work("away", "while no server takes its rows")
        elif not self._warned:
            self._warned = True
            notices.warn(
                f"{problem}. Rows wait in the spool, {self._spool.folder}, and flow when the "
                "server takes them. If this process ends first, run `jax-monitor sync`."
            )
            self.conditions.cannot_work("away", "while no server takes its rows")


class Replays:
    """Runs the replays of ``trace_nans`` on other threads than the loop's, one after another."""

    def __init__(self, on_cause: Callable[[Cause], None]) -> None:
        self._on_cause = on_cause
        self._waiting: deque[Replay] = deque()
        self._turn = threading.Lock()
        self._abandoned = threading.Event()
        self._threads: list[threading.Thread] = []

    def begin(self, pending: Cause, replay: Replay) -> None:
        self._on_cause(pending)
        self._waiting.append(replay)
        thread = threading.Thread(target=self._work, name="jax-monitor replay", daemon=True)
        with suppress(RuntimeError):  # Python starts no thread at exit, and so wait does the work
            thread.start()
            self._threads.append(thread)

    def wait(self) -> None:
        for thread in list(self._threads):
            while thread.is_alive():
                thread.join(POLL_SECONDS)
        if self._waiting:
            self._work()

    def abandon(self) -> None:
        """A thread that is inside XLA when the interpreter ends could crash it."""
        self._abandoned.set()
        for thread in list(self._threads):
            thread.join(_GRACE_SECONDS)

    def _work(self) -> None:
        with self._turn:
            while self._waiting:
                try:
                    self._on_cause(self._waiting.popleft()(self._abandoned))
                except Exception as error:
                    notices.warn(f"trace_nans() could not report what it found: {error!r}")
