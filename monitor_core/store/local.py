"""A store in a folder, which one server at a time holds.

Its writes survive a power cut, unlike those of Zarr's own local store, which never syncs. A run is
deleted, put in the bin or restored by renaming it, and so all at once.
"""

import errno
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from monitor_core.filesystem import sync_path, when_free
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

_DRAFTS_AT_ONCE = 1024  # a folder keeps the size that it once had
_SYNCS_AT_ONCE = 16
_SYNCS_FOR_A_THREAD = 8


class Disk:
    """A file is written as a draft. ``barrier`` syncs the drafts, renames them, and syncs folders.

    After a cut, each file is therefore whole, and either old or new; all that was written before
    a barrier is new. Syncing many files at once takes a third of the time of one after another.
    Drafts lie outside the run, so that a crash leaves none inside it. With a ``lease`` they lie in
    its folder, which shuts this writer out once it has lost that.
    """

    def __init__(self, root: Path, lease: Lease | None = None) -> None:
        self.writes = self.written = 0
        self._lease = lease
        self._root = str(root)
        self._drafts: dict[str, str] = {}
        """Where each is to go."""
        self._unsynced: set[str] = set()

    def write(self, path: str | Path, data: bytes | memoryview) -> None:
        drafts = self._lease.folder if self._lease else self._root
        draft = f"{drafts}{os.sep}{DRAFT_PREFIX}{secrets.token_hex(8)}"
        self._drafts[draft] = os.fspath(path)
        with self.fenced():
            with open(draft, "wb") as file:
                self.written += file.write(data)
            if len(self._drafts) >= _DRAFTS_AT_ONCE:
                self._place_drafts()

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
            self.abandon()
            if self._lease and not self._lease.renew():
                raise SupersededError from None
            raise

    def changed(self, path: str | Path) -> None:
        """Notes that ``path`` has appeared or gone. Any folder above it may be new as well."""
        folder = os.fspath(path)
        while folder != self._root and (folder := os.path.dirname(folder)) not in self._unsynced:
            self._unsynced.add(folder)

    def barrier(self) -> None:
        with self.fenced():
            self._place_drafts()
        self._sync(list(filter(os.path.isdir, self._unsynced)))
        self._unsynced.clear()

    def abandon(self) -> None:
        for draft in self._drafts:
            with suppress(OSError):
                os.unlink(draft)
        self._drafts.clear()

    def _place_drafts(self) -> None:
        self._sync(list(self._drafts))
        for draft, path in self._drafts.items():
            if not os.path.isdir(folder := os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            when_free(partial(os.replace, draft, path))
            self.changed(path)
        self._drafts.clear()

    def _sync(self, paths: Sequence[str]) -> None:
        threads = min(len(paths) // _SYNCS_FOR_A_THREAD, _SYNCS_AT_ONCE) or 1

        def sync_share(first: int) -> None:
            for path in paths[first::threads]:
                sync_path(Path(path))
                self.writes += 1

        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(sync_share, range(threads)))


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

    @property
    def written(self) -> int:
        return self._disk.written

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
        self._disk.write(os.path.join(self._folder, key), data)

    def discard(self, key: str) -> None:
        if (path := self._folder / key).exists():
            self._disk.remove(path)

    def barrier(self) -> None:
        self._disk.barrier()

    def abandon(self) -> None:
        self._disk.abandon()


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
