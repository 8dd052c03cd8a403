"""Works out a run's results: the last, least and greatest value of each scalar.

1. Only current rows count, and no superseded series.
2. The last value is that of the highest step. If the loop was run again and has not come as far
   as before, it is that of the highest step since it started over.
3. The least and the greatest pass over NaN, and are NaN only if every value is.
4. A complex value counts by its real part, and a boolean as 0 or 1. Integers stay exact.
5. Of several chains, each figure is the mean of theirs.

While a series' steps rise, each row is read once. One that repeats a step is read again in full.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from monitor_client.analysis import Work
from monitor_client.analysis.current import CurrentRun, CurrentSeries
from monitor_client.analysis.outline import look_up
from monitor_client.analysis.rows import BATCH_ROWS, RowIndex, Rows
from monitor_client.analysis.timeline import Timeline
from monitor_client.protocol.layout import FIRST_LEAF
from monitor_client.protocol.records import Array
from monitor_client.results.values import Result, Results, mean, strict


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
            if at in tally.figures:
                parts.setdefault(name, []).append(tally.figures[at])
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
        self._cursor = 0
        self._cuts = series.cuts

    def holds_for(self, series: CurrentSeries) -> bool:
        if self._cursor > series.rows.count:
            return False
        if series.cuts is not self._cuts and series.cuts.table() == self._cuts.table():
            self._cuts = series.cuts
        return series.cuts is self._cuts

    def extend(self, series: CurrentSeries) -> Work[bool]:
        """Takes in the new rows. False if one of them may replace another."""
        rows = series.rows
        while (start := self._cursor) < rows.count:
            stop = min(start + BATCH_ROWS, rows.count)
            index = rows.index(start, stop)
            if len(self._cuts.step):
                index = index.only(~self._cuts.replace(index.chain, index.attempt, index.step))
            if (index.chain[1:] < index.chain[:-1]).any():
                index = index.only(np.argsort(index.chain, kind="stable"))
            if not self._rises(index):
                return False
            yield from self._take(series, index)
            self._cursor = stop
        return True

    def recount(self, series: CurrentSeries) -> Work[None]:
        rows, timeline = series.rows, Timeline()
        yield from timeline.scan_all(rows, series.cuts)
        index = timeline.index
        for start in range(0, rows.count, BATCH_ROWS):
            within = (start <= index.row) & (index.row < start + BATCH_ROWS)
            yield from self._take(series, index.only(within))
        ends = _last_rows(series, index)
        for at, figures in self.figures.items():
            self.figures[at] = figures._replace(last=real_values(rows.take(FIRST_LEAF + at, ends)))
            if rows.committed:
                yield
        self._cursor = rows.count

    def _rises(self, index: RowIndex) -> bool:
        chain, step = index.chain, index.step
        if not ((chain[1:] != chain[:-1]) | (step[1:] > step[:-1])).all():
            return False
        if not len(chain) or not (known := next(iter(self.figures.values()), None)):
            return True
        starts = _starts(chain)
        places, present = look_up(known.chain, chain[starts])
        return bool((~present | (step[starts] > known.step[places])).all())

    def _take(self, series: CurrentSeries, index: RowIndex) -> Work[None]:
        """``index`` is by chain and then by step, and lies within one batch of rows."""
        if not len(index.row):
            return
        starts = _starts(index.chain)
        ends = np.append(starts[1:], len(index.row)) - 1
        highest, read = index.only(ends), _reader(series.rows, index.row)
        for at in _scalar_leaves(series):
            values = read(at)
            extremes = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
            new = _Figures(highest.chain, highest.attempt, highest.step, values[ends], *extremes)
            self.figures[at] = _merged(self.figures[at], new) if at in self.figures else new
            if index.row[0] < series.rows.committed:
                yield


def _reader(rows: Rows, wanted: Array) -> Callable[[int], Array]:
    """Gives a scalar leaf's values in these rows, which may be in any order."""
    start, stop = int(wanted.min()), int(wanted.max()) + 1
    whole = stop - start == len(wanted) and (wanted[1:] > wanted[:-1]).all()
    picks = slice(None) if whole else wanted - start
    return lambda at: real_values(rows.between(FIRST_LEAF + at, start, stop))[picks]


def _scalar_leaves(series: CurrentSeries) -> list[int]:
    return [at for at, leaf in enumerate(series.layout.leaves) if leaf.size == 1]


def _starts(chain: Array) -> Array:
    return np.flatnonzero(np.append(True, chain[1:] != chain[:-1]))


def _last_rows(series: CurrentSeries, index: RowIndex) -> Array:
    """Rule 2, for each chain. ``index`` has all current rows."""
    tracks = series.tracks
    latest = tracks.only(np.append(tracks.chain[1:] != tracks.chain[:-1], True))
    at, starts = np.searchsorted(latest.chain, index.chain), _starts(index.chain)
    own = index.attempt == latest.attempt[at]
    repeated = np.bincount(at[own], minlength=len(latest.chain)) < latest.rows
    since = own & repeated[at] & (index.row >= latest.start_row[at])
    count = len(index.row)
    ends: Array = np.maximum.reduceat(np.arange(count) + count * since, starts) % count
    return index.only(ends).row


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
