"""Reads a stored run up to its commit record, so that a live one reads like a finished one."""

import json
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath

from monitor_core.analysis.current import CurrentRun
from monitor_core.analysis.outline import Outline
from monitor_core.analysis.rows import Region, Rows
from monitor_core.protocol.layout import FORMAT, INDEX, METADATA
from monitor_core.protocol.records import Array, Cause, Description, Leaf, Series
from monitor_core.store import damage
from monitor_core.store.damage import inside
from monitor_core.store.places import ArrayStore, InBucket, OnDisk, Place, fetch_counted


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
            return np.asarray(self._array.oindex[(rows, *region)])
        except damage.DECODING_ERRORS as error:
            where = self.place.describe(f"{self.folder}/{self.name}")
            raise ValueError(f"{damage.sentence(where, f'cannot be read ({error})')}.") from error


@dataclass(frozen=True)
class SeriesReader:
    folder: str
    name: str
    rows: int
    index: dict[str, Column]
    """``step``, ``chain``, ``attempt`` and ``wall_time``."""
    leaves: tuple[Column, ...]

    @cached_property
    def series(self) -> Series:
        return Series(name=self.name, leaves=tuple(column.leaf for column in self.leaves))

    @property
    def columns(self) -> tuple[Leaf, ...]:
        return (*INDEX, *self.series.leaves)

    def read(self, column: int, rows: slice | Array, region: Region = ()) -> Array:
        return (*self.index.values(), *self.leaves)[column].read(rows, region)


class RunReader:
    def __init__(self, place: Place, outlines: dict[str, Outline] | None = None) -> None:
        """``outlines`` is for a caller who reads the same run again and again."""
        self._place = place
        self.attributes = self._attributes(METADATA)
        if "format" not in self.attributes:
            raise ValueError("That is a Zarr node, but not a run. Pass <store>/<id>.")
        if self.attributes["format"] != FORMAT:
            raise ValueError(
                f"The run's format is {self.attributes['format']!r}, and this release reads "
                f"{FORMAT}. Upgrade jax-monitor."
            )
        commit = self.attributes.pop("commit")
        writers = commit["writers"].values()
        latest = max((each["attempt"] for each in writers), default=0)
        self.causes = [
            Cause.model_validate(cause)
            for each in writers
            if each["attempt"] == latest
            for cause in each.get("causes", ())
        ]
        entries = {folder: entry for folder, entry in commit["series"].items() if entry["rows"]}
        self.series = {folder: self._series(folder, n["rows"]) for folder, n in entries.items()}
        described = self.attributes.get("described", {})
        self.current = CurrentRun(
            {
                folder: Rows(each, each.rows, (), each.rows, entries[folder].get("repeats", False))
                for folder, each in self.series.items()
            },
            {folder: entry["chains"] for folder, entry in entries.items()},
            max((each["attempt"] + each["fit"] for each in writers), default=0),
            partial(_outline, {} if outlines is None else outlines),
            {name: Description.model_validate(said) for name, said in described.items()},
        )

    def find_damage(self) -> str | None:
        """Also in arrays that nobody reads. A server looks at its own runs."""
        if not isinstance(self._place, OnDisk | InBucket):
            return None
        return damage.find(self._place, {name: each.rows for name, each in self.series.items()})

    def _series(self, folder: str, rows: int) -> SeriesReader:
        attributes = self._attributes(f"{inside(folder)}/{METADATA}")
        index = {leaf.path: Column(self._place, folder, leaf.path, leaf, rows) for leaf in INDEX}
        leaves = tuple(
            Column(self._place, folder, inside(leaf["array"]), Leaf.model_validate(leaf), rows)
            for leaf in attributes["leaves"]
        )
        return SeriesReader(folder, attributes["name"], rows, index, leaves)

    def _attributes(self, key: str) -> dict[str, Any]:
        data = self._place.fetch(key) if key == METADATA else fetch_counted(self._place, key)
        try:
            return dict(json.loads(data)["attributes"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"The run's {key} is damaged. Restore it from a backup.") from error


def _outline(known: dict[str, Outline], folder: str, rows: Rows) -> Outline:
    known[folder] = known.get(folder, Outline()).extended(rows, rows.count)
    return known[folder]
