"""Sums up a series' history: where and when each attempt of each chain began and ended.

That is enough to say which rows are current, and it can be brought up to date without reading the
old rows again.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor_core.analysis.rows import BATCH_ROWS, RowIndex, Rows
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import Array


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
