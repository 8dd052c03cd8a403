"""The routes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import metadata
from typing import Annotated
from weakref import WeakValueDictionary

from fastapi import FastAPI, HTTPException, Query, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ValidationError

from monitor_client.protocol.messages import INGEST_PATH
from monitor_server import ingest, summaries
from monitor_server.api import pages
from monitor_server.api.access import HEALTH_PATH, Access, Policy
from monitor_server.broadcast import Broadcast
from monitor_server.duplex import Closed
from monitor_server.feed import Feed
from monitor_server.open_run import OpenRun
from monitor_server.registry import Registry, UnknownRunError
from monitor_server.store.root import Store
from monitor_server.store.run import DamagedRunError
from monitor_server.summaries import RunDetail, RunPage

_DESCRIPTION = (
    "If the server has a token, send it as Authorization: Bearer. Rows arrive on the websocket "
    "/api/ingest, and the dashboard follows a run on the websocket /api/runs/{run_id}/live."
)


class Health(BaseModel):
    status: str = "ok"


def create_app(store: Store, policy: Policy) -> FastAPI:
    registry = Registry(store)
    broadcasts: WeakValueDictionary[OpenRun, Broadcast] = WeakValueDictionary()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        patrol = asyncio.create_task(registry.patrol())
        yield
        patrol.cancel()
        await registry.close()

    app = FastAPI(
        title="jax-monitor",
        version=metadata.version("jax-monitor"),
        description=_DESCRIPTION,
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load from a CDN; the dashboard has one
        redoc_url=None,
        redirect_slashes=False,  # it would redirect out of a proxy's sub-path
    )
    app.add_middleware(Access, policy=policy)
    pages.add_to(app)

    @app.get(HEALTH_PATH)
    async def health() -> Health:
        """Answers 200 when the server is ready. It needs no token."""
        return Health()

    @app.get("/api/runs")
    async def list_runs(
        offset: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1)] = 100
    ) -> RunPage:
        """One page of the runs in the store."""
        runs, end = await registry.summaries(), offset + limit
        return RunPage(
            runs=runs[offset:end], total=len(runs), next=end if end < len(runs) else None
        )

    @app.get("/api/runs/{run_id}", responses={404: {"description": "No such run"}})
    async def read_run(run_id: str) -> RunDetail:
        """A run's status, progress, config and series."""
        try:
            return summaries.detail(await registry.get(run_id))
        except UnknownRunError as error:
            raise HTTPException(404, str(error)) from None
        except DamagedRunError as error:
            return RunDetail(**dict(summaries.of_damaged(run_id, str(error))))

    @app.websocket(f"/{INGEST_PATH}")
    async def take_rows(websocket: WebSocket) -> None:
        async with _accepted(websocket) as socket:
            await ingest.serve(socket, registry)

    @app.websocket("/api/runs/{run_id}/live")
    async def follow_run(websocket: WebSocket, run_id: str) -> None:
        async with _accepted(websocket) as socket:
            try:
                run = await registry.get(run_id)
                await Feed(socket, broadcasts.setdefault(run, Broadcast(run))).serve()
            except (UnknownRunError, DamagedRunError) as error:
                kind = "missing" if isinstance(error, UnknownRunError) else "damaged"
                await socket.send(json.dumps({"absence": {"kind": kind, "problem": str(error)}}))
            except ValidationError:
                await websocket.close(1008, "That is not a subscription.")

    return app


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
async def _accepted(websocket: WebSocket) -> AsyncIterator[_Socket]:
    await websocket.accept()
    with suppress(Closed):
        yield _Socket(websocket)
    with suppress(WebSocketDisconnect, RuntimeError):  # it may be closed already
        await websocket.close()
