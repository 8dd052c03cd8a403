"""The interface of a bus, which carries leases and messages between servers, and one in memory."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from monitor_core.protocol import limits


class BusError(OSError):
    """The bus does not answer, and messages may have been lost."""


class Bus(Protocol):
    """Holds nothing that matters after a few seconds. Any call may raise BusError."""

    address: str
    """This server's. It is new at each start."""

    async def lease(self, run_ids: Sequence[str]) -> list[str]:
        """Takes or renews the leases that no other server has. Returns each one's holder."""

    async def holder(self, run_id: str) -> str | None: ...

    async def release(self, run_id: str) -> None:
        """Does nothing to another server's lease."""

    async def send(self, address: str, messages: Sequence[bytes]) -> None: ...

    async def receive(self) -> list[bytes]:
        """Waits for messages to this server. Those of one sender keep their order."""

    async def close(self) -> None: ...


class AnnouncingBus(Bus, Protocol):
    async def announce(self, message: bytes) -> None:
        """Sends to every server that listens, this one included."""

    def listen(self) -> AsyncGenerator[bytes | None, None]:
        """Yields None once it listens, and then every announcement until it raises."""


@dataclass
class Broker:
    """What Valkey would hold."""

    leases: dict[str, tuple[str, float]] = field(default_factory=dict)
    inboxes: dict[str, asyncio.Queue[bytes]] = field(
        default_factory=lambda: defaultdict(asyncio.Queue)
    )
    listeners: set[asyncio.Queue[bytes]] = field(default_factory=set)


class LocalBus:
    def __init__(self, broker: Broker | None = None) -> None:
        self.address = secrets.token_hex(8)
        self._broker = broker or Broker()

    async def lease(self, run_ids: Sequence[str]) -> list[str]:
        holders = [await self.holder(run_id) or self.address for run_id in run_ids]
        for run_id, holder in zip(run_ids, holders, strict=True):
            if holder == self.address:
                self._broker.leases[run_id] = holder, time.monotonic() + limits.LEASE_SECONDS
        return holders

    async def holder(self, run_id: str) -> str | None:
        holder, end = self._broker.leases.get(run_id, (None, 0.0))
        return holder if time.monotonic() < end else None

    async def release(self, run_id: str) -> None:
        if await self.holder(run_id) in (None, self.address):
            self._broker.leases.pop(run_id, None)

    async def send(self, address: str, messages: Sequence[bytes]) -> None:
        for message in messages:
            self._broker.inboxes[address].put_nowait(message)

    async def receive(self) -> list[bytes]:
        return [await self._broker.inboxes[self.address].get()]

    async def announce(self, message: bytes) -> None:
        for listener in self._broker.listeners:
            listener.put_nowait(message)

    async def listen(self) -> AsyncGenerator[bytes | None, None]:
        heard: asyncio.Queue[bytes] = asyncio.Queue()
        self._broker.listeners.add(heard)
        try:
            yield None
            while True:
                yield await heard.get()
        finally:
            self._broker.listeners.discard(heard)

    async def close(self) -> None:
        self._broker.inboxes.pop(self.address, None)
