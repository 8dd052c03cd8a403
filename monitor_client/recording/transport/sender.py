"""The thread that streams a spool to the server, and frees what the server acknowledges."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosedOK

from monitor_client import notices
from monitor_client.protocol import frame, limits, messages
from monitor_client.protocol.controls import STOP, Heartbeat
from monitor_client.protocol.frame import ProtocolError
from monitor_client.protocol.messages import Hello, Receipt
from monitor_client.recording.spool.journal import Spool
from monitor_client.recording.spool.segments import Entry
from monitor_client.remote import connection
from monitor_client.settings import Server

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 2.0
# After this many that stored nothing, sending a large frame yet again no longer counts as advance.
_FRUITLESS_CONNECTIONS = 3


class _RefusedError(Exception):
    pass


class Sender:
    """Reconnects for as long as it runs. Other threads may read its public attributes."""

    def __init__(
        self,
        spool: Spool,
        hello: Hello,
        server: Server,
        on_problem: Callable[[str | None], None] = lambda _: None,
        on_run: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.run = hello.run
        self.acked = 0
        self.advanced_at = 0.0
        self.problem: str | None = None
        self.reached = False
        """Whether the server has ever answered."""
        self.watched = False
        self.asked_to_stop = False
        self.failures = 0
        self.changed = threading.Event()
        self._work = 0
        self._heeds: frozenset[str] = frozenset()
        self._receipt = Receipt()
        self._fruitless = 0
        self._spool = spool
        self._hello = hello
        self._server = server
        self._on_problem = on_problem
        self._on_run = on_run
        self._loop = asyncio.new_event_loop()
        self._wake = asyncio.Event()
        self._retry_now = asyncio.Event()
        self._task = self._loop.create_task(self._keep_connected())
        self._thread = threading.Thread(target=self._run, name="jax-monitor sender", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Says that the spool has a new frame."""
        self._call(self._wake.set)

    def listen(self, listening: bool) -> None:
        """Says whether the loop would heed a request to stop."""
        if (heeds := frozenset([STOP] if listening else [])) != self._heeds:
            self._heeds = heeds
            self.wake()

    def hurry(self) -> None:
        """Cuts short the pause before the next attempt to connect."""
        self._call(self._retry_now.set)

    def stop(self) -> None:
        self._call(self._task.cancel)
        self._thread.join(1.0)  # it may be stuck in a connect, which harms nobody

    def _call(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        self._loop.close()

    async def _keep_connected(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            acked, fruitless = self.acked, self._fruitless
            self._retry_now.clear()
            try:
                await self._converse()
            except _RefusedError as refusal:
                self._report(f"the server at {self._server.url} refused: {refusal}")
                self._skip_unreadable()
            except Exception as error:
                # A server that drains hangs up, and the next connection reaches another.
                hung_up = self.acked > acked or fruitless < self._fruitless < _FRUITLESS_CONNECTIONS
                if not (hung_up and isinstance(error, ConnectionClosedOK)):
                    self._report(connection.explain(self._server, error))
            self.failures += 1
            self.changed.set()
            pause = _FIRST_RETRY_SECONDS if self.acked > acked else 2 * pause
            pause = min(pause, _LONGEST_RETRY_SECONDS)
            await _wait(self._retry_now, pause)

    async def _converse(self) -> None:
        socket = await connection.open_ingest(self._server)
        tasks: list[asyncio.Task[None]] = []
        try:
            await socket.send(self._hello.model_dump_json())
            await self._receive(socket)
            tasks = [asyncio.create_task(job(socket)) for job in (self._listen, self._send)]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not tasks[0].done():  # the reason for a failed send may still be on its way
                await asyncio.wait(tasks[:1], timeout=_FIRST_RETRY_SECONDS)
            next(task for task in tasks if task.done()).result()
        finally:
            self._fruitless += bool(tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            with suppress(Exception):
                await asyncio.wait_for(socket.close(), _FIRST_RETRY_SECONDS)
            socket.transport.abort()
            await asyncio.sleep(0)  # lets the transport close its socket

    async def _listen(self, socket: ClientConnection) -> None:
        while True:
            await self._receive(socket)

    async def _receive(self, socket: ClientConnection) -> None:
        async with asyncio.timeout(limits.RECEIPT_SECONDS):
            receipt = messages.parse(Receipt, await socket.recv())
        if receipt.refusal:
            raise _RefusedError(receipt.refusal)
        if not self.reached:
            self.run = receipt.run or self.run
            self._on_run(self.run)
        if receipt.acked and self._hello.ticket:  # the run's own record now has this writer
            self._hello = self._hello.model_copy(update={"run": self.run, "ticket": None})
        self.watched = receipt.watched
        self.asked_to_stop |= receipt.controls.stop
        self._receipt = receipt
        self._spool.release(receipt.acked)
        stored = receipt.acked > self.acked
        self._fruitless = 0 if stored else self._fruitless
        working = receipt.work != self._work and not receipt.trouble
        if stored or (working and self._fruitless < _FRUITLESS_CONNECTIONS):
            self.advanced_at = time.monotonic()
        self.acked, self._work, self.reached = receipt.acked, receipt.work, True
        if receipt.trouble:
            self._report(f"the server at {self._server.url} cannot write: {receipt.trouble}")
        elif stored or self.acked >= self._spool.last:
            self._report(None)
        self._wake.set()
        self.changed.set()

    async def _send(self, socket: ClientConnection) -> None:
        unacked: deque[tuple[int, int]] = deque()  # number, charge
        charged = 0
        entry: Entry | None = None
        sent, heeds, beaten_at = self.acked, frozenset[str](), self._loop.time()
        while True:
            self._wake.clear()
            if heeds != self._heeds or self._loop.time() - beaten_at >= messages.BEAT_SECONDS:
                heeds, beaten_at = self._heeds, self._loop.time()
                await socket.send(messages.encode_heartbeat(Heartbeat(heeds=heeds), self._receipt))
            while unacked and unacked[0][0] <= self.acked:
                charged -= unacked.popleft()[1]
            try:
                following = None
                if charged < limits.WINDOW_BYTES:
                    following = self._spool.following(max(sent, self.acked), entry)
                if following:
                    entry = following
                    for piece in entry.pieces():
                        await socket.send(piece)
                        await asyncio.sleep(0)  # lets receipts in
                    sent = entry.header.number
                    unacked.append((sent, frame.charge(entry.header.frame_bytes)))
                    charged += unacked[-1][1]
                    continue
            except (FileNotFoundError, ProtocolError):
                self._skip_unreadable()
                raise
            await _wait(self._wake, messages.BEAT_SECONDS)

    def _skip_unreadable(self) -> None:
        for path in self._spool.skip_unreadable():
            notices.warn(f"{path} was deleted or damaged. The rows lost with it count as dropped.")

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._on_problem(problem)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
