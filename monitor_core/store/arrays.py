"""One Zarr array: its metadata, and the way between its rows and the bytes of its chunks.

The files are those that Zarr would write, and the tests hold them to that. But Zarr takes about a
millisecond for each call, and a run of 500 names has 2,500 arrays. Also, it takes a missing chunk
for one of zeros, and Blosc reads past the end of one that is cut short. Here both are errors.
"""

import gzip
import itertools
import json
import math
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numcodecs import Blosc, VLenUTF8, blosc

from monitor_core.protocol.layout import METADATA
from monitor_core.protocol.records import Array, Leaf
from monitor_core.store.files import Place, for_each, sentence

Pick = int | slice | Array
"""Some places along one axis."""

_DECODING_ERRORS = (ValueError, RuntimeError, EOFError, zlib.error, gzip.BadGzipFile)
_BLOSC_HEADER = slice(0, 16)  # it ends with the length of the chunk
_GZIP_TRAILER = slice(-4, None)  # the length of what is inside, which level 0 only frames
_GZIP_FRAME_BYTES = 64
_GZIP_GROWTH = 1.01
_DENSE = 1.25
_NUMBERS = {"name": "bytes", "configuration": {"endian": "little"}}
_TEXT = {"name": "vlen-utf8", "configuration": {}}
_FILL_VALUES = {"b": False, "f": 0.0, "c": [0.0, 0.0], "O": ""}

blosc.use_threads = False  # its own pool is for one caller at a time, and does not survive a fork


@dataclass(frozen=True)
class Chunking:
    """How one array is cut into files, as its ``zarr.json`` says."""

    metadata: Mapping[str, Any]

    @classmethod
    def new(cls, leaf: Leaf, chunk: Sequence[int], unique: bool, **fields: object) -> Self:
        """With ``unique``, no two writes of a chunk have the same bytes."""
        dtype = leaf.numpy_dtype
        codecs: list[object] = [_TEXT if leaf.is_string else _NUMBERS]
        if leaf.kind:
            codecs.append(_blosc("zstd", "noshuffle", 1))
        elif chunk[0] > 1:  # large rows are mostly floats, which hardly compress
            codecs.append(_blosc("lz4", "shuffle", dtype.itemsize))
        if unique:  # its header has room for that
            codecs.append({"name": "gzip", "configuration": {"level": 0}})
        return cls(
            {
                "zarr_format": 3,
                "node_type": "array",
                "data_type": leaf.dtype,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
                "chunk_key_encoding": _flat_keys("default"),
                "fill_value": _FILL_VALUES.get(dtype.kind, 0),
                "codecs": codecs,
                **fields,
            }
        )

    def resized(self, rows: int) -> Self:
        return type(self)({**self.metadata, "shape": [rows, *self.metadata["shape"][1:]]})

    def as_floats(self) -> Self:
        """Its keys have another form, so that its chunks can lie beside the old ones."""
        changes = {"data_type": "float64", "chunk_key_encoding": _flat_keys("v2")}
        return type(self)({**self.metadata, **changes})

    @property
    def rows(self) -> int:
        return int(self.metadata["shape"][0])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of a chunk."""
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        name = self.metadata["data_type"]
        return np.dtype(object if name == "string" else name).newbyteorder("<")

    def key(self, at: Sequence[int]) -> str:
        encoding = self.metadata["chunk_key_encoding"]
        prefix = ["c"] if encoding["name"] == "default" else []
        return str(encoding["configuration"]["separator"].join([*prefix, *map(str, at)]))

    def keys(self, rows: int) -> Iterator[str]:
        """Of the chunks that hold the first ``rows``."""
        lengths = (rows, *self.metadata["shape"][1:])
        counts = (range(-(-whole // part)) for whole, part in zip(lengths, self.shape, strict=True))
        return map(self.key, itertools.product(*counts))

    @cached_property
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
            least = math.prod(self.shape) * self.dtype.itemsize
        if size < least or length_field is None:
            return size >= least
        stated = int.from_bytes(length_field[-4:], "little")
        if self.length_field == _GZIP_TRAILER:
            return 0 < stated < size <= stated * _GZIP_GROWTH + _GZIP_FRAME_BYTES
        return _BLOSC_HEADER.stop <= stated <= size

    def holds(self, data: bytes) -> bool:
        """Whether these bytes can be a whole chunk."""
        return self.is_whole(len(data), data[self.length_field] if self.length_field else None)

    def encode(self, chunk: Array) -> bytes | memoryview:
        data: Any = np.ascontiguousarray(chunk, self.dtype).reshape(-1)
        for codec in self.metadata["codecs"]:
            match codec:
                case {"name": "bytes"}:
                    data = data.view(np.uint8).data
                case {"name": "vlen-utf8"}:
                    data = VLenUTF8().encode(data)
                case {"name": "blosc", "configuration": options}:
                    shuffle = int(options["shuffle"] == "shuffle")
                    settings = options["cname"], options["clevel"], shuffle
                    data = Blosc(*settings, typesize=options["typesize"]).encode(data)
                case {"name": "gzip"}:  # no checksum covers the time, and no reader uses it
                    data = gzip.compress(data, 0, mtime=int.from_bytes(secrets.token_bytes(4)))
                case _:
                    raise ValueError(f"jax-monitor does not write the codec {codec}")
        return data  # type: ignore[no-any-return]

    def decode(self, stored: bytes) -> Array:
        data: Any = stored
        for codec in reversed(self.metadata["codecs"]):
            match codec:
                case {"name": "bytes"}:
                    data = np.frombuffer(data, self.dtype)
                case {"name": "vlen-utf8"}:
                    data = VLenUTF8().decode(data)
                case {"name": "blosc"}:
                    data = blosc.decompress(data)
                case {"name": "gzip"}:
                    data = gzip.decompress(data)
                case _:
                    raise ValueError(f"jax-monitor does not write the codec {codec}")
        return np.reshape(data, self.shape)


def _blosc(name: str, shuffle: str, itemsize: int) -> object:
    options = {"cname": name, "clevel": 1, "shuffle": shuffle, "typesize": itemsize, "blocksize": 0}
    return {"name": "blosc", "configuration": options}


def _flat_keys(name: str) -> object:
    """There are then no folders to make and sync."""
    return {"name": name, "configuration": {"separator": "."}}


@dataclass(frozen=True)
class StoredArray:
    """Its methods raise ValueError, with a sentence for the user, if a file has the wrong bytes."""

    place: Place
    folder: str
    fetch: Callable[[str], bytes]
    """Gives a file by its key in the run, or raises."""
    chunking: Chunking

    @classmethod
    def open(cls, place: Place, folder: str, fetch: Callable[[str], bytes]) -> Self:
        data = fetch(key := f"{folder}/{METADATA}")
        try:
            chunking = Chunking(json.loads(data))
            next(chunking.keys(chunking.rows), None), chunking.is_whole(0), chunking.dtype
        except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise _damaged(place, key, f"cannot be read ({error!r})") from error
        return cls(place, folder, fetch, chunking)

    def check_rows(self, rows: int) -> None:
        if self.chunking.rows < rows:
            raise _damaged(self.place, self.folder, "has too few rows")

    def read(self, picks: Sequence[Pick]) -> Array:
        """Each of ``picks`` is for one of its leading axes, whatever the others pick."""
        lengths = self.chunking.metadata["shape"]
        picks = [*picks, *[slice(None)] * (len(lengths) - len(picks))]
        places, orders = zip(*map(_rising, picks, lengths), strict=True)
        values = np.empty(tuple(map(len, places)), self.chunking.dtype)

        def copy(cell: tuple[_Span, ...]) -> None:
            at, within, among = zip(*cell, strict=True)
            values[among] = _picked(self._chunk(at), within)

        for_each(self.place, copy, self._cells(places))
        kept = [0 if isinstance(pick, int | np.integer) else slice(None) for pick in picks]
        return _picked(values, orders)[(*kept, ...)]

    def write(
        self, start: int, parts: Sequence[Array], put: Callable[[str, bytes | memoryview], None]
    ) -> None:
        """Hands ``put`` each chunk that gets rows, with the rows before ``start`` that it had."""
        chunking = self.chunking
        if chunking.shape[0] > 1 and len(parts) > 1:  # larger rows are not worth a copy
            parts = [np.concatenate(parts)]

        def write_chunk(task: tuple[Array, tuple[_Span, ...]]) -> None:
            part, cell = task
            at, within, among = zip(*cell, strict=True)
            if (chunk := part[among]).shape != chunking.shape:
                chunk = np.zeros(chunking.shape, chunking.dtype)
                if chunk.dtype == object:
                    chunk.fill("")
                if earlier := within[0].start:
                    chunk[:earlier] = self._chunk(at)[:earlier]
                chunk[within] = part[among]
            put(f"{self.folder}/{chunking.key(at)}", chunking.encode(chunk))

        tasks = []
        for part in parts:
            places = [range(start, start + len(part)), *map(range, part.shape[1:])]
            tasks += [(part, cell) for cell in self._cells(places)]
            start += len(part)
        for_each(self.place, write_chunk, tasks)

    def _cells(self, places: Sequence[range | Array]) -> list[tuple["_Span", ...]]:
        return list(itertools.product(*map(_spans, places, self.chunking.shape)))

    def _chunk(self, at: Sequence[int]) -> Array:
        data = self.fetch(key := f"{self.folder}/{self.chunking.key(at)}")
        if not self.chunking.holds(data):
            raise _damaged(self.place, key, "is cut short")
        try:
            return self.chunking.decode(data)
        except _DECODING_ERRORS as error:
            raise _damaged(self.place, key, f"cannot be read ({error})") from error


_Span = tuple[int, Any, slice]
"""Along one axis: a chunk's number, what is picked within it, and where that lies among all."""


def _rising(pick: Pick, length: int) -> tuple[range | Array, slice | Array]:
    """Rising places, with all that it picks, and how to pick it from those."""
    if isinstance(pick, int | np.integer):
        pick = slice(at := range(length)[pick], at + 1)
    if isinstance(pick, slice):
        if (places := range(length)[pick]).step == 1:
            return places, slice(None)
        pick = np.asarray(places, np.int64)
    if (pick[1:] > pick[:-1]).all():
        is_range = len(pick) and pick[-1] - pick[0] == len(pick) - 1
        return range(pick[0], pick[-1] + 1) if is_range else pick, slice(None)
    if len(span := range(pick.min(), pick.max() + 1)) <= _DENSE * len(pick):  # sorting is slow
        return span, pick - span.start
    return np.unique(pick, return_inverse=True)


def _spans(places: range | Array, size: int) -> Iterator[_Span]:
    done = 0
    while done < len(places):
        number, offset = divmod(int(places[done]), size)
        if isinstance(places, range):
            end = min(done + size - offset, len(places))
            yield number, slice(offset, offset + end - done), slice(done, end)
        else:
            end = int(np.searchsorted(places, (number + 1) * size))
            yield number, places[done:end] - number * size, slice(done, end)
        done = end


def _picked(values: Array, picks: Sequence[slice | Array]) -> Array:
    for axis, pick in enumerate(picks):
        values = values[(*[slice(None)] * axis, pick)]
    return values


def _damaged(place: Place, key: str, fault: str) -> ValueError:
    return ValueError(f"{sentence(place.describe(key), fault)}.")
