"""The store is a folder or a bucket of runs. This module lists them, and finds each one's files."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import platformdirs
from pydantic import ValidationError

from monitor_client.protocol.messages import ID_PATTERN
from monitor_client.remote import buckets
from monitor_server.store import groups
from monitor_server.store.audits import Audits
from monitor_server.store.backends.disk import DRAFT_PREFIX
from monitor_server.store.backends.local import InUseError, LocalRoot
from monitor_server.store.files import Files, ForeignError, StoreError
from monitor_server.store.folders import is_child
from monitor_server.store.record import BinnedRun

if TYPE_CHECKING:
    from monitor_server.store.backends.bucket import BucketRoot

__all__ = ["Store", "StoreError"]

_BIN = ".bin"
_SLIP = "slip"
_KEPT = "run"
_READS_AT_ONCE = 16
_CACHE = ".cache"
_JOBS = ".jobs"
_NOTES = ".notes"
_RUNS = "runs"
_TOMBSTONES = ".deleted"


class Store:
    """A folder is held against other servers until ``close``. A bucket may be shared."""

    def __init__(self, location: str | Path) -> None:
        self.shared = "://" in str(location)
        self.audits = Audits()
        self._root: LocalRoot | BucketRoot
        if self.shared:
            self.location = str(location).rstrip("/")
            self._root = _open_bucket(str(location))
            self._local = _borrow_folder()
        else:
            self._root = self._local = LocalRoot(Path(location).expanduser().resolve())
            self.location = str(self._local.folder)

    def files(self, run_id: str) -> Files:
        return self._root.files(run_id)

    def has(self, run_id: str) -> bool:
        """``run_id`` may be any text."""
        return is_child(run_id) and self.files(run_id).exists()

    def run_ids(self) -> set[str]:
        """In a bucket, also of runs that are half copied or half deleted, and have no record."""
        return set(filter(is_child, self._root.names()))

    def stamp(self, run_id: str) -> object:
        """Changes with a run's record. In a bucket it is always None, since asking is slow."""
        return self._root.stamp(run_id) if isinstance(self._root, LocalRoot) else None

    def stamp_of_listing(self) -> int | None:
        """Changes when a run comes or goes. In a bucket it is always None."""
        if isinstance(self._root, LocalRoot):
            with suppress(OSError):
                return self._root.folder.stat().st_mtime_ns
        return None

    def read_file(self, run_id: str, key: str) -> bytes | None:
        """A Zarr key of a run that exists. ``key`` may be any text."""
        return self._root.read(run_id, key)

    def cache(self, run_id: str) -> Path:
        """A local folder, perhaps not made yet, for what can be rebuilt from the run."""
        return self._local.folder / _CACHE / run_id

    def drop_cache(self, run_id: str) -> None:
        shutil.rmtree(self.cache(run_id), ignore_errors=True)
        shutil.rmtree(self._local.folder / _NOTES / _RUNS / run_id, ignore_errors=True)

    def read_note(self, run_id: str | None, name: str) -> bytes | None:
        """Notes are what all servers know of a run, or with None of the store, beside its group."""
        return self._root.read(_NOTES, _note_key(run_id, name))

    def revise_note(
        self, run_id: str | None, name: str, revise: Callable[[bytes | None], bytes | None]
    ) -> None:
        """Changes it atomically, unless ``revise`` returns None. That may be called again."""
        self._root.revise(f"{_NOTES}/{_note_key(run_id, name)}", revise)

    def delete(self, run_id: str) -> None:
        """The run goes all at once, so that a crash leaves no part of it in view."""
        self._check_own(run_id)
        self.drop_cache(run_id)
        if self.shared:
            self._root.delete(f"{_NOTES}/{_RUNS}/{run_id}")
        try:
            self._leave_tombstone(run_id)  # first, so that no writer slips in between
        except OSError:  # deleting is how a user makes room in a full store
            self._root.delete(run_id)
            self._leave_tombstone(run_id)
        else:
            self._root.delete(run_id)

    def put_in_bin(self, run: BinnedRun) -> None:
        """To all else it is then deleted. It takes the place of one with its id in the bin."""
        self._check_own(run.id)
        self._drop_from_bin(run.id)
        self._root.revise(f"{_BIN}/{run.id}/{_SLIP}", lambda _: run.model_dump_json().encode())
        self._leave_tombstone(run.id)
        self._root.hide(run.id, f"{_BIN}/{run.id}/{_KEPT}")
        shutil.rmtree(self.cache(run.id), ignore_errors=True)

    def binned(self) -> list[BinnedRun]:
        """The latest first."""
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            found = filter(None, pool.map(self._read_slip, self._root.children(_BIN)))
        return sorted(found, key=lambda run: run.deleted, reverse=True)

    def is_in_bin(self, run_id: str) -> bool:
        """``run_id`` may be any text."""
        return is_child(run_id) and self._root.holds(f"{_BIN}/{run_id}/{_KEPT}")

    def restore(self, run_id: str) -> None:
        """Of a run that is in the bin."""
        files = self.files(run_id)
        if files.exists() or not (self.shared or files.is_empty()):
            raise ForeignError(
                f"{files.describe()} is in use again, so the run cannot go back there. Delete or "
                "move that first."
            )
        self._root.reveal(run_id, f"{_BIN}/{run_id}/{_KEPT}")
        self._drop_from_bin(run_id)

    def purge(self, run_id: str) -> None:
        """Deletes for good what the bin has of a run."""
        if not self.has(run_id):
            self.drop_cache(run_id)
            if self.shared:  # there its arrays have stayed in their place
                self._root.delete(f"{_NOTES}/{_RUNS}/{run_id}")
                self._root.delete(run_id)
        self._drop_from_bin(run_id)

    def was_deleted(self, run_id: str) -> bool:
        """Whether it ever was. It may have been restored since, or copied back in."""
        return self._root.read(_TOMBSTONES, run_id) is not None

    def revise_jobs(self, key: str, revise: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Changes a list of multi-host jobs atomically, unless ``revise`` returns None."""
        return self._root.revise(f"{_JOBS}/{key}", revise)

    def scratch_file(self) -> IO[bytes]:
        """Not in the system's temporary folder, which is often memory."""
        return tempfile.TemporaryFile(dir=self._local.folder, prefix=DRAFT_PREFIX)

    def check(self) -> None:
        """Raises OutageError if a bucket does not answer."""
        if not isinstance(self._root, LocalRoot):
            self._root.check()

    def close(self) -> None:
        self._local.close()

    def _check_own(self, run_id: str) -> None:
        if groups.is_foreign(files := self.files(run_id)):
            raise ForeignError(
                f"{files.describe()} is Zarr data that jax-monitor did not write, so it is not "
                "deleted. Move it out of the store, or delete it yourself."
            )

    def _read_slip(self, run_id: str) -> BinnedRun | None:
        with suppress(ValidationError):
            run = BinnedRun.model_validate_json(self._root.read(_BIN, f"{run_id}/{_SLIP}") or "")
            return run if run.id == run_id and self.is_in_bin(run_id) else None
        return None

    def _drop_from_bin(self, run_id: str) -> None:
        with suppress(FileNotFoundError):
            self._root.delete(f"{_BIN}/{run_id}")

    def _leave_tombstone(self, run_id: str) -> None:
        if re.fullmatch(ID_PATTERN, run_id):  # no writer can name any other folder
            self._root.revise(f"{_TOMBSTONES}/{run_id}", lambda old: b"" if old is None else None)


def _note_key(run_id: str | None, name: str) -> str:
    return f"{_RUNS}/{run_id}/{name}" if run_id else name


def _open_bucket(url: str) -> "BucketRoot":
    try:
        bucket = buckets.connect(url)
    except (ImportError, ValueError) as error:
        raise StoreError(f"--store: {error}") from None
    from monitor_server.store.backends.bucket import BucketRoot  # it needs the extra

    return BucketRoot(bucket, url.rstrip("/"))


def _borrow_folder() -> LocalRoot:
    """One that no other server on this machine is using, emptied of its last user's caches."""
    home = platformdirs.user_cache_path("jax-monitor", appauthor=False)
    for number in itertools.count():
        try:
            with suppress(InUseError):
                local = LocalRoot(home / f"server-{number}")
                break
        except StoreError:
            raise StoreError(
                f"a store in a bucket needs {home} for its caches, and that cannot be written. "
                "Set XDG_CACHE_HOME to a folder that can."
            ) from None
    shutil.rmtree(local.folder / _CACHE, ignore_errors=True)
    return local
