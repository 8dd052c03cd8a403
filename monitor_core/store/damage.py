"""Tells whether a run still has all the files that its commit record counts on.

Zarr takes a missing chunk for one of zeros, and Blosc reads past the end of one that is cut short.
Either would invent values. Every chunk of a committed row was written, so both are damage.
"""

import gzip
import itertools
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from monitor_core.protocol.layout import INDEX, METADATA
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


class Entry(NamedTuple):
    size: int
    version: object
    """Changes when the file is written."""


class Listable(Protocol):
    """A run's files in a folder or a bucket."""

    @property
    def is_remote(self) -> bool:
        """Whether each look at a file takes a request."""

    def describe(self, key: str) -> str: ...

    def fetch(self, key: str) -> bytes: ...

    def peek(self, key: str, end: slice) -> tuple[int, bytes]:
        """A file's size, and its first or last bytes, at one moment. Raises FileNotFoundError."""

    def listing(self, folders: list[str]) -> dict[str, Entry]:
        """By key, at least the files in these folders and in their subfolders."""


def sentence(file: str, fault: str) -> str:
    """Without the full stop."""
    return f"The run is damaged: {file} {fault}. Restore it from a backup"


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
    def telltale(self) -> slice | None:
        """The bytes at one end of a chunk that state its length."""
        last = self.metadata["codecs"][-1]
        if last["name"] == "gzip" and last["configuration"]["level"] == 0:
            return _GZIP_TRAILER
        return _BLOSC_HEADER if last["name"] == "blosc" else None

    def is_whole(self, size: int, telltale: bytes | None = None) -> bool:
        """Whether a chunk is as long as it should be. Its size alone tells less."""
        least = 1
        codecs = [codec["name"] for codec in self.metadata["codecs"]]
        if codecs == ["bytes"] or (codecs == ["bytes", "gzip"] and self.telltale):
            least = math.prod(self.shape) * np.dtype(self.metadata["data_type"]).itemsize
        if size < least or telltale is None:
            return size >= least
        stated = int.from_bytes(telltale[-4:], "little")
        if self.telltale == _GZIP_TRAILER:
            return 0 < stated < size <= stated * _GZIP_GROWTH + _GZIP_FRAME_BYTES
        return _BLOSC_HEADER.stop <= stated <= size

    def holds(self, chunk: bytes | memoryview) -> bool:
        """Whether these bytes can be a whole chunk."""
        return self.is_whole(len(chunk), bytes(chunk[self.telltale]) if self.telltale else None)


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
    telltale = chunking.telltale
    if listed and (telltale is None or (files.is_remote and from_end >= _REMOTE_PEEKS)):
        return chunking.is_whole(listed.size)
    size, found = files.peek(key, telltale or _BLOSC_HEADER)
    return chunking.is_whole(size, found if telltale else None)
