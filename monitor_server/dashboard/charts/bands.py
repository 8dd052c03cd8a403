"""Sums up several lines, such as the chains of a series, as their mean and a band around it."""

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.smoothing import Average
from monitor_server.dashboard.charts.subjects import Band
from monitor_server.dashboard.charts.update import NARROWEST, BandHead, Bins, Update

_FIELDS = 8
_MOST_ROWS = 1 << 20


def combined(
    member: Array,
    x: Array,
    y: Array,
    window: tuple[float, float] | None = None,
    bins: int = 512,
    smoothing: float = 0.0,
    weights: Array | None = None,
) -> Array:
    """The cells of a band, from points that are in order of member and then of step.

    A cell has its bin, the least and greatest x in it, the mean of the members' means there, the
    least and greatest of those, how many members have a point there, and how many of them have one
    that is not finite. Those are left out of the mean and the band. A point may stand for
    several rows, as ``weights`` say.
    """
    x, y = x.astype(float), y.astype(float)
    fresh = np.diff(member, prepend=member[:1]) != 0
    if smoothing:
        lines = np.split(y, np.flatnonzero(fresh))
        y = np.concatenate([Average().follow(line, smoothing) for line in lines])
    member = np.cumsum(fresh)
    if window:
        inside = (window[0] <= x) & (x <= window[1])
        member, x, y = member[inside], x[inside], y[inside]
        weights = None if weights is None else weights[inside]
    if not len(x):
        return np.empty((0, _FIELDS))
    grid = Bins(bins, NARROWEST["time"])
    grid.cover(x)
    first = np.floor(x.min() / grid.width)
    place = (np.floor(x / grid.width) - first).astype(np.intp)
    shape = int(member[-1]) + 1, int(place.max()) + 1
    cell = member * shape[1] + place
    counts = np.bincount(cell, weights, minlength=shape[0] * shape[1])
    # Divided first, so that a sum of huge values does not overflow.
    shares = y / counts[cell] if weights is None else y * (weights / counts[cell])
    means = np.bincount(cell, shares, len(counts)).reshape(shape)
    present = counts.reshape(shape) > 0
    sound = present & np.isfinite(means)
    means[~sound] = np.nan
    starts, ends = np.full(shape[1], np.inf), np.full(shape[1], -np.inf)
    np.minimum.at(starts, place, x)
    np.maximum.at(ends, place, x)
    low, high = np.fmin.reduce(means), np.fmax.reduce(means)
    mean = np.clip(np.nansum(means / np.maximum(sound.sum(0), 1), axis=0), low, high)
    members, odd = present.sum(0), (present & ~sound).sum(0)
    cells: Array = np.column_stack(
        [first + np.arange(shape[1]), starts, ends, mean, low, high, members, odd]
    )
    return np.compress(members > 0, cells, axis=0)


class ChainBand:
    """Over the current rows of all chains, or over evenly spaced steps if those are too many."""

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
            cells = combined(index.chain, x, y, band.window, band.bins, band.smoothing)
        head = BandHead(rows=timeline.cursor, loading=loading, thinned=timeline.thinned)
        return Update(head, cells, reset=True)

    def _read(self, series: CurrentSeries, wanted: Array) -> None:
        known, points = np.isin(wanted, self._rows), np.empty((2, len(wanted)))
        points[:, known] = self._points[:, np.searchsorted(self._rows, wanted[known])]
        new = wanted[~known]
        points[0, ~known] = values.seconds(series.rows.take(WALL_TIME, new), self._started)
        points[1, ~known] = values.element(series.rows, self._band, new)
        self._rows, self._points = wanted, points
