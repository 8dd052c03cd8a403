"""Reads a stored run up to its commit record, so that a live one reads like a finished one."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from monitor_core.analysis.rows import OutlineCache, Region, Rows
from monitor_core.protocol.layout import INDEX, METADATA
from monitor_core.protocol.limits import KIB, MIB
from monitor_core.protocol.records import Array, Leaf, Series
from monitor_core.store import aside, damage
from monitor_core.store.arrays import Chunking, Pick, StoredArray
from monitor_core.store.files import InBucket, OnDisk, Place, fetch_counted, for_each, sentence
from monitor_core.store.record import FormatError, FrozenRun, RunRecord, SeriesGroup, decode_group

_FEW_SERIES = 2
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError)
_SMALL_ARRAY_BYTES = 256 * KIB
_SMALL_FILES_BYTES = 32 * MIB


@dataclass(frozen=True)
class Column:
    place: Place
    folder: str
    name: str
    leaf: Leaf
    rows: int

    @cached_property
    def _array(self) -> StoredArray:
        fetch = partial(fetch_counted, self.place)
        array = StoredArray.open(self.place, f"{self.folder}/{self.name}", fetch)
        array.check_rows(self.rows)
        return array

    def read(self, rows: slice | Array = slice(None), region: tuple[Pick, ...] = ()) -> Array:
        """Each of ``rows`` and ``region`` picks along one axis."""
        if isinstance(rows, slice):
            rows = slice(*rows.indices(self.rows))
        return self._array.read((rows, *region))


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
            self.attributes = aside.read_attributes(place.fetch)
            """As they are stored, but for the commit record."""
        if "format" not in self.attributes:
            raise ValueError("That is a Zarr node, but not a run. Pass <store>/<id>.")
        with _parsing(METADATA):
            self.record = RunRecord.of(self.attributes)
        del self.attributes["commit"]
        entries = {
            folder: entry for folder, entry in self.record.commit.series.items() if entry.rows
        }
        self._series_files = place.preloaded() if len(entries) > _FEW_SERIES else place
        found = for_each(place, lambda name: self._series(name, entries[name].rows), list(entries))
        self.series = dict(zip(entries, found, strict=True))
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
            series, arrays = SeriesGroup.read(folder, partial(fetch_counted, self._series_files))
        column = partial(Column, self._series_files, folder, rows=rows)
        index = {leaf.path: column(leaf.path, leaf) for leaf in INDEX}
        leaves = tuple(map(column, arrays, series.leaves))
        return SeriesReader(folder, series, rows, index, leaves)


def small_files(place: Place, read: Callable[[str], bytes | None]) -> dict[str, bytes]:
    """By key, the metadata of a run's series and arrays, and the chunks of its small arrays.

    It leaves out what is damaged or finds no room, and whoever asks for that learns why.
    """
    found: dict[str, bytes] = {}
    room = _SMALL_FILES_BYTES

    def take(key: str) -> bytes:
        nonlocal room
        if room <= 0 or (data := read(key)) is None:
            raise FileNotFoundError(key)
        found[key], room = data, room - len(data)
        return data

    def take_series(folder: str) -> None:
        with suppress(FileNotFoundError, *_MALFORMED):
            for name, leaf in SeriesGroup.read(folder, take).columns.items():
                chunking = Chunking(json.loads(take(f"{folder}/{name}/{METADATA}")))
                if rows[folder] * leaf.nbytes <= _SMALL_ARRAY_BYTES:
                    for key in chunking.keys(rows[folder]):
                        take(f"{folder}/{name}/{key}")

    with suppress(*_MALFORMED):
        entries = decode_group(read(METADATA) or b"")["commit"]["series"]
        rows = {folder: entry["rows"] for folder, entry in entries.items()}
        for_each(place, take_series, list(rows))
    return found


@contextmanager
def _parsing(key: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except aside.MissingPartError as error:
        raise ValueError(f"{sentence(str(error), 'is missing')}.") from None
    except (ValueError, KeyError) as error:
        raise ValueError(f"The run's {key} is damaged. Restore it from a backup.") from error
