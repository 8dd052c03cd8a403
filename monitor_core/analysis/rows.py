"""A series' rows in order of arrival: those in Zarr, and then those still in memory.

An ``Outline`` says where and when each attempt of each chain began and ended. That is enough to
tell which rows are current, and it can be brought up to date without reading the old rows again.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from monitor_core.protocol.layout import ATTEMPT, CHAIN, STEP, WALL_TIME, Columns
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array, Leaf, Series

BATCH_BYTES = 16 * MIB
"""How much of a leaf to hold at once, where its rows are not larger."""
BATCH_ROWS = 1 << 19
"""The same for the steps, chains and attempts of rows."""

_FEW_ROWS = 64

Region = tuple[slice, ...]
"""A part of each row, along its leading axes."""


class Arrays(Protocol):
    """Where a series' committed rows lie."""

    @property
    def series(self) -> Series: ...

    @property
    def columns(self) -> tuple[Leaf, ...]:
        """The index columns, and then the leaves."""

    def read(self, column: int, rows: slice | Array, region: Region = ()) -> Array: ...


class RowIndex(NamedTuple):
    """Where some rows belong. ``row`` is their place in the series."""

    chain: Array
    attempt: Array
    step: Array
    row: Array

    def only(self, chosen: Array | slice) -> "RowIndex":
        return RowIndex(*(column[chosen] for column in self))

    def joined(self, other: "RowIndex") -> "RowIndex":
        return RowIndex(*map(np.concatenate, zip(self, other, strict=True)))

    def step_starts(self) -> Array:
        """Where the rows of each step begin, if they are by chain, by attempt and by step."""
        fresh = np.logical_or.reduce([column[1:] != column[:-1] for column in self[:3]])
        return np.flatnonzero(np.append(True, fresh)[: len(self.row)])


NO_ROWS = RowIndex(*(np.empty(0, kind) for kind in ("i4", "i4", "i8", "i8")))


@dataclass(frozen=True)
class Rows:
    """Fixed at one moment, so it can be read on any thread while ingest goes on.

    A row keeps its place when it moves from memory to Zarr. A reader that remembers how far it
    has come therefore meets each row once.
    """

    stored: Arrays
    committed: int
    tail: tuple[Columns, ...]
    count: int
    repeats: bool = False
    """Whether some compiled call has recorded several rows at one step."""

    def index(self, start: int, stop: int) -> RowIndex:
        columns = (self.between(column, start, stop) for column in (CHAIN, ATTEMPT, STEP))
        return RowIndex._make([*columns, np.arange(start, stop)])

    def between(self, column: int, start: int, stop: int) -> Array:
        parts = []
        if start < self.committed:
            parts.append(self.stored.read(column, slice(start, min(stop, self.committed))))
        offset = self.committed
        for part in self.tail:
            end = offset + len(part[STEP])
            if start < end and offset < stop:
                parts.append(part[column][max(start - offset, 0) : stop - offset])
            offset = end
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def take(self, column: int, rows: Array, region: Region = ()) -> Array:
        """``rows`` may be in any order."""
        if (rows[1:] <= rows[:-1]).any():
            rising, places = np.unique(rows, return_inverse=True)
            return self.take(column, rising, region)[places]
        split, within = int(np.searchsorted(rows, self.committed)), (slice(None), *region)
        parts = [self.stored.read(column, rows[:split], region)] if split else []
        if split < len(rows):
            parts.append(self._fresh(column, rows[split:])[within])
        if not parts:
            leaf = self.stored.columns[column]
            return np.empty((0, *leaf.shape), leaf.numpy_dtype)[within]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _fresh(self, column: int, rows: Array) -> Array:
        if len(rows) > _FEW_ROWS:
            start = int(rows[0])
            return self.between(column, start, int(rows[-1]) + 1).take(rows - start, axis=0)
        starts = np.cumsum([self.committed, *(len(part[STEP]) for part in self.tail)])
        parts = np.searchsorted(starts, rows, side="right") - 1
        places = zip(parts, rows - starts[parts], strict=True)
        return np.stack([self.tail[part][column][place] for part, place in places])


def batch_rows(leaf: Leaf) -> int:
    """How many of its rows to read at once."""
    return max(1, BATCH_BYTES // max(leaf.nbytes, 1))


class Tracks(NamedTuple):
    """A track is the rows of one chain in one attempt. They are in the order of their keys."""

    chain: Array
    attempt: Array
    rows: Array
    first_step: Array
    last_step: Array
    start_row: Array
    """The latest row with the first step."""
    end_row: Array
    start_time: Array
    end_time: Array

    def only(self, chosen: Array | slice) -> "Tracks":
        return Tracks(*(column[chosen] for column in self))

    def joined(self, *others: "Tracks") -> "Tracks":
        """One after another, and so no longer in the order of their keys."""
        return Tracks(*map(np.concatenate, zip(self, *others, strict=True)))


def track_keys(chain: Array, attempt: Array) -> Array:
    """One number for each track, which sorts by chain and then by attempt."""
    return (chain.astype(np.int64) << 32) + attempt  # type: ignore[no-any-return]


def look_up(keys: Array, wanted: Array) -> tuple[Array, Array]:
    """Where each of ``wanted`` is in the rising ``keys``, and whether it is there at all."""
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return places, keys[places] == wanted


_NO_TRACKS = Tracks(*np.empty((7, 0), np.int64), *np.empty((2, 0)))


@dataclass(frozen=True)
class Outline:
    rows: int = 0
    """How many of the series' rows it covers."""
    tracks: Tracks = _NO_TRACKS

    def extended(self, rows: Rows, stop: int) -> "Outline":
        """Of the rows up to ``stop``."""
        tracks = self.tracks
        for start in range(self.rows, stop, BATCH_ROWS):
            new = _tracks(rows, rows.index(start, min(start + BATCH_ROWS, stop)))
            tracks = _merged(tracks.joined(new))
        return Outline(max(stop, self.rows), tracks)


def _tracks(rows: Rows, index: RowIndex) -> Tracks:
    chain, attempt, step, row = index
    zeros = np.broadcast_to(0, row.shape)
    found = _merged(Tracks(chain, attempt, zeros + 1, step, step, row, row, zeros, zeros))
    times = rows.take(WALL_TIME, np.concatenate([found.start_row, found.end_row])).reshape(2, -1)
    return found._replace(start_time=times[0], end_time=times[1])


def _merged(parts: Tracks) -> Tracks:
    """Joins the parts of each track, which must be in the order of their rows."""
    keys = track_keys(parts.chain, parts.attempt)
    if (keys[1:] < keys[:-1]).any():
        order = np.argsort(keys, kind="stable")
        keys, parts = keys[order], parts.only(order)
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    ends = np.append(starts[1:], len(keys))
    first_step = np.minimum.reduceat(parts.first_step, starts)
    at_first = np.flatnonzero(parts.first_step == np.repeat(first_step, ends - starts))
    restart = at_first[np.searchsorted(at_first, ends) - 1]
    return Tracks(
        chain=parts.chain[starts],
        attempt=parts.attempt[starts],
        rows=np.add.reduceat(parts.rows, starts),
        first_step=first_step,
        last_step=np.maximum.reduceat(parts.last_step, starts),
        start_row=parts.start_row[restart],
        end_row=parts.end_row[ends - 1],
        start_time=parts.start_time[restart],
        end_time=parts.end_time[ends - 1],
    )


class OutlineCache(dict[str, Outline]):
    """By folder, for one reader who looks at ever later moments of a run."""

    def __call__(self, folder: str, rows: Rows) -> Outline:
        outline = self[folder] = self.get(folder, Outline()).extended(rows, rows.count)
        return outline
