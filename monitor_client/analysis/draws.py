"""Takes a series' current rows for a sampler's draws: a rectangle of chains by steps.

Chains can be ragged, as when a sequential fit was stopped. There are then two ways to a rectangle.
``to_arviz`` takes every chain, at the steps that all have. The dashboard first leaves out chains
that have barely begun, so that they do not cut the others short. Each offers the other way too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from monitor_client.analysis import Work
from monitor_client.analysis.current import CurrentSeries
from monitor_client.analysis.rows import Region, RowIndex, Rows, batch_rows
from monitor_client.analysis.timeline import Timeline
from monitor_client.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_client.protocol.limits import GIB
from monitor_client.protocol.records import Array, Leaf, Series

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


def count_elements(series: Series) -> int:
    return sum(leaf.size for leaf in series.leaves if is_real(leaf))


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


def longest_chains(index: RowIndex) -> list[int]:
    """The chains that give the most draws when all are cut to the shortest of them."""
    chains, lengths = np.unique(index.chain, return_counts=True)
    if not len(chains):
        return []
    falling = np.sort(lengths)[::-1]
    areas = falling * np.arange(1, len(falling) + 1)
    return chains[lengths >= falling[areas == areas.max()][-1]].tolist()  # type: ignore[no-any-return]


def shared_steps(index: RowIndex, chains: Sequence[int]) -> Array:
    """The steps at which every one of ``chains`` has a current row."""
    steps, counts = np.unique(index.step[np.isin(index.chain, chains)], return_counts=True)
    return steps.compress(counts == len(set(chains)))


def rectangle(index: RowIndex, chains: Sequence[int]) -> RowIndex:
    """With the axes chain and draw, at the steps that ``chains`` share.

    If they share few, as when one count of steps runs through them all, it takes the first draws
    of each.
    """
    index = index.only(np.isin(index.chain, chains))
    _, starts, lengths = np.unique(index.chain, return_index=True, return_counts=True)
    length = lengths.min() if len(lengths) else 0
    firsts = index.only(starts[:, np.newaxis] + np.arange(length))
    if (firsts.step == firsts.step[:1]).all() or 2 * len(
        steps := shared_steps(index, chains)
    ) < length:
        return firsts
    return index.only(np.flatnonzero(np.isin(index.step, steps)).reshape(len(starts), -1))


@dataclass(frozen=True)
class Draws:
    rows: Rows
    offered: RowIndex
    """The rows from which the table was chosen."""
    table: RowIndex
    """Each column with the axes chain and draw."""
    thinned: bool

    @classmethod
    def of(
        cls,
        series: CurrentSeries,
        warmup: int | None,
        wanted: list[Stretch],
        all_chains: bool = False,
    ) -> Work[Self]:
        """From the step ``warmup`` on, thinned where ``wanted`` would be too much to read."""
        elements = sum(stop - start for _, start, stop in wanted)
        nbytes = sum(series.layout.leaves[stretch.leaf].nbytes for stretch in wanted)
        most = min(_MOST_DRAWS, _MOST_VALUES // max(elements, 1), _MOST_BYTES // max(nbytes, 1))
        timeline = Timeline(since=warmup, most=max(most, _FEWEST_DRAWS))
        yield from timeline.scan_all(series.rows, series.cuts)
        index = timeline.index
        chains = np.unique(index.chain).tolist() if all_chains else longest_chains(index)
        return cls(series.rows, index, rectangle(index, chains), timeline.thinned)

    @property
    def chains(self) -> list[int]:
        return self.table.chain[:, :1].ravel().tolist()

    @property
    def length(self) -> int:
        return int(self.table.row.shape[1])

    def read(self, stretch: Stretch) -> Work[Array]:
        """With the axes element, chain and draw."""
        column = FIRST_LEAF + stretch.leaf
        shape = self.rows.stored.columns[column].shape
        inner = math.prod(shape[1:])
        top = stretch.start // inner
        region = (slice(top, -(-stretch.stop // inner)),) if shape else ()
        within = slice(stretch.start - top * inner, stretch.stop - top * inner)
        found = np.empty((stretch.stop - stretch.start, self.table.row.size))
        for places, batch in self._batches(column, region):
            found[:, places] = batch.reshape(len(batch), -1)[:, within].T
            yield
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

    def _batches(self, column: int, region: Region) -> Iterator[tuple[Array, Array]]:
        rows = self.table.row.ravel()
        order, length = np.argsort(rows), batch_rows(self.rows.stored.columns[column])
        for start in range(0, len(order), length):
            places = order[start : start + length]
            yield places, self.rows.take(column, rows[places], region)
