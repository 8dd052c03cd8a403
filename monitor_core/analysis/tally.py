"""Works out a run's results: the last, least and greatest value of each scalar.

1. Only current rows count, and no superseded series.
2. A step's value is the mean of its repeats. The last value is that of the highest step.
3. The least and the greatest pass over NaN, and are NaN only if every value is.
4. A complex value counts by its real part, and a boolean as 0 or 1. Integers stay exact.
5. Of several chains, each figure is the mean of theirs.

While a series' steps rise, each row is read once. If they go back, it is read again in full.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.current import (
    NO_CUTS,
    CurrentRun,
    CurrentSeries,
    current_rows,
    step_means,
)
from monitor_core.analysis.rows import BATCH_ROWS, NO_ROWS, RowIndex, Rows, look_up
from monitor_core.analysis.timeline import Timeline
from monitor_core.analysis.values import Result, Results, mean, strict
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array


def scalars(run: CurrentRun) -> Iterator[tuple[str, CurrentSeries, int]]:
    """Each result's name, series and leaf. Siblings may share a name.

    A lone scalar, such as a loss, comes first, and a warm-up last.
    """
    found = [(series, _scalar_leaves(series)) for series in run.values()]
    found = [(series, leaves) for series, leaves in found if leaves and not series.superseded]
    found.sort(
        key=lambda pair: (
            "warmup" in (pair[0].role or ""),
            len(pair[1]) > 1,
            pair[0].role != "draws",
            len(pair[1]),
        )
    )
    for series, leaves in found:
        for at in leaves:
            yield "/".join(filter(None, [series.name, series.layout.leaves[at].path])), series, at


def real_values(values: Array) -> Array:
    """One number for each row of a scalar leaf."""
    return (values.view(np.uint8) if values.dtype == bool else values.real).ravel()


class Tally:
    """For one run, asked of ever later moments."""

    def __init__(self) -> None:
        self._series: dict[str, _SeriesTally] = {}

    def results(self, run: CurrentRun) -> Work[Results]:
        """It pauses only after reading from the store."""
        parts: dict[str, list[_Figures]] = {}
        for name, series, at in list(scalars(run)):
            tally = yield from self._advanced(series)
            if found := [each[at] for each in (tally.figures, tally.open_figures) if at in each]:
                parts.setdefault(name, []).extend(found)
        return {name: _merged(*each).means() for name, each in parts.items()}

    def _advanced(self, series: CurrentSeries) -> Work["_SeriesTally"]:
        tally = self._series.pop(series.folder, None)  # so that a failure leaves none half done
        if tally is None or not tally.holds_for(series):
            tally = _SeriesTally(series)
        if not (yield from tally.extend(series)):
            tally = _SeriesTally(series)
            yield from tally.recount(series)
        self._series[series.folder] = tally
        return tally


class _Figures(NamedTuple):
    """Of one leaf, for each chain. ``attempt`` and ``step`` are those of its highest row."""

    chain: Array
    attempt: Array
    step: Array
    last: Array
    low: Array
    high: Array

    def means(self) -> Result:
        last, low, high = (strict(mean(column.tolist())) for column in self[3:])
        return last, low, high


class _SeriesTally:
    def __init__(self, series: CurrentSeries) -> None:
        self.figures: dict[int, _Figures] = {}
        self.open_figures: dict[int, _Figures] = {}
        """Of each chain's highest step, which may get more repeats, if the series has any."""
        self._open = NO_ROWS
        self._cursor = 0
        self._cuts = series.cuts
        self._has_repeats = bool(series.repeats)

    def holds_for(self, series: CurrentSeries) -> bool:
        if self._cursor > series.rows.count or self._has_repeats != bool(series.repeats):
            return False
        if series.cuts is not self._cuts and series.cuts.table() == self._cuts.table():
            self._cuts = series.cuts
        return series.cuts is self._cuts

    def extend(self, series: CurrentSeries) -> Work[bool]:
        """Takes in the new rows. False if one of them may replace one that has been counted."""
        rows = series.rows
        while (start := self._cursor) < rows.count:
            stop = min(start + BATCH_ROWS, rows.count)
            new = self._open.joined(rows.index(start, stop))
            if not self._rises(index := current_rows(new, self._cuts, series.repeats)):
                return False
            yield from self._take(series, index)
            self._cursor = stop
        return True

    def recount(self, series: CurrentSeries) -> Work[None]:
        rows, timeline = series.rows, Timeline()
        yield from timeline.scan_all(rows, series.cuts, series.repeats)
        index = timeline.index
        starts = index.step_starts()  # a step's repeats go with the first of them
        batch = np.repeat(index.row[starts] // BATCH_ROWS, np.diff(starts, append=len(index.row)))
        for number in np.unique(batch):
            part = current_rows(
                self._open.joined(index.only(batch == number)), NO_CUTS, series.repeats
            )
            yield from self._take(series, part)
        self._cursor = rows.count

    def _rises(self, index: RowIndex) -> bool:
        if not len(index.row) or not (known := next(iter(self.figures.values()), None)):
            return True
        starts = _starts(index.chain)
        places, present = look_up(known.chain, index.chain[starts])
        return bool((~present | (index.step[starts] > known.step[places])).all())

    def _take(self, series: CurrentSeries, index: RowIndex) -> Work[None]:
        """``index`` is by chain and then by step, and has the open rows."""
        if self._has_repeats and len(index.row):
            highest = index.step[np.searchsorted(index.chain, index.chain, side="right") - 1]
            self._open, index = index.only(index.step == highest), index.only(index.step < highest)
            self.open_figures = {}
            yield from _add(self.open_figures, series, self._open)
        yield from _add(self.figures, series, index)


def _add(figures: dict[int, _Figures], series: CurrentSeries, index: RowIndex) -> Work[None]:
    if not len(index.row):
        return
    read = _reader(series.rows, index.row)
    for at in _scalar_leaves(series):
        steps, values = step_means(index, read(at)) if series.repeats else (index, read(at))
        starts = _starts(steps.chain)
        ends = np.append(starts[1:], len(values)) - 1
        extremes = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        new = _Figures(*steps.only(ends)[:3], values[ends], *extremes)
        figures[at] = _merged(figures[at], new) if at in figures else new
        if index.row.min() < series.rows.committed:
            yield


def _reader(rows: Rows, wanted: Array) -> Callable[[int], Array]:
    """Gives a scalar leaf's values in these rows, which may be in any order."""
    start, stop = int(wanted.min()), int(wanted.max()) + 1
    if stop - start > 2 * BATCH_ROWS:  # the open rows of a chain that ended long ago
        return lambda at: real_values(rows.take(FIRST_LEAF + at, wanted))
    whole = stop - start == len(wanted) and (wanted[1:] > wanted[:-1]).all()
    picks = slice(None) if whole else wanted - start
    return lambda at: real_values(rows.between(FIRST_LEAF + at, start, stop))[picks]


def _scalar_leaves(series: CurrentSeries) -> list[int]:
    return [at for at, leaf in enumerate(series.layout.leaves) if leaf.size == 1]


def _starts(chain: Array) -> Array:
    return np.flatnonzero(np.append(True, chain[1:] != chain[:-1]))


def _merged(*parts: _Figures) -> _Figures:
    if len(parts) == 1:
        return parts[0]
    every = _Figures(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.lexsort((every.step, every.attempt, every.chain))
    starts = _starts(every.chain[order])
    ends = order[np.append(starts[1:], len(order)) - 1]
    return _Figures._make(column[ends] for column in every)._replace(
        low=np.fmin.reduceat(every.low[order], starts),
        high=np.fmax.reduceat(every.high[order], starts),
    )
