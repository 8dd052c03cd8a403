"""Reads a stored run up to its commit record, so that a live one reads like a finished one."""

import asyncio
import builtins
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath

from monitor_core.analysis.rows import OutlineCache, Region, Rows
from monitor_core.protocol.layout import INDEX, METADATA
from monitor_core.protocol.records import Array, Leaf, Series
from monitor_core.store import damage
from monitor_core.store.files import InBucket, OnDisk, Place, fetch_counted, sentence
from monitor_core.store.record import FormatError, FrozenRun, RunRecord, SeriesGroup, decode_group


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


@dataclass(frozen=True)
class Column:
    place: Place
    folder: str
    name: str
    leaf: Leaf
    rows: int

    @cached_property
    def _array(self) -> "zarr.Array[Any]":
        store = ArrayStore(self.place, f"{self.folder}/{self.name}")
        array = zarr.Array.from_dict(StorePath(store), dict(store.metadata))
        if array.shape[0] < self.rows:
            raise ValueError("it has too few rows")
        return array

    def read(self, rows: slice | Array = slice(None), region: tuple[Any, ...] = ()) -> Array:
        """Each of ``rows`` and ``region`` picks along one axis."""
        if isinstance(rows, slice):
            rows = slice(*rows.indices(self.rows))
        elif len(rows) and np.array_equal(rows, np.arange(rows[0], rows[0] + len(rows))):
            rows = slice(int(rows[0]), int(rows[0]) + len(rows))
        try:
            return np.asarray(
                self._array.oindex[(rows, *region)], object if self.leaf.is_string else None
            )
        except damage.DECODING_ERRORS as error:
            where = self.place.describe(f"{self.folder}/{self.name}")
            raise ValueError(f"{sentence(where, f'cannot be read ({error})')}.") from error


@dataclass(frozen=True)
class SeriesReader:
    folder: str
    series: Series
    rows: int
    index: dict[str, Column]
    """``step``, ``chain``, ``attempt`` and ``wall_time``."""
    leaves: tuple[Column, ...]

    @property
    def name(self) -> str:
        return self.series.name

    @property
    def columns(self) -> tuple[Leaf, ...]:
        return (*INDEX, *self.series.leaves)

    def read(self, column: int, rows: slice | Array, region: Region = ()) -> Array:
        return (*self.index.values(), *self.leaves)[column].read(rows, region)


class RunReader:
    def __init__(self, place: Place, outlines: OutlineCache | None = None) -> None:
        """``outlines`` is for a caller who reads the same run again and again."""
        self.place = place
        with _parsing(METADATA):
            self.attributes = decode_group(place.fetch(METADATA))
            """As they are stored, but for the commit record."""
        if "format" not in self.attributes:
            raise ValueError("That is a Zarr node, but not a run. Pass <store>/<id>.")
        with _parsing(METADATA):
            self.record = RunRecord.of(self.attributes)
        del self.attributes["commit"]
        entries = {
            folder: entry for folder, entry in self.record.commit.series.items() if entry.rows
        }
        self.series = {folder: self._series(folder, each.rows) for folder, each in entries.items()}
        rows = {
            folder: Rows(each, each.rows, (), each.rows, entries[folder].repeats)
            for folder, each in self.series.items()
        }
        self.frozen = FrozenRun.of(place.run_id, self.record.status, self.record, rows)
        self.current = self.frozen.current(OutlineCache() if outlines is None else outlines)

    def find_damage(self) -> str | None:
        """Also in arrays that nobody reads. A server looks at its own runs."""
        if not isinstance(self.place, OnDisk | InBucket):
            return None
        return damage.find(self.place, self.record.commit.rows)

    def _series(self, folder: str, rows: int) -> SeriesReader:
        with _parsing(f"{folder}/{METADATA}"):
            series, arrays = SeriesGroup.read(folder, partial(fetch_counted, self.place))
        column = partial(Column, self.place, folder, rows=rows)
        index = {leaf.path: column(leaf.path, leaf) for leaf in INDEX}
        leaves = tuple(map(column, arrays, series.leaves))
        return SeriesReader(folder, series, rows, index, leaves)


@contextmanager
def _parsing(key: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (ValueError, KeyError) as error:
        raise ValueError(f"The run's {key} is damaged. Restore it from a backup.") from error
