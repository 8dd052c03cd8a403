"""Adds the guard's token and refusals to the API's description, since no route knows of them."""

from typing import Any

from fastapi import FastAPI

from monitor_server.api.guard import ALIVE_PATH, HEALTH_PATH

_SCHEME = "token"
_UNKNOWN = {"401": {"description": "The server has a token, and the request lacks it."}}
_READ_ONLY = {"403": {"description": "The token may only read."}}


def add_to(app: FastAPI) -> None:
    generate = app.openapi

    def describe() -> dict[str, Any]:
        api = generate()
        api["components"]["securitySchemes"] = {_SCHEME: {"type": "http", "scheme": "bearer"}}
        for path in api["paths"].keys() - {HEALTH_PATH, ALIVE_PATH}:
            for method, operation in api["paths"][path].items():
                operation["security"] = [{_SCHEME: []}]
                refusals = _UNKNOWN if method == "get" else _UNKNOWN | _READ_ONLY
                operation["responses"] = refusals | operation["responses"]
        return api

    app.openapi = describe  # type: ignore[method-assign]
