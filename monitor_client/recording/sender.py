"""The thread that streams a spool to the server, and frees what is acknowledged.

It does the I/O and reads the clock. ``sender_state.py`` makes the decisions.
"""

import asyncio
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosedOK

from monitor_client import connection, notices
from monitor_client.recording.sender_state import SenderState
from monitor_client.recording.spool import Spool
from monitor_client.recording.spool_files import Entry
from monitor_client.waiting import SignalSafeEvent
from monitor_core import interrupts, lease
from monitor_core.protocol import limits, messages
from monitor_core.protocol.frame import ProtocolError
from monitor_core.protocol.messages import Hello, Receipt
from monitor_core.settings import Server

_GRACE_SECONDS = 0.1  # for the last messages on a connection that is ending


class _RefusedError(Exception):
    def __init__(self, receipt: Receipt) -> None:
        super().__init__(receipt.refusal)
        self.receipt = receipt


class Sender:
    """Reconnects for as long as it runs. Other threads may read its ``state``."""

    def __init__(self, spool: Spool, server: Server, state: SenderState) -> None:
        self.state = state
        self.changed = SignalSafeEvent()
        self.stopped = False
        self._spool = spool
        self.server = server
        self._skipped: dict[Path, int] = {}
        self._listening_lock = threading.RLock()
        self._loop = _new_loop()
        self._wake = asyncio.Event()
        self._retry_now = asyncio.Event()
        self._task = self._loop.create_task(self._keep_connected())
        self._thread = threading.Thread(target=self._run, name="jax-monitor sender", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Says that the spool has a new frame."""
        self._call(self._wake.set)

    def set_listening(self, control: str, listening: bool) -> None:
        """Tells the server whether the loop would act on the control of this name."""
        if (control in self.state.heeds) != listening:  # a loop may say so at every step
            with self._listening_lock:
                others = self.state.heeds - {control}
                self.state.heeds = others | {control} if listening else others
            self.wake()

    def hurry(self) -> None:
        """Cuts short the pause before the next attempt to connect."""
        self._call(self._retry_now.set)

    def stop(self) -> None:
        self.stopped = True
        self._call(self._task.cancel)
        if self._thread.is_alive():
            self._thread.join(1.0)  # it may be stuck in a connect, which harms nobody

    def _call(self, function: Callable[[], object]) -> None:
        with interrupts.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        self._loop.close()

    async def _keep_connected(self) -> None:
        while not self.state.shut_out:
            self._retry_now.clear()
            try:
                await self._run_connection(self.state.connect())
            except _RefusedError as refusal:
                self.state.refused(str(refusal), refusal.receipt.deleted, refusal.receipt.final)
                self._skip_unreadable()
            except Exception as error:
                orderly = isinstance(error, ConnectionClosedOK)
                self.state.lost(connection.explain(self.server, error), orderly)
            pause = self.state.retry()
            self.changed.set()
            await _wait(self._retry_now, pause)

    async def _run_connection(self, hello: Hello) -> None:
        socket = await connection.open_ingest(self.server)
        tasks: list[asyncio.Task[None]] = []
        try:
            await socket.send(hello.model_dump_json())
            # In a folder, the answer may have to wait until a dead holder's lease has expired.
            await self._receive(socket, lease.handover_seconds() if self.server.store else 0.0)
            tasks = [asyncio.create_task(job(socket)) for job in (self._listen, self._send)]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not tasks[0].done():  # the reason for a failed send may still be on its way
                await asyncio.wait(tasks[:1], timeout=_GRACE_SECONDS)
            next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            with suppress(Exception):
                await asyncio.wait_for(socket.close(), _GRACE_SECONDS)
            socket.transport.abort()
            await asyncio.sleep(0)  # lets the transport close its socket

    async def _listen(self, socket: ClientConnection) -> None:
        while True:
            await self._receive(socket)

    async def _receive(self, socket: ClientConnection, patience: float = 0.0) -> None:
        async with asyncio.timeout(limits.RECEIPT_SECONDS + patience):
            receipt = messages.parse_receipt(await socket.recv())
        if receipt.refusal:
            raise _RefusedError(receipt)
        self._warn_of_skipped(receipt.acked)
        self._spool.release(receipt.acked)
        self.state.receive(receipt, self._spool.last, time.monotonic())
        self._wake.set()
        self.changed.set()

    async def _send(self, socket: ClientConnection) -> None:
        entry: Entry | None = None
        while True:
            self._wake.clear()
            if heartbeat := self.state.heartbeat(time.monotonic()):
                await socket.send(heartbeat)
            try:
                after = self.state.send_after()
                if after is not None and (following := self._spool.following(after, entry)):
                    entry = following
                    for piece in entry.pieces():
                        await socket.send(piece)
                        await asyncio.sleep(0)  # lets receipts in
                    self.state.sent(entry.header.number, entry.header.frame_bytes)
                    continue
            except (FileNotFoundError, ProtocolError):
                self._skip_unreadable()
                raise
            await _wait(self._wake, messages.BEAT_SECONDS)

    def _skip_unreadable(self) -> None:
        self._skipped |= self._spool.skip_unreadable()

    def _warn_of_skipped(self, acked: int) -> None:
        """Unless ``sync`` has sent them, while this process seemed dead."""
        while self._skipped:
            path, last = self._skipped.popitem()
            if last > acked:
                notices.warn(
                    f"{path} was deleted or damaged. The rows lost with it count as dropped."
                )


def _new_loop() -> asyncio.AbstractEventLoop:
    """Each open run has one, and ``poll`` takes no descriptor of its own."""
    if hasattr(selectors, "PollSelector"):
        return asyncio.SelectorEventLoop(selectors.PollSelector())
    return asyncio.new_event_loop()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
