"""Line charts: one line for each chain, or the mean of many with a band around it.

A line is reduced to the extremes of each bin of steps or time, so that no spike is lost.
"""

from typing import NamedTuple

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts import spans, values
from monitor_server.dashboard.charts.digest import Digest
from monitor_server.dashboard.charts.spans import NO_SPANS, Average, Spans
from monitor_server.dashboard.charts.views import (
    NARROWEST,
    OPEN_END,
    Band,
    BandHead,
    Bins,
    LinesHead,
    Trace,
    Update,
)
from monitor_server.diagnostics.cache import Cache

_BLOCKS_IN_A_TURN = 4
_MARGIN_BINS = 2
"""A span may overhang its bin, so those that reach into a window can lie just outside it."""

_FIELDS = 8
_CELLS = 16_384
_FEWEST_BINS = 32
_MOST_ROWS = 1 << 20


class Lines:
    """Starts from the digest, reads the blocks where that is too coarse, then follows the rows."""

    key_fields = spans.KEY_FIELDS

    def __init__(self, trace: Trace, cache: Cache) -> None:
        self._trace = trace
        self._cache = cache
        self._start_over()

    def _start_over(self) -> None:
        self._digest: Digest | None = None
        self._cursor: int | None = None
        """None until the digest is complete."""
        self._coarse: list[int] = []
        self._bins = self._first_bins()
        self._cells = NO_SPANS

    def advance(self, series: CurrentSeries) -> Update:
        rows, cuts = series.rows, series.cuts.of_chains(self._trace.chains)
        if self._digest and self._digest.cuts.table() != cuts.table():
            self._start_over()
        reset = self._cursor is None
        new: list[Spans] = []
        digest = self._digest = self._digest or Digest(self._trace, rows, cuts, self._cache)
        if self._cursor is None:
            while digest.due(rows) and len(new) < _BLOCKS_IN_A_TURN:
                new.append(digest.extend(rows))
            if digest.due(rows):
                return self._update(new, reset, digest.rows, loading=True)
            new, self._cursor = [self._start_from(digest)], digest.rows
        for _ in range(_BLOCKS_IN_A_TURN):
            if self._coarse:
                new.append(digest.revisited(rows, self._coarse.pop()))
            elif self._cursor < rows.count:
                start, self._cursor = self._cursor, min(self._cursor + digest.block, rows.count)
                new.append(digest.following(rows, start, self._cursor))
        return self._update(
            new, reset, self._cursor, loading=bool(self._coarse) or self._cursor < rows.count
        )

    def _first_bins(self) -> Bins:
        bins = Bins(self._trace.bins, NARROWEST[self._trace.axis])
        bins.cover(np.array([end for end in self._trace.window or () if end < OPEN_END]))
        return bins

    def _start_from(self, digest: Digest) -> Spans:
        """The digest's spans, less those of the blocks that have to be read again."""
        self._bins, self._cells, known = self._first_bins(), NO_SPANS, digest.spans
        self._cover(known)
        wide = known.last_x - known.first_x > self._bins.width
        if window := self._trace.window:
            # A value that is not finite must be known to lie inside the window or outside it.
            astride = (known.first_x < window[0]) | (known.last_x > window[1])
            wide |= astride & (known.non_finite > 0)
            wide &= (known.last_x >= window[0]) & (known.first_x <= window[1])
        self._coarse, fine = digest.split(wide)
        return fine

    def _cover(self, new: Spans) -> bool:
        """Says whether the bins had to widen."""
        start, end = self._trace.window or (-np.inf, OPEN_END)
        if end < OPEN_END or not new.size:
            return False
        return self._bins.cover(np.maximum([new.first_x.min(), new.last_x.max()], start))

    def _binned(self, new: Spans) -> Spans:
        bins: Array = np.floor((new.first_x + new.last_x) / (2 * self._bins.width))
        if window := self._trace.window:
            first, last = np.floor(np.divide(window, self._bins.width))
            bins[new.last_x < window[0]] = first - _MARGIN_BINS
            bins[new.first_x > window[1]] = last + _MARGIN_BINS
        return spans.merged(new._replace(bin=bins))

    def _update(self, parts: list[Spans], reset: bool, rows: int, loading: bool) -> Update:
        reset = any([reset, *map(self._cover, parts)])
        new = spans.joined(NO_SPANS, *map(self._binned, parts))
        touched = reset | np.isin(self._cells.bin, new.bin)
        changed = self._binned(spans.joined(self._cells.only(touched), new))
        self._cells = spans.joined(self._cells.only(~touched), changed)
        if folded := spans.with_old_lines_folded(self._cells):
            self._cells = changed = spans.merged(folded)
            reset = True
        head = LinesHead(rows=rows, loading=loading, width=self._bins.width)
        return Update(head, np.column_stack(changed), reset)


class MemberMeans(NamedTuple):
    """Some lines, such as chains or runs, in the same bins."""

    members: Array
    means: Array
    """By member and bin."""
    counts: Array
    """Likewise, the rows."""
    first_bin: float
    starts: Array
    """By bin, the least x."""
    ends: Array

    def cells(self, chosen: Array | slice = slice(None)) -> Array:
        """Those of the band of the ``chosen`` members.

        A cell has its bin, the least and greatest x in it, the mean of the members' means there,
        the least and greatest of those, how many members have a point there, and how many of them
        have one that is not finite. Those are left out of the mean and the band.
        """
        if not self.means.size:
            return np.empty((0, _FIELDS))
        present = self.counts[chosen] > 0
        sound = present & np.isfinite(self.means[chosen])
        means = np.where(sound, self.means[chosen], np.nan)
        low, high = np.fmin.reduce(means), np.fmax.reduce(means)
        mean = np.clip(np.nansum(means / np.maximum(sound.sum(0), 1), axis=0), low, high)
        members, odd = present.sum(0), (present & ~sound).sum(0)
        bins = self.first_bin + np.arange(len(mean))
        cells: Array = np.column_stack(
            [bins, self.starts, self.ends, mean, low, high, members, odd]
        )
        return np.compress(members > 0, cells, axis=0)


def bins_for(bands: int, most: int) -> int:
    """Many bands on one chart get fewer bins each."""
    return min(max(_CELLS // max(bands, 1), _FEWEST_BINS), most)


def member_means(
    member: Array,
    x: Array,
    y: Array,
    window: tuple[float, float] | None = None,
    bins: int = 512,
    smoothing: float = 0.0,
    weights: Array | None = None,
) -> MemberMeans:
    """From points that are in order of member and then of step.

    A point may stand for several rows, as ``weights`` say.
    """
    x, y = x.astype(float), y.astype(float)
    fresh = np.diff(member, prepend=member[:1]) != 0
    if smoothing:
        lines = np.split(y, np.flatnonzero(fresh))
        y = np.concatenate([Average().follow(line, smoothing) for line in lines])
    members, member = np.append(member[:1], member[fresh]), np.cumsum(fresh)
    if window:
        inside = (window[0] <= x) & (x <= window[1])
        member, x, y = member[inside], x[inside], y[inside]
        weights = None if weights is None else weights[inside]
    if not len(x):
        nothing = np.empty((len(members), 0))
        return MemberMeans(members, nothing, nothing, 0, x, x)
    grid = Bins(bins, NARROWEST["time"])
    grid.cover(x)
    first = np.floor(x.min() / grid.width)
    place = (np.floor(x / grid.width) - first).astype(np.intp)
    shape = len(members), int(place.max()) + 1
    cell = member * shape[1] + place
    counts = np.bincount(cell, weights, minlength=shape[0] * shape[1])
    # Divided first, so that a sum of huge values does not overflow.
    shares = y / counts[cell] if weights is None else y * (weights / counts[cell])
    means = np.bincount(cell, shares, len(counts)).reshape(shape)
    starts, ends = np.full(shape[1], np.inf), np.full(shape[1], -np.inf)
    np.minimum.at(starts, place, x)
    np.maximum.at(ends, place, x)
    return MemberMeans(members, means, counts.reshape(shape), first, starts, ends)


class ChainBand:
    """Over the current rows of all chains, or over evenly spaced steps if those are too many.

    A sweep has a band for each group.
    """

    key_fields = 1

    def __init__(self, band: Band, started: float) -> None:
        self._band = band
        self._started = started
        self._timeline = Timeline(most=_MOST_ROWS)
        self._rows: Array = np.empty(0, np.int64)
        self._points: Array = np.empty((2, 0))
        """The time and the value of each of those rows, which are in order."""

    def advance(self, series: CurrentSeries) -> Update:
        band, rows, timeline = self._band, series.rows, self._timeline
        timeline.scan(rows, series.cuts, series.repeats)
        index, cells = timeline.index, np.empty((0, _FIELDS))
        loading = timeline.cursor < rows.count
        if not loading:
            self._read(series, np.sort(index.row))
            times, y = self._points[:, np.searchsorted(self._rows, index.row)]
            x = times if band.axis == "time" else index.step
            group = series.lanes.group if series.lanes else None
            bins = band.bins if group is None else bins_for(len(set(group.tolist())), band.bins)
            found = member_means(index.chain, x, y, band.window, bins, band.smoothing)
            cells = found.cells() if group is None else _by_group(found, group[found.members])
        head = BandHead(rows=timeline.cursor, loading=loading, thinned=timeline.thinned)
        return Update(head, cells, reset=True)

    def _read(self, series: CurrentSeries, wanted: Array) -> None:
        known, points = np.isin(wanted, self._rows), np.empty((2, len(wanted)))
        points[:, known] = self._points[:, np.searchsorted(self._rows, wanted[known])]
        new = wanted[~known]
        points[0, ~known] = values.seconds(series.rows.take(WALL_TIME, new), self._started)
        points[1, ~known] = values.element(series.rows, self._band, new)
        self._rows, self._points = wanted, points


def _by_group(found: MemberMeans, group: Array) -> Array:
    """Each cell ends with its group's first lane, and its key is its place among all."""
    parts = [np.empty((0, _FIELDS + 1))]
    for first in np.unique(group):
        parts.append(np.insert(found.cells(group == first), _FIELDS, first, axis=1))
    cells = np.concatenate(parts)
    cells[:, 0] = np.arange(len(cells))
    return cells
