"""This module sends the spools that finished or killed processes have left."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import Timeout

from monitor_client.recording.sender import Sender
from monitor_client.recording.spool import LABEL, Spool, read_label
from monitor_client.recording.upload import Upload
from monitor_core import settings
from monitor_core.protocol.frame import ProtocolError
from monitor_core.settings import Server


@dataclass(frozen=True)
class Outcome:
    kind: Literal["sent", "in use", "left", "damaged", "failed"]
    detail: str


def spools(root: Path, run_id: str | None = None) -> list[Path]:
    """The spools in or at ``root``, oldest first."""
    pattern = f"{run_id}.*/{LABEL}" if run_id else f"**/{LABEL}"
    return sorted((label.parent for label in root.glob(pattern)), key=_started)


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
        server = server or settings.server(read_label(folder).server)
        spool = Spool.adopt(folder)
    except (Timeout, FileNotFoundError):
        return Outcome("in use", "its own process, or another sync, is sending it")
    except (OSError, ProtocolError, ValueError) as error:
        return Outcome("failed", f"it cannot be read: {error}")
    hello = spool.label.hello.model_copy(update={"live": False, "restore": restore})
    sender = Sender(spool, hello, server)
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
    url = f"{server.url}/runs/{sender.state.run}"
    if spool.damaged:
        return Outcome(
            "damaged", f"the sound frames went to {url}; the files with others are kept in {folder}"
        )
    return Outcome("sent", url)


def _started(folder: Path) -> float:
    try:
        return read_label(folder).hello.origin.started
    except (OSError, ProtocolError):
        return 0.0
