"""``jax-monitor serve``: checks the options, sets up the token and the logs, and starts uvicorn."""

import errno
import hashlib
import json
import logging
import os
import platform
import secrets
import socket
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import uvicorn

from monitor_client import notices
from monitor_core import peers, settings
from monitor_core.protocol import limits
from monitor_core.settings import Server
from monitor_core.store.local import Role
from monitor_core.store.root import Store
from monitor_server.api.access import Policy, hostname, is_loopback
from monitor_server.api.app import create_app
from monitor_server.cluster.bus import AnnouncingBus, BusError
from monitor_server.notices import recipients
from monitor_server.notices.outbox import Outbox
from monitor_server.service import Service

_log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 3
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_LOG_FIELDS = ("event", "run", "writer", "epoch")
"""What a call may give in ``extra``."""


class LaunchError(Exception):
    """The message says what to do."""


@dataclass(frozen=True)
class LaunchOptions:
    store: str
    host: str
    port: int
    token: str | None
    read_token: str | None
    allowed_hosts: Sequence[str]
    valkey: str | None
    json_logs: bool
    notify: Sequence[str]
    public_url: str | None
    role: Role


class _DrainingServer(uvicorn.Server):
    """Drains while the connections are still open, so that writers get their last receipts."""

    def __init__(self, config: uvicorn.Config, service: Service, cleanup: ExitStack) -> None:
        super().__init__(config)
        self._cleanup = cleanup
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._service.drain()
        await super().shutdown(sockets)
        self._cleanup.close()  # uvicorn then raises the signal again, which may end the process


class _JobServer(_DrainingServer):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield


def serve(options: LaunchOptions, on_listening: Callable[[Server], None] = lambda _: None) -> None:
    """Serves until SIGINT or SIGTERM."""
    _configure_logs(options.json_logs)
    say = _log.info if options.json_logs else notices.info
    try:
        notified = recipients.parse(options.notify)
    except ValueError as error:
        raise LaunchError(f"--notify: {error}") from None
    with _listen(options.host, options.port) as listener:
        bound, port = listener.getsockname()[:2]
        makes_token = not options.token and _makes_token(options, bound)
        if options.valkey and "://" not in options.store:
            raise LaunchError(
                "--valkey is for servers that share a bucket, and a folder needs none. "
                "Pass --store s3://bucket/prefix, or leave --valkey out."
            )
        with ExitStack() as stack:
            store = stack.enter_context(closing(Store(options.store, options.role)))
            token = _token_for_store(store.location) if makes_token else options.token
            server = Server(_EVERY_ADDRESS.get(bound, options.host), port, token=token)
            named = Server(socket.gethostname(), port) if bound in _EVERY_ADDRESS else server
            outbox = Outbox(store, notified, options.public_url or named.url) if notified else None
            bus = _join(options.valkey, store) if options.valkey else None
            service = Service(store, bus, outbox)
            say(f"storing runs in {store.location}")
            if notified:
                say(f"notices go to {', '.join(recipient.name for recipient in notified)}")
            if makes_token and token and _is_private(options, bound):
                stack.enter_context(_token_left_for_scripts(port, token))
                say("this system cannot tell who connects, so a browser needs this link's token")
                say(f"dashboard at {server.url}/?token={quote(token)}")
            elif makes_token:
                say(f"dashboard at {server.url}/?token={quote(token or '')}")
                say(f"recording needs the token, so set JAX_MONITOR_TOKEN={token}")
            else:
                say(f"dashboard at {server.url}")
            if port != settings.DEFAULT_PORT:
                say(f"to record to it, set JAX_MONITOR_URL={server.url}")

            hosts = frozenset(map(hostname, options.allowed_hosts))
            config = _config(service, Policy(token, hosts, options.read_token))
            on_listening(server)
            _DrainingServer(config, service, stack).run([listener])


def serve_job(folder: str, listener: socket.socket, token: str, wait: Callable[[], object]) -> None:
    """Serves one process until ``wait`` returns. Signals mean nothing to it."""
    _configure_logs(as_json=False)
    with ExitStack() as stack:
        service = Service(stack.enter_context(closing(Store(folder, "job"))))
        server = _JobServer(_config(service, Policy(token)), service, stack)

        def end() -> None:
            wait()
            server.should_exit = True

        threading.Thread(target=end, daemon=True).start()
        server.run([listener])


def _config(service: Service, policy: Policy) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(service, policy),
        log_config=None,
        access_log=False,  # it would show tokens in addresses
        server_header=False,
        proxy_headers=False,  # they would let a request say whose socket it came from
        ws_max_size=limits.MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # both websockets have beats of their own
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )


def _is_private(options: LaunchOptions, address: str) -> bool:
    """Whether nobody has asked to let others in."""
    return is_loopback(address) and not options.read_token


def _makes_token(options: LaunchOptions, address: str) -> bool:
    is_wsl = "microsoft" in platform.release().lower()  # there the browser is outside Linux
    if _is_private(options, address) and peers.can_tell() and not is_wsl:
        return False
    if options.valkey or options.json_logs:  # each server's would differ, or lie in a log
        flag = "--valkey" if options.valkey else "--log-format json"
        raise LaunchError(
            f"this server needs a token, and with {flag} it makes none. Pass --token."
        )
    return True


def _join(url: str, store: Store) -> AnnouncingBus:
    try:
        from monitor_server.cluster.valkey_bus import ValkeyBus
    except ImportError:
        raise LaunchError("--valkey needs a client: pip install 'jax-monitor[cluster]'") from None
    try:
        return ValkeyBus(url if "://" in url else f"valkey://{url}", store.location)
    except BusError as error:
        raise LaunchError(f"{error}.") from None
    except (ValueError, TypeError):
        raise LaunchError(
            "--valkey is not a Valkey's address. Write it as valkey://[:password@]host:6379."
        ) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0])  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LaunchError(
                f"port {port} is already in use, perhaps by another jax-monitor server. "
                "If it is yours, use it or stop it. Or else choose another port with --port."
            ) from None
        raise LaunchError(
            f"cannot listen on {host} port {port} ({error}). Check --host and --port."
        ) from None
    # asyncio sets this only on sockets that it has made. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _token_for_store(location: str) -> str:
    """A token that the server makes is kept, so that runs and pages outlive a restart.

    It lies in the user's state folder and not in the store, which people copy and share.
    """
    folder = settings.state_folder() / "tokens"
    path = folder / hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    with suppress(OSError, ValueError):
        token = settings.check_token(path.read_text())
        notices.info(f"using the token in {path}. For a new one, delete that file.")
        return token
    token = secrets.token_urlsafe(24)
    try:
        _write_token(path, token)
    except OSError as error:
        notices.warn(
            f"the token cannot be kept in {folder} ({error.strerror}), so a restart will change "
            "it. Pass one of your own with --token."
        )
    return settings.check_token(token)


@contextmanager
def _token_left_for_scripts(port: int, token: str) -> Iterator[None]:
    """Meanwhile, this user's scripts on this machine find the token by themselves."""
    path = settings.token_file(port)
    with suppress(OSError):  # they then say that they need it
        _write_token(path, token)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def _write_token(path: Path, token: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:  # mode 0600
        draft.write(token)
    os.replace(draft.name, path)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _LOG_FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _configure_logs(as_json: bool) -> None:
    if not as_json:
        logging.basicConfig(format="%(asctime)s jax-monitor: %(message)s")
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("monitor_server").setLevel(logging.INFO)
