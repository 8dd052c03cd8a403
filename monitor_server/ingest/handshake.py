"""A writer begins with a hello. This module reads it, and finds the writer's run or refuses."""

import asyncio
import logging
from contextlib import suppress

from monitor_core import masking
from monitor_core.protocol import limits, messages
from monitor_core.protocol.frame import ProtocolError
from monitor_core.protocol.messages import Hello, Receipt
from monitor_core.store.run import DamagedRunError, explain
from monitor_server import metrics
from monitor_server.concurrency import Closed, Duplex
from monitor_server.ingest import connection, multihost
from monitor_server.runs.registry import DeletedRunError, Registry

_log = logging.getLogger(__name__)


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
            greeting = await socket.receive()
        if not isinstance(greeting, str):
            raise ProtocolError("the first message must be a Hello, as text")
        hello = await asyncio.to_thread(masking.hello, messages.parse_hello(greeting))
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
        else:
            await connection.serve(socket, self._registry, run, hello)
