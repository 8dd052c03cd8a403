"""The store's folder: who owns it, and which runs are in it."""

import os
import tempfile
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from monitor_server.store import groups
from monitor_server.store.disk import DRAFT_PREFIX, sync_folder

_LOCK = ".lock"


class StoreError(Exception):
    """The store cannot be used; the message says what to do."""


class Store:
    """Holds the folder against other servers until ``close``, or until the process dies."""

    def __init__(self, location: str | Path) -> None:
        if "://" in str(location):
            raise StoreError(f"--store {location} is a URL, and this release needs a local folder.")
        self.root = Path(location).expanduser().resolve()
        self._lock = FileLock(self.root / _LOCK, thread_local=False, blocking=False)
        try:
            new = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
            self.root.mkdir(parents=True, exist_ok=True)
            for folder in new:
                sync_folder(folder.parent)
            self._lock.acquire()
            for draft in self.root.glob(f"{DRAFT_PREFIX}*"):
                draft.unlink()
        except Timeout:
            raise StoreError(
                f"another jax-monitor server is already using {self.root}. "
                "Use that server, stop it, or pass another folder with --store."
            ) from None
        except OSError as error:
            raise StoreError(
                f"the store {self.root} cannot be written ({error.strerror}). "
                "Pass a folder that you can write to with --store."
            ) from None

    def has(self, run_id: str) -> bool:
        return os.path.exists(os.path.join(self.root, run_id, groups.METADATA))

    def run_ids(self) -> set[str]:
        return {name for name in os.listdir(self.root) if name.isprintable() and self.has(name)}

    def scratch_file(self) -> IO[bytes]:
        """On the store's disk, since the system's temporary folder is often memory."""
        return tempfile.TemporaryFile(dir=self.root, prefix=DRAFT_PREFIX)

    def close(self) -> None:
        self._lock.release()
