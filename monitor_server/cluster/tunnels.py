"""Tunnels connect servers over the bus, so that they need not reach each other.

A tunnel is like a websocket: messages arrive in order and without gaps, or else it closes.
"""

import asyncio
import secrets
import struct
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from enum import IntEnum
from typing import Any

from monitor_core.protocol import frame, limits
from monitor_server.cluster.bus import Bus, BusError
from monitor_server.concurrency import Closed, Duplex, Signal

_HEADER = struct.Struct("<B8sQQ")  # kind, tunnel, the message's number, charge taken so far
_WINDOW_BYTES = 4 * limits.MIB  # what one direction may leave in Valkey, and one message more
_BEATS_PER_LEASE = 5
_RETRY_SECONDS = 0.2


class _Kind(IntEnum):
    OPEN, TEXT, BYTES, BEAT, CLOSE = range(5)


class Tunnel:
    def __init__(self, name: bytes, post: Callable[[bytes], None]) -> None:
        self.name = name
        self.received_at = time.monotonic()
        self._post = post
        self._changed = Signal()
        self._inbox: asyncio.Queue[tuple[_Kind, bytes]] = asyncio.Queue()
        self._closed = False
        self._posted_messages = self._received_messages = 0  # messages
        self._sent = self._cleared = self._taken = self._reported = 0  # charges

    async def receive(self) -> str | bytes:
        kind, body = await self._inbox.get()
        if kind == _Kind.CLOSE:
            self._inbox.put_nowait((kind, body))
            raise Closed
        self._taken += frame.charge(len(body))
        if self._taken - self._reported >= _WINDOW_BYTES // 2:
            self.post(_Kind.BEAT)
        return body.decode() if kind == _Kind.TEXT else body

    async def send(self, message: str | bytes) -> None:
        await self._until(lambda: self._sent - self._cleared < _WINDOW_BYTES)
        body = message.encode() if isinstance(message, str) else message
        self._sent += frame.charge(len(body))
        self.post(_Kind.TEXT if isinstance(message, str) else _Kind.BYTES, body)

    async def answered(self) -> None:
        await self._until(lambda: self._received_messages > 0)

    def post(self, kind: _Kind, body: bytes = b"") -> None:
        if not self._closed:
            self._post(_HEADER.pack(kind, self.name, self._posted_messages, self._taken) + body)
            self._posted_messages, self._reported = self._posted_messages + 1, self._taken

    def on_message(self, kind: _Kind, number: int, cleared: int, body: bytes) -> None:
        if kind == _Kind.CLOSE or number != self._received_messages:
            self.close()
        elif not self._closed:
            self._received_messages, self._cleared, self.received_at = (
                number + 1,
                cleared,
                time.monotonic(),
            )
            if kind in (_Kind.TEXT, _Kind.BYTES):
                self._inbox.put_nowait((kind, body))
            self._changed.fire()

    def close(self) -> None:
        """What has arrived can still be received."""
        self.post(_Kind.CLOSE)
        self._closed = True
        self._inbox.put_nowait((_Kind.CLOSE, b""))
        self._changed.fire()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._closed:
            if condition():
                return
            await self._changed.wait(limits.LEASE_SECONDS)
        raise Closed


class Multiplexer:
    """One server's ends of its tunnels."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._tunnels: dict[bytes, Tunnel] = {}
        self._outboxes: dict[str, list[bytes]] = defaultdict(list)
        self._posted = asyncio.Event()
        self._idle = asyncio.Event()

    @asynccontextmanager
    async def open(self, address: str) -> AsyncIterator[Duplex]:
        """Raises Closed if that server does not answer at once."""
        tunnel = self._add(secrets.token_bytes(8), address)
        try:
            tunnel.post(_Kind.OPEN, self._bus.address.encode())
            try:
                await asyncio.wait_for(tunnel.answered(), limits.LEASE_SECONDS / 2)
            except TimeoutError:
                raise Closed from None
            yield tunnel
        finally:
            self._remove(tunnel)

    async def serve(self, answer: Callable[[Duplex], Coroutine[Any, Any, None]]) -> None:
        """Carries the tunnels for ever. ``answer`` serves each that another server opens."""

        async def answer_and_close(tunnel: Tunnel) -> None:
            try:
                with suppress(Closed):
                    await answer(tunnel)
            finally:
                self._remove(tunnel)

        tasks = {asyncio.create_task(job()) for job in (self._send, self._beat)}
        try:
            while True:
                for tunnel in await self._receive():
                    tasks.add(task := asyncio.create_task(answer_and_close(tunnel)))
                    task.add_done_callback(tasks.discard)
        finally:
            for task in list(tasks):
                task.cancel()

    async def flush(self) -> None:
        await self._idle.wait()

    def _add(self, name: bytes, address: str) -> Tunnel:
        def post(message: bytes) -> None:
            self._outboxes[address].append(message)
            self._idle.clear()
            self._posted.set()

        tunnel = self._tunnels[name] = Tunnel(name, post)
        return tunnel

    def _remove(self, tunnel: Tunnel) -> None:
        tunnel.close()
        self._tunnels.pop(tunnel.name, None)

    async def _receive(self) -> list[Tunnel]:
        """Hands out the next messages, and returns the tunnels that they open."""
        try:
            messages = await self._bus.receive()
        except BusError:  # if any were lost, their tunnels see a gap
            await asyncio.sleep(_RETRY_SECONDS)
            return []
        opened = []
        for message in messages:
            kind, name, number, cleared = _HEADER.unpack_from(message)
            body = message[_HEADER.size :]
            if kind == _Kind.OPEN and name not in self._tunnels:
                opened.append(self._add(name, body.decode()))
                opened[-1].post(_Kind.BEAT)
            if tunnel := self._tunnels.get(name):
                tunnel.on_message(kind, number, cleared, body)
        return opened

    async def _send(self) -> None:
        while True:
            self._idle.set()
            await self._posted.wait()
            self._posted.clear()
            while self._outboxes:
                address = next(iter(self._outboxes))
                with suppress(BusError):
                    await self._bus.send(address, self._outboxes.pop(address))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(limits.LEASE_SECONDS / _BEATS_PER_LEASE)
            for tunnel in self._tunnels.values():
                if time.monotonic() - tunnel.received_at > limits.LEASE_SECONDS:
                    tunnel.close()
                tunnel.post(_Kind.BEAT)
