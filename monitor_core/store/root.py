"""The store: a folder or a bucket of runs. It lists them, and finds each one's files."""

import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import platformdirs

from monitor_core.protocol.layout import METADATA
from monitor_core.store import s3
from monitor_core.store.damage import Audits
from monitor_core.store.files import (
    BIN,
    NOTES,
    RUN_NOTES,
    TOMBSTONES,
    Files,
    ForeignError,
    StoreError,
    SupersededError,
)
from monitor_core.store.folders import is_child
from monitor_core.store.local import InUseError, LocalBin, LocalRoot, Role
from monitor_core.store.record import BinnedRun

if TYPE_CHECKING:
    from monitor_core.store.bucket import BucketRoot
    from monitor_core.store.bucket_bin import BucketBin

__all__ = ["Store", "StoreError"]

_READS_AT_ONCE = 16
_CACHE = ".cache"
_JOBS = ".jobs"


class Store:
    """Other servers may use it at the same time."""

    def __init__(self, location: str | Path, role: Role = "guest") -> None:
        self.shared = "://" in str(location)
        """Whether it is a bucket, which several dashboards may serve."""
        self.audits = Audits()
        self._root: LocalRoot | BucketRoot
        self._bin: LocalBin | BucketBin
        if self.shared:
            self.location = str(location).rstrip("/")
            self._root, self._bin = _open_bucket(str(location))
            self._local = _borrow_folder()
        else:
            self._root = self._local = LocalRoot(Path(location).expanduser().resolve(), role)
            self._bin = LocalBin(self._local)
            self.location = str(self._local.folder)

    @property
    def folder(self) -> LocalRoot | None:
        return None if self.shared else self._local

    def files(self, run_id: str) -> Files:
        return self._root.files(run_id)

    def has(self, run_id: str) -> bool:
        """``run_id`` may be any text."""
        return is_child(run_id) and self.files(run_id).exists()

    def run_ids(self) -> set[str]:
        """Some may have no record, since to ask would take a call for each."""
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
        shutil.rmtree(self._local.folder / RUN_NOTES / run_id, ignore_errors=True)

    def read_note(self, run_id: str | None, name: str) -> bytes | None:
        """Notes are what all servers know of a run, or with None of the store, beside its group."""
        return self._root.read(NOTES, _note_key(run_id, name).removeprefix(f"{NOTES}/"))

    def revise_note(
        self, run_id: str | None, name: str, revise: Callable[[bytes | None], bytes | None]
    ) -> None:
        """Changes it atomically, unless ``revise`` returns None. That may be called again."""
        self._root.revise(_note_key(run_id, name), revise)

    def delete(self, run_id: str, even_running: bool = True) -> None:
        """The run goes all at once, so that a crash leaves no part of it in view.

        In a bucket this and the next few raise SupersededError if another server came between.
        """
        self._check_own(run_id)
        self.drop_cache(run_id)
        self._bin.delete(run_id, even_running)

    def put_in_bin(self, run: BinnedRun, even_running: bool = True) -> None:
        """To all else it is then deleted."""
        self._check_own(run.id)
        self._bin.put(run, even_running)
        shutil.rmtree(self.cache(run.id), ignore_errors=True)

    def binned(self) -> list[BinnedRun]:
        """The latest first."""
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            found = filter(None, pool.map(self._bin.entry, self.ever_binned()))
        return sorted(found, key=lambda run: run.deleted, reverse=True)

    def ever_binned(self) -> set[str]:
        """The ids of the runs in the bin and, in a bucket, of some that have left it."""
        return set(self._root.children(BIN))

    def is_in_bin(self, run_id: str) -> bool:
        """``run_id`` may be any text."""
        return is_child(run_id) and self._bin.holds(run_id)

    def restore(self, run_id: str) -> None:
        """Raises FileNotFoundError unless the run is in the bin."""
        self._bin.restore(run_id)

    def purge(self, run_id: str, expired_by: float | None = None) -> None:
        """Deletes for good what the bin has of a run; with a time, only if that has expired."""
        if self._bin.purge(run_id, expired_by) and not self.has(run_id):
            self.drop_cache(run_id)

    def purge_expired(self) -> None:
        for run_id in self.ever_binned():
            with suppress(SupersededError, OSError):
                self.purge(run_id, time.time())

    def bring_back(self, run_id: str, anew: bool = False) -> None:
        """For a writer: restores a run from the bin, or else lets it be made anew.

        With ``anew`` it stays in the bin, but for a bucket's, where it lies in the new one's place.
        """
        if self.is_in_bin(run_id) and (self.shared or not anew):
            self.restore(run_id)
        else:
            self._bin.make_way(run_id)

    def was_deleted(self, run_id: str) -> bool:
        """Whether it ever was. It may have been restored since, or copied back in."""
        return self._root.read(TOMBSTONES, run_id) is not None

    def revise_jobs(self, key: str, revise: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Changes a list of multi-host jobs atomically, unless ``revise`` returns None."""
        return self._root.revise(f"{_JOBS}/{key}", revise)

    def scratch_file(self) -> IO[bytes]:
        """Not in the system's temporary folder, which is often memory."""
        return tempfile.TemporaryFile(dir=self._local.folder_of(self._local.address))

    def check(self) -> None:
        """Raises OutageError if a bucket does not answer."""
        if not isinstance(self._root, LocalRoot):
            self._root.check()

    def close(self) -> None:
        self._local.close()

    def _check_own(self, run_id: str) -> None:
        if _is_foreign(files := self.files(run_id)):
            raise ForeignError(
                f"{files.describe()} is Zarr data that jax-monitor did not write, so it is not "
                "deleted. Move it out of the store, or delete it yourself."
            )


def _is_foreign(files: Files) -> bool:
    """Whether it is a sound Zarr node, but not a run. A damaged one may be either."""
    with suppress(ValueError, AttributeError, TypeError):
        document = json.loads(files.read(METADATA) or "")
        return "node_type" in document and "commit" not in document.get("attributes", {})
    return False


def _note_key(run_id: str | None, name: str) -> str:
    return f"{RUN_NOTES}/{run_id}/{name}" if run_id else f"{NOTES}/{name}"


def _open_bucket(url: str) -> "tuple[BucketRoot, BucketBin]":
    try:
        bucket = s3.connect(url)
    except (ImportError, ValueError) as error:
        raise StoreError(f"--store: {error}") from None
    from monitor_core.store.bucket import BucketRoot  # these need the extra
    from monitor_core.store.bucket_bin import BucketBin

    root = BucketRoot(bucket, url.rstrip("/"))
    return root, BucketBin(root)


def _borrow_folder() -> LocalRoot:
    """One that no other server is using, emptied of its last user's caches."""
    home = platformdirs.user_cache_path("jax-monitor", appauthor=False)
    for number in itertools.count():
        try:
            with suppress(InUseError):
                local = LocalRoot(home / f"server-{number}", "main")
                break
        except StoreError:
            raise StoreError(
                f"a store in a bucket needs {home} for its caches, and that cannot be written. "
                "Set XDG_CACHE_HOME to a folder that can."
            ) from None
    with suppress(OSError):  # an earlier release made it, and its caches hold users' rows
        local.folder.chmod(0o700)
    shutil.rmtree(local.folder / _CACHE, ignore_errors=True)
    return local
