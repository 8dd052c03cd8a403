"""This module keeps a store in a folder, which one server at a time holds."""

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from monitor_core.durability import sync_path
from monitor_core.protocol.layout import METADATA, STORE_LOCK
from monitor_core.sharing import when_free
from monitor_core.store.damage import Listable
from monitor_core.store.disk import DRAFT_PREFIX, Disk, DurableStore
from monitor_core.store.files import StoreError
from monitor_core.store.places import OnDisk


class InUseError(StoreError):
    pass


class LocalFiles:
    owner: str | None = None

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self.place: Listable = OnDisk(folder)
        self._folder = folder
        self._disk = Disk(folder.parent)

    @property
    def writes(self) -> int:
        return self._disk.writes

    def describe(self, key: str = "") -> str:
        return str(self._folder / key)

    def exists(self) -> bool:
        return os.path.exists(self._folder / METADATA)

    def is_empty(self, folder: str = "") -> bool:
        path = self._folder / folder
        return not (any(path.iterdir()) if path.is_dir() else os.path.lexists(path))

    def folders(self) -> list[str]:
        return [path.name for path in self._folder.iterdir() if path.is_dir()]

    def read(self, key: str) -> bytes | None:
        try:
            return when_free((self._folder / key).read_bytes)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    def write(self, key: str, data: bytes | memoryview) -> None:
        self._disk.write(self._folder / key, data)

    def array_store(self, key: str) -> DurableStore:
        return DurableStore(self._folder / key, self._disk)

    def discard(self, key: str) -> None:
        if (path := self._folder / key).exists():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._disk.changed(path)

    def barrier(self) -> None:
        self._disk.barrier()

    def abandon(self) -> None:
        """A disk leaves no write under way for long."""


class LocalRoot:
    """Holds the folder against other servers until ``close``, or until the process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._revising = threading.Lock()
        self._lock = FileLock(folder / STORE_LOCK, thread_local=False, blocking=False)
        try:
            new = [each for each in (folder, *folder.parents) if not each.exists()]
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # one that exists keeps its mode
            for each in new:
                sync_path(each.parent)
            self._lock.acquire()
            for draft in folder.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        except Timeout:
            raise InUseError(
                f"another jax-monitor server is already using {folder}. "
                "Use that server, stop it, or pass another folder with --store."
            ) from None
        except OSError as error:
            raise StoreError(
                f"the store {folder} cannot be written ({error.strerror}). "
                "Pass a folder that you can write to with --store."
            ) from None

    def files(self, run_id: str) -> LocalFiles:
        return LocalFiles(self.folder / run_id)

    def names(self) -> list[str]:
        found = os.listdir(self.folder)
        return [name for name in found if os.path.exists(os.path.join(self.folder, name, METADATA))]

    def stamp(self, run_id: str) -> object:
        try:
            status = os.stat(os.path.join(self.folder, run_id, METADATA))
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def read(self, run_id: str, key: str) -> bytes | None:
        """Follows no link out of the run."""
        try:
            run = (self.folder / run_id).resolve()
            return (
                self.files(run_id).read(key) if (run / key).resolve().is_relative_to(run) else None
            )
        except ValueError:
            return None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return None
            raise

    def delete(self, run_id: str) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=DRAFT_PREFIX) as trash:
            when_free(lambda: (self.folder / run_id).rename(Path(trash, "run")))
            sync_path(self.folder)

    def children(self, key: str) -> list[str]:
        return os.listdir(self.folder / key) if (self.folder / key).is_dir() else []

    def holds(self, key: str) -> bool:
        return os.path.lexists(self.folder / key)

    def move(self, old: str, new: str) -> None:
        when_free(lambda: (self.folder / old).rename(self.folder / new))
        for key in (old, new):
            sync_path((self.folder / key).parent)

    def revise(self, key: str, revise: Callable[[bytes | None], bytes | None]) -> bytes | None:
        path, disk = self.folder / key, Disk(self.folder)
        with self._revising:
            old = path.read_bytes() if path.exists() else None
            if (new := revise(old)) is not None:
                disk.write(path, new)
                disk.barrier()
        return new or old

    def close(self) -> None:
        self._lock.release()
