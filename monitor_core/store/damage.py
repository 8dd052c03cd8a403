"""Tells whether a run still has all the files that its commit record counts on.

Zarr takes a missing chunk for one of zeros, and Blosc reads past the end of one that is cut short.
Either would invent values. Every chunk of a committed row was written, so both are damage.

``find`` looks at a whole run, ``Audits`` remembers what it found, and ``guarded`` checks each chunk
as the writer reads it.
"""

import gzip
import itertools
import json
import math
import re
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath, WrapperStore

from monitor_core.protocol.layout import INDEX, METADATA
from monitor_core.store.files import DamagedRunError, Entry, Files, Listable, OutageError, sentence
from monitor_core.store.record import SeriesGroup

LISTED_RUNS = 100
"""How many of its first runs a list looks at. For the rest it only reads the record."""
DECODING_ERRORS = (ValueError, RuntimeError, EOFError, zlib.error, gzip.BadGzipFile)
"""What Zarr and its codecs raise for a file with the wrong bytes."""

_BLOSC_HEADER = slice(0, 16)  # it ends with the length of the chunk
_GZIP_TRAILER = slice(-4, None)  # the length of what is inside, which level 0 only frames
_GZIP_FRAME_BYTES = 64
_GZIP_GROWTH = 1.01
_REMOTE_PEEKS = 16
"""At so many of an array's last chunks. Of the others, only the size is looked at."""
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Chunking:
    """How one array is cut into files."""

    metadata: Mapping[str, Any]

    @property
    def shape(self) -> list[int]:
        return list(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    def keys(self, rows: int) -> Iterator[str]:
        """Of the chunks that hold the first ``rows``."""
        encoding = self.metadata["chunk_key_encoding"]
        prefix = ["c"] if encoding["name"] == "default" else []
        separator = encoding["configuration"]["separator"]
        lengths = (rows, *self.metadata["shape"][1:])
        counts = (range(-(-whole // part)) for whole, part in zip(lengths, self.shape, strict=True))
        return (separator.join([*prefix, *map(str, at)]) for at in itertools.product(*counts))

    @property
    def length_field(self) -> slice | None:
        """The bytes at one end of a chunk that state its length."""
        last = self.metadata["codecs"][-1]
        if last["name"] == "gzip" and last["configuration"]["level"] == 0:
            return _GZIP_TRAILER
        return _BLOSC_HEADER if last["name"] == "blosc" else None

    def is_whole(self, size: int, length_field: bytes | None = None) -> bool:
        """Whether a chunk is as long as it should be. Its size alone tells less."""
        least = 1
        codecs = [codec["name"] for codec in self.metadata["codecs"]]
        if codecs == ["bytes"] or (codecs == ["bytes", "gzip"] and self.length_field):
            least = math.prod(self.shape) * np.dtype(self.metadata["data_type"]).itemsize
        if size < least or length_field is None:
            return size >= least
        stated = int.from_bytes(length_field[-4:], "little")
        if self.length_field == _GZIP_TRAILER:
            return 0 < stated < size <= stated * _GZIP_GROWTH + _GZIP_FRAME_BYTES
        return _BLOSC_HEADER.stop <= stated <= size

    def holds(self, chunk: bytes | memoryview) -> bool:
        """Whether these bytes can be a whole chunk."""
        return self.is_whole(
            len(chunk), bytes(chunk[self.length_field]) if self.length_field else None
        )


def find(
    files: Listable, rows: Mapping[str, int], listing: Mapping[str, Entry] | None = None
) -> str | None:
    """The first damage, as a sentence. ``rows`` are those committed, by their series' folder.

    It reads no values, and the run may be written meanwhile.
    """
    folders = [folder for folder, count in rows.items() if count]
    listed = files.listing(folders) if listing is None else listing

    def arrays_of(folder: str) -> list[str]:
        with _looking_at(files, f"{folder}/{METADATA}"):
            arrays = SeriesGroup.read(folder, files.fetch).arrays
            return [f"{folder}/{name}" for name in (*(leaf.path for leaf in INDEX), *arrays)]

    def check(array: str) -> None:
        count = rows[array.partition("/")[0]]
        with _looking_at(files, key := f"{array}/{METADATA}"):
            chunking = Chunking(json.loads(files.fetch(key)))
            if chunking.metadata["shape"][0] < count:
                raise _DamageError(sentence(files.describe(key), "has too few rows"))
            keys = [f"{array}/{chunk}" for chunk in chunking.keys(count)]
        for from_end, key in enumerate(reversed(keys)):
            with _looking_at(files, key):
                if not _is_whole(files, chunking, key, listed.get(key), from_end):
                    raise _DamageError(sentence(files.describe(key), "is cut short"))

    try:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            each: Any = pool.map if files.is_remote else map
            list(each(check, [array for own in each(arrays_of, folders) for array in own]))
    except _DamageError as error:
        return str(error)
    return None


class _DamageError(Exception):
    pass


@contextmanager
def _looking_at(files: Listable, key: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise _DamageError(sentence(files.describe(key), "is missing")) from None
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise _DamageError(sentence(files.describe(key), "cannot be read")) from None


def _is_whole(
    files: Listable, chunking: Chunking, key: str, listed: Entry | None, from_end: int
) -> bool:
    """The listing only saves requests: a file that it lacks may have been written since."""
    length_field = chunking.length_field
    if listed and (length_field is None or (files.is_remote and from_end >= _REMOTE_PEEKS)):
        return chunking.is_whole(listed.size)
    size, found = files.peek(key, length_field or _BLOSC_HEADER)
    return chunking.is_whole(size, found if length_field else None)


_KEPT = 4096
_FEW_FILES = 1000
_REST_PER_FILE_SECONDS = 0.001
"""For a run with more than a few, since even to list them takes a while."""


class _Audit(NamedTuple):
    damage: str | None
    rows: Mapping[str, int]
    fingerprint: int
    good_until: float


class Audits:
    """It blocks, and may be called on any thread."""

    def __init__(self) -> None:
        self._known: dict[str, _Audit] = {}
        self._guard = threading.Lock()

    def found_damage(self, run_id: str) -> bool:
        """At its last audit."""
        known = self._known.get(run_id)
        return bool(known and known.damage)

    def damage(self, files: Files, rows: Mapping[str, int], to_write: bool = False) -> str | None:
        """As a sentence without the full stop. ``rows`` are those committed, by folder."""
        if not (folders := [folder for folder, count in rows.items() if count]):
            return None
        known = self._known.get(files.id)
        if known and known.rows == rows and not to_write and time.monotonic() < known.good_until:
            return known.damage
        try:
            listing = files.place.listing(folders)
            fingerprint = hash(frozenset(listing.items()))
            if known and (known.rows, known.fingerprint) == (rows, fingerprint):
                found = known.damage
            else:
                found = find(files.place, rows, listing)
        except OSError as error:
            if files.owner:
                raise OutageError(str(error).rstrip(".")) from None
            return f"{error.filename} cannot be read ({error.strerror}). Check its permissions"
        rest = max(len(listing) - _FEW_FILES, 0) * _REST_PER_FILE_SECONDS
        with self._guard:
            self._known.pop(files.id, None)
            self._known[files.id] = _Audit(found, rows, fingerprint, time.monotonic() + rest)
            if len(self._known) > _KEPT:
                del self._known[next(iter(self._known))]
        return found


def guarded(array: "zarr.Array[Any]", rows: int, where: str) -> "zarr.Array[Any]":
    """The same array, whose first ``rows`` must be there. ``where`` is its path, for messages."""
    chunking = Chunking(array.metadata.to_dict())
    path = StorePath(_Guard(array.store, chunking, rows, where))
    return zarr.Array(zarr.AsyncArray(array.metadata, path, array.config))


class _Guard(WrapperStore[Store]):
    def __init__(self, store: Store, chunking: Chunking, rows: int, where: str) -> None:
        super().__init__(store)
        self._chunking, self._rows, self._where = chunking, rows, where

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if not self._has_rows(key):
            return None  # whatever an unfinished commit left there is of no use
        value = await self._store.get(key, prototype, byte_range)
        if value is None and await self._store.exists(key):
            raise OutageError(f"{self._where}/{key} was missing for a moment")
        return self._checked(key, value)

    def get_sync(self, key: str, **options: Any) -> Buffer | None:
        """Zarr takes this way, if it is set to, where the store has it too."""
        store: Any = self._store
        return self._checked(key, store.get_sync(key, **options)) if self._has_rows(key) else None

    def _has_rows(self, key: str) -> bool:
        return int(re.findall(r"\d+", key)[0]) * self._chunking.shape[0] < self._rows

    def _checked(self, key: str, value: Buffer | None) -> Buffer:
        if value is None:
            raise DamagedRunError.at(f"{self._where}/{key}", "is missing")
        if not self._chunking.holds(value.as_numpy_array().data):
            raise DamagedRunError.at(f"{self._where}/{key}", "is cut short")
        return value
