"""In a folder, a run is deleted, put in the bin or restored by renaming it, and so all at once."""

import re
import threading
from contextlib import suppress

from pydantic import ValidationError

from monitor_core.protocol.messages import ID_PATTERN
from monitor_core.store.files import BIN, KEPT, SLIP, TOMBSTONES, ForeignError
from monitor_core.store.local import LocalRoot
from monitor_core.store.record import BinnedRun


class LocalBin:
    """The server's own locks keep writers away, so ``even_running`` means nothing here."""

    def __init__(self, root: LocalRoot) -> None:
        self._root = root
        self._changing = threading.Lock()

    def delete(self, run_id: str, even_running: bool) -> None:
        try:
            self._leave_tombstone(run_id)  # first, so that no writer slips in between
        except OSError:  # deleting is how a user makes room in a full store
            self._root.delete(run_id)
            self._leave_tombstone(run_id)
        else:
            self._root.delete(run_id)

    def put(self, run: BinnedRun, even_running: bool) -> None:
        """It takes the place of one with its id in the bin."""
        with self._changing:
            if not self._root.holds(run.id):
                raise FileNotFoundError(run.id)
            self._drop(run.id)
            self._root.revise(f"{BIN}/{run.id}/{SLIP}", lambda _: run.model_dump_json().encode())
            self._leave_tombstone(run.id)
            self._root.move(run.id, f"{BIN}/{run.id}/{KEPT}")

    def holds(self, run_id: str) -> bool:
        return self._root.holds(f"{BIN}/{run_id}/{KEPT}")

    def slip(self, run_id: str) -> BinnedRun | None:
        with suppress(ValidationError):
            run = BinnedRun.model_validate_json(self._root.read(BIN, f"{run_id}/{SLIP}") or "")
            return run if run.id == run_id and self.holds(run_id) else None
        return None

    def restore(self, run_id: str) -> None:
        with self._changing:
            if not (files := self._root.files(run_id)).is_empty():
                raise ForeignError(
                    f"{files.describe()} is in use again, so the run cannot go back there. Delete "
                    "or move that first."
                )
            self._root.move(f"{BIN}/{run_id}/{KEPT}", run_id)
            self._drop(run_id)

    def purge(self, run_id: str, expired_by: float | None) -> bool:
        with self._changing:
            slip = self.slip(run_id)
            if due := expired_by is None or bool(slip and slip.expires < expired_by):
                self._drop(run_id)
            return due

    def make_way(self, run_id: str) -> None:
        """A deleted run has left nothing behind."""

    def _drop(self, run_id: str) -> None:
        with suppress(FileNotFoundError):
            self._root.delete(f"{BIN}/{run_id}")

    def _leave_tombstone(self, run_id: str) -> None:
        if re.fullmatch(ID_PATTERN, run_id):  # no writer can name any other folder
            self._root.revise(f"{TOMBSTONES}/{run_id}", lambda old: b"" if old is None else None)
