"""A writer's connection: a hello, then frames and heartbeats in, and receipts out.

``Ingest`` reads the hello, and finds the writer's run or refuses. Each frame then arrives in
pieces, is put together, and goes to the run. A receipt acknowledges it after its commit.
"""

import asyncio
import logging
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import IO

from monitor_core import masking
from monitor_core.protocol import frame, limits, messages
from monitor_core.protocol.frame import Frame, ProtocolError
from monitor_core.protocol.messages import Alert, FitSummary, Heartbeat, Hello, Receipt
from monitor_core.protocol.records import Scope
from monitor_core.store.run import DamagedRunError, explain
from monitor_server import metrics
from monitor_server.concurrency import Closed, Duplex, until_one_ends
from monitor_server.ingest import multihost
from monitor_server.runs.live import Diagnosis, LiveRun
from monitor_server.runs.registry import DeletedRunError, Registry
from monitor_server.runs.writers import ConnectedWriter

_log = logging.getLogger(__name__)

_HANG_UP_SECONDS = 4 * limits.SILENT_SECONDS
_ALERTS_AT_ONCE = 32
_STEM_CHARS = 55  # of an id, which leaves room for a suffix

_QUICK_BYTES = 32 * limits.KIB
_IN_MEMORY_BYTES = 16 * limits.MIB


class Ingest:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._joining = asyncio.Lock()

    async def serve(self, socket: Duplex) -> None:
        """Whatever goes wrong here ends this connection alone."""
        try:
            await self._connect(socket, await self._read_hello(socket))
        except (Closed, TimeoutError):
            return
        except (ProtocolError, DamagedRunError, OSError) as error:
            if self._registry.draining:  # no fault: the writer will connect again
                return
            reason = str(error) if isinstance(error, ProtocolError) else explain(error)
            metrics.ERRORS.labels("refusal").inc()
            _log.warning("refused a writer: %r", reason, extra={"event": "refused"})
            with suppress(Closed):
                await socket.send(Receipt(refusal=reason).model_dump_json())

    async def _read_hello(self, socket: Duplex) -> Hello:
        async with asyncio.timeout(limits.SILENT_SECONDS):
            first = await socket.receive()
        if not isinstance(first, str):
            raise ProtocolError("the first message must be a Hello, as text")
        hello = await asyncio.to_thread(masking.hello, messages.parse_hello(first))
        if not hello.ticket:
            return hello
        async with self._joining:
            return await asyncio.to_thread(multihost.join_job, self._registry.store, hello)

    async def _connect(self, socket: Duplex, hello: Hello) -> None:
        try:
            run = await self._registry.acquire(hello.run, hello)
        except DeletedRunError:  # no fault, and a live writer asks again and again: not logged
            refusal = Receipt(run=hello.run, refusal=f"run {hello.run} was deleted", deleted=True)
            await socket.send(refusal.model_dump_json())
            return
        if aside := self._run_aside(run, hello):
            run.touch()
            await self._connect(socket, hello.model_copy(update={"run": aside, "by_id": False}))
        else:
            await _serve_writer(socket, self._registry, run, hello)

    def _run_aside(self, run: LiveRun, hello: Hello) -> str | None:
        """The id of a run of its own, for the spool of a job that never reached the store.

        If a later job has come first, the spool would else count as the newest attempt, and hide
        that one's rows.
        """
        if hello.live or not hello.by_id or run.ledger.knows_job_of(hello):
            return None
        job = hello.origin.process.job if hello.origin.process else hello.writer
        aside = f"{hello.run[:_STEM_CHARS]}-{job[:8]}"
        commit = run.ledger.record.commit
        if hello.follows is None:
            is_late = any(w.origin.started > hello.origin.started for w in commit.newest.values())
        else:
            is_late = len(commit.writers) > hello.follows
        was_late = self._registry.store.has(aside)
        return aside if is_late or was_late or run.live_writers else None


async def _serve_writer(socket: Duplex, registry: Registry, run: LiveRun, hello: Hello) -> None:
    details = {"run": run.id, "writer": hello.writer}
    _log.info("a writer came", extra={"event": "came", **details})
    try:
        with run.writer(hello) as writer:
            await _Connection(socket, registry, run, writer).serve()
    finally:
        _log.info("a writer left", extra={"event": "left", **details})


class _Connection:
    def __init__(
        self, socket: Duplex, registry: Registry, run: LiveRun, writer: ConnectedWriter
    ) -> None:
        self._socket = socket
        self._store = registry.store
        self._traffic = registry.traffic
        self._run = run
        self._writer = writer
        self._assembler: FrameAssembler | None = None
        self._pieces = 0
        self._alerted: set[tuple[Scope, int]] = set()
        self._summarised: set[object] = set()

    async def serve(self) -> None:
        try:
            await until_one_ends(self._send_receipts(), self._take_frames())
        finally:
            if self._assembler:
                self._assembler.close()

    async def _take_frames(self) -> None:
        while True:
            async with asyncio.timeout(_HANG_UP_SECONDS):
                message = await self._socket.receive()
            if isinstance(message, bytes):
                self._run.on_message(self._writer)
                await self._take_piece(message)
            else:
                self._run.on_message(self._writer, messages.parse(Heartbeat, message))

    async def _take_piece(self, piece: bytes) -> None:
        if self._assembler is None:
            self._assembler = FrameAssembler(piece, self._store.scratch_file)
            if not self._run.ledger.admits(
                self._writer.hello.writer, self._assembler.header.number
            ):
                raise ProtocolError(f"more than {limits.WINDOW_BYTES:,} bytes are unacknowledged")
        nbytes = self._assembler.header.frame_bytes
        if self._assembler.next_is_quick:
            frame = self._assembler.add(piece)
            await asyncio.sleep(0)  # a backlog of small frames must not starve other tasks
        else:
            frame = await asyncio.to_thread(self._assembler.add, piece)
        self._pieces += 1
        metrics.BYTES.inc(len(piece))
        self._traffic.add(len(piece))
        if frame:
            self._assembler = None
            if frame.metadata.revisions or (frame.metadata.ending and frame.metadata.ending.error):
                masked = await asyncio.to_thread(masking.metadata, frame.metadata)
                frame = replace(frame, metadata=masked)
            if not self._run.ledger.shuts_out(self._writer.hello):
                self._run.accept(self._writer, frame, nbytes)

    async def _send_receipts(self) -> None:
        run, writer = self._run, self._writer.hello.writer
        while True:
            if run.ledger.shuts_out(self._writer.hello):
                reason = f"a later job with the same id has taken over run {run.id}"
                await self._socket.send(Receipt(refusal=reason, final=True).model_dump_json())
                return
            seen, diagnosis = run.committed.count, run.diagnosis or Diagnosis()
            acked = run.ledger.acked(writer)
            receipt = Receipt(
                run=run.id,
                acked=acked,
                work=self._pieces + run.ledger.stored.files.writes,
                watched=run.watched,
                controls=run.ledger.controls(writer),
                trouble=run.trouble,
                alerts=self._new_alerts(diagnosis),
                summaries=self._new_summaries(diagnosis),
                convergence=diagnosis.convergence,
                lacks_draws=diagnosis.lacks_draws,
                examining=run.status != "running" and not diagnosis.final,
            )
            await self._socket.send(receipt.model_dump_json())
            if (seen, acked) == (run.committed.count, run.ledger.acked(writer)):
                if run.superseded:
                    return
                await run.committed.wait(messages.BEAT_SECONDS)

    @property
    def _attempt(self) -> int:
        return self._run.ledger.record.commit.writers[self._writer.hello.writer].attempt

    def _new_summaries(self, diagnosis: Diagnosis) -> tuple[FitSummary, ...]:
        own = (each for each in diagnosis.summaries if each.attempt >= self._attempt)
        new = [each for each in own if each.fit not in self._summarised][:_ALERTS_AT_ONCE]
        self._summarised.update(each.fit for each in new)
        return tuple(new)

    def _new_alerts(self, diagnosis: Diagnosis) -> tuple[Alert, ...]:
        """The unsent alerts, less those of earlier writers' series, which this one may replace."""
        own = self._attempt
        alerts = (each.alert for each in diagnosis.occurrences if each.alert.attempt >= own)
        known = {(alert.scope, alert.attempt): alert for alert in alerts}
        new = [key for key in known if key not in self._alerted][:_ALERTS_AT_ONCE]
        self._alerted.update(new)
        return tuple(known[key] for key in new)


class FrameAssembler:
    """Puts a frame together from its pieces.

    It holds only what has arrived, and a large frame on disk, so a false size costs nothing.
    """

    def __init__(self, first_piece: bytes, scratch_file: Callable[[], IO[bytes]]) -> None:
        self.header = frame.read_header(first_piece)
        self._missing = self.header.frame_bytes
        self._pieces: list[bytes] = []
        self._file: IO[bytes] | None = None
        self._scratch_file = scratch_file

    @property
    def next_is_quick(self) -> bool:
        """Whether adding the next piece takes less time than a trip to a thread."""
        size = self.header.frame_bytes
        return size <= _QUICK_BYTES or (
            size <= _IN_MEMORY_BYTES and self._missing > limits.PIECE_BYTES
        )

    def add(self, piece: bytes) -> Frame | None:
        """The frame, once this piece completes it."""
        if len(piece) != (expected := min(self._missing, limits.PIECE_BYTES)):
            raise ProtocolError(
                f"a piece of frame {self.header.number} has {len(piece):,} bytes, "
                f"where its header promises {expected:,}"
            )
        self._missing -= len(piece)
        if self.header.frame_bytes <= _IN_MEMORY_BYTES:
            self._pieces.append(piece)
            return None if self._missing else frame.decode(b"".join(self._pieces))
        self._file = self._file or self._scratch_file()
        self._file.write(piece)
        if self._missing:
            return None
        with self._file:
            self._file.flush()
            return frame.decode(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def close(self) -> None:
        if self._file:
            self._file.close()
