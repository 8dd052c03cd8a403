"""How to reach one run's files, wherever they lie, and the errors that this raises.

A reader takes a ``Place``. The writer takes ``Files``, which ``local`` and ``bucket`` implement.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from monitor_core.filesystem import when_free
from monitor_core.protocol.layout import METADATA
from monitor_core.store import s3

_REQUESTS_AT_ONCE = 8
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Place(Protocol):
    """A run's files, to read: in a folder, in a bucket, or through a server."""

    @property
    def run_id(self) -> str: ...

    @property
    def is_remote(self) -> bool:
        """Whether each look at a file takes a request."""

    def describe(self, key: str) -> str:
        """A file's path or address, for messages."""

    def fetch(self, key: str) -> bytes:
        """Raises FileNotFoundError for a file that is not there."""

    def preloaded(self) -> "Place":
        """The same, perhaps with the small files of the run's series as they are now."""


class Entry(NamedTuple):
    size: int
    version: object
    """Changes when the file is written."""


class Listable(Place, Protocol):
    """A run's files in a folder or a bucket."""

    def peek(self, key: str, end: slice) -> tuple[int, bytes]:
        """A file's size, and its first or last bytes, at one moment. Raises FileNotFoundError."""

    def listing(self, folders: list[str]) -> dict[str, Entry]:
        """By key, at least the files in these folders and in their subfolders."""


def for_each(
    place: Place, action: Callable[[_Item], _Result], items: Sequence[_Item]
) -> list[_Result]:
    """Requests overlap, since each takes long. If one fails, none is left under way."""
    if not place.is_remote or len(items) < 2:
        return list(map(action, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, items))


def sentence(file: str, fault: str) -> str:
    """Without the full stop."""
    return f"The run is damaged: {file} {fault}. Restore it from a backup"


@dataclass(frozen=True)
class OnDisk:
    path: Path
    is_remote: ClassVar[bool] = False

    @property
    def run_id(self) -> str:
        return self.path.resolve().name

    def describe(self, key: str) -> str:
        return str(self.path / key)

    def fetch(self, key: str) -> bytes:
        return when_free((self.path / key).read_bytes)

    def preloaded(self) -> Self:
        return self

    def peek(self, key: str, end: slice) -> tuple[int, bytes]:
        with when_free(lambda: (self.path / key).open("rb", buffering=0)) as file:
            start, stop, _ = end.indices(size := os.fstat(file.fileno()).st_size)
            file.seek(start)
            return size, file.read(stop - start)

    def listing(self, folders: list[str]) -> dict[str, Entry]:
        found, waiting = {}, list(folders)
        while waiting:
            folder = waiting.pop()
            # A file may go while the run is written, and then the rest is just not listed.
            with suppress(FileNotFoundError, NotADirectoryError):
                for entry in list(os.scandir(os.path.join(self.path, folder))):
                    key = f"{folder}/{entry.name}"
                    if not entry.is_dir():
                        status = entry.stat()
                        found[key] = Entry(status.st_size, (status.st_ino, status.st_ctime_ns))
                    elif "/" not in folder:
                        waiting.append(key)
        return found


@dataclass(frozen=True)
class InBucket:
    store: Any
    url: str
    folder: str = ""
    """The run's, with a slash after it, if ``url`` is that of its store."""
    is_remote: ClassVar[bool] = True

    @property
    def run_id(self) -> str:
        return f"{self.url}/{self.folder}".rstrip("/").rpartition("/")[2]

    def describe(self, key: str) -> str:
        return f"{self.url}/{self.folder}{key}"

    def fetch(self, key: str) -> bytes:
        return s3.fetch(self.store, self.url, self.folder + key)

    def preloaded(self) -> Self:
        return self

    def peek(self, key: str, end: slice) -> tuple[int, bytes]:
        return s3.peek(self.store, self.url, self.folder + key, end)

    def listing(self, folders: list[str]) -> dict[str, Entry]:
        return {
            each["path"].removeprefix(self.folder): Entry(each["size"], each["e_tag"])
            for each in s3.objects(self.store, self.url, self.folder)
        }


def fetch_counted(place: Place, key: str) -> bytes:
    """A file that the run's record counts on."""
    try:
        return place.fetch(key)
    except (FileNotFoundError, NotADirectoryError):
        place.fetch(METADATA)  # if the whole run has gone meanwhile, this says so
        raise FileNotFoundError(f"{sentence(place.describe(key), 'is missing')}.") from None


# The server's own entries in a store; docs/formats/store.md says what each holds.
BIN, BIN_ENTRY, BIN_RUN = ".bin", "slip", "run"
NOTES = ".notes"
RUN_NOTES = f"{NOTES}/runs"
TOMBSTONES = ".deleted"


class StoreError(Exception):
    """The store cannot be used; the message says what to do."""


class DamagedRunError(RuntimeError):
    @classmethod
    def at(cls, file: str, fault: str) -> Self:
        return cls(f"{sentence(file, fault)}.")


class ForeignError(OSError):
    """Files that jax-monitor did not write are in the way, and it leaves them alone."""


class OutageError(ConnectionError):
    """The store does not answer just now, which says nothing about the run."""


class SupersededError(Exception):
    """Another server has taken the run over, or has deleted it."""


class Files(Protocol):
    """A run's files, to write. Keys are relative to its group, with ``/`` between parts."""

    id: str
    owner: str | None
    """Set if other servers may write here too. A write then needs the record to name this owner,
    and raises SupersededError otherwise."""

    place: Listable
    """The same files, as a reader sees them."""

    @property
    def writes(self) -> int:
        """How many files and folders it has synced. It rises while a commit advances."""

    @property
    def written(self) -> int:
        """The bytes of those files."""

    def describe(self, key: str = "") -> str:
        """The path or address, for messages."""

    def exists(self) -> bool:
        """Whether the run has a record."""

    def is_empty(self, folder: str = "") -> bool:
        """Whether nothing lies at that key or below it."""

    def folders(self) -> list[str]: ...

    def read(self, key: str) -> bytes | None:
        """None if there is no such file."""

    def write(self, key: str, data: bytes | memoryview) -> None:
        """The file may stay as it was until the next barrier. Files change in the order given."""

    def discard(self, key: str) -> None:
        """Removes a file or a folder, unless there is an owner: a late deletion has no fence."""

    def remove(self, key: str) -> None:
        """Removes a file whose name is never used again, which needs no fence."""

    def barrier(self) -> None:
        """Returns once all that was written would survive a power cut."""

    def abandon(self) -> None:
        """After a failure: drops the writes that still wait for a barrier.

        It may raise SupersededError, if that is what caused the failure.
        """


def fetch(files: Files, key: str) -> bytes:
    if (data := files.read(key)) is None:
        raise FileNotFoundError(files.describe(key))
    return data
