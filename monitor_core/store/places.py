"""Reads a run's files in a folder or in a bucket, and lets Zarr fetch them."""

import asyncio
import builtins
import json
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Protocol

from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from monitor_core.protocol.layout import METADATA
from monitor_core.sharing import when_free
from monitor_core.store import damage, s3
from monitor_core.store.damage import Entry


class Place(Protocol):
    @property
    def run_id(self) -> str: ...

    def describe(self, key: str) -> str:
        """A file's path or address, for messages."""

    def fetch(self, key: str) -> bytes:
        """Raises FileNotFoundError for a file that is not there."""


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
        raise FileNotFoundError(f"{damage.sentence(place.describe(key), 'is missing')}.") from None


class ArrayStore(Store):
    """One array's files. A chunk that is missing or cut short is an error, not zeros."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, place: Place, prefix: str) -> None:
        super().__init__(read_only=True)
        self._place, self._prefix = place, prefix
        self.metadata = json.loads(fetch_counted(place, f"{prefix}/{METADATA}"))

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer:
        if byte_range is not None:  # only shards are read in parts, and a run has none
            self._refuse()
        data = await asyncio.to_thread(fetch_counted, self._place, f"{self._prefix}/{key}")
        if not damage.Chunking(self.metadata).holds(data):
            raise ValueError(f"{key} is cut short")
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        self._refuse()

    async def set(self, key: str, value: Buffer) -> None:
        self._refuse()

    async def delete(self, key: str) -> None:
        self._refuse()

    def list(self) -> AsyncIterator[str]:
        self._refuse()

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        self._refuse()

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise NotImplementedError("This store only reads whole files.")
