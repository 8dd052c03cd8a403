"""Who may talk to the server: the checks of Host, Origin and token, before any route."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monitor_server.api import login

HEALTH_PATH = "/api/health"
_COOKIE_SECONDS = 30 * 24 * 3600
_FORM_BYTES = 4096
_CONTENT_POLICY = (
    f"default-src 'self'; style-src 'self' {login.STYLE_HASH}; img-src 'self' data:; "
    "object-src 'none'; base-uri 'self'; form-action 'self'"
)
# A notebook on the user's own machine may show the page in a frame. A foreign page may not.
_NOTEBOOKS = "'self' localhost:* 127.0.0.1:* vscode-webview: vscode-file:"
_SAFETY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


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

    def objection(self, headers: Headers) -> str | None:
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


class Access:
    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy
        hosts = "".join(f" {h}:*" for h in sorted(policy.hosts) if re.fullmatch(r"[a-z0-9.-]+", h))
        content_policy = f"{_CONTENT_POLICY}; frame-ancestors {_NOTEBOOKS}{hosts}"
        self._headers = {"Content-Security-Policy": content_policy, **_SAFETY_HEADERS}
        self._token = (policy.token or "").encode()
        # The cookie is not the token, and its name differs between servers on one host.
        self._cookie = self._digest("cookie")
        self._cookie_name = f"jax-monitor-{self._digest('name')[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        response = None if scope["type"] == "lifespan" else await self._intercept(scope, receive)
        await (response or self._app)(scope, receive, send_safely)

    async def _intercept(self, scope: Scope, receive: Receive) -> Response | None:
        connection, path = HTTPConnection(scope), scope["path"]
        if path == HEALTH_PATH:
            return None
        if objection := self._policy.objection(connection.headers):
            return PlainTextResponse(objection, 403)
        if not self._token:
            return None
        page = scope["type"] == "http" and not path.startswith("/api/")
        if page and (scope["method"] == "POST" or "token" in connection.query_params):
            return await self._log_in(Request(scope, receive))
        if self._knows(connection):
            return None
        challenge = {"WWW-Authenticate": "Bearer"}
        if page:
            return HTMLResponse(login.page(path, wrong=False), 401, challenge)
        return PlainTextResponse("Send the token as Authorization: Bearer.", 401, challenge)

    def _knows(self, connection: HTTPConnection) -> bool:
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        cookie = connection.cookies.get(self._cookie_name, "")
        bearer = scheme.lower() == "bearer" and self._is_token(token)
        return bearer or hmac.compare_digest(cookie.encode(), self._cookie.encode())

    async def _log_in(self, request: Request) -> Response:
        path, fields = request.scope["path"], dict(request.query_params)
        if request.method == "POST":
            body = b""
            async for chunk in request.stream():
                if len(body := body + chunk) > _FORM_BYTES:
                    break
            fields = {k: v[0] for k, v in parse_qs(body.decode(errors="replace")).items()}
        target = str(fields.get("next", path))
        if not self._is_token(fields.get("token", "")):
            return HTMLResponse(login.page(path, wrong=True, target=target), 401)
        if root := login.to_root(path).removeprefix("./"):
            # Set from the root with no Path, the cookie covers our sub-path and nothing above it.
            query = f"token={quote(fields['token'], safe='')}&next={quote(target, safe='')}"
            return RedirectResponse(f"{root}?{query}", 303)
        response = RedirectResponse(f"./{quote(target.lstrip('/'))}", 303)
        secure = request.headers.get("x-forwarded-proto", request.url.scheme) == "https"
        response.set_cookie(
            self._cookie_name,
            self._cookie,
            _COOKIE_SECONDS,
            path=None,
            httponly=True,
            secure=secure,
        )
        return response

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.strip().encode(), self._token)

    def _digest(self, purpose: str) -> str:
        return hmac.new(self._token, purpose.encode(), hashlib.sha256).hexdigest()
