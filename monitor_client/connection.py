"""Reaches a server, by HTTP or by the websocket for rows. Its errors say what to do.

Any user of this machine can listen on a port, so nothing goes to one until it is known whose it is.
"""

import json
import os
import secrets
import socket
import ssl
import weakref
from contextlib import closing, nullcontext, suppress
from functools import lru_cache
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from monitor_client import job_server
from monitor_core import interrupts, peers, settings
from monitor_core.protocol import limits
from monitor_core.protocol.messages import INGEST_PATH
from monitor_core.settings import Server

CONNECT_SECONDS = 3.0
_CLOSE_SECONDS = 0.5
_PROOF_BYTES = 1_024
_START = "Start it with `jax-monitor serve`, or set JAX_MONITOR_URL"
_ANSWER_SECONDS = 60.0
_CONNECTED = ("connection.connect_tcp.complete", "connection.connect_unix_socket.complete")
_KEEP_ALIVE_SECONDS = 2.0  # a server closes an idle connection after five


class StrangerError(ConnectionError):
    """Another user of this machine holds the server's port."""


def credentials(server: Server, connected: socket.socket) -> dict[str, str]:
    """The headers for a request on this connection. Raises if nothing may be sent on it."""
    if server.store:
        return {"Authorization": f"Bearer {job_server.of(server.store).token}"}
    token = server.token
    far = None if server.secure else connected.getpeername()  # TLS has taken over the socket
    if far and peers.is_local(connected.getsockname(), far):
        if peers.is_own_server(far):
            token = token or _token_left_for(server)
        elif not (token and _proves(connected, token)):
            # A server that is shutting down has no listener, and so no user.
            socket.create_connection(far[:2], CONNECT_SECONDS).close()
            raise StrangerError
    return {"Authorization": f"Bearer {token}"} if token else {}


def _token_left_for(server: Server) -> str | None:
    with interrupts.suppress(OSError, ValueError):
        return settings.check_token(settings.token_file(server.port).read_text())
    return None


def _proves(connected: socket.socket, token: str) -> bool:
    """Whether the server has the token already, as when its user has shared it.

    The proof must come on the very socket that is then used, which httpx cannot be handed.
    """
    challenge = secrets.token_hex(16)
    request = f"GET /{peers.PROOF_PATH}?challenge={challenge} HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with interrupts.suppress(HTTPException, TimeoutError), HTTPResponse(connected) as answer:
        connected.sendall(request.encode())
        answer.begin()
        expected = peers.proof(token, challenge, connected.getpeername())
        return expected.encode() in answer.read(_PROOF_BYTES)
    return False


async def open_ingest(server: Server) -> ClientConnection:
    # Connected here, blocking: asyncio resolves names in a thread pool, and those refuse work
    # once the interpreter is exiting.
    if server.store:
        raw = socket.socket(socket.AF_UNIX)
    else:
        raw = socket.create_connection((server.host, server.port), CONNECT_SECONDS)
    try:
        if server.store:
            raw.settimeout(CONNECT_SECONDS)
            raw.connect(job_server.of(server.store).address)
        return await connect(
            f"ws{_origin(server).removeprefix('http')}/{INGEST_PATH}",
            sock=raw,
            additional_headers=credentials(server, raw),
            compression=None,  # it saves 5% on floats, at 11 MB/s
            ping_interval=None,  # a ping would wait behind the frames; receipts do its job
            open_timeout=limits.JOB_SERVER_SECONDS if server.store else CONNECT_SECONDS,
            close_timeout=_CLOSE_SECONDS,
        )
    except BaseException:
        raw.close()
        raise


def _origin(server: Server) -> str:
    return "http://localhost" if server.store else server.url


def explain(server: Server, error: Exception) -> str:
    """The cause and its fix, as a sentence without the full stop."""
    if server.store:
        cause = job_server.of(server.store).failure or "it was killed, or its file system hangs"
        return f"the process that writes to {server.store} does not answer: {cause}"
    if isinstance(error, StrangerError):
        unproven = " and did not show that it has your token" * bool(server.token)
        return (
            f"another user holds the port of {server.url}{unproven}, so nothing goes there. Start "
            "your own server with `jax-monitor serve --port 0`, and set JAX_MONITOR_URL as it "
            "says. To use theirs, set JAX_MONITOR_TOKEN to its token"
        )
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


class NoServerError(ConnectionError):
    """No server could be reached at the address."""


def run_path(run_id: str) -> str:
    return f"api/runs/{quote(run_id, safe='')}"


def request(
    server: Server,
    method: str,
    path: str,
    timeout: float = _ANSWER_SECONDS,
    sent: str | None = None,
    keep_alive: bool = False,
) -> bytes:
    """The answer's body. Raises FileNotFoundError for what the server lacks, or another OSError.

    ``sent`` is a request's body, as JSON. Requests with ``keep_alive`` share their connections.
    """
    import httpx  # slow to load, and recording needs only the websocket

    try:
        uds = os.fsdecode(job_server.of(server.store).address) if server.store else None
        link = _shared(server, uds, os.getpid()) if keep_alive else _Link(server, uds)
        with nullcontext() if keep_alive else closing(link):
            status, body = link.send(method, path, timeout, sent)
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        # An alarm's TimeoutError is an OSError, which httpx takes for the socket's.
        if interrupts.raised(cause := _unwrapped(error)):
            raise cause from None
        raise NoServerError(f"{explain(server, cause)}.") from None
    if status < HTTPStatus.MULTIPLE_CHOICES:
        return body
    detail = None
    with suppress(ValueError, KeyError, TypeError):
        detail = json.loads(body)["detail"]
    if isinstance(detail, str) and detail != HTTPStatus.NOT_FOUND.phrase:
        raise (FileNotFoundError if status == HTTPStatus.NOT_FOUND else OSError)(detail)
    raise OSError(f"{explain_status(server, status, body)}.")


class _Link:
    """Uses a bare transport: a ``Client`` would log each request, and look for proxies."""

    def __init__(self, server: Server, uds: str | None) -> None:
        """``uds`` is the socket of a job's own server."""
        import httpx

        self._server = server
        self._credentials: dict[str, str] = {}
        # The system's certificates, as for the websocket. Loading them is slow, so only for TLS.
        self._transport = httpx.HTTPTransport(
            verify=server.secure and ssl.create_default_context(),
            uds=uds,
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
        )
        self.close = weakref.finalize(self, self._transport.close)

    def send(self, method: str, path: str, timeout: float, sent: str | None) -> tuple[int, bytes]:
        import httpx

        server = self._server
        sockets: list[socket.socket] = []

        def authorize(event: str, info: dict[str, Any]) -> None:
            """Who holds the port can be told only once connected. A refusal ends the connection."""
            if event in _CONNECTED:
                sockets.append(info["return_value"].get_extra_info("socket"))
            elif event == "http11.send_request_headers.started":
                if sockets:
                    self._credentials = credentials(server, sockets.pop())
                info["request"].headers += httpx.Headers(self._credentials).raw

        extensions = {
            "target": f"{server.prefix}/{path}".encode(),  # as it is, even if a run's id is ".."
            "timeout": httpx.Timeout(timeout, connect=CONNECT_SECONDS).as_dict(),
            "trace": authorize,
        }
        headers = {"Content-Type": "application/json"} if sent else {}
        asked = httpx.Request(
            method, _origin(server), content=sent, headers=headers, extensions=extensions
        )
        response = self._transport.handle_request(asked)
        return response.status_code, response.read()


@lru_cache(maxsize=4)
def _shared(server: Server, uds: str | None, pid: int) -> _Link:
    """By ``pid``, since a forked child must not use its parent's connections."""
    return _Link(server, uds)


def _unwrapped(error: Exception) -> Exception:
    """The socket's own error. httpx chains httpcore's, which has it as its argument."""
    for inner in getattr(error.__cause__, "args", ()):
        if isinstance(inner, Exception) and not isinstance(error, OSError):
            return inner
    return error


def lacks_run(server: Server, run_id: str) -> bool:
    """True only if the server answers, and says that it has no such run."""
    try:
        request(server, "GET", run_path(run_id), CONNECT_SECONDS)
    except OSError as error:
        if interrupts.raised(error):
            raise
        return isinstance(error, FileNotFoundError) and run_id in str(error)
    return False
