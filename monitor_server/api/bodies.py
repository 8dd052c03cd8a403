"""Refuses a request's body that is too large, before any route holds it in memory."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monitor_core.protocol import limits

_LINGER_SECONDS = 10.0


class BoundedBodies:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > limits.REQUEST_BYTES:
            return await _refuse(receive, send, more=True)
        body, more = bytearray(), True
        while more:  # a chunked body does not say how long it is
            if (message := await receive())["type"] != "http.request":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > limits.REQUEST_BYTES:
                return await _refuse(receive, send, more)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


async def _refuse(receive: Receive, send: Send, more: bool) -> None:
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
