import asyncio
import mimetypes

import httpx
from fastapi import FastAPI

from monitor_server.api import app as module


def test_scripts_are_served_as_such_whatever_the_system_calls_them(monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    assert mimetypes.guess_type("a.js")[0] == "text/plain"
    script = next((module.STATIC / "assets").glob("*.js"))
    module._add_pages(app := FastAPI())
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    response = asyncio.run(client.get(f"/assets/{script.name}"))

    assert response.headers["content-type"].startswith("text/javascript")
