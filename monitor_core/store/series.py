"""Reads and writes one series, which is stored as a group with an array for each column."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import zarr
from zarr.codecs import BloscCodec, GzipCodec

from monitor_core.protocol.layout import FIRST_LEAF, INDEX, METADATA, STEP, Columns
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array, Leaf, Series
from monitor_core.store.damage import DECODING_ERRORS, guarded
from monitor_core.store.files import DamagedRunError, Files, ForeignError, OutageError, fetch
from monitor_core.store.folders import Folders, could_hold
from monitor_core.store.record import SeriesGroup

_ROW = "row"

# Every commit rewrites the last chunk of each array, so a wide series gets smaller chunks.
_OPEN_CHUNKS_BYTES = 8 * MIB
_SMALLEST_CHUNK_BYTES = 16 * KIB
_CHUNK_BYTES = MIB
_CHUNK_ROWS = 65_536
_SPLIT_ROW_BYTES = 4 * MIB
_TEXT_CHUNK_ROWS = 64
_CONVERTED_ROWS = 16 * _CHUNK_ROWS
_NARROW_COLUMNS = 32
_THREADS = 8  # so that a wide series waits for several syncs at once


class StoredSeries:
    def __init__(self, files: Files, folder: str, series: Series, arrays: Sequence[str]) -> None:
        self.folder = folder
        self.series = series
        self.columns = (*INDEX, *series.leaves)
        self._files = files
        self._names = (*(leaf.path for leaf in INDEX), *arrays)
        self._arrays: dict[int, zarr.Array[Any]] = {}
        self._exact_at: int | None = None
        self._shaped: set[int] = set()
        """The columns whose metadata this owner has written, which no earlier one can undo."""
        self._described = True
        """False while its group still gives the dtypes from before it was widened."""

    @classmethod
    def plan(cls, files: Files, folder: str, series: Series) -> Self:
        """A new series. Nothing is written before its first rows."""
        folders = Folders([_ROW, *(leaf.path for leaf in INDEX)])
        return cls(files, folder, series, [folders.claim(leaf.path) for leaf in series.leaves])

    @classmethod
    def open(cls, files: Files, folder: str) -> Self:
        return cls(files, folder, *SeriesGroup.read(folder, partial(fetch, files)))

    @classmethod
    def find(cls, files: Files, folder: str) -> Self | None:
        """The series that was begun in ``folder``. None for a user's files or their copy of one."""
        try:
            found = cls.open(files, folder)
        except OutageError:
            raise
        except (OSError, ValueError, KeyError):
            return None
        return found if could_hold(folder, found.series.name) else None

    def widened(self, series: Series) -> Self:
        """The same with some leaves as float64. A commit under way, and readers, keep this one."""
        wider = type(self)(self._files, self.folder, series, self._names[FIRST_LEAF:])
        wider._described = False
        return wider

    def discard(self) -> None:
        """Removes its own files, and leaves any that a user has put beside them."""
        for name in (*self._names, METADATA):
            self._files.discard(f"{self.folder}/{name}")
        if self._files.is_empty(self.folder):
            self._files.discard(self.folder)

    def write(self, start: int, parts: Sequence[Columns], exact: bool) -> None:
        """Puts rows at ``start``, over whatever an unfinished commit left there.

        Unless ``exact``, the arrays grow by doubling where writes are many or slow.
        """
        stop = start + sum(len(part[STEP]) for part in parts)
        exact = exact or self._is_quick
        if stop == start and (not exact or self._exact_at == stop):
            return
        self._exact_at = None
        length = stop if exact else 2 * stop
        if start == 0:
            self._create_group()
        elif not self._described:
            self._describe()
        dimensions = Folders([_ROW, *self._names]) if start == 0 else None
        axes = [
            [dimensions.claim(f"{name}_dim_{axis}") for axis in range(len(leaf.shape))]
            for name, leaf in zip(self._names, self.columns, strict=True)
            if dimensions
        ]

        narrow: list[int] = []

        def write_column(column: int) -> None:
            if start == 0:
                self._create_array(column, length, axes[column])
            array = self._array(column)
            if array.shape[0] < start:
                raise DamagedRunError.at(self._where(column), "has too few rows")
            if self.columns[column].dtype == "float64" != array.dtype:
                narrow.append(column)
                return
            exposed = self._files.owner and column not in self._shaped
            if exposed or array.shape[0] < stop or (exact and array.shape[0] != stop):
                array.resize((length, *array.shape[1:]))
                self._shaped.add(column)
            if stop > start and self.columns[column].nbytes:
                self._write_rows(column, start, [part[column] for part in parts])

        self._for_each_column(write_column)
        for column in narrow.copy():  # one by one, since each needs a barrier
            self._convert(column, start)
            write_column(column)
        self._exact_at = stop if exact else None

    def read(self, column: int, rows: slice | Array, region: tuple[slice, ...] = ()) -> Array:
        """``region`` picks a part of each row, along its leading axes."""
        array = self._array(column)
        needed = rows.stop or 0 if isinstance(rows, slice) else rows.max(initial=-1) + 1
        dtype = self.columns[column].numpy_dtype
        # Another server may have written since it was opened.
        if needed > array.shape[0] or dtype == np.float64 != array.dtype:
            array = self._open_array(column)
            if column not in self._shaped:
                self._arrays[column] = array
        if needed > array.shape[0]:
            raise DamagedRunError.at(self._where(column), "has too few rows")
        with self._decoding(column):
            array = guarded(array, array.shape[0], self._where(column))
            return np.asarray(array.oindex[(rows, *region)], dtype)

    def forget(self) -> None:
        """After a failed commit, what is remembered of the arrays may not be what is stored."""
        self._arrays, self._shaped = {}, set()

    @property
    def _is_quick(self) -> bool:
        return len(self.columns) <= _NARROW_COLUMNS and not self._files.owner

    def _write_rows(self, column: int, start: int, parts: list[Array]) -> None:
        array = self._array(column)
        if self._files.owner or array.compressors or array.chunks != (1, *array.shape[1:]):
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            with self._decoding(column):
                guarded(array, start, self._where(column))[start : start + len(values)] = values
            return

        # Such a chunk is just its row's bytes, which Zarr would copy twice on their way.
        def write_chunk(index: int, row: Array) -> None:
            key = array.metadata.encode_chunk_key((index, *[0] * row.ndim))
            data = np.ascontiguousarray(row, array.dtype.newbyteorder("<")).reshape(-1)
            self._files.write(f"{self._key(column)}/{key}", data.view(np.uint8).data)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(write_chunk, itertools.count(start), itertools.chain(*parts)))

    def _for_each_column(self, action: Callable[[int], None]) -> None:
        if self._is_quick:
            for column in range(len(self.columns)):
                action(column)
        else:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(action, range(len(self.columns))))

    def _create_group(self) -> None:
        if not self._files.owner:
            self._make_room()
        self._describe()

    def _describe(self) -> None:
        self.forget()
        group = SeriesGroup(self.series, self._names[FIRST_LEAF:])
        self._files.write(f"{self.folder}/{METADATA}", group.encode())
        self._described = True

    def _convert(self, column: int, rows: int) -> None:
        """Makes an array float64, at one stroke for a reader and for a crash.

        The new chunks have keys of another form, so the old ones hold until the metadata changes.
        They are left for whoever has the array open.
        """
        self._shaped.add(column)
        old = self._array(column)
        keys = {"name": "v2", "configuration": {"separator": "."}}
        changes: dict[str, Any] = {"data_type": "float64", "chunk_key_encoding": keys}
        new = zarr.Array.from_dict(old.store_path, old.metadata.to_dict() | changes)
        new = new.with_config({"write_empty_chunks": True})
        for start in range(0, rows, _CONVERTED_ROWS):
            part = slice(start, min(start + _CONVERTED_ROWS, rows))
            with self._decoding(column):
                new[part] = np.asarray(guarded(old, rows, self._where(column))[part], np.float64)
        self._files.barrier()
        new.resize(new.shape)  # this writes the metadata
        self._arrays[column] = new

    def _make_room(self) -> None:
        if self._files.is_empty(self.folder):
            return
        if unfinished := self.find(self._files, self.folder):
            unfinished.discard()
        for name in (METADATA, *self._names):
            if not self._files.is_empty(key := f"{self.folder}/{name}"):
                raise ForeignError(
                    f"{self._files.describe(key)} is not jax-monitor's, and lies where the series "
                    f"{self.series.name!r} goes. Move it"
                )

    def _create_array(self, column: int, length: int, axes: list[str]) -> None:
        leaf = self.columns[column]
        attributes: dict[str, Any] = {}
        if column >= FIRST_LEAF:
            attributes = {"path": leaf.path, "coordinates": " ".join(self._names[:FIRST_LEAF])}
            if leaf.kind:
                attributes["kind"] = leaf.kind
            if leaf.original:
                attributes["dtype"] = leaf.original
        chunks = _chunks(leaf, len(self.columns))
        # Large rows are mostly floats, which hardly compress. Other chunks are part empty.
        codecs: list[Any] = [BloscCodec(cname="lz4", clevel=1, shuffle="shuffle")] * (chunks[0] > 1)
        if leaf.kind:
            codecs = [BloscCodec(cname="zstd", clevel=1, shuffle="noshuffle")]
        if self._files.owner:
            codecs.append(GzipCodec(level=0))  # its header has room to make each write unique
        self._arrays[column] = zarr.create_array(
            self._files.array_store(self._key(column)),
            overwrite=bool(self._files.owner),
            shape=(length, *leaf.shape),
            dtype=leaf.dtype,
            chunks=chunks,
            compressors=codecs,
            chunk_key_encoding={"name": "default", "separator": "."},  # no folders to make and sync
            dimension_names=(_ROW, *axes),
            attributes=attributes,
            config={"write_empty_chunks": True},  # or -0.0 would be taken for the fill value
        )
        self._shaped.add(column)

    def _array(self, column: int) -> "zarr.Array[Any]":
        arrays = self._arrays
        if column not in arrays:
            arrays.setdefault(column, self._open_array(column))
        return arrays[column]

    def _open_array(self, column: int) -> "zarr.Array[Any]":
        store = self._files.array_store(self._key(column))
        with self._decoding(column):
            try:
                array = zarr.open_array(store, zarr_format=3, mode="r+")
            except FileNotFoundError:
                raise DamagedRunError.at(self._where(column), "is missing") from None
        return array.with_config({"write_empty_chunks": True})

    @contextmanager
    def _decoding(self, column: int) -> Iterator[None]:
        try:
            yield
        except DamagedRunError:
            raise
        except DECODING_ERRORS as error:
            raise DamagedRunError.at(self._where(column), f"cannot be read ({error})") from error

    def _where(self, column: int) -> str:
        return self._files.describe(self._key(column))

    def _key(self, column: int) -> str:
        return f"{self.folder}/{self._names[column]}"


def _chunks(leaf: Leaf, columns: int) -> tuple[int, ...]:
    if leaf.is_string:
        return (_TEXT_CHUNK_ROWS if leaf.kind == "text" else 1,)
    target = min(max(_OPEN_CHUNKS_BYTES // columns, _SMALLEST_CHUNK_BYTES), _CHUNK_BYTES)
    shape = [max(size, 1) for size in leaf.shape]
    itemsize = np.dtype(leaf.dtype).itemsize
    for axis, size in enumerate(shape):
        parts = -(-math.prod(shape) * itemsize // _SPLIT_ROW_BYTES)
        shape[axis] = -(-size // parts)
    return (min(max(target // (math.prod(shape) * itemsize), 1), _CHUNK_ROWS), *shape)
