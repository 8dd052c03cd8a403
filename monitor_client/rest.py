"""This module asks a server over HTTP, and its errors say what to do."""

import json
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote

from monitor_client import connection
from monitor_core import interrupts
from monitor_core.settings import Server

_ANSWER_SECONDS = 60.0


class NoServerError(ConnectionError):
    pass


def run_path(run_id: str) -> str:
    return f"api/runs/{quote(run_id, safe='')}"


def request(
    server: Server,
    method: str,
    path: str,
    timeout: float = _ANSWER_SECONDS,
    sent: str | None = None,
) -> bytes:
    """The answer's body. Raises FileNotFoundError for what the server lacks, or another OSError.

    ``sent`` is a request's body, as JSON.
    """
    headers = {"Content-Type": "application/json"} if sent else {}
    kind = HTTPSConnection if server.secure else HTTPConnection
    http = kind(server.host, server.port, timeout=connection.CONNECT_SECONDS)
    try:
        http.connect()
        headers |= connection.credentials(server, http.sock)
        http.sock.settimeout(timeout)
        http.request(method, f"{server.prefix}/{path}", sent.encode() if sent else None, headers)
        response = http.getresponse()
        status, body = response.status, response.read()
    except (OSError, HTTPException) as error:
        if interrupts.raised(error):  # an alarm's TimeoutError is an OSError
            raise
        raise NoServerError(f"{connection.explain(server, error)}.") from None
    finally:
        http.close()
    if status < HTTPStatus.MULTIPLE_CHOICES:
        return body
    detail = None
    with suppress(ValueError, KeyError, TypeError):
        detail = json.loads(body)["detail"]
    if isinstance(detail, str) and detail != HTTPStatus.NOT_FOUND.phrase:
        raise (FileNotFoundError if status == HTTPStatus.NOT_FOUND else OSError)(detail)
    raise OSError(f"{connection.explain_status(server, status, body)}.")


def lacks_run(server: Server, run_id: str) -> bool:
    """True only if the server answers, and says that it has no such run."""
    try:
        request(server, "GET", run_path(run_id), connection.CONNECT_SECONDS)
    except OSError as error:
        if interrupts.raised(error):
            raise
        return isinstance(error, FileNotFoundError) and run_id in str(error)
    return False
