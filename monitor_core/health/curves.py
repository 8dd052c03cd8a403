"""Reads a metric's current values, as a curve for each chain.

A resumed run's curve goes on, unless it begins at another level: it may then be another loss, and
is a curve of its own. Values are turned so that lower is better, and all are finite.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentSeries, step_means
from monitor_core.analysis.rows import NO_ROWS, RowIndex, track_keys
from monitor_core.health import window
from monitor_core.health.losses import FEWEST_ROWS, LONGEST_STRETCH, PARTS, continues
from monitor_core.health.metrics import Metric
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array

_LARGEST = 1e300
"""Sums and differences of such values do not overflow."""


class Curve(NamedTuple):
    steps: Array
    values: Array
    rows: int
    """Of a long curve, the steps and values are only a sample of these."""


def read(metric: Metric) -> Work[Iterator[tuple[int, list[Curve]]]]:
    """For each chain, its curves that have enough rows."""
    known: list[RowIndex] = metric.series.shared(_no_sample)  # the same for all leaves and checks
    if not known:
        known.append((yield from _sample(metric.series)))
    steps_of_a_row = len(known[0].step_starts()) / max(len(known[0].row), 1)
    return _curves(metric, *values_at(metric, known[0]), steps_of_a_row)


def values_at(metric: Metric, index: RowIndex) -> tuple[RowIndex, Array]:
    """A row and a value for each step, where that is finite."""
    values = metric.series.rows.take(FIRST_LEAF + metric.leaf, index.row).ravel().astype(float)
    index, values = step_means(index, metric.sign * values)
    finite = np.isfinite(values)
    return index.only(finite), values[finite].clip(-_LARGEST, _LARGEST)


def without_placeholder(metric: Metric, values: Array) -> int:
    """The first row that was measured. Before it, a loop may record a stand-in, such as 0."""
    if len(values) < 2:
        return 0
    first = int(np.argmax(values != values[0]))
    if values[0] == 0 and values[first] > 0 and np.count_nonzero(values) == len(values) - first:
        return first
    return first if metric.is_loss and metric.may_wait and first > 1 else 0


def _curves(
    metric: Metric, index: RowIndex, values: Array, steps_of_a_row: float
) -> Iterator[tuple[int, list[Curve]]]:
    tracks, keys = metric.series.tracks, track_keys(index.chain, index.attempt)
    starts = np.searchsorted(keys, track_keys(tracks.chain, tracks.attempt))[1:]
    lengths = np.round(tracks.rows * steps_of_a_row).astype(int).tolist()
    own = map(Curve, np.split(index.step, starts), np.split(values, starts), lengths)
    for chain, attempts in groupby(zip(tracks.chain.tolist(), own, strict=True), lambda x: x[0]):
        joined: list[Curve] = []
        for _, (steps, part, rows) in attempts:
            first = without_placeholder(metric, part)
            curve = Curve(steps[first:], part[first:], rows)
            if len(part) and joined and continues(joined[-1].values, curve.values):
                both = zip(joined[-1][:2], curve[:2], strict=True)
                steps, part = map(np.concatenate, both)
                joined[-1] = Curve(steps, part, joined[-1].rows + rows)
            elif len(part):
                joined.append(curve)
        if curves := [each for each in joined if len(each.values) >= FEWEST_ROWS]:
            yield chain, curves


def _no_sample() -> list[RowIndex]:
    return []


def _sample(series: CurrentSeries) -> Work[RowIndex]:
    """A short series whole. Of a long one, both ends of every track and some stretches between."""
    count = series.rows.count
    if count <= window.READ_ROWS:
        return window.with_rows(series, NO_ROWS, series.rows.index(0, count))
    first = yield from window.track_ends(series, LONGEST_STRETCH, last=False)
    found = first.joined((yield from window.track_ends(series, LONGEST_STRETCH, last=True)))
    length = max(window.READ_ROWS // PARTS, 1)
    for start in np.linspace(0, count - length, PARTS).astype(int).tolist():
        found = window.with_rows(series, found, series.rows.index(start, start + length))
        yield
    return found
