"""A browser's login: the page that asks for the token, and the session that follows.

A cookie names the session and the token signs it, so a session needs no record and outlives a
restart. Only those that were signed out are listed, in the store, where every server of a cluster
finds them. The page has its style and script inline, since every other file needs the token.
"""

import asyncio
import base64
import hashlib
import hmac
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from typing import NamedTuple

from monitor_core.store.root import Store
from monitor_server.concurrency import Signal

_log = logging.getLogger(__name__)

SESSION_SECONDS = 30 * 24 * 3600
_NOTE = "signed-out"
_FRESH_SECONDS = 1.0

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
form { display: grid; gap: 12px; max-width: 24rem; margin: 20vh auto; padding: 0 16px }
h1, p { margin: 0 } h1 { font-size: 18px } input, button { font: inherit; padding: 6px 10px }
"""
# The view is in the address's fragment, which the browser carries through the redirects.
_SCRIPT = """
document.forms[0].action += location.hash
"""
STYLE_HASH, SCRIPT_HASH = (
    f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    for text in (_STYLE, _SCRIPT)
)


class Session(NamedTuple):
    token: str
    id: str
    """When it expires, and a random part."""

    @classmethod
    def begin(cls, token: str) -> "Session":
        return cls(token, f"{int(time.time()) + SESSION_SECONDS}-{secrets.token_hex(8)}")

    @property
    def cookie(self) -> str:
        return f"{self.id}.{digest(self.token, f'session {self.id}')}"


class Sessions:
    def __init__(self, store: Store, tokens: Sequence[str]) -> None:
        self._store = store
        self._tokens = tokens
        self._ended: set[str] = set()
        self._changed = Signal()
        self._reading: asyncio.Task[None] | None = None
        self._read_at = 0.0

    async def find(self, cookie: str) -> Session | None:
        for token in self._tokens:
            session = Session(token, cookie.partition(".")[0])
            if same(cookie, session.cookie) and await self._lasts(session):
                return session
        return None

    async def end(self, session: Session) -> None:
        def add(note: bytes | None) -> bytes:
            return "\n".join(filter(_is_unexpired, [*_listed(note), session.id])).encode()

        self._ended.add(session.id)
        self._changed.fire()
        try:
            await asyncio.to_thread(self._store.revise_note, None, _NOTE, add)
        except OSError as error:
            _log.warning("a sign-out cannot be stored, so only this server knows of it: %s", error)

    async def wait_for_end(self, session: Session) -> None:
        while await self._lasts(session):
            await self._changed.wait(_FRESH_SECONDS)

    async def _lasts(self, session: Session) -> bool:
        stale = self._store.shared and time.monotonic() > self._read_at + _FRESH_SECONDS
        if self._reading is None or (stale and self._reading.done()):
            self._reading = asyncio.create_task(self._read())
        if not self._reading.done():  # a bucket that is away must not hold up every page
            await asyncio.wait([self._reading], timeout=_FRESH_SECONDS if self._read_at else None)
        return session.id not in self._ended and _is_unexpired(session.id)

    async def _read(self) -> None:
        with suppress(OSError):
            note = await asyncio.to_thread(self._store.read_note, None, _NOTE)
            self._ended.update(_listed(note))
        self._read_at = time.monotonic()


def same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def digest(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), hashlib.sha256).hexdigest()


def _listed(note: bytes | None) -> list[str]:
    return (note or b"").decode(errors="replace").split()


def _is_unexpired(session_id: str) -> bool:
    expires = session_id.partition("-")[0]
    return expires.isdecimal() and int(expires) > time.time()


def to_root(path: str) -> str:
    """The server's root, relative to ``path``, so that it holds under any proxy's sub-path."""
    return "../" * (path.count("/") - 1) or "./"


def page(path: str, wrong: bool, target: str | None = None) -> str:
    verdict = '<p role="alert"><strong>That is not this server\'s token.</strong></p>' * wrong
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>jax-monitor</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><style>{_STYLE}</style>
<form method="post" action="{to_root(path)}">
<h1>jax-monitor</h1>{verdict}
<label for="token">Enter the token that the server printed when it started, or the one that you
gave it.</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
<input name="next" type="hidden" value="{escape(target or path)}">
<button>Open</button>
<small>If this form comes back inside a notebook, your browser keeps no cookie there. Use the link
above the frame.</small>
</form><script type="module">{_SCRIPT}</script></html>"""
