"""The two websockets: rows come in on one, and the live feed goes out on the other."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from monitor_core.protocol.messages import INGEST_PATH
from monitor_core.store.files import OutageError
from monitor_core.store.run import DamagedRunError
from monitor_server import metrics
from monitor_server.concurrency import Closed
from monitor_server.dashboard.feed import Absence, Broadcast, Feed, FeedMessage
from monitor_server.diagnostics.cache import Cache
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import UnknownRunError
from monitor_server.service import Service


def add_to(app: FastAPI, service: Service) -> None:
    registry = service.registry
    broadcasts: WeakValueDictionary[LiveRun, Broadcast] = WeakValueDictionary()

    @app.websocket(f"/{INGEST_PATH}")
    async def take_rows(websocket: WebSocket) -> None:
        async with _accepted(websocket, "writer") as socket:
            await service.ingest.serve(socket)

    @app.websocket("/api/runs/{run_id}/live")
    async def follow_run(websocket: WebSocket, run_id: str) -> None:
        async with _accepted(websocket, "viewer") as socket:
            try:
                run = await registry.get(run_id)
                broadcast = Broadcast(run, Cache.of(registry.store, run.freeze()))
                await Feed(socket, broadcasts.setdefault(run, broadcast)).serve()
            except (UnknownRunError, DamagedRunError) as error:
                if isinstance(error, DamagedRunError):
                    absence = Absence(kind="damaged", problem=str(error))
                elif await asyncio.to_thread(registry.store.was_deleted, run_id):
                    absence = Absence(kind="deleted", problem=f"The run {run_id} was deleted.")
                else:
                    absence = Absence(kind="missing", problem=str(error))
                await socket.send(FeedMessage(absence=absence).encode())
            except ValidationError:
                await websocket.close(1008, "That is not a subscription.")


class _Socket:
    """FastAPI's websocket as a Duplex, which is all that the other packages know."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def receive(self) -> str | bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise Closed
        return message["text"] if message.get("text") is not None else message["bytes"]  # type: ignore[no-any-return]

    async def send(self, message: str | bytes) -> None:
        key = "text" if isinstance(message, str) else "bytes"
        try:
            await self._websocket.send({"type": "websocket.send", key: message})
        except (WebSocketDisconnect, RuntimeError) as error:
            raise Closed from error


@asynccontextmanager
async def _accepted(websocket: WebSocket, kind: str) -> AsyncIterator[_Socket]:
    await websocket.accept()
    # While the store is away there is nothing to say, and the other side connects again.
    with metrics.CONNECTIONS.labels(kind).track_inprogress(), suppress(Closed, OutageError):
        yield _Socket(websocket)
    with suppress(WebSocketDisconnect, RuntimeError):  # it may be closed already
        await websocket.close()
