"""After its hello, a writer's connection carries frames and heartbeats in, and receipts out."""

import asyncio
import logging
from dataclasses import replace

from monitor_core import masking
from monitor_core.protocol import limits, messages
from monitor_core.protocol.controls import Alert, Heartbeat
from monitor_core.protocol.frame import ProtocolError
from monitor_core.protocol.messages import Hello, Receipt
from monitor_core.protocol.records import Scope
from monitor_server import metrics
from monitor_server.concurrency import Duplex, until_one_ends
from monitor_server.ingest.reassembly import Assembly
from monitor_server.runs.live import Diagnosis, LiveRun
from monitor_server.runs.registry import Registry
from monitor_server.runs.writers import ConnectedWriter

_log = logging.getLogger(__name__)

_HANG_UP_SECONDS = 4 * limits.SILENT_SECONDS
_ALERTS_AT_ONCE = 32


async def serve(socket: Duplex, registry: Registry, run: LiveRun, hello: Hello) -> None:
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
        self._assembly: Assembly | None = None
        self._pieces = 0
        self._told: set[tuple[Scope, int]] = set()

    async def serve(self) -> None:
        try:
            await until_one_ends(self._send_receipts(), self._take_frames())
        finally:
            if self._assembly:
                self._assembly.close()

    async def _take_frames(self) -> None:
        while True:
            async with asyncio.timeout(_HANG_UP_SECONDS):
                message = await self._socket.receive()
            if isinstance(message, bytes):
                self._run.hear(self._writer)
                await self._take_piece(message)
            else:
                self._run.hear(self._writer, messages.parse(Heartbeat, message))

    async def _take_piece(self, piece: bytes) -> None:
        if self._assembly is None:
            self._assembly = Assembly(piece, self._store.scratch_file)
            if not self._run.ledger.admits(self._writer.hello.writer, self._assembly.header.number):
                raise ProtocolError(f"more than {limits.WINDOW_BYTES:,} bytes are unacknowledged")
        nbytes = self._assembly.header.frame_bytes
        if self._assembly.next_is_quick:
            frame = self._assembly.add(piece)
            await asyncio.sleep(0)  # a backlog of small frames must not starve other tasks
        else:
            frame = await asyncio.to_thread(self._assembly.add, piece)
        self._pieces += 1
        metrics.BYTES.inc(len(piece))
        self._traffic.add(len(piece))
        if frame:
            self._assembly = None
            if frame.news.revisions or (frame.news.ending and frame.news.ending.error):
                frame = replace(frame, news=await asyncio.to_thread(masking.news, frame.news))
            self._run.accept(self._writer, frame, nbytes)

    async def _send_receipts(self) -> None:
        run, writer = self._run, self._writer.hello.writer
        while True:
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
                convergence=diagnosis.convergence,
                lacks_draws=diagnosis.lacks_draws,
                examining=run.status != "running" and not diagnosis.final,
            )
            await self._socket.send(receipt.model_dump_json())
            if (seen, acked) == (run.committed.count, run.ledger.acked(writer)):
                if run.superseded:
                    return
                await run.committed.wait(messages.BEAT_SECONDS)

    def _new_alerts(self, diagnosis: Diagnosis) -> tuple[Alert, ...]:
        """Not of series that only earlier writers have added to: this one may yet replace them."""
        own = self._run.ledger.record.commit.writers[self._writer.hello.writer].attempt
        alerts = (each.alert for each in diagnosis.occurrences if each.alert.attempt >= own)
        known = {(alert.scope, alert.attempt): alert for alert in alerts}
        new = [key for key in known if key not in self._told][:_ALERTS_AT_ONCE]
        self._told.update(new)
        return tuple(known[key] for key in new)
