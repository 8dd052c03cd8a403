"""A recipient is one address of ``--notify``. That is a secret, so no message here shows it."""

import logging
import re
import ssl
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

from pydantic import BaseModel, Field

from monitor_core import extras

SEND_SECONDS = 30.0

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
"""The client errors after which the same request may succeed."""
_TAKES_TEXT = re.compile(r"https://(hooks\.slack(-gov)?\.com/|[^?]*/slack/?(\?|$))", re.IGNORECASE)
"""Slack's webhooks, and the imitations of them, show our own ``text``."""
_DISCORD = re.compile(r"^https?://(\w+\.)?discord(app)?\.com/api(/v\d+)?/webhooks/", re.IGNORECASE)
_OWN_FORMAT = re.compile(
    r"https?://(discord\.com/api/webhooks/"
    r"|chat\.googleapis\.com/"
    r"|[\w.-]+\.(logic\.azure|powerplatform|appsplatform)\.[\w.:]+/(.*/)?workflows/)",
    re.IGNORECASE,
)
"""Discord, Google Chat and Teams refuse or drop our JSON. Apprise knows many more."""


class Notice(BaseModel):
    """The body of a webhook's POST."""

    text: str = Field(description="Its last line is the run's link, since a chat shows only this.")
    kind: str = Field(description="That of the finding, or the run's status.")
    run: str
    url: str
    id: str = Field(description="The same if it is sent again, after an answer was lost.")


class UndeliveredError(Exception):
    def __init__(self, cause: str, status: int | None = None, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.final = status is not None and status // 100 == 4 and status not in _PASSING
        """Whether the same notice would only be refused again."""
        self.wait = wait
        """For how many seconds the recipient wants to be left alone."""


@dataclass(frozen=True)
class Recipient:
    name: str
    """Such as ``https address 1``. What waits for it goes on to a corrected address."""
    send: Callable[[Notice], None] = field(repr=False)
    """Blocks, and raises UndeliveredError."""


def parse(urls: Sequence[str]) -> list[Recipient]:
    """Raises ValueError, which says what to do."""
    recipients, counts = [], Counter[str]()
    for url in dict.fromkeys(urls):
        scheme, found, _ = url.partition("://")
        if not (found and scheme.isascii() and scheme.isalnum()):
            raise ValueError(
                f"address {urls.index(url) + 1} has no scheme. Write it as https://host/path, or "
                "as one of Apprise's, such as slack://..."
            )
        counts[scheme := scheme.lower()] += 1
        name = f"{scheme} address {counts[scheme]}"
        recipients.append(Recipient(name, _sender(url, scheme, name)))
    return recipients


def _sender(url: str, scheme: str, name: str) -> Callable[[Notice], None]:
    if scheme not in ("http", "https"):
        return _apprise(url, name)
    plain = _webhook(url, name)
    if _TAKES_TEXT.match(url):
        return plain
    url = _DISCORD.sub("https://discord.com/api/webhooks/", url)  # the form that Apprise knows
    try:
        return _apprise(url, name)
    except ValueError:
        if _OWN_FORMAT.match(url):
            raise
        return plain


def _webhook(url: str, name: str) -> Callable[[Notice], None]:
    try:
        parts = urlsplit(url)
        sound = parts.hostname and parts.port != 0 and url.isascii() and url.isprintable()
    except ValueError:
        sound = False
    if not sound or " " in url:
        raise ValueError(
            f"{name} is malformed. Write it as https://host[:port]/path, with blanks and other "
            "characters percent-encoded."
        )
    import httpx  # slow to load, and most servers have no webhook

    logging.getLogger("httpx").setLevel(logging.WARNING)  # it would show the address
    headers = {"Content-Type": "application/json", "User-Agent": "jax-monitor"}
    client = httpx.Client(
        headers=headers,
        timeout=SEND_SECONDS,
        follow_redirects=False,  # one would turn the POST into a GET, and pass for a delivery
        verify=ssl.create_default_context(),  # the system's certificates
        proxy=_proxy_for(parts),
        trust_env=False,
    )

    def send(notice: Notice) -> None:
        try:
            with client.stream("POST", url, content=notice.model_dump_json()) as answer:
                status, wait = answer.status_code, _seconds(answer.headers.get("Retry-After", ""))
        except httpx.HTTPError as error:
            raise UndeliveredError(type(error).__name__) from None
        if not answer.is_success:
            raise UndeliveredError(f"it answered HTTP {status}", status, wait)

    return send


def _proxy_for(url: SplitResult) -> str | None:
    """httpx's own reading of the environment fails on an ALL_PROXY for SOCKS, even if unused."""
    host = url.netloc.rpartition("@")[2]
    if url.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(host):
        return None  # a proxy has its own loopback
    proxy = getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _seconds(retry_after: str) -> float:
    """That header has seconds, or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0


class _AppriseLog(logging.Handler):
    """Shows nothing, as it may hold the address. Only there does Apprise give an HTTP status."""

    def __init__(self) -> None:
        super().__init__()
        self.statuses = ContextVar[list[int]]("statuses")
        """Of the send under way. Apprise takes the context along to its own threads."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(TypeError, ValueError):
            found = re.findall(r"\berror=([1-5][0-9][0-9])\b", record.getMessage())
            self.statuses.get([]).extend(map(int, found))


_APPRISE_LOG = _AppriseLog()


def _apprise(url: str, name: str) -> Callable[[Notice], None]:
    try:
        with extras.needed("notify"):
            import apprise
    except ModuleNotFoundError as error:
        raise ValueError(f"{name} is for Apprise. {error}") from None
    logging.getLogger("urllib3").setLevel(logging.CRITICAL + 1)  # it too would show the address
    log = logging.getLogger("apprise")
    log.handlers, log.propagate = [_APPRISE_LOG], False
    log.setLevel(logging.WARNING)
    services = apprise.Apprise()
    if not services.add([url]):
        raise ValueError(
            f"Apprise does not take {name}. Check its form at https://github.com/caronc/apprise, "
            "upgrade Apprise, or try it with: apprise -vv -b test URL"
        )

    def send(notice: Notice) -> None:
        _APPRISE_LOG.statuses.set([])
        title = f"jax-monitor: {notice.kind}"
        mood = (
            apprise.NotifyType.SUCCESS if notice.kind == "finished" else apprise.NotifyType.WARNING
        )
        if not services.notify(notice.text, title, mood, body_format=apprise.NotifyFormat.TEXT):
            status = next(reversed(_APPRISE_LOG.statuses.get()), None)
            cause = f"it answered HTTP {status}" if status else "Apprise failed"
            raise UndeliveredError(f"{cause}. To see why, run: apprise -vv -b test URL", status)

    return send
