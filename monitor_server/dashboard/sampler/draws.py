"""A series' rows as a sampler's draws: a rectangle of chains by steps. Everything here blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_client.protocol.limits import GIB
from monitor_client.protocol.records import Array, Leaf, Series
from monitor_server.dashboard.views import values
from monitor_server.dashboard.views.timeline import Standing, Timeline
from monitor_server.runs.live import LiveRun

ELEMENTS = 500
"""How many are judged at once."""

_MOST_DRAWS = 1_000_000
_FEWEST_DRAWS = 1_000
_MOST_VALUES = 5_000_000
_MOST_BYTES = GIB


class Stretch(NamedTuple):
    """Consecutive elements of a leaf, by their index in the flattened leaf."""

    leaf: int
    start: int
    stop: int


def is_real(leaf: Leaf) -> bool:
    return not leaf.dtype.startswith("complex") and not (leaf.original or "").startswith("key<")


def stretches(series: Series, offset: int = 0) -> list[Stretch]:
    """One page of the series' real elements. Small leaves come first, so none hides them."""
    found, room = [], ELEMENTS
    for at, leaf in sorted(enumerate(series.leaves), key=lambda pair: pair[1].size):
        if is_real(leaf):
            if offset < (stop := min(leaf.size, offset + room)):
                found.append(Stretch(at, offset, stop))
                room -= stop - offset
            offset = max(offset - leaf.size, 0)
    return found


def element_name(series: Series, leaf: int, element: int) -> str:
    path, shape = series.leaves[leaf].path or series.name, series.leaves[leaf].shape
    return f"{path}[{','.join(map(str, np.unravel_index(element, shape)))}]" if shape else path


@dataclass(frozen=True)
class Source:
    """A series of draws and the series that belong with it, at one moment."""

    folder: str
    rows: Rows
    statistics: tuple[str, Rows] | None
    """The folder and rows of its sample_stats."""
    marked: bool
    """Whether its warm-up is recorded apart."""

    @classmethod
    def of(cls, run: LiveRun, folder: str) -> Self:
        """Call it on the event loop."""
        rows = run.ledger.rows(folder)
        prefix, slash, last = rows.stored.series.name.rpartition("/")
        stage = "warmup_" if last.startswith("warmup_") else ""
        # Of siblings under one name, the latest is kept.
        folders = {each.series.name: name for name, each in run.ledger.stored.series.items()}
        beside = folders.get(f"{prefix}{slash}{stage}sample_stats")
        marked = f"{prefix}{slash}warmup_{last}" in folders
        return cls(folder, rows, (beside, run.ledger.rows(beside)) if beside else None, marked)

    @property
    def version(self) -> tuple[int, int, bool]:
        return self.rows.count, self.statistics[1].count if self.statistics else 0, self.marked


@dataclass(frozen=True)
class Draws:
    rows: Rows
    table: Standing
    """Each column with the axes chain and draw."""
    thinned: bool
    left_out: int
    """Rows that did not fit the rectangle."""

    @classmethod
    def of(cls, rows: Rows, warmup: int | None, wanted: list[Stretch]) -> Self:
        """From the step ``warmup`` on, thinned where ``wanted`` would be too much to read."""
        leaves = rows.stored.series.leaves
        elements = sum(stop - start for _, start, stop in wanted)
        nbytes = sum(leaves[stretch.leaf].nbytes for stretch in wanted)
        most = min(_MOST_DRAWS, _MOST_VALUES // max(elements, 1), _MOST_BYTES // max(nbytes, 1))
        timeline = Timeline(since=warmup, most=max(most, _FEWEST_DRAWS))
        standing = timeline.scan_all(rows)
        _, starts, lengths = np.unique(standing.chain, return_index=True, return_counts=True)
        # A chain that has barely begun is left out, rather than cutting all others to its length.
        falling = np.sort(lengths)[::-1]
        areas = falling * np.arange(1, len(falling) + 1)
        length = int(falling[areas == areas.max()][-1]) if len(falling) else 0
        table = standing.only(starts[lengths >= length, np.newaxis] + np.arange(length))
        return cls(rows, table, timeline.thinned, len(standing.row) - table.row.size)

    @property
    def chains(self) -> list[int]:
        return self.table.chain[:, :1].ravel().tolist()

    @property
    def length(self) -> int:
        return int(self.table.row.shape[1])

    def read(self, stretch: Stretch) -> Array:
        """With the axes element, chain and draw."""
        column = FIRST_LEAF + stretch.leaf
        shape = self.rows.stored.columns[column].shape
        inner = math.prod(shape[1:])
        top = stretch.start // inner
        region = (slice(top, -(-stretch.stop // inner)),) if shape else ()
        within = slice(stretch.start - top * inner, stretch.stop - top * inner)
        found = np.empty((stretch.stop - stretch.start, self.table.row.size))
        for places, batch in self._batches(column, region):
            found[:, places] = values.real(batch).reshape(len(batch), -1)[:, within].T
        return found.reshape(len(found), *self.table.row.shape)

    def seconds(self) -> float:
        """How long some chain was drawing: neither a later chain's warm-up nor a pause counts."""
        times = np.empty(self.table.row.size)
        for places, batch in self._batches(WALL_TIME, ()):
            times[places] = batch
        chain, attempt = self.table.chain.ravel(), self.table.attempt.ravel()
        differs = (chain[1:] != chain[:-1]) | (attempt[1:] != attempt[:-1])
        starts = np.flatnonzero(np.concatenate([[True], differs]))
        begun, ended = (ends.reduceat(times, starts) for ends in (np.minimum, np.maximum))
        order = np.argsort(begun)
        reached = np.maximum.accumulate(ended[order])
        return float(
            reached[-1] - begun.min() - np.maximum(begun[order][1:] - reached[:-1], 0).sum()
        )

    def _batches(self, column: int, region: values.Region) -> Iterator[tuple[Array, Array]]:
        indices = self.table.row.ravel()
        order = np.argsort(indices)
        length = max(1, values.BATCH_BYTES // self.rows.stored.columns[column].nbytes)
        for start in range(0, len(order), length):
            places = order[start : start + length]
            yield places, values.take(self.rows, column, indices[places], region)
