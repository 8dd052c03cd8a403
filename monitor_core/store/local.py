"""A store in a folder. Several servers may share it, and each run has a lease.

Its writes survive a power cut, unlike those of Zarr's own local store, which never syncs. A run is
deleted, put in the bin or restored by renaming it, and so all at once.
"""

import errno
import hashlib
import itertools
import os
import random
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from monitor_core import lease
from monitor_core.filesystem import is_full, refresh, sync_path, when_free
from monitor_core.lease import HeldError, Holder, Lease
from monitor_core.protocol.layout import LEASES, METADATA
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
from monitor_core.store.folders import is_child
from monitor_core.store.record import BinnedRun, decode_group

DRAFT_PREFIX = ".draft-"
_SERVERS = ".servers"
_MAIN = ".main"
_RETRY_SECONDS = 0.01
_KEPT_FILES, _KEPT_FILE_BYTES = 128, 256 * 1024
_ABANDONED_SECONDS = 7 * 86_400

_DRAFTS_AT_ONCE = 1024  # a folder keeps the size that it once had
_SYNCS_AT_ONCE = 16
_SYNCS_FOR_A_THREAD = 3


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
        self._reachable = {self._root}
        """The folders to which the whole way has been synced, or will be at the next barrier."""

    def write(self, path: str | Path, data: bytes | memoryview) -> None:
        drafts = self._lease.folder if self._lease else self._root
        draft = f"{drafts}{os.sep}{DRAFT_PREFIX}{secrets.token_hex(8)}"
        self._drafts[draft] = os.fspath(path)
        with self._abandoning_on_error():
            with open(draft, "wb") as file:
                self.written += file.write(data)
            if len(self._drafts) >= _DRAFTS_AT_ONCE:
                self._place_drafts()

    def remove(self, path: Path) -> None:
        """If it fails, the drafts stay, since the caller may go on without the removal."""
        if self._lease:
            try:
                self._lease.discard(path)
            except OSError:
                self._check_lease()
                raise
        else:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._reachable = {self._root}
        self.changed(path)

    def changed(self, path: str | Path) -> None:
        """Notes that ``path`` has appeared or gone. Any folder above it may be new as well."""
        self._unsynced.add(folder := os.path.dirname(path))
        while folder not in self._reachable:
            self._reachable.add(folder)
            self._unsynced.add(folder := os.path.dirname(folder))

    def barrier(self) -> None:
        with self._abandoning_on_error():
            self._place_drafts()
        self._sync(list(filter(os.path.isdir, self._unsynced)))
        self._unsynced.clear()

    def abandon(self) -> None:
        for draft in self._drafts:
            with suppress(OSError):
                os.unlink(draft)
        self._drafts.clear()
        self._check_lease()

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.abandon()
            raise

    def _check_lease(self) -> None:
        if self._lease and not self._lease.renew():
            raise SupersededError from None

    def _place_drafts(self) -> None:
        self._sync(list(self._drafts))
        for draft, path in self._drafts.items():
            if not os.path.isdir(folder := os.path.dirname(path)):
                if folder in self._reachable:  # it has been removed, and perhaps others above it
                    self._reachable = {self._root}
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

    def remove(self, key: str) -> None:
        self.discard(key)

    def barrier(self) -> None:
        self._disk.barrier()

    def abandon(self) -> None:
        self._disk.abandon()


class _JobFiles(LocalFiles):
    """Keeps small files until the next commit, since the checks read the same ones over and over,
    and each read is a call to a file server."""

    def __init__(self, folder: Path, lease: Lease) -> None:
        super().__init__(folder, lease)
        self._lease = lease
        self._kept: dict[str, bytes] = {}
        """It is replaced and never emptied, so that a read under way cannot put old bytes in."""

    def read(self, key: str) -> bytes | None:
        kept = {} if self._lease.lost or key == METADATA else self._kept
        data = kept.get(key) or super().read(key)
        if data and len(data) <= _KEPT_FILE_BYTES and len(kept) < _KEPT_FILES:
            kept[key] = data
        return data

    def discard(self, key: str) -> None:
        super().discard(key)
        self._kept = {}

    def barrier(self) -> None:
        try:
            super().barrier()
        finally:
            self._kept = {}


Role = Literal["main", "guest", "job"]
"""``jax-monitor serve``, which a folder has one of; ``mc.serve()``; and ``run(store=)``."""


class LocalRoot:
    def __init__(self, folder: Path, role: Role) -> None:
        self.folder = folder
        self.role = role
        self.address = lease.new_address(role)
        self.leases: dict[str, Lease] = {}
        """By run. One that is lost stays, so that the run's files stay fenced."""
        self._taking = threading.Lock()
        self._leased: set[str] = set()
        """The runs that had leases at the last look."""
        try:
            new = [each for each in (folder, *folder.parents) if not each.exists()]
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # one that exists keeps its mode
            for each in new:
                sync_path(each.parent)
            self.make_own_folders()
            if role == "main":
                self._become_main()
        except OSError as error:
            if is_full(error) and folder.is_dir():  # it can still be looked at
                return
            raise StoreError(
                f"the store {folder} cannot be written ({error.strerror}). "
                "Pass a folder that you can write to with --store."
            ) from None

    def folder_of(self, address: str) -> Path:
        """A server's own, for its scratch files and the messages to it."""
        return self.folder / _SERVERS / address

    def make_own_folders(self) -> None:
        """But not a store that was removed."""
        own = self.folder_of(self.address)
        for folder in (self.folder / LEASES, own.parent, own):
            folder.mkdir(exist_ok=True)

    def has_lease(self, run_id: str) -> bool:
        own = self.leases.get(run_id)
        return own is not None and not own.lost

    def take(self, run_id: str, for_job: bool = False) -> str:
        """Takes a run's lease if it can, and returns its holder. ``run_id`` may be any text.

        A job takes it from any other kind of server, so that it never depends on one.
        """

        def outranks(holder: Holder) -> bool:
            yields = for_job and not holder.address.startswith("job-")
            return yields or holder.address == self.address

        with self._taking:
            if _can_be_leased(run_id) and not self.has_lease(run_id):
                try:
                    self.leases[run_id] = Lease(self._place(run_id), self.address, outranks)
                except HeldError as error:
                    return error.holder.address
                for folder in (self.folder, self.folder / run_id):
                    refresh(folder)
        return self.address

    def take_if_unused(self, run_id: str) -> bool:
        """Waits to tell whether a holder is alive, and for one whose run has ended to let go."""
        deadline = time.monotonic() + lease.seconds()
        while lease.held([self._place(run_id)]) or self.take(run_id) != self.address:
            with suppress(ValueError, KeyError):
                if decode_group(self.files(run_id).read(METADATA) or b"")["status"] == "running":
                    return False
            if time.monotonic() > deadline:
                return False
            time.sleep(lease.beat_seconds() / 10)
        return True

    def release(self, run_id: str) -> None:
        with self._taking:
            if own := self.leases.pop(run_id, None):
                own.release()

    def holder(self, run_id: str) -> Holder | None:
        found = lease.look(self._place(run_id)) if _can_be_leased(run_id) else None
        return None if found is None or found.expired else found

    def others_leases(self) -> dict[str, Holder]:
        """By run. It removes those that have expired."""
        found, before = {}, self._leased
        self._leased = set(filter(_can_be_leased, self.children(LEASES)))
        for run_id in self._leased | before:  # only a look forgets a holder that has gone
            with suppress(OSError):
                if not self.has_lease(run_id) and (holder := lease.look(self._place(run_id))):
                    holder.evict() if holder.expired else found.update({run_id: holder})
        return found

    def tidy(self) -> None:
        """Removes what dead servers have left. A live one makes its folder again."""
        os.utime(own := self.folder_of(self.address))
        since = own.stat().st_mtime - _ABANDONED_SECONDS
        for path in own.parent.iterdir():
            with suppress(OSError):
                alive = lease.is_alive(path.name)
                if alive is False or (alive is None and path.stat().st_mtime < since):
                    shutil.rmtree(path)

    def files(self, run_id: str) -> LocalFiles:
        folder, own = self.folder / run_id, self.leases.get(run_id)
        return _JobFiles(folder, own) if own and self.role == "job" else LocalFiles(folder, own)

    def names(self) -> list[str]:
        return [name for name in os.listdir(self.folder) if not name.startswith(".")]

    def stamp(self, run_id: str) -> object:
        """It opens the file, since NFS may answer a stat from its cache."""
        try:
            with open(os.path.join(self.folder, run_id, METADATA), "rb") as file:
                status = os.fstat(file.fileno())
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

    def delete(self, run_id: str, key: str) -> None:
        """``key`` is the run's folder, in the store or in the bin."""
        if own := self.leases.get(run_id):
            Disk(self.folder, own).remove(self.folder / key)
        else:
            with self._briefly(key) as own:
                own.discard(self.folder / key)
        sync_path(self.folder)

    def children(self, key: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return when_free(lambda: os.listdir(self.folder / key))
        return []

    def holds(self, key: str) -> bool:
        with suppress(OSError):
            return bool(when_free((self.folder / key).lstat))
        return False

    def move(self, run_id: str, old: str, new: str) -> None:
        if (own := self.leases.get(run_id)) and not own.renew():
            raise SupersededError
        when_free(lambda: (self.folder / old).rename(self.folder / new))
        for key in (old, new):
            sync_path((self.folder / key).parent)

    def revise(self, key: str, revise: Callable[[bytes | None], bytes | None]) -> bytes | None:
        read = partial(LocalFiles(self.folder).read, key)
        if revise(old := read()) is None:
            return old
        while True:
            with suppress(SupersededError), self._briefly(key) as own:
                if (new := revise(old := read())) is not None:
                    disk = Disk(self.folder, own)
                    disk.write(self.folder / key, new)
                    disk.barrier()
                return new or old

    def close(self) -> None:
        for run_id in list(self.leases):
            self.leases[run_id].release()
        shutil.rmtree(self.folder_of(self.address), ignore_errors=True)

    def _place(self, name: str) -> Path:
        return self.folder / LEASES / name

    @contextmanager
    def _briefly(self, key: str) -> Iterator[Lease]:
        """Waits for the lease of something other than a run."""
        place = self._place(f".{hashlib.sha256(key.encode()).hexdigest()[:16]}")
        for tries in itertools.count(1):
            with suppress(HeldError):
                own = Lease(place, self.address)
                break
            time.sleep(random.uniform(0, min(tries * _RETRY_SECONDS, lease.beat_seconds())))
        try:
            yield own
        finally:
            own.release()

    def _become_main(self) -> None:
        with suppress(HeldError):
            if not lease.held([place := self._place(_MAIN)]):
                self.leases[_MAIN] = Lease(place, self.address)
        if _MAIN not in self.leases:
            self.close()
            raise InUseError(
                f"another jax-monitor server is already using {self.folder}. "
                "Use that server, stop it, or pass another folder with --store."
            )
        for draft in self.folder.glob(f"{DRAFT_PREFIX}*"):  # of an earlier release
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _can_be_leased(run_id: str) -> bool:
    return is_child(run_id) and not run_id.startswith(".")


class LocalBin:
    """The run's lease keeps writers away, so ``even_running`` means nothing here."""

    def __init__(self, root: LocalRoot) -> None:
        self._root = root
        self._changing = threading.Lock()

    def delete(self, run_id: str, even_running: bool) -> None:
        try:
            self._leave_tombstone(run_id)  # first, so that no writer slips in between
        except OSError:  # deleting is how a user makes room in a full store
            self._root.delete(run_id, run_id)
            self._leave_tombstone(run_id)
        else:
            self._root.delete(run_id, run_id)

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
            self._root.move(run.id, run.id, f"{BIN}/{run.id}/{BIN_RUN}")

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
            self._root.move(run_id, f"{BIN}/{run_id}/{BIN_RUN}", run_id)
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
            self._root.delete(run_id, f"{BIN}/{run_id}")

    def _leave_tombstone(self, run_id: str) -> None:
        if re.fullmatch(ID_PATTERN, run_id):  # no writer can name any other folder
            self._root.revise(f"{TOMBSTONES}/{run_id}", lambda old: b"" if old is None else None)
