"""The FastAPI application: all routes, the dashboard's files, and the service's start and end."""

import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from monitor_server import metrics
from monitor_server.api import access, dashboard, login, runs, websockets
from monitor_server.api.access import (
    ALIVE_PATH,
    HEALTH_PATH,
    Access,
    BoundedBodies,
    Policy,
    is_signed_in,
    may_write,
)
from monitor_server.dashboard.report.page import STATIC
from monitor_server.service import Service

_DESCRIPTION = (
    "If the server has a token, send it as Authorization: Bearer. Rows arrive on the websocket "
    "/api/ingest, and the dashboard follows a run on the websocket /api/runs/{run_id}/live."
)
_UNAVAILABLE: dict[int | str, dict[str, Any]] = {503: {"description": "status says why not"}}

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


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
    access.add_to_openapi(app)
    _add_pages(app)
    runs.add_to(app, service)
    dashboard.add_to(app, service)
    websockets.add_to(app, service)

    @app.get(HEALTH_PATH, responses=_UNAVAILABLE)
    async def health(response: Response) -> Health:
        """Answers 200 when the server is ready for work. It needs no token."""
        return _health(response, await service.why_not_ready())

    @app.get(ALIVE_PATH, responses=_UNAVAILABLE)
    async def alive(response: Response) -> Health:
        """Answers 200 unless a restart would help. It needs no token."""
        return _health(response, None if service.alive else "broken")

    @app.get("/metrics", response_class=Response)
    async def read_metrics() -> Response:
        """This server's metrics, for Prometheus."""
        return Response(metrics.exposition(), media_type=metrics.MEDIA_TYPE)

    @app.get("/api/access")
    async def read_rights(request: Request) -> Rights:
        """Whether the caller may record, stop, rename and delete runs."""
        return Rights(write=may_write(request))

    return app


def _health(response: Response, why_not_ready: str | None) -> Health:
    response.status_code = 503 if why_not_ready else 200
    return Health(status=why_not_ready or "ok")


def _add_pages(app: FastAPI) -> None:
    # Windows takes these from its registry, which may say text/plain. A browser would refuse that.
    for suffix, media_type in _MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app.mount("/assets", StaticFiles(directory=STATIC / "assets", check_dir=False))
    for path in ("/", "/docs", "/runs/{run_id}"):
        app.add_api_route(path, _page, methods=["GET", "HEAD"], include_in_schema=False)


def _page(request: Request) -> Response:
    try:
        html = (STATIC / "index.html").read_text(encoding="utf-8")
    except FileNotFoundError:
        advice = "The dashboard is not built. Run `pip install -e .` in the checkout."
        return PlainTextResponse(advice, 503)
    base = f'<head><base href="{login.to_root(request.scope["path"])}">'
    head = base + '<meta name="signed-in" content="true">' * is_signed_in(request)
    return HTMLResponse(html.replace("<head>", head, 1), headers={"Cache-Control": "no-cache"})
