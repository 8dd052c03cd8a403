"""The application: its routes, and what starts and ends with it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata

from fastapi import FastAPI, Request, WebSocket
from pydantic import BaseModel

from monitor_client.protocol.messages import INGEST_PATH
from monitor_server import ingest
from monitor_server.api import dashboard, pages, runs
from monitor_server.api.access import HEALTH_PATH, Access, Policy, may_write
from monitor_server.api.sockets import accepted
from monitor_server.registry import Registry
from monitor_server.store.root import Store

_DESCRIPTION = (
    "If the server has a token, send it as Authorization: Bearer. Rows arrive on the websocket "
    "/api/ingest, and the dashboard follows a run on the websocket /api/runs/{run_id}/live."
)


class Health(BaseModel):
    status: str = "ok"


class Rights(BaseModel):
    write: bool


def create_app(store: Store, policy: Policy) -> FastAPI:
    registry = Registry(store)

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
    runs.add_to(app, registry)
    dashboard.add_to(app, registry)

    @app.get(HEALTH_PATH)
    async def health() -> Health:
        """Answers 200 when the server is ready. It needs no token."""
        return Health()

    @app.get("/api/access")
    async def read_rights(request: Request) -> Rights:
        """Whether the caller may record, stop, rename and delete runs."""
        return Rights(write=may_write(request))

    @app.websocket(f"/{INGEST_PATH}")
    async def take_rows(websocket: WebSocket) -> None:
        async with accepted(websocket) as socket:
            await ingest.serve(socket, registry)

    return app
