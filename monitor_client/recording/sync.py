"""Waits until the server has stored a spool, and sends the spools that dead processes left."""

import math
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from monitor_client.recording.sender import Sender
from monitor_client.recording.sender_state import SenderState
from monitor_client.recording.spool import HEADER_FILE, Spool, lease_of, read_header
from monitor_client.recording.terminal import SafeTqdm
from monitor_client.waiting import POLL_SECONDS, StallTimer
from monitor_core import lease, settings
from monitor_core.interrupts import suppress
from monitor_core.protocol import limits
from monitor_core.protocol.frame import ProtocolError
from monitor_core.protocol.messages import PROTOCOL
from monitor_core.settings import Server

_QUIET_SECONDS = 2.0


class Upload:
    """A wait until frame ``number`` is in Zarr, with a progress bar if that takes a while.

    It ends early if the server is absent or stalls, or if the run has been deleted.
    """

    def __init__(self, sender: Sender, spool: Spool, number: int, since: float = math.inf) -> None:
        self._sender = sender
        self._spool = spool
        self._number = number
        self._failures = sender.state.failures
        # Runs that close together are awaited in turn, but share the wait for a stalled server.
        idle = max(0.0, time.monotonic() - max(since, sender.state.advanced_at))
        self._stall = StallTimer(sender.state.advanced_at, idle)
        self._patience = StallTimer(sender.state.advanced_at, idle, limits.JOB_SERVER_SECONDS)
        self._started = time.monotonic()
        self._bytes = spool.nbytes
        self._meter: SafeTqdm | None = None
        sender.hurry()

    @property
    def delivered(self) -> bool:
        return self._sender.state.acked >= self._number

    @property
    def problem(self) -> str:
        return self._sender.state.problem or "the server has stalled. Check its log and its disk"

    def wait(self, deadline: float = math.inf) -> None:
        sender = self._sender
        try:
            while not (self.delivered or sender.stopped) and time.monotonic() < deadline:
                # A server that was here may be restarting; one that never was is not awaited.
                absent = not sender.state.reached and sender.state.failures > self._failures
                if absent or sender.state.deleted or sender.state.shut_out or self._has_stalled():
                    return
                self._draw()
                sender.changed.wait(POLL_SECONDS)
        finally:
            if self._meter is not None:
                self._draw()
                with suppress(Exception):
                    self._meter.close()

    def _has_stalled(self) -> bool:
        """A job's own server is awaited for longer. It may be starting, or outwaiting a lease."""
        state = self._sender.state
        is_patient = self._sender.server.store and not state.problem
        return (self._patience if is_patient else self._stall).expired(state.advanced_at)

    def _draw(self) -> None:
        if time.monotonic() - self._started < _QUIET_SECONDS:
            return
        with suppress(Exception):  # a broken stderr must not end the upload
            if self._meter is None:
                self._meter = SafeTqdm(
                    desc="jax-monitor: uploading", total=self._bytes, unit="B", unit_scale=True
                )
            left = 0 if self.delivered else min(self._spool.nbytes, self._bytes)
            self._meter.update(max(0, self._bytes - left - self._meter.n))


def await_last_findings(sender: Sender, deadline: float) -> None:
    """Call once the run's ending is acknowledged. The server says when it has no more."""
    deadline = min(deadline, time.monotonic() + limits.LAST_FINDINGS_SECONDS)
    while sender.state.examining and not sender.stopped:
        if (left := deadline - time.monotonic()) <= 0:
            return
        sender.changed.wait(min(left, POLL_SECONDS))


@dataclass(frozen=True)
class Outcome:
    kind: Literal["sent", "in use", "left", "damaged", "failed"]
    detail: str


def spools(root: Path, run_id: str | None = None) -> list[Path]:
    """The spools in or at ``root``, oldest first."""
    pattern = f"{run_id}.*/{HEADER_FILE}" if run_id else f"**/{HEADER_FILE}"
    return sorted((header.parent for header in root.glob(pattern)), key=_started)


def store_of(folder: Path) -> str | None:
    """The folder that a spool's rows were headed for, unless they were for a server."""
    with suppress(OSError, ProtocolError):
        return headed if os.path.isabs(headed := read_header(folder).server) else None
    return None


def send_all(
    folders: Sequence[Path],
    server: Server | None = None,
    restore: bool = False,
    default: Server | None = None,
) -> Iterator[tuple[Path, Outcome]]:
    """As ``send``. The ``default`` server gets those that were not headed for a folder."""
    with suppress(OSError):
        lease.held(map(lease_of, folders))  # so that the dead ones are outwaited together
    for folder in folders:
        yield folder, send(folder, server or (None if store_of(folder) else default), restore)


def explain_deletion(folder: Path) -> str:
    """What a user can do with the spool of a deleted run."""
    return (
        f"The rows that it had not sent are in {folder}. Remove that folder, or bring the run back "
        f"with just those rows: jax-monitor sync --restore {shlex.quote(str(folder))}"
    )


def send(folder: Path, server: Server | None = None, restore: bool = False) -> Outcome:
    """Sends one spool, by default to the server that it was meant for, and then deletes it.

    That of a deleted run is left as it is, unless the run is to be restored.
    """
    try:
        if server is None:
            store = store_of(folder)
            server = settings.store(store) if store else settings.server(read_header(folder).server)
        spool = Spool.adopt(folder)
    except (lease.HeldError, FileNotFoundError):
        return Outcome("in use", "its own process, or another sync, is sending it")
    except (OSError, ProtocolError, ValueError) as error:
        return Outcome("failed", f"it cannot be read: {error}")
    # The stored hello has the version of the release that wrote it, but this one does the talking.
    changes = {"version": PROTOCOL, "live": False, "restore": restore}
    hello = spool.header.hello.model_copy(update=changes)
    sender = Sender(spool, server, SenderState(hello, server.url))
    upload = Upload(sender, spool, spool.last)
    sender.start()
    try:
        upload.wait()
    finally:
        sender.stop()
        spool.close()
    if not upload.delivered:
        if sender.state.deleted:
            return Outcome("left", f"the run was deleted. {explain_deletion(folder)}")
        return Outcome("failed", upload.problem)
    url = server.url_of(sender.state.run)
    if spool.damaged:
        return Outcome(
            "damaged", f"the sound frames went to {url}; the files with others are kept in {folder}"
        )
    return Outcome("sent", url)


def _started(folder: Path) -> float:
    try:
        return read_header(folder).hello.origin.started
    except (OSError, ProtocolError):
        return 0.0
