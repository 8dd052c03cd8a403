"""The server that a process starts for itself, to record into a folder.

Nobody else uses it, so it has a Unix socket and no port. This process holds that socket. A
connection therefore waits there while the server starts, or starts again, and ``run`` need not.
"""

import atexit
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from monitor_client import notices

_SHUTDOWN_SECONDS = 30.0
_RESTART_SECONDS = 1.0
# A scheduler signals every process of a job. This one ends with its parent, after the last rows.
_IGNORE_SIGNALS = (
    "import signal; [signal.signal(getattr(signal, f'SIG{name}'), signal.SIG_IGN) "
    "for name in 'TERM INT HUP USR1 USR2 XCPU'.split()]"
)


class JobServer:
    def __init__(self, store: str) -> None:
        self.token = secrets.token_urlsafe(24)
        self.failure: str | None = None
        """Why it cannot run."""
        self._store = store
        self._listener = socket.socket(socket.AF_UNIX)
        # Linux makes up a name, which needs no file.
        self._listener.bind("" if sys.platform == "linux" else f"{tempfile.mkdtemp()}/socket")
        self._listener.listen(socket.SOMAXCONN)
        self._address: str | bytes = self._listener.getsockname()
        self._ending = False
        self._starting = threading.RLock()
        self._process = self._start()
        threading.Thread(target=self._keep, name="jax-monitor server", daemon=True).start()

    @property
    def address(self) -> str | bytes:
        if self.failure:  # another user could listen there by now
            raise ConnectionError(self.failure)
        return self._address

    def close(self) -> None:
        with self._starting:
            self._ending = True
        end(self._process)

    def disown(self) -> None:
        """In a forked child, which must not keep its parent's server alive."""
        assert self._process.stdin
        with open(os.devnull, "wb") as nothing, suppress(ValueError):
            os.dup2(nothing.fileno(), self._process.stdin.fileno(), inheritable=False)

    def _start(self) -> "subprocess.Popen[str]":
        number = self._listener.fileno()
        environment = os.environ | {"JAX_MONITOR_TOKEN": self.token}
        arguments = [self._store, str(number)]
        return spawn("serve_job", arguments, _IGNORE_SIGNALS, pass_fds=[number], env=environment)

    def _keep(self) -> None:
        """Starts it again if it is killed. One that has given up would do so again."""
        while True:
            last = relay(self._process)
            if (code := self._process.wait()) >= 0 or self._ending:
                self.failure = last.rpartition("error: ")[2] or f"it has ended with code {code}"
                self._listener.close()
                return
            time.sleep(_RESTART_SECONDS)
            with self._starting:
                if not self._ending:
                    end(self._process)
                    self._process = self._start()


_servers: dict[str, JobServer] = {}
_lock = threading.RLock()


def of(store: str, afresh: bool = False) -> JobServer:
    """It is started if need be or, with ``afresh``, if it has given up."""
    with _lock:
        if store not in _servers or (afresh and _servers[store].failure):
            _servers[store] = JobServer(store)
        return _servers[store]


def spawn(
    function: str, arguments: list[str], prelude: str = "pass", **options: Any
) -> "subprocess.Popen[str]":
    """A process of its own, since a thread would compete with the loop's callbacks for the GIL."""
    home = str(Path(__file__).parents[1])
    code = f"import sys; sys.path.append({home!r}); from monitor_server.cli import background"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"{prelude}; {code}; background.{function}()", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C must leave it to store the last rows
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same, on Windows
        **options,
    )


def relay(process: "subprocess.Popen[str]") -> str:
    """Shows what a server says until it ends, and returns its last line."""
    assert process.stderr
    line = ""
    with suppress(ValueError), process.stderr as lines:
        for line in lines:
            if "JAX_MONITOR_URL" not in line:  # the advice to set it has been followed
                notices.warn(f"the server says: {line.rstrip()}")
    return line.strip().rstrip(".")


def end(process: "subprocess.Popen[str]") -> None:
    assert process.stdin
    # Closing is not enough if a forked child holds the pipe, and on Windows terminate() kills.
    with suppress(OSError, ValueError), process.stdin as pipe:
        if process.poll() is None:
            pipe.write("\n")
    try:
        process.wait(_SHUTDOWN_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@atexit.register  # before the handler that closes the runs is, and so it runs after that one
def _close_all() -> None:
    for server in list(_servers.values()):
        server.close()


def _start_afresh() -> None:
    global _lock
    for server in _servers.values():
        server.disown()
    _servers.clear()
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
