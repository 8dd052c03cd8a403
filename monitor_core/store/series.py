"""Reads and writes one series, which is stored as a group with an array for each column."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from monitor_core.protocol.layout import FIRST_LEAF, INDEX, METADATA, STEP, Columns
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array, Leaf, Series
from monitor_core.store.arrays import Chunking, StoredArray
from monitor_core.store.files import (
    DamagedRunError,
    Files,
    ForeignError,
    OutageError,
    fetch,
    for_each,
)
from monitor_core.store.folders import Folders, could_hold
from monitor_core.store.record import SeriesGroup

_ROW = "row"

# Every commit rewrites the last chunk of each array, so wide and slow series get smaller chunks.
_OPEN_CHUNKS_BYTES = 8 * MIB
_SMALLEST_CHUNK_BYTES = 16 * KIB
_CHUNK_BYTES = MIB
_CHUNK_ROWS = 65_536
_SLOW_CHUNK_BYTES = 128 * KIB
_SLOW_CHUNK_ROWS = 4_096
_COMMITS_FOR_A_CHUNK = 32
_SPLIT_ROW_BYTES = 4 * MIB
_TEXT_CHUNK_ROWS = 64
_CONVERTED_CHUNKS = 16
_NARROW_COLUMNS = 32


class StoredSeries:
    def __init__(self, files: Files, folder: str, series: Series, arrays: Sequence[str]) -> None:
        self.folder = folder
        self.series = series
        self.columns = (*INDEX, *series.leaves)
        self._files = files
        self._fetch = partial(_fetch_counted, files)
        self._names = (*(leaf.path for leaf in INDEX), *arrays)
        self._arrays: dict[int, StoredArray] = {}
        self._exact_at: int | None = None
        self._shaped: set[int] = set()
        """The columns whose metadata this owner has written, which no earlier one can undo."""
        self._is_widened = False
        self._described = True
        """False while its group may still give the dtypes from before it was widened."""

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
        wider._is_widened, wider._described = True, False
        return wider

    def discard(self) -> None:
        """Removes its own files, and leaves any that a user has put beside them."""
        for name in (*self._names, METADATA):
            self._files.discard(f"{self.folder}/{name}")
        if self._files.is_empty(self.folder):
            self._files.discard(self.folder)

    def write(self, start: int, parts: Sequence[Columns], exact: bool) -> None:
        """Puts rows at ``start``, over whatever an unfinished commit left there.

        Unless ``exact``, the arrays grow by doubling.
        """
        stop = start + sum(len(part[STEP]) for part in parts)
        if stop == start and (not exact or self._exact_at == stop):
            return
        self._exact_at = None
        length = stop if exact else 2 * stop
        if start == 0:
            self._create_group()
        elif not self._described:
            self._describe()
        new = [] if start else list(self._new_arrays(stop))
        narrow: list[int] = []

        def write_column(column: int) -> None:
            array = self._array(column) if start else new[column]
            array.check_rows(start)
            if self.columns[column].dtype == "float64" != array.chunking.dtype:
                narrow.append(column)
                return
            exposed = (self._files.owner or not start) and column not in self._shaped
            rows = array.chunking.rows
            if exposed or rows < stop or (exact and rows != stop):
                array = self._save(column, array, array.chunking.resized(length))
            if stop > start:
                array.write(start, [part[column] for part in parts], self._files.write)

        with _reporting_damage():
            for_each(self._files.place, write_column, range(len(self.columns)))
            for column in narrow.copy():  # one by one, since each needs a barrier
                self._convert(column, start)
                write_column(column)
        self._exact_at = stop if exact else None

    def read(self, column: int, rows: slice | Array, region: tuple[slice, ...] = ()) -> Array:
        """``region`` picks a part of each row, along its leading axes."""
        needed = rows.stop or 0 if isinstance(rows, slice) else rows.max(initial=-1) + 1
        dtype = self.columns[column].numpy_dtype
        with _reporting_damage():
            array = self._array(column)
            # Another server may have written since it was opened.
            if needed > array.chunking.rows or array.chunking.dtype != dtype:
                array = self._open_array(column)
                if column not in self._shaped:
                    self._arrays[column] = array
            array.check_rows(needed)
            return np.asarray(array.read((rows, *region)), dtype)

    def forget(self) -> None:
        """After a failed commit, what it has written may never have reached the store."""
        self._arrays, self._shaped = {}, set()
        self._exact_at, self._described = None, not self._is_widened

    @property
    def is_quick(self) -> bool:
        """Whether its metadata costs little to write."""
        return len(self.columns) <= _NARROW_COLUMNS and not self._files.owner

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
        new = replace(old, chunking=old.chunking.as_floats())
        batch = _CONVERTED_CHUNKS * old.chunking.shape[0]
        for start in range(0, rows, batch):
            new.write(
                start, [old.read([slice(start, min(start + batch, rows))])], self._files.write
            )
        self._files.barrier()
        self._save(column, new, new.chunking)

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

    def _new_arrays(self, first_rows: int) -> Iterator[StoredArray]:
        dimensions = Folders([_ROW, *self._names])
        for column, (name, leaf) in enumerate(zip(self._names, self.columns, strict=True)):
            axes = [dimensions.claim(f"{name}_dim_{axis}") for axis in range(len(leaf.shape))]
            attributes: dict[str, Any] = {}
            if column >= FIRST_LEAF:
                attributes = {"path": leaf.path, "coordinates": " ".join(self._names[:FIRST_LEAF])}
                if leaf.kind:
                    attributes["kind"] = leaf.kind
                if leaf.original:
                    attributes["dtype"] = leaf.original
            chunking = Chunking.new(
                leaf,
                _chunks(leaf, len(self.columns), first_rows),
                unique=bool(self._files.owner),
                shape=[0, *leaf.shape],
                dimension_names=[_ROW, *axes],
                attributes=attributes,
            )
            yield StoredArray(self._files.place, self._key(column), self._fetch, chunking)

    def _save(self, column: int, array: StoredArray, chunking: Chunking) -> StoredArray:
        self._shaped.add(column)
        self._files.write(f"{array.folder}/{METADATA}", json.dumps(chunking.metadata).encode())
        array = self._arrays[column] = replace(array, chunking=chunking)
        return array

    def _array(self, column: int) -> StoredArray:
        arrays = self._arrays
        if column not in arrays:
            arrays.setdefault(column, self._open_array(column))
        return arrays[column]

    def _open_array(self, column: int) -> StoredArray:
        return StoredArray.open(self._files.place, self._key(column), self._fetch)

    def _key(self, column: int) -> str:
        return f"{self.folder}/{self._names[column]}"


def _fetch_counted(files: Files, key: str) -> bytes:
    if (data := files.read(key)) is None:
        raise DamagedRunError.at(files.describe(key), "is missing")
    return data


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DamagedRunError(str(error)) from error


def _chunks(leaf: Leaf, columns: int, first_rows: int) -> tuple[int, ...]:
    """The rows of its first commit tell how fast a series grows."""
    if leaf.is_string:
        return (_TEXT_CHUNK_ROWS if leaf.kind == "text" else 1,)
    target = min(max(_OPEN_CHUNKS_BYTES // columns, _SMALLEST_CHUNK_BYTES), _CHUNK_BYTES)
    shape = [max(size, 1) for size in leaf.shape]
    itemsize = np.dtype(leaf.dtype).itemsize
    for axis, size in enumerate(shape):
        parts = -(-math.prod(shape) * itemsize // _SPLIT_ROW_BYTES)
        shape[axis] = -(-size // parts)
    row_bytes = math.prod(shape) * itemsize
    slow = min(_SLOW_CHUNK_BYTES // row_bytes, _SLOW_CHUNK_ROWS)
    wanted = max(slow, 1 << (_COMMITS_FOR_A_CHUNK * first_rows - 1).bit_length())
    return (min(max(target // row_bytes, 1), wanted, _CHUNK_ROWS), *shape)
