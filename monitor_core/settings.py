"""Environment variables. They are read when needed, and taken however people type them."""

import errno
import os
import re
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import platformdirs

from monitor_core.protocol import limits

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8765
_SECURE = {"http": False, "ws": False, "https": True, "wss": True}
_SIZE_UNITS = {"": 1, "k": limits.KIB, "m": limits.MIB, "g": limits.GIB, "t": 1024 * limits.GIB}
_YES = ("1", "true", "t", "yes", "y", "on")
_NO = ("", "0", "false", "f", "no", "n", "off")
_ANSWERS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)

_tokens: set[str] = set()


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    secure: bool = False
    prefix: str = ""
    token: str | None = field(default=None, repr=False)
    store: str | None = None
    """The folder, if this is the server that a process starts for itself. It has no address."""

    @property
    def url(self) -> str:
        """Without the token and without a trailing slash."""
        if self.store:
            return self.store
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == (443 if self.secure else 80) else f":{self.port}"
        return f"{'https' if self.secure else 'http'}://{host}{port}{self.prefix}"

    def url_of(self, run_id: str) -> str:
        """A run's page or, in a store, its folder."""
        return os.path.join(self.store, run_id) if self.store else f"{self.url}/runs/{run_id}"


def variable(name: str) -> str:
    return os.environ.get(f"JAX_MONITOR_{name}", "").strip()


def disabled() -> bool:
    return "JAX_MONITOR_DISABLED" in os.environ and _yes_or_no("DISABLED")


def _yes_or_no(name: str) -> bool:
    text = variable(name)
    if (answer := _ANSWERS.get(text.lower())) is None:
        raise ValueError(f"JAX_MONITOR_{name} is {text!r}. Set it to 1 or 0, or unset it.")
    return answer


def callback() -> str:
    kind = variable("CALLBACK").lower() or "io"
    if kind not in ("io", "buffer"):
        raise ValueError(f"JAX_MONITOR_CALLBACK is {kind!r}. Set it to io or buffer, or unset it.")
    return kind


def state_folder() -> Path:
    return platformdirs.user_state_path("jax-monitor", appauthor=False)


def token_file(port: int) -> Path:
    """Where a server leaves its token for its user's scripts, if it cannot tell who connects."""
    return state_folder() / "tokens" / f"port-{port}"


def spool_root() -> Path:
    # State, not cache: what waits here exists nowhere else.
    return Path(variable("SPOOL") or state_folder() / "spool").expanduser().absolute()


def spool_limit() -> int:
    text = variable("SPOOL_LIMIT")
    if not text:
        return limits.SPOOL_BYTES
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", text.lower())):
        raise ValueError(f"JAX_MONITOR_SPOOL_LIMIT is {text!r}. Write a size, such as 500M or 20G.")
    return int(float(match[1]) * _SIZE_UNITS[match[2]])


def server(address: str | None = None) -> Server:
    """The server at ``address``, or else the one that the environment names."""
    if address is not None:
        return _parse_server(address.strip(), "server", variable("TOKEN"))
    return store(folder, "JAX_MONITOR_STORE") if (folder := variable("STORE")) else server_of_url()


def server_of_url() -> Server:
    default = f"{DEFAULT_HOST}:{DEFAULT_PORT}"
    return _parse_server(variable("URL") or default, "JAX_MONITOR_URL", variable("TOKEN"))


def store(folder: str | os.PathLike[str], source: str = "store") -> Server:
    text = os.fspath(folder)
    if "://" in text or not text.strip() or "\0" in text:
        raise ValueError(
            f"{source} is {text.partition('?')[0]!r}, but must be a folder. To record into a "
            "bucket, start `jax-monitor serve --store` on it, and set JAX_MONITOR_URL."
        )
    if sys.platform == "win32":
        raise ValueError(f"{source} needs Linux or macOS. Call mc.serve({text!r}) in its place.")
    return Server("localhost", 0, store=str(Path(text).expanduser().resolve()))


def target(call: str, address: object, folder: object) -> Server:
    """Where the arguments ``server`` and ``store`` of a call send its rows."""
    if not isinstance(address, str | None):
        raise TypeError(
            f"{call}(): server must be an address such as 'host:8765', not {address!r}."
        )
    if folder is None:
        return server(address)
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(
            f"{call}(): store must be a folder such as '/scratch/runs', not {folder!r}."
        )
    if address is not None:
        raise ValueError(f"{call}(): both server and store are given. Keep one.")
    return store(folder, f"{call}(): store")


def check() -> None:
    """Raises now for a setting that would otherwise fail inside the loop, at the first row."""
    check_store(server())
    spool_limit()
    callback()


def check_store(server: Server) -> None:
    """Makes its folder, if it has one."""
    if server.store:
        try:
            Path(server.store).mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(server.store, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise OSError(
                f"the store {server.store} cannot be written ({error.strerror}). Set "
                "JAX_MONITOR_STORE, or run(store=), to a folder that you can write to."
            ) from None


def tokens() -> set[str]:
    """Every token that this process has been given for a server, to keep them out of its runs."""
    return (_tokens | {variable("TOKEN"), variable("READ_TOKEN")}) - {""}


def check_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("The token may hold only printable ASCII characters, and no spaces.")
    _tokens.add(token)
    return token


def token_in(query: str) -> str | None:
    """The token in an address's query. A token has no spaces, so a ``+`` stands for itself."""
    return next(iter(parse_qs(query.replace("+", "%2B")).get("token", ())), None)


@lru_cache(maxsize=8)
def _parse_server(address: str, source: str, token: str) -> Server:
    bare = "://" not in address
    try:
        parts = urlsplit(f"http://{address}" if bare else address)
        secure, port = _SECURE[parts.scheme], parts.port
        host = (parts.hostname or "").encode("idna").decode()
        if not re.fullmatch(r"[\w.:%-]+", host) or parts.username:
            raise ValueError
    except (KeyError, ValueError):
        shown = re.sub(r"\?.*|[^/]*@", "", address)
        raise ValueError(
            f"{source} is {shown!r}, which is not a server's address. Write it as host:port or "
            "https://host/path, and put a token in JAX_MONITOR_TOKEN."
        ) from None
    if port is None:
        port = DEFAULT_PORT if bare else 443 if secure else 80
    # The address that the server prints carries its token, and people paste it whole.
    token = token_in(parts.query) or token
    prefix = quote(parts.path.rstrip("/"), safe="/%@:~+")
    return Server(host, port, secure, prefix, check_token(token) if token else None)
