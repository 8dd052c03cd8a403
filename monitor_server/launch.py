"""Starting uvicorn on a store, with errors that come before anything has started."""

import errno
import logging
import secrets
import socket
from collections.abc import Callable, Iterable
from urllib.parse import quote

import uvicorn

from monitor_client import notices, settings
from monitor_client.protocol import limits
from monitor_client.settings import Server
from monitor_server.api.access import Policy, hostname, is_loopback
from monitor_server.api.app import create_app
from monitor_server.store.root import Store

_SHUTDOWN_SECONDS = 3
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class LaunchError(Exception):
    """The message says what to do."""


def serve(
    location: str,
    host: str,
    port: int,
    token: str | None,
    read_token: str | None,
    allowed_hosts: Iterable[str],
    on_listening: Callable[[Server], None] = lambda _: None,
) -> None:
    """Serves until SIGINT or SIGTERM."""
    with _listen(host, port) as listener:
        store = Store(location)
        bound, port = listener.getsockname()[:2]
        generated = not token and bool(read_token or not is_loopback(bound))
        token = secrets.token_urlsafe(24) if generated else token
        server = Server(_EVERY_ADDRESS.get(bound, host), port, token=token)
        notices.say(f"storing runs in {store.root}")
        if generated:
            notices.say(f"dashboard at {server.url}/?token={quote(token or '')}")
            notices.say(f"recording needs the token, so set JAX_MONITOR_TOKEN={token}")
        else:
            notices.say(f"dashboard at {server.url}")
        if port != settings.DEFAULT_PORT:
            notices.say(f"to record to it, set JAX_MONITOR_URL={server.url}")

        logging.basicConfig(format="%(asctime)s jax-monitor: %(message)s")
        config = uvicorn.Config(
            create_app(store, Policy(token, frozenset(map(hostname, allowed_hosts)), read_token)),
            log_config=None,
            access_log=False,  # it would show tokens in addresses
            server_header=False,
            ws_max_size=limits.MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=None,  # both websockets have beats of their own
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        on_listening(server)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            store.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0])  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LaunchError(
                f"port {port} is already in use, perhaps by another jax-monitor server. "
                "Use that one, stop it, or choose another port with --port."
            ) from None
        raise LaunchError(
            f"cannot listen on {host} port {port} ({error}). Check --host and --port."
        ) from None
    # asyncio sets this only on sockets that it has made. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
