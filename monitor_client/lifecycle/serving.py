"""``serve``, which starts a server that lives as long as this process."""

import os
import re
import subprocess
import threading
from pathlib import Path
from typing import Self

from monitor_client import connection, job_server, notices
from monitor_client.lifecycle import active, notebooks
from monitor_core import settings

_URL, _STORE = "JAX_MONITOR_URL", "JAX_MONITOR_STORE"


class BackgroundServer:
    """What ``serve()`` returns. As a context manager, it closes on the way out."""

    def __init__(self, store: str, process: "subprocess.Popen[str] | None", link: str) -> None:
        self.url = link.partition("/?")[0]
        """The dashboard. Empty under ``JAX_MONITOR_DISABLED``."""
        self._link = link  # with a token, where the system cannot tell who connects
        self._store = store
        self._process = process
        self._before: dict[str, str] = {}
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
            _ended[self.url] = self._store
            if os.environ.get(_URL) == self.url:
                del os.environ[_URL]
                os.environ.update(self._before)
            job_server.end(process)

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
            self._before = {
                name: os.environ.pop(name) for name in (_URL, _STORE) if name in os.environ
            }
            os.environ[_URL] = self.url


_running: dict[str, BackgroundServer] = {}
_ended: dict[str, str] = {}
"""The stores of those that have been closed, by their addresses."""


def store_of(server: settings.Server) -> str | None:
    """Where its runs can be read without it, if this process knows."""
    return server.store or _ended.get(server.url)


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
    process = job_server.spawn("serve", [f"--store={store}", f"--port={port}"])
    assert process.stderr
    output = ""
    try:
        for line in process.stderr:
            if match := re.search(r"dashboard at (\S+)", line):
                connection.request(settings.server(match[1]), "GET", "api/health")
                notices.info(f"storing runs in {store}, with the dashboard at {match[1]}")
                threading.Thread(target=job_server.relay, args=(process,), daemon=True).start()
                return process, match[1]
            output += line
        reason = output.rpartition("error: ")[2].strip()
        reason = reason.replace("with --store", "to serve()").replace("with --port", "with port=")
        raise OSError(f"serve(): {reason}")
    except BaseException:
        job_server.end(process)
        process.stderr.close()
        raise
