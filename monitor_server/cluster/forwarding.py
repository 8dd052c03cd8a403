"""Takes a writer or a request, which can reach any server, to the one that leads its run.

Both ends are here: the classes that forward, and ``answer``, which serves what they send.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic import BaseModel

from monitor_core.protocol.messages import Controls, Hello
from monitor_core.store.files import SupersededError
from monitor_core.store.record import RunPatch
from monitor_core.store.run import DamagedRunError
from monitor_server.cluster import replication
from monitor_server.cluster.bus import BusError
from monitor_server.cluster.leases import ElsewhereError
from monitor_server.cluster.registry import SharedRegistry
from monitor_server.cluster.replication import Call
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.concurrency import Closed, Duplex, until_one_ends
from monitor_server.ingest.connection import Ingest
from monitor_server.runs.actions import Actions, BusyRunError
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_RETRY_SECONDS = 0.05
_Result = TypeVar("_Result")


class _Reply(BaseModel):
    """The answer to a call that changes a run, or asks something of its loop."""

    summary: RunSummary | None = None
    refusal: str | None = None


class ForwardingIngest(Ingest):
    def __init__(self, registry: SharedRegistry, multiplexer: Multiplexer) -> None:
        super().__init__(registry)
        self._patience = registry.handover_seconds
        self._multiplexer = multiplexer

    async def _connect(self, socket: Duplex, hello: Hello) -> None:
        async def relay(holder: str) -> None:
            async with self._multiplexer.open(holder) as tunnel:
                await tunnel.send(Call(kind="ingest", run=hello.run).model_dump_json())
                await tunnel.send(hello.model_dump_json())
                welcome = await tunnel.receive()
                with suppress(Closed):  # from here on it is for the writer to begin again
                    await socket.send(welcome)
                    await until_one_ends(_pipe(socket, tunnel), _pipe(tunnel, socket))

        await _at_leader(partial(super()._connect, socket, hello), relay, self._patience)


class ForwardingActions(Actions):
    def __init__(self, registry: SharedRegistry, multiplexer: Multiplexer) -> None:
        super().__init__(registry)
        self._patience = registry.handover_seconds
        self._multiplexer = multiplexer

    async def rename(self, run_id: str, name: str) -> RunSummary:
        summary = await self._call(Call(kind="rename", run=run_id, name=name))
        assert summary is not None
        return summary

    async def patch(self, run_id: str, patch: RunPatch) -> None:
        await self._call(Call(kind="patch", run=run_id, patch=patch))

    async def control(self, run_id: str, controls: Controls) -> None:
        await self._call(Call(kind="control", run=run_id, controls=controls))

    async def delete(self, run_id: str, to_bin: bool = False) -> None:
        await self._call(Call(kind="bin" if to_bin else "delete", run=run_id))
        await self._registry.forget_after_reads(run_id)

    async def restore(self, run_id: str) -> None:
        await self._call(Call(kind="restore", run=run_id))
        await self._registry.reread(run_id)

    async def purge(self, run_id: str) -> None:
        await self._call(Call(kind="purge", run=run_id))

    async def _call(self, call: Call) -> RunSummary | None:
        async def ask(holder: str) -> _Reply:
            async with self._multiplexer.open(holder) as tunnel:
                await tunnel.send(call.model_dump_json())
                return _Reply.model_validate_json(await tunnel.receive())

        reply = await _at_leader(partial(_carry_out, self._registry, call), ask, self._patience)
        if reply.refusal:
            raise BusyRunError(reply.refusal)
        return reply.summary


async def answer(registry: SharedRegistry, tunnel: Duplex) -> None:
    """Serves another server. If the tunnel just closes, that one tries again for itself."""
    call = Call.model_validate_json(await tunnel.receive())
    with suppress(ElsewhereError, SupersededError, UnknownRunError, DamagedRunError, OSError):
        if call.kind == "ingest":
            await Ingest(registry).serve(tunnel)
        elif call.kind != "follow":
            await tunnel.send((await _carry_out(registry, call)).model_dump_json())
        elif run := registry.led.get(call.run):
            await replication.serve_follower(tunnel, run, call)


async def _carry_out(registry: Registry, call: Call) -> _Reply:
    actions = Actions(registry)
    try:
        if call.kind == "rename":
            return _Reply(summary=await actions.rename(call.run, call.name))
        if call.kind == "control":
            await actions.control(call.run, call.controls)
        elif call.kind == "patch":
            await actions.patch(call.run, call.patch)
        elif call.kind == "restore":
            await actions.restore(call.run)
        elif call.kind == "purge":
            await actions.purge(call.run)
        else:
            await actions.delete(call.run, to_bin=call.kind == "bin")
    except BusyRunError as error:
        return _Reply(refusal=str(error))
    return _Reply()


async def _at_leader(
    here: Callable[[], Awaitable[_Result]],
    there: Callable[[str], Awaitable[_Result]],
    seconds: float,
) -> _Result:
    """Does a thing here, or through the lease's holder. Outwaits a holder that has died."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            return await here()
        except ElsewhereError as elsewhere:
            with suppress(Closed):
                return await there(elsewhere.holder)
        except SupersededError:
            pass
        await asyncio.sleep(_RETRY_SECONDS)
    raise BusError("the server that writes this run does not answer. Check its log")


async def _pipe(source: Duplex, sink: Duplex) -> None:
    while True:
        await sink.send(await source.receive())
