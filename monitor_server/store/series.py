"""One series on disk: a group with one array for each column."""

import math
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from monitor_client.protocol import records
from monitor_client.protocol.limits import KIB, MIB
from monitor_client.protocol.records import Array, Leaf, Series
from monitor_server.store import groups
from monitor_server.store.disk import Disk, DurableStore
from monitor_server.store.folders import Folders

_ROW = "row"
_INDEX = (
    records.STEP,
    records.CHAIN,
    Leaf(path="attempt", dtype="int32", shape=()),
    records.WALL_TIME,
)
STEP, CHAIN, ATTEMPT, WALL_TIME, FIRST_LEAF = range(5)

# Every commit rewrites the last chunk of each array, so a wide series gets smaller chunks.
_OPEN_CHUNKS_BYTES = 8 * MIB
_SMALLEST_CHUNK_BYTES = 16 * KIB
_CHUNK_BYTES = MIB
_CHUNK_ROWS = 65_536
_SPLIT_ROW_BYTES = 4 * MIB
_NARROW_COLUMNS = 32
_THREADS = 8  # so that a wide series waits for several syncs at once

Columns = tuple[Array, ...]
"""Rows, as one array for each column."""


class StoredSeries:
    def __init__(self, disk: Disk, folder: Path, series: Series, arrays: Sequence[str]) -> None:
        self.folder = folder
        self.series = series
        self.columns = (*_INDEX, *series.leaves)
        self._disk = disk
        self._names = (*(leaf.path for leaf in _INDEX), *arrays)
        self._arrays: dict[int, zarr.Array[Any]] = {}
        self._exact_at: int | None = None

    @classmethod
    def plan(cls, disk: Disk, folder: Path, series: Series) -> Self:
        """A new series. Nothing is written before its first rows."""
        folders = Folders([_ROW, *(leaf.path for leaf in _INDEX)])
        return cls(disk, folder, series, [folders.claim(leaf.path) for leaf in series.leaves])

    @classmethod
    def open(cls, disk: Disk, folder: Path) -> Self:
        attributes = groups.read_attributes(folder)
        series = Series.model_validate(attributes)
        arrays = [str(leaf["array"]) for leaf in attributes["leaves"]]
        if any(name in ("", "..") or Path(name).name != name for name in arrays):
            raise ValueError(f"{folder.name} names an array outside itself")
        return cls(disk, folder, series, arrays)

    def write(self, start: int, parts: Sequence[Columns], exact: bool) -> None:
        """Puts rows at ``start``, over whatever an unfinished commit left there.

        Unless ``exact``, the arrays of a wide series grow by doubling, which halves the writes.
        """
        stop = start + sum(len(part[STEP]) for part in parts)
        exact = exact or len(self.columns) <= _NARROW_COLUMNS
        if stop == start and (not exact or self._exact_at == stop):
            return
        self._exact_at = None
        length = stop if exact else 2 * stop
        if start == 0:
            self._create_group()
        dimensions = Folders([_ROW, *self._names]) if start == 0 else None
        axes = [
            [dimensions.claim(f"{name}_dim_{axis}") for axis in range(len(leaf.shape))]
            for name, leaf in zip(self._names, self.columns, strict=True)
            if dimensions
        ]

        def write_column(column: int) -> None:
            if start == 0:
                self._create_array(column, length, axes[column])
            array = self._array(column)
            if array.shape[0] < start:
                raise ValueError(f"{self.folder / self._names[column]} has lost rows")
            if array.shape[0] < stop or (exact and array.shape[0] != stop):
                array.resize((length, *array.shape[1:]))
            if stop > start and self.columns[column].size:
                values = [part[column] for part in parts]
                array[start:stop] = values[0] if len(values) == 1 else np.concatenate(values)

        self._for_each_column(write_column)
        self._exact_at = stop if exact else None

    def read(self, column: int, rows: slice | Array, region: tuple[slice, ...] = ()) -> Array:
        """``region`` picks a part of each row, along its leading axes."""
        return np.asarray(self._array(column).oindex[(rows, *region)])

    def _for_each_column(self, action: Callable[[int], None]) -> None:
        if len(self.columns) <= _NARROW_COLUMNS:
            for column in range(len(self.columns)):
                action(column)
        else:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(action, range(len(self.columns))))

    def _create_group(self) -> None:
        self._arrays.clear()
        if self.folder.exists():
            shutil.rmtree(self.folder)
        leaves = [
            {"array": name, **leaf.model_dump(exclude_none=True)}
            for name, leaf in zip(self._names[FIRST_LEAF:], self.series.leaves, strict=True)
        ]
        groups.write_attributes(
            self._disk, self.folder, {"name": self.series.name, "leaves": leaves}
        )

    def _create_array(self, column: int, length: int, axes: list[str]) -> None:
        leaf = self.columns[column]
        attributes: dict[str, Any] = {}
        if column >= FIRST_LEAF:
            attributes = {"path": leaf.path, "coordinates": " ".join(self._names[:FIRST_LEAF])}
            if leaf.original:
                attributes["dtype"] = leaf.original
        chunks = _chunks(leaf, len(self.columns))
        self._arrays[column] = zarr.create_array(
            self._store(column),
            shape=(length, *leaf.shape),
            dtype=leaf.dtype,
            chunks=chunks,
            # Large rows are mostly floats, which hardly compress. Other chunks are part empty.
            compressors=BloscCodec(cname="lz4", clevel=1, shuffle="shuffle")
            if chunks[0] > 1
            else None,
            chunk_key_encoding={"name": "default", "separator": "."},  # no folders to make and sync
            dimension_names=(_ROW, *axes),
            attributes=attributes,
            config={"write_empty_chunks": True},  # or -0.0 would be taken for the fill value
        )

    def _array(self, column: int) -> "zarr.Array[Any]":
        if column not in self._arrays:
            array = zarr.open_array(self._store(column), zarr_format=3, mode="r+")
            self._arrays.setdefault(column, array.with_config({"write_empty_chunks": True}))
        return self._arrays[column]

    def _store(self, column: int) -> DurableStore:
        return DurableStore(self.folder / self._names[column], self._disk)


def _chunks(leaf: Leaf, columns: int) -> tuple[int, ...]:
    target = min(max(_OPEN_CHUNKS_BYTES // columns, _SMALLEST_CHUNK_BYTES), _CHUNK_BYTES)
    shape = [max(size, 1) for size in leaf.shape]
    itemsize = np.dtype(leaf.dtype).itemsize
    for axis, size in enumerate(shape):
        parts = -(-math.prod(shape) * itemsize // _SPLIT_ROW_BYTES)
        shape[axis] = -(-size // parts)
    return (min(max(target // (math.prod(shape) * itemsize), 1), _CHUNK_ROWS), *shape)
