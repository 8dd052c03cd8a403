"""This module opens a writer's websocket, and explains why a server could not be reached."""

import socket
from http import HTTPStatus

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from monitor_client.protocol.messages import INGEST_PATH
from monitor_client.settings import Server

CONNECT_SECONDS = 3.0
_CLOSE_SECONDS = 0.5
_START = "Start it with `jax-monitor serve`, or set JAX_MONITOR_URL"


async def open_ingest(server: Server) -> ClientConnection:
    # Connected here, blocking: asyncio resolves names in a thread pool, and those refuse work
    # once the interpreter is exiting.
    raw = socket.create_connection((server.host, server.port), CONNECT_SECONDS)
    try:
        return await connect(
            f"ws{server.url.removeprefix('http')}/{INGEST_PATH}",
            sock=raw,
            additional_headers=server.headers,
            compression=None,  # it saves 5% on floats, at 11 MB/s
            ping_interval=None,  # a ping would wait behind the frames; receipts do its job
            open_timeout=CONNECT_SECONDS,
            close_timeout=_CLOSE_SECONDS,
        )
    except BaseException:
        raw.close()
        raise


def explain(server: Server, error: Exception) -> str:
    """The cause and its fix, as a sentence without the full stop."""
    if not isinstance(error, InvalidStatus):
        cause = getattr(error, "strerror", None) or type(error).__name__
        return f"no server answers at {server.url} ({cause}). {_START}"
    return explain_status(server, error.response.status_code, bytes(error.response.body))


def explain_status(server: Server, status: int, body: bytes) -> str:
    if status == HTTPStatus.UNAUTHORIZED:
        fault = "did not accept the token" if server.token else "needs a token"
        return f"the server at {server.url} {fault}. Set JAX_MONITOR_TOKEN to the one it printed"
    if status == HTTPStatus.FORBIDDEN and body:
        return f"the server at {server.url} refused: {body[:300].decode(errors='replace')}"
    if HTTPStatus.BAD_GATEWAY <= status <= HTTPStatus.GATEWAY_TIMEOUT:
        return f"no server is ready behind {server.url} (HTTP {status}). Check the servers' logs"
    return f"{server.url} answered HTTP {status}, not as a jax-monitor server would. {_START}"
