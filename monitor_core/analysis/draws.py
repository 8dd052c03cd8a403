"""Takes a series' current rows for a sampler's draws: a rectangle of chains by steps.

Chains can be ragged, as when a sequential fit was stopped. There are then two ways to a rectangle.
``to_arviz`` takes every chain, at the steps that all have. The dashboard first leaves out chains
that have barely begun, so that they do not cut the others short. Each offers the other way too.

Particles are resampled by their weights, so that every estimate and plot can treat them alike.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.axes import Labelling
from monitor_core.analysis.current import PARTICLE_WEIGHT, CurrentSeries
from monitor_core.analysis.estimates import Estimator
from monitor_core.analysis.rows import Region, RowIndex, Rows, batch_rows, look_up
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.limits import GIB, MIB
from monitor_core.protocol.records import Array, Leaf, Series

ELEMENTS = 500
"""How many are judged in full at first, and how many a page of the table has."""

_MOST_DRAWS = 1_000_000
_MOST_VALUES = 20_000_000
_MOST_BYTES = GIB
_FEWEST_TO_PLOT = 1_000
_FEWEST_TO_JUDGE = 16_000
_HELD_BYTES = 256 * MIB
"""Of draws at once. Rows are stored whole, so each such part is a pass over them all."""
_ESTIMATED_VALUES = 100_000
"""At once. The estimators' arrays then stay in a core's cache."""


class Stretch(NamedTuple):
    """Consecutive elements of a leaf, by their index in the flattened leaf."""

    leaf: int
    start: int
    stop: int


def is_real(leaf: Leaf) -> bool:
    return not leaf.dtype.startswith("complex") and not (leaf.original or "").startswith("key<")


class Elements:
    """A series' real elements, each at a *position*. Small leaves come first."""

    def __init__(self, series: Series, left_out: frozenset[int] = frozenset()) -> None:
        self.series = series
        real = {at for at, leaf in enumerate(series.leaves) if is_real(leaf) and leaf.size}
        self.leaves = sorted(sorted(real - left_out), key=lambda at: series.leaves[at].size)
        self.starts = np.cumsum([0, *(series.leaves[at].size for at in self.leaves)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, position: int) -> tuple[int, int]:
        """Its leaf, and its index in the flattened leaf."""
        nth = int(np.searchsorted(self.starts, position, side="right")) - 1
        return self.leaves[nth], int(position - self.starts[nth])

    def position(self, leaf: int, element: int) -> int | None:
        if leaf not in self.leaves or element >= self.series.leaves[leaf].size:
            return None
        return int(self.starts[self.leaves.index(leaf)]) + element

    def by_leaf(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each leaf, where its elements are among ``positions``, and their indices in it."""
        nths = np.searchsorted(self.starts, positions, side="right") - 1
        for nth in np.unique(nths):
            places = np.flatnonzero(nths == nth)
            yield self.leaves[nth], places, positions[places] - self.starts[nth]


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


def resample(weights: Array) -> Array:
    """As many places as there are weights, each as often as its weight says.

    This is systematic resampling at fixed points, so the same weights give the same places, and
    equal ones leave all as they are. So do weights that say nothing, such as NaNs.
    """
    places: Array = np.arange(len(weights))
    sums = np.cumsum(weights, dtype=float)
    if not 0 < sums[-1] < math.inf:
        return places
    return np.asarray(np.searchsorted(sums, (places + 0.5) / len(places) * sums[-1]))


def _resampled(table: RowIndex, statistics: CurrentSeries) -> RowIndex:
    paths = [leaf.path for leaf in statistics.layout.leaves]
    column, length = FIRST_LEAF + paths.index(PARTICLE_WEIGHT), table.row.shape[1]
    picks = np.tile(np.arange(length), (len(table.row), 1))
    for at, (chain, steps) in enumerate(zip(table.chain[:, 0], table.step, strict=True)):
        if not len((own := statistics.index.only(statistics.index.chain == chain)).row):
            continue
        places, present = look_up(own.step, steps)
        weights = statistics.rows.take(column, own.row[places]).astype(float).ravel()
        if len(weights) == length:
            picks[at] = resample(weights * present)
    return RowIndex(*(np.take_along_axis(each, picks, 1) for each in table))


@dataclass(frozen=True)
class Draws:
    rows: Rows
    offered: RowIndex
    """The rows from which the table was chosen."""
    table: RowIndex
    """Each column with the axes chain and draw."""
    thinned: bool
    labels: Labelling
    left_out: frozenset[int] = frozenset()
    """The leaves that are not among its elements."""

    @classmethod
    def of(
        cls,
        series: CurrentSeries,
        warmup: int | None,
        wanted: list[Stretch] | None = None,
        all_chains: bool = False,
    ) -> Work[Self]:
        """From the step ``warmup`` on, thinned where ``wanted``, or all, are too much to read."""
        if wanted is None:
            elements = min(len(Elements(series.layout)), ELEMENTS)
            nbytes, fewest = sum(leaf.nbytes for leaf in series.layout.leaves), _FEWEST_TO_JUDGE
        else:
            elements, fewest = sum(stop - start for _, start, stop in wanted), _FEWEST_TO_PLOT
            nbytes = sum(series.layout.leaves[stretch.leaf].nbytes for stretch in wanted)
        most = min(_MOST_DRAWS, _MOST_VALUES // max(elements, 1), _MOST_BYTES // max(nbytes, 1))
        timeline = Timeline(since=warmup, most=max(most, fewest), among=series.group_lanes)
        yield from timeline.scan_all(series.rows, series.cuts)
        index = timeline.index
        chains = np.unique(index.chain).tolist() if all_chains else longest_chains(index)
        table = rectangle(index, chains)
        if series.is_particles and series.statistics and table.row.size:
            table = _resampled(table, series.statistics)
        return cls(series.rows, index, table, timeline.thinned, series.labels)

    @property
    def chains(self) -> list[int]:
        return self.table.chain[:, :1].ravel().tolist()

    @property
    def length(self) -> int:
        return int(self.table.row.shape[1])

    @cached_property
    def elements(self) -> Elements:
        return Elements(self.rows.stored.series, self.left_out)

    def name(self, position: int) -> str:
        return self.labels.name(*self.elements.locate(position))

    def only(self, chains: Array | slice, draws: Array | slice) -> Self:
        return replace(self, table=RowIndex(*(each[chains][:, draws] for each in self.table)))

    def read(self, stretch: Stretch) -> Work[Array]:
        """With the axes element, chain and draw."""
        first = self.elements.position(stretch.leaf, stretch.start) or 0
        return self._turned(
            (yield from self._hold(first + np.arange(stretch.stop - stretch.start)))
        )

    def estimate(self, positions: Array, measure: Callable[[Estimator], Array]) -> Work[Array]:
        """What ``measure`` gives for the elements at these positions, which are its last axis."""
        count, found = max(self.table.row.size, 1), []
        held_at_once = max(_HELD_BYTES // (count * self._dtype.itemsize), 1)
        at_once = max(_ESTIMATED_VALUES // count, 1)
        for start in range(0, len(positions), held_at_once):
            held = yield from self._hold(positions[start : start + held_at_once])
            for first in range(0, held.shape[1], at_once):
                found.append(measure(Estimator(self._turned(held[:, first : first + at_once]))))
                yield
            del held
        return np.concatenate(found, axis=-1)

    def values(self, leaf: int, elements: Array) -> Iterator[tuple[Array, Array]]:
        """A few draws at a time: their places in the flattened table, and their elements."""
        column = FIRST_LEAF + leaf
        shape = self.rows.stored.columns[column].shape
        inner = math.prod(shape[1:])
        top, bottom = int(elements.min()) // inner, int(elements.max()) // inner + 1
        within = elements - top * inner
        is_whole = np.array_equal(within, np.arange((bottom - top) * inner))
        for places, batch in self._batches(column, (slice(top, bottom),) if shape else ()):
            batch = batch.reshape(len(batch), -1)
            yield places, batch if is_whole else batch.take(within, axis=1)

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

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        leaves = self.elements.series.leaves
        return np.result_type(np.float32, *{leaves[at].dtype for at in self.elements.leaves})

    def _hold(self, positions: Array) -> Work[Array]:
        """A row for each draw."""
        held = np.empty((self.table.row.size, len(positions)), self._dtype)
        for leaf, columns, elements in self.elements.by_leaf(positions):
            together = columns[-1] - columns[0] < len(columns)
            for places, batch in self.values(leaf, elements):
                if together:
                    held[places, columns[0] : columns[-1] + 1] = batch
                else:
                    held[np.ix_(places, columns)] = batch
                yield
        return held

    def _turned(self, held: Array) -> Array:
        return np.ascontiguousarray(held.T, float).reshape(held.shape[1], *self.table.row.shape)

    def _batches(self, column: int, region: Region) -> Iterator[tuple[Array, Array]]:
        rows = self.table.row.ravel()
        order, length = np.argsort(rows), batch_rows(self.rows.stored.columns[column])
        for start in range(0, len(order), length):
            places = order[start : start + length]
            yield places, self.rows.take(column, rows[places], region)
