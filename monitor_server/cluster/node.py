"""A node is one server's part in a cluster. It puts the pieces of this package together."""

import asyncio
import math
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from monitor_core.store.root import Store
from monitor_server.cluster import forwarding
from monitor_server.cluster.announcements import Announcer
from monitor_server.cluster.bus import Bus, LocalBus
from monitor_server.cluster.registry import SharedRegistry
from monitor_server.cluster.tunnels import Multiplexer

_CHECK_SECONDS = 2.0
_BUCKET_THREADS = 128


class ClusterNode:
    def __init__(self, store: Store, bus: Bus | None) -> None:
        self._bus = bus or LocalBus()
        self._multiplexer = Multiplexer(self._bus)
        self.registry = SharedRegistry(store, self._bus, self._multiplexer)
        self.actions = forwarding.ForwardingActions(self.registry, self._multiplexer)
        self.ingest = forwarding.ForwardingIngest(self.registry, self._multiplexer)
        self._announcer = Announcer(self.registry, self._bus)
        self._check: asyncio.Task[bool] | None = None
        self._checked_at = -math.inf

    def start(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the jobs that must run for as long as the server does."""
        # Threads that wait for a bucket must not starve the rest.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BUCKET_THREADS))
        return [
            self.registry.leases.keep(self.registry.led),
            self._announcer.keep_announcing(),
            self._announcer.listen(),
            self._multiplexer.serve(partial(forwarding.answer, self.registry)),
        ]

    async def obstacle(self) -> str | None:
        if self._announcer.bus_trouble:
            return "Valkey does not answer"
        now = time.monotonic()
        if self._check is None or (self._check.done() and now > self._checked_at + _CHECK_SECONDS):
            self._check, self._checked_at = asyncio.create_task(self._check_store()), now
        await asyncio.wait([check := self._check], timeout=_CHECK_SECONDS)
        return None if check.done() and check.result() else "the store does not answer"

    async def leave(self) -> None:
        """After the drain, gives up the leases and sends the last receipts of relayed writers."""
        await self._announcer.announce()
        await self._multiplexer.flush()

    async def close(self) -> None:
        await self._bus.close()

    async def _check_store(self) -> bool:
        with suppress(OSError):
            await asyncio.to_thread(self.registry.store.check)
            return True
        return False
