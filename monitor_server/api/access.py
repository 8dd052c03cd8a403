"""Checks a request's Host, Origin, sender and size before it reaches any route.

A server with a token lets in those who have it. One without lets in only its own user.
"""

import asyncio
import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, quote, urlsplit

from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monitor_core import peers, settings
from monitor_core.protocol import limits
from monitor_core.store.root import Store
from monitor_server.api import login
from monitor_server.api.login import Session, Sessions
from monitor_server.concurrency import until_one_ends

HEALTH_PATH = "/api/health"
ALIVE_PATH = "/api/alive"
_SIGN_OUT_PATH = "/sign-out"
"""At the root, as the cookie was set there, and its path follows from that."""
_LIVE_FEED = re.compile(r"/api/runs/[^/]+/live")
_READ_ONLY = "This token may only read. To record or to change runs, use the server's main token"
_NOT_YOURS = (
    "This server answers only the user who started it. Start your own with another --port, or "
    "ask that user to give it a token, in JAX_MONITOR_TOKEN"
)
_POLICY_VIOLATION = 1008
_FORM_BYTES = 4096
_CONTENT_POLICY = (
    f"default-src 'self'; style-src 'self' {login.STYLE_HASH}; img-src 'self' data:; "
    f"script-src 'self' {login.SCRIPT_HASH}; "
    "object-src 'none'; base-uri 'self'; form-action 'self'"
)
# A notebook on the user's own machine may show the page in a frame. A foreign page may not.
_NOTEBOOKS = "'self' localhost:* 127.0.0.1:* vscode-webview: vscode-file:"
_SAFETY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}

_LINGER_SECONDS = 10.0

_SECURITY_SCHEME = "token"
_UNAUTHORIZED = {"401": {"description": "The server has a token, and the request lacks it."}}
_FORBIDDEN = {"403": {"description": "The token may only read."}}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def hostname(authority: str) -> str:
    try:
        return urlsplit(authority if "//" in authority else f"//{authority}").hostname or ""
    except ValueError:
        return ""


@dataclass(frozen=True)
class Policy:
    token: str | None = None
    hosts: frozenset[str] = frozenset()
    """Names by which a proxy's users reach the server."""
    read_token: str | None = None

    def refusal(self, headers: Headers) -> str | None:
        """Why this request may come from a foreign page."""
        host = headers.get("host", "").lower()
        # A foreign page can point its own name at 127.0.0.1, but that never gets it the token.
        name = hostname(host)
        if not (is_loopback(name) or name in self.hosts or (self.token and not self.hosts)):
            return (
                f"This server does not answer to the name {name!r}. Open it as localhost, "
                "or start it with --allow-host for that name"
            )
        if (origin := headers.get("origin")) is None:
            return None
        forwarded = headers.get("x-forwarded-host", "").split(",")[0].strip().lower()
        authority = origin.lower().partition("://")[2]
        if authority and authority in (host, forwarded):
            return None
        if hostname(authority) in self.hosts:
            return None
        return (
            "Pages from other addresses may not use this server. If a proxy is in front of it, "
            "start it with --allow-host for the proxy's name"
        )


def may_write(request: Request) -> bool:
    return bool(request.scope["may_write"])


def is_signed_in(request: Request) -> bool:
    """Whether it came with a token, or with the cookie that stands for one."""
    return bool(request.scope.get("signed_in"))


class Access:
    def __init__(self, app: ASGIApp, policy: Policy, store: Store) -> None:
        self._app = app
        self._policy = policy
        hosts = "".join(f" {h}:*" for h in sorted(policy.hosts) if re.fullmatch(r"[a-z0-9.-]+", h))
        content_policy = f"{_CONTENT_POLICY}; frame-ancestors {_NOTEBOOKS}{hosts}"
        self._headers = {"Content-Security-Policy": content_policy, **_SAFETY_HEADERS}
        self._tokens = [token for token in (policy.token, policy.read_token) if token]
        # A cookie is not its token, and its name differs between servers on one host.
        self._cookie_name = f"jax-monitor-{login.digest(policy.token or '', 'name')[:8]}"
        self._frame_cookie_name = f"{self._cookie_name}-framed"
        self._sessions = Sessions(store, self._tokens)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        response = None if scope["type"] == "lifespan" else await self._intercept(scope, receive)
        if response or scope["type"] != "websocket" or "session" not in scope:
            await (response or self._app)(scope, receive, send_safely)
            return

        async def serve() -> None:
            await self._app(scope, receive, send_safely)

        await until_one_ends(serve(), self._sessions.wait_for_end(scope["session"]))
        with suppress(RuntimeError, OSError):  # it may be closed already
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})

    async def _intercept(self, scope: Scope, receive: Receive) -> Response | None:
        connection, path = HTTPConnection(scope), scope["path"]
        if path in (HEALTH_PATH, ALIVE_PATH):
            return None
        if path == f"/{peers.PROOF_PATH}":
            return self._prove(connection)
        if refusal := self._policy.refusal(connection.headers):
            return PlainTextResponse(refusal, 403)
        scope["may_write"] = True
        if not self._tokens:
            is_own = scope["client"] and peers.is_own_client(scope["server"], scope["client"])
            return None if is_own else PlainTextResponse(_NOT_YOURS, 403)
        page = scope["type"] == "http" and not path.startswith("/api/")
        if page and (scope["method"], path) == ("POST", _SIGN_OUT_PATH):
            return await self._sign_out(connection)
        if page and (scope["method"] == "POST" or "token" in connection.query_params):
            return await self._log_in(Request(scope, receive))
        if token := await self._token_of(connection):
            scope["signed_in"] = True
            scope["may_write"] = token == self._policy.token
            allowed = scope["may_write"] or _only_reads(scope)
            return None if allowed else PlainTextResponse(_READ_ONLY, 403)
        challenge = {"WWW-Authenticate": "Bearer"}
        if page:
            return HTMLResponse(login.page(path, wrong=False), 401, challenge)
        return PlainTextResponse("Send the token as Authorization: Bearer.", 401, challenge)

    def _prove(self, connection: HTTPConnection) -> Response:
        """Another user of this machine asks this before trusting the server with its token."""
        near, far = connection.scope["server"], connection.scope["client"]
        challenge = connection.query_params.get("challenge", "")
        tokens = self._tokens if far and peers.is_local(near, far) else []
        return PlainTextResponse(" ".join(peers.proof(each, challenge, near) for each in tokens))

    async def _token_of(self, connection: HTTPConnection) -> str | None:
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (token := self._match(bearer)):
            return token
        for session in await self._sessions_of(connection):
            connection.scope["session"] = session
            return session.token
        return None

    async def _sessions_of(self, connection: HTTPConnection) -> list[Session]:
        names = [self._cookie_name, *([self._frame_cookie_name] * _is_frame_s_own(connection))]
        found = [await self._sessions.find(connection.cookies.get(name, "")) for name in names]
        return [session for session in found if session]

    async def _log_in(self, request: Request) -> Response:
        path, fields = request.scope["path"], dict(request.query_params)
        if request.method == "POST":
            body = b""
            async for chunk in request.stream():
                if len(body := body + chunk) > _FORM_BYTES:
                    break
            fields = {k: v[0] for k, v in parse_qs(body.decode(errors="replace")).items()}
        else:
            fields["token"] = settings.token_in(request.url.query) or ""
        target = str(fields.get("next", path))
        if not (token := self._match(fields.get("token", ""))):
            return HTMLResponse(login.page(path, wrong=True, target=target), 401)
        if root := login.to_root(path).removeprefix("./"):
            # Set from the root with no Path, the cookie covers our sub-path and nothing above it.
            query = f"token={quote(fields['token'], safe='')}&next={quote(target, safe='')}"
            return RedirectResponse(f"{root}?{query}", 303)
        response = RedirectResponse(f"./{quote(target.lstrip('/'))}", 303)
        # The browser's other tabs have sockets in its earlier session, and Sign out must end those.
        session = Session.begin(token)
        for earlier in await self._sessions_of(request):
            if earlier.token == token:
                session = earlier
            else:
                await self._sessions.end(earlier)
        return self._with_cookie(response, request, session.cookie, login.SESSION_SECONDS)

    async def _sign_out(self, request: HTTPConnection) -> Response:
        for session in await self._sessions_of(request):
            await self._sessions.end(session)
        return self._with_cookie(RedirectResponse("./", 303), request, "", 0)

    def _with_cookie(
        self, response: Response, request: HTTPConnection, value: str, seconds: int
    ) -> Response:
        secure = request.headers.get("x-forwarded-proto", request.url.scheme) == "https"
        response.set_cookie(
            self._cookie_name, value, seconds, path=None, httponly=True, secure=secure
        )
        if request.headers.get("sec-fetch-dest") == "iframe":
            # To a notebook on localhost, 127.0.0.1 is another site, so the browser drops the cookie
            # above. It keeps this one for that site's frames alone. Loopback counts as secure.
            response.headers.append(
                "Set-Cookie",  # Starlette writes Partitioned only from Python 3.14
                f"{self._frame_cookie_name}={value}; Max-Age={seconds}; "
                "HttpOnly; Secure; SameSite=None; Partitioned",
            )
        return response

    def _match(self, text: str) -> str | None:
        return next((token for token in self._tokens if login.same(text.strip(), token)), None)


def _is_frame_s_own(connection: HTTPConnection) -> bool:
    """Whether a request is for our page in a frame, or from it.

    A frame's cookie also comes with the requests of the notebook and of its other frames. This
    does for it what SameSite does for the other cookie.
    """
    scope, headers = connection.scope, connection.headers
    if scope["type"] == "websocket":
        return "origin" in headers  # which the policy has found to be ours
    framed = headers.get("sec-fetch-dest") == "iframe" and not scope["path"].startswith("/api/")
    return headers.get("sec-fetch-site") == "same-origin" or (framed and _only_reads(scope))


def _only_reads(scope: Scope) -> bool:
    if scope["type"] == "websocket":
        return bool(_LIVE_FEED.fullmatch(scope["path"]))
    return scope["method"] in ("GET", "HEAD")


class BoundedBodies:
    """Refuses a request's body that is too large, before any route holds it in memory."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > limits.REQUEST_BYTES:
            return await _refuse_body(receive, send, more=True)
        body, more = bytearray(), True
        while more:  # a chunked body does not say how long it is
            if (message := await receive())["type"] != "http.request":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > limits.REQUEST_BYTES:
                return await _refuse_body(receive, send, more)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def _refuse_body(receive: Receive, send: Send, more: bool) -> None:
    detail = (
        f"The request's body is over the limit of {limits.REQUEST_BYTES:,} bytes. "
        "Keep settings in config, and record data with snapshot()."
    )
    answer = JSONResponse({"detail": detail}, 413)
    await send({"type": "http.response.start", "status": 413, "headers": answer.raw_headers})
    await send({"type": "http.response.body", "body": answer.body, "more_body": True})
    # Many clients read only once they have sent all, and would see nothing but a broken pipe.
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while more:
                more = (await receive()).get("more_body", False)
    await send({"type": "http.response.body"})


def add_to_openapi(app: FastAPI) -> None:
    """Adds the token and the refusals to the API's description, since no route knows of them."""
    generate = app.openapi

    def describe() -> dict[str, Any]:
        api = generate()
        api["components"]["securitySchemes"] = {
            _SECURITY_SCHEME: {"type": "http", "scheme": "bearer"}
        }
        for path in api["paths"].keys() - {HEALTH_PATH, ALIVE_PATH}:
            for method, operation in api["paths"][path].items():
                operation["security"] = [{_SECURITY_SCHEME: []}]
                refusals = _UNAUTHORIZED if method == "get" else _UNAUTHORIZED | _FORBIDDEN
                operation["responses"] = refusals | operation["responses"]
        return api

    app.openapi = describe  # type: ignore[method-assign]
