"""A store in a folder, which one server at a time holds.

Its writes survive a power cut, unlike those of Zarr's own local store, which never syncs. A run is
deleted, put in the bin or restored by renaming it, and so all at once.
"""

import asyncio
import errno
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore

from monitor_core.filesystem import sync_file, sync_path, when_free
from monitor_core.lease import Lease
from monitor_core.protocol.layout import METADATA, STORE_LOCK
from monitor_core.protocol.messages import ID_PATTERN
from monitor_core.store.files import (
    BIN,
    BIN_ENTRY,
    BIN_RUN,
    TOMBSTONES,
    ForeignError,
    Listable,
    OnDisk,
    StoreError,
    SupersededError,
)
from monitor_core.store.record import BinnedRun

DRAFT_PREFIX = ".draft-"


class Disk:
    """A file is synced, then renamed into place; ``barrier`` then syncs the folders.

    After a cut, each file is therefore whole, and either old or new; all that was written before
    a barrier is new. Drafts lie outside the run, so that a crash leaves none inside it. With a
    ``lease`` they lie in its folder, which shuts this writer out once it has lost that.
    """

    def __init__(self, root: Path, lease: Lease | None = None) -> None:
        self.writes = 0
        self._root = root
        self._lease = lease
        self._unsynced: set[Path] = set()
        self._guard = threading.Lock()

    def write(self, path: Path, data: bytes | memoryview) -> None:
        drafts = self._lease.folder if self._lease else self._root
        draft = drafts / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
        with self.fenced():
            try:
                with draft.open("wb") as file:
                    file.write(data)
                    file.flush()
                    sync_file(file.fileno())
                if not path.parent.is_dir():
                    path.parent.mkdir(parents=True, exist_ok=True)
                when_free(lambda: os.replace(draft, path))
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
        self.changed(path)

    def remove(self, path: Path) -> None:
        if self._lease:
            with self.fenced():
                self._lease.discard(path)
        else:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.changed(path)

    @contextmanager
    def fenced(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            if self._lease and not self._lease.renew():
                raise SupersededError from None
            raise

    def changed(self, path: Path) -> None:
        """Notes that ``path`` has appeared or gone. Any folder above it may be new as well."""
        with self._guard:
            self.writes += 1
            for folder in path.parents:
                if folder in self._unsynced:
                    break
                self._unsynced.add(folder)
                if folder == self._root:
                    break

    def barrier(self) -> None:
        for folder in list(self._unsynced):
            if folder.exists():
                sync_path(folder)
            self._unsynced.discard(folder)
            self.writes += 1


class DurableStore(LocalStore):
    """A Zarr store whose writes go through a Disk."""

    def __init__(self, root: Path, disk: Disk) -> None:
        super().__init__(root)
        self._disk = disk

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        read = partial(self.get_sync, key, prototype=prototype, byte_range=byte_range)
        return await asyncio.to_thread(when_free, read)

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(self.set_sync, key, value)

    def set_sync(self, key: str, value: Buffer) -> None:
        self._disk.write(self.root / key, value.as_numpy_array().data)


class InUseError(StoreError):
    pass


class LocalFiles:
    owner: str | None = None

    def __init__(self, folder: Path, lease: Lease | None = None) -> None:
        self.id = folder.name
        self.place: Listable = OnDisk(folder)
        self._folder = folder
        self._disk = Disk(folder.parent, lease)

    @property
    def writes(self) -> int:
        return self._disk.writes

    def describe(self, key: str = "") -> str:
        return str(self._folder / key)

    def exists(self) -> bool:
        try:
            when_free(lambda: (self._folder / METADATA).open("rb")).close()
        except OSError:
            return os.path.exists(self._folder / METADATA)
        return True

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
            self._disk.remove(path)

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
            self._root.revise(
                f"{BIN}/{run.id}/{BIN_ENTRY}", lambda _: run.model_dump_json().encode()
            )
            self._leave_tombstone(run.id)
            self._root.move(run.id, f"{BIN}/{run.id}/{BIN_RUN}")

    def holds(self, run_id: str) -> bool:
        return self._root.holds(f"{BIN}/{run_id}/{BIN_RUN}")

    def entry(self, run_id: str) -> BinnedRun | None:
        with suppress(ValidationError):
            run = BinnedRun.model_validate_json(self._root.read(BIN, f"{run_id}/{BIN_ENTRY}") or "")
            return run if run.id == run_id and self.holds(run_id) else None
        return None

    def restore(self, run_id: str) -> None:
        with self._changing:
            if not (files := self._root.files(run_id)).is_empty():
                raise ForeignError(
                    f"{files.describe()} is in use again, so the run cannot go back there. Delete "
                    "or move that first."
                )
            self._root.move(f"{BIN}/{run_id}/{BIN_RUN}", run_id)
            self._drop(run_id)

    def purge(self, run_id: str, expired_by: float | None) -> bool:
        with self._changing:
            entry = self.entry(run_id)
            if due := expired_by is None or bool(entry and entry.expires < expired_by):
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
