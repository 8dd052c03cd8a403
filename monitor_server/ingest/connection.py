"""One writer's connection: frames in, receipts out."""

import asyncio
import logging
import time
from contextlib import suppress

from monitor_client.protocol import limits, messages
from monitor_client.protocol.frame import ProtocolError
from monitor_client.protocol.messages import Hello, Receipt
from monitor_server import metrics
from monitor_server.cluster.messaging.calls import Call
from monitor_server.duplex import Closed, Duplex, until_one_ends
from monitor_server.ingest.reassembly import Assembly
from monitor_server.runs.live import LiveRun, explain
from monitor_server.runs.registry import Registry
from monitor_server.store.run import DamagedRunError

_log = logging.getLogger(__name__)

_HANG_UP_SECONDS = 4 * limits.SILENT_SECONDS


async def serve(socket: Duplex, registry: Registry, relayed: bool = False) -> None:
    """Whatever goes wrong here ends this connection alone."""

    async def here() -> None:
        run = await registry.lead(hello.run, hello)
        await _Connection(socket, registry, run, hello).serve()

    async def there(holder: str) -> None:
        async with registry.multiplexer.open(holder) as tunnel:
            await tunnel.send(Call(kind="ingest", run=hello.run).model_dump_json())
            await tunnel.send(hello.model_dump_json())
            welcome = await tunnel.receive()
            with suppress(Closed):  # from here on it is for the writer to begin again
                await socket.send(welcome)
                await until_one_ends(_relay(socket, tunnel), _relay(tunnel, socket))

    try:
        async with asyncio.timeout(limits.SILENT_SECONDS):
            greeting = await socket.receive()
        if not isinstance(greeting, str):
            raise ProtocolError("the first message must be a Hello, as text")
        hello = messages.parse(Hello, greeting)
        if hello.ticket:
            hello = await registry.seat(hello)
        await (here() if relayed else registry.anywhere(here, there))
    except (Closed, TimeoutError):
        return
    except (ProtocolError, DamagedRunError, OSError) as error:
        if registry.draining:  # no fault: the writer's next connection finds another server
            return
        reason = str(error) if isinstance(error, ProtocolError) else explain(error)
        metrics.ERRORS.labels("refusal").inc()
        _log.warning("refused a writer: %r", reason, extra={"event": "refused"})
        with suppress(Closed):
            await socket.send(Receipt(refusal=reason).model_dump_json())


async def _relay(source: Duplex, sink: Duplex) -> None:
    while True:
        await sink.send(await source.receive())


class _Connection:
    def __init__(self, socket: Duplex, registry: Registry, run: LiveRun, hello: Hello) -> None:
        self._socket = socket
        self._store = registry.store
        self._traffic = registry.traffic
        self._run = run
        self._hello = hello
        self._assembly: Assembly | None = None
        self._pieces = 0

    async def serve(self) -> None:
        run, writer = self._run, self._hello.writer
        run.connections[writer] += 1
        _log.info("a writer came", extra={"event": "came", "run": run.id, "writer": writer})
        try:
            run.ledger.greet(self._hello)
            self._heard()
            run.touch()
            await until_one_ends(self._send_receipts(), self._take_frames())
        finally:
            if self._assembly:
                self._assembly.close()
            _log.info("a writer left", extra={"event": "left", "run": run.id, "writer": writer})
            run.connections[writer] -= 1
            run.heeds.pop(self, None)
            if not +run.connections and writer in run.ledger.newest():
                run.expect_within(limits.DISCONNECTED_SECONDS if self._hello.live else 0)
            run.touch()

    def _heard(self) -> None:
        run = self._run
        if run.ledger.is_unfinished(self._hello.writer):
            run.expect_within(limits.SILENT_SECONDS)
            if self._hello.live and run.ledger.record.status == "lost":
                run.ledger.set_lost(False)
                run.touch()

    async def _take_frames(self) -> None:
        while True:
            async with asyncio.timeout(_HANG_UP_SECONDS):
                message = await self._socket.receive()
            self._heard()
            if isinstance(message, bytes):
                await self._take_piece(message)
            elif (heeds := messages.parse_heartbeat(message).heeds) != self._run.heeds.get(self):
                self._run.heeds[self] = heeds
                self._run.touch()

    async def _take_piece(self, piece: bytes) -> None:
        ledger, writer = self._run.ledger, self._hello.writer
        if self._assembly is None:
            self._assembly = Assembly(piece, self._store.scratch_file)
            new = self._assembly.header.number > ledger.record.commit.writers[writer].frame
            if new and ledger.charges.get(writer, 0) >= limits.WINDOW_BYTES:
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
            ledger.accept(writer, frame, nbytes)
            if self._hello.origin.process:
                self._run.lags.note(writer, frame, time.time())
            self._run.touch()

    async def _send_receipts(self) -> None:
        run, writer = self._run, self._hello.writer
        while True:
            acked, controls = run.ledger.acked(writer), run.controls_of(writer)
            work = self._pieces + run.ledger.stored.files.writes
            receipt = Receipt(
                run=run.id,
                acked=acked,
                work=work,
                watched=run.watched,
                controls=controls,
                trouble=run.trouble,
            )
            await self._socket.send(receipt.model_dump_json())
            if (acked, controls) == (run.ledger.acked(writer), run.controls_of(writer)):
                if run.superseded:
                    return
                await run.committed.wait(messages.BEAT_SECONDS)
