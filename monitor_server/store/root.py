"""The store's folder: who owns it, and which runs are in it."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from monitor_server.store import groups
from monitor_server.store.disk import DRAFT_PREFIX, sync_folder

_LOCK = ".lock"
_CACHE = ".cache"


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
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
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

    def read_file(self, run_id: str, key: str) -> bytes | None:
        """A Zarr key of a run that exists. ``key`` may be any text."""
        try:
            run = (self.root / run_id).resolve()
            path = (run / key).resolve()
            return path.read_bytes() if path.is_relative_to(run) else None
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
            return None

    def cache(self, run_id: str) -> Path:
        """A local folder, perhaps not made yet, for what can be rebuilt from the run."""
        return self.root / _CACHE / run_id

    def delete(self, run_id: str) -> None:
        """The run goes all at once, so that a crash leaves no part of it in view."""
        with tempfile.TemporaryDirectory(dir=self.root, prefix=DRAFT_PREFIX) as trash:
            shutil.rmtree(self.cache(run_id), ignore_errors=True)
            (self.root / run_id).rename(Path(trash, run_id))
            sync_folder(self.root)

    def scratch_file(self) -> IO[bytes]:
        """On the store's disk, since the system's temporary folder is often memory."""
        return tempfile.TemporaryFile(dir=self.root, prefix=DRAFT_PREFIX)

    def close(self) -> None:
        self._lock.release()
