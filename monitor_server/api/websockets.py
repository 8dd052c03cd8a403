"""The two websockets: rows come in on one, and the live feed goes out on the other."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import WebSocket, WebSocketDisconnect

from monitor_core.protocol.messages import INGEST_PATH
from monitor_core.store.files import OutageError
from monitor_server import metrics
from monitor_server.concurrency import Closed


class _Socket:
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
async def accepted(websocket: WebSocket) -> AsyncIterator[_Socket]:
    kind = "writer" if websocket.scope["path"] == f"/{INGEST_PATH}" else "viewer"
    await websocket.accept()
    # While the store is away there is nothing to say, and the other side connects again.
    with metrics.CONNECTIONS.labels(kind).track_inprogress(), suppress(Closed, OutageError):
        yield _Socket(websocket)
    with suppress(WebSocketDisconnect, RuntimeError):  # it may be closed already
        await websocket.close()
