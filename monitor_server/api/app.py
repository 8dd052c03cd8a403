"""Puts the routes together into one application, which starts and ends the service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from pydantic import BaseModel

from monitor_core.protocol.messages import INGEST_PATH
from monitor_server import metrics
from monitor_server.api import dashboard, openapi, pages, runs
from monitor_server.api.bodies import BoundedBodies
from monitor_server.api.guard import ALIVE_PATH, HEALTH_PATH, Access, Policy, may_write
from monitor_server.api.sockets import accepted
from monitor_server.service import Service

_DESCRIPTION = (
    "If the server has a token, send it as Authorization: Bearer. Rows arrive on the websocket "
    "/api/ingest, and the dashboard follows a run on the websocket /api/runs/{run_id}/live."
)
_UNAVAILABLE: dict[int | str, dict[str, Any]] = {503: {"description": "status says why not"}}


class Health(BaseModel):
    status: str
    """``ok``, or what is wrong."""


class Rights(BaseModel):
    write: bool


def create_app(service: Service, policy: Policy) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start()
        yield
        await service.close()

    app = FastAPI(
        title="jax-monitor",
        version=metadata.version("jax-monitor"),
        description=_DESCRIPTION,
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load from a CDN; the dashboard has one
        redoc_url=None,
        redirect_slashes=False,  # it would redirect out of a proxy's sub-path
    )
    app.add_middleware(BoundedBodies)
    app.add_middleware(Access, policy=policy, store=service.registry.store)  # the outermost
    openapi.add_to(app)
    pages.add_to(app)
    runs.add_to(app, service)
    dashboard.add_to(app, service)

    @app.get(HEALTH_PATH, responses=_UNAVAILABLE)
    async def health(response: Response) -> Health:
        """Answers 200 when the server is ready for work. It needs no token."""
        return _verdict(response, await service.obstacle())

    @app.get(ALIVE_PATH, responses=_UNAVAILABLE)
    async def alive(response: Response) -> Health:
        """Answers 200 unless a restart would help. It needs no token."""
        return _verdict(response, None if service.alive else "broken")

    @app.get("/metrics", response_class=Response)
    async def read_metrics() -> Response:
        """This server's metrics, for Prometheus."""
        return Response(metrics.exposition(), media_type=metrics.MEDIA_TYPE)

    @app.get("/api/access")
    async def read_rights(request: Request) -> Rights:
        """Whether the caller may record, stop, rename and delete runs."""
        return Rights(write=may_write(request))

    @app.websocket(f"/{INGEST_PATH}")
    async def take_rows(websocket: WebSocket) -> None:
        async with accepted(websocket) as socket:
            await service.ingest.serve(socket)

    return app


def _verdict(response: Response, obstacle: str | None) -> Health:
    response.status_code = 503 if obstacle else 200
    return Health(status=obstacle or "ok")
