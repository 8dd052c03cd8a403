"""``serve``, which starts a server that lives as long as this process."""

import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from monitor_client import connection, notices
from monitor_client.lifecycle import active, notebooks
from monitor_core import settings

_SHUTDOWN_SECONDS = 30.0
_URL = "JAX_MONITOR_URL"


class BackgroundServer:
    """What ``serve()`` returns. As a context manager, it closes on the way out."""

    def __init__(self, store: str, process: "subprocess.Popen[str] | None", link: str) -> None:
        self.url = link.partition("/?")[0]
        """The dashboard. Empty under ``JAX_MONITOR_DISABLED``."""
        self._link = link  # with a token, where the system cannot tell who connects
        self._store = store
        self._process = process
        self._url_before: str | None = None
        self._blocks = 0

    def close(self) -> None:
        """Closes the runs that go to this server, and then ends it. Harmless to repeat."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if (process := self._process) is None:
            return
        try:
            for recorder in active.opened():
                if recorder.url.startswith(f"{self.url}/"):
                    active.close_recorder(recorder, error)
        finally:
            self._process = None
            _running.pop(self._store, None)
            if os.environ.get(_URL) == self.url:
                del os.environ[_URL]
                os.environ.update({_URL: self._url_before} if self._url_before else {})
            _end(process)

    def __enter__(self) -> Self:
        self._blocks += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            self._close(error)

    def __repr__(self) -> str:
        return f"<BackgroundServer {self.url or 'disabled'}>"

    def _repr_html_(self) -> str | None:
        return notebooks.iframe(self._link)

    def _take_runs(self) -> None:
        for recorder in active.opened():  # a run that opened by itself would keep the rows
            if recorder.thread is None and not recorder.url.startswith(f"{self.url}/"):
                active.close_recorder(recorder, None)
        if os.environ.get(_URL) != self.url:
            self._url_before, os.environ[_URL] = os.environ.get(_URL), self.url


_running: dict[str, BackgroundServer] = {}


def serve(store: str | os.PathLike[str] = "runs", *, port: int = 0) -> BackgroundServer:
    """Starts a server in the background, and sends this process's runs to it.

    It ends with this process, once the rows are stored. A second call for the same store gives
    the same server, so a notebook's cell can be run again.

    >>> import tempfile, monitor_client as mc
    >>> with tempfile.TemporaryDirectory() as store, mc.serve(store) as server, mc.run() as run:
    ...     run.url.startswith(server.url)
    True

    Args:
        store: The folder for the runs.
        port: By default, any that is free.
    """
    location = os.fspath(store)
    location = location if "://" in location else str(Path(location).expanduser().resolve())
    if settings.disabled():
        return BackgroundServer(location, None, "")
    server = _running.get(location)
    if server and server._process and server._process.poll() is not None:
        port = port or settings.server(server.url).port  # where its open runs keep trying
        server._process = None
    if server is None or server._process is None:
        server = _running[location] = BackgroundServer(location, *_start(location, port))
    server._take_runs()
    return server


def _start(store: str, port: int) -> "tuple[subprocess.Popen[str], str]":
    """A process of its own, since a thread would compete with the loop's callbacks for the GIL."""
    home = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({home!r}); from monitor_server.cli.background import main"
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"{code}; main()", f"--store={store}", f"--port={port}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C must leave it to store the last rows
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same, on Windows
    )
    assert process.stderr
    output = ""
    try:
        for line in process.stderr:
            if match := re.search(r"dashboard at (\S+)", line):
                connection.request(settings.server(match[1]), "GET", "api/health")
                notices.info(f"storing runs in {store}, with the dashboard at {match[1]}")
                threading.Thread(target=_relay, args=(process,), daemon=True).start()
                return process, match[1]
            output += line
        reason = output.rpartition("error: ")[2].strip()
        reason = reason.replace("with --store", "to serve()").replace("with --port", "with port=")
        raise OSError(f"serve(): {reason}")
    except BaseException:
        _end(process)
        process.stderr.close()
        raise


def _relay(process: "subprocess.Popen[str]") -> None:
    assert process.stderr
    with process.stderr as lines:
        for line in lines:
            if _URL not in line:  # the advice to set it has been followed
                notices.warn(f"the server says: {line.rstrip()}")


def _end(process: "subprocess.Popen[str]") -> None:
    assert process.stdin
    # Closing is not enough if a forked child holds the pipe, and on Windows terminate() kills.
    with suppress(OSError), process.stdin as pipe:
        if process.poll() is None:
            pipe.write("\n")
    try:
        process.wait(_SHUTDOWN_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
