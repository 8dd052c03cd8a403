"""A server's life, whatever carries its requests: its start, its readiness and its drain."""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from monitor_server import metrics
from monitor_server.cluster.following import replication
from monitor_server.cluster.leases import Patrol
from monitor_server.cluster.messaging.bus import Bus
from monitor_server.cluster.messaging.calls import Call
from monitor_server.duplex import Duplex
from monitor_server.ingest import connection
from monitor_server.runs.registry import ElsewhereError, Registry, UnknownRunError
from monitor_server.store.files import SupersededError
from monitor_server.store.root import Store
from monitor_server.store.run import DamagedRunError

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 20.0
_PARTING_SECONDS = 2.0
_CHECK_SECONDS = 2.0
_BUCKET_THREADS = 128


class Service:
    def __init__(self, store: Store, bus: Bus | None = None) -> None:
        self.registry = Registry(store, bus)
        self._patrol = Patrol(self.registry)
        self._tasks: list[asyncio.Task[None]] = []
        self._check: asyncio.Task[bool] | None = None
        self._checked_at = -math.inf

    def start(self) -> None:
        if self.registry.store.shared:  # threads that wait for a bucket must not starve the rest
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BUCKET_THREADS))
        led = self.registry.led
        metrics.RUNS.set_function(lambda: len(led))
        metrics.UNACKED.set_function(lambda: max((run.waited for run in led.values()), default=0))
        jobs = (self._patrol.run(), self.registry.multiplexer.serve(self._answer))
        self._tasks = [asyncio.create_task(job) for job in jobs]
        for task in self._tasks:
            task.add_done_callback(_report_fault)

    @property
    def alive(self) -> bool:
        """False if only a restart can help."""
        return not any(task.done() for task in self._tasks)

    async def obstacle(self) -> str | None:
        """Why the server should get no new work. Anybody may ask, so it is terse and cheap."""
        if self.registry.draining:
            return "draining"
        if not self.alive:
            return "broken"
        if self._patrol.bus_trouble:
            return "Valkey does not answer"
        if not self.registry.store.shared:
            return None
        due = time.monotonic() > self._checked_at + _CHECK_SECONDS
        if self._check is None or (due and self._check.done()):
            self._check, self._checked_at = (
                asyncio.create_task(self._check_store()),
                time.monotonic(),
            )
        await asyncio.wait([check := self._check], timeout=_CHECK_SECONDS)
        return None if check.done() and check.result() else "the store does not answer"

    async def drain(self) -> None:
        """What cannot be committed in time is not acknowledged, so its writer still has it."""
        _log.info("draining", extra={"event": "draining"})
        with suppress(TimeoutError):
            await asyncio.wait_for(self.registry.drain(), _DRAIN_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):
                await self._patrol.hand_back()
                await self.registry.multiplexer.flush()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.registry.close()

    async def _check_store(self) -> bool:
        with suppress(OSError):
            await asyncio.to_thread(self.registry.store.check)
            return True
        return False

    async def _answer(self, tunnel: Duplex) -> None:
        """Serves another server. If the tunnel just closes, that one tries again for itself."""
        call, registry = Call.model_validate_json(await tunnel.receive()), self.registry
        with suppress(ElsewhereError, SupersededError, UnknownRunError, DamagedRunError, OSError):
            if call.kind == "ingest":
                await connection.serve(tunnel, registry, relayed=True)
            elif call.kind != "follow":
                await tunnel.send((await registry.answer(call)).model_dump_json())
            elif run := registry.led.get(call.run):
                await replication.tell(tunnel, run, call)


def _report_fault(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        _log.critical("the server needs a restart", exc_info=task.exception())
