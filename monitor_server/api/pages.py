"""These routes serve the dashboard's page and its files."""

import mimetypes
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles

from monitor_server.api import login
from monitor_server.api.guard import is_signed_in

_STATIC = Path(__file__).parent.parent / "static"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def add_to(app: FastAPI) -> None:
    # Windows takes these from its registry, which may say text/plain. A browser would refuse that.
    for suffix, media_type in _MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app.mount("/assets", StaticFiles(directory=_STATIC / "assets", check_dir=False))
    for path in ("/", "/docs", "/runs/{run_id}"):
        app.add_api_route(path, _page, methods=["GET", "HEAD"], include_in_schema=False)


def _page(request: Request) -> Response:
    try:
        html = (_STATIC / "index.html").read_text(encoding="utf-8")
    except FileNotFoundError:
        advice = "The dashboard is not built. Run `pip install -e .` in the checkout."
        return PlainTextResponse(advice, 503)
    base = f'<head><base href="{login.to_root(request.scope["path"])}">'
    head = base + '<meta name="signed-in" content="true">' * is_signed_in(request)
    return HTMLResponse(html.replace("<head>", head, 1), headers={"Cache-Control": "no-cache"})
