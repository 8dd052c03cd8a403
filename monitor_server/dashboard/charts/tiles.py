"""Computes a heatmap of one chain against its step, from the last row in each bin of steps."""

from typing import Any

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.rows import RowIndex, Rows, batch_rows
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array, Leaf
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.pooling import extremes, group_size, means
from monitor_server.dashboard.charts.repeats import scan_steps
from monitor_server.dashboard.charts.subjects import Histogram, SubjectError, Sweep
from monitor_server.dashboard.charts.update import Bins, Head, HistogramHead, SweepHead, Update

_MOST_BINS = 512
_FEWEST_BINS = 16
_HISTORY_BYTES = 512 * MIB
_SWEEP_CELLS = 256
_HISTOGRAM_BINS = 64


class Tiles:
    """Finds its rows from the timeline alone, and reads only those that it shows."""

    key_fields = 1

    def __init__(self, subject: Sweep | Histogram, leaf: Leaf, timeline: Timeline) -> None:
        self._subject = subject
        self._leaf = leaf
        self._timeline = timeline
        self._most = min(max(_HISTORY_BYTES // leaf.nbytes, _FEWEST_BINS), _MOST_BINS)
        self._batch = batch_rows(leaf)
        self._width = 0.0
        self._sent: dict[float, int] = {}  # bin: row

    def advance(self, series: CurrentSeries) -> Update:
        rows = series.rows
        index, repeats = scan_steps(self._timeline, series, self._subject.repeat)
        seen, index = self._timeline.cursor, index.only(self._within(index.step))
        width, chosen = self._choose(index)
        reset = width != self._width or not self._sent.keys() <= chosen.keys()
        if reset:
            self._width, self._sent = width, {}
        due = sorted((*found, bin_) for bin_, found in chosen.items())
        due = [each for each in due if self._sent.get(each[2]) != each[0]]
        batch = due[-self._batch :] if seen >= rows.count else []
        loading = len(batch) < len(due) or seen < rows.count
        self._sent |= {bin_: row for row, _, bin_ in batch}
        indices, steps, bins = (np.array([each[field] for each in batch]) for field in range(3))
        fields = {"rows": seen, "width": width, "loading": loading, "repeats": repeats}
        fields["skips"] = len(chosen) < len(index.row)
        head, columns = self._columns(rows, indices.astype(int), fields)
        return Update(head, np.column_stack([bins, steps, columns]), reset)

    def _within(self, steps: Array) -> slice:
        if not (window := self._subject.window):
            return slice(0, len(steps))
        limit = float(np.nextafter(2.0**63, 0))
        first, last = np.clip([np.ceil(window[0]), np.floor(window[1])], -limit, limit).astype(
            np.int64
        )
        return slice(int(np.searchsorted(steps, first)), int(np.searchsorted(steps, last, "right")))

    def _choose(self, index: RowIndex) -> tuple[float, dict[float, tuple[int, int]]]:
        """The width of a bin, and each bin's row and step."""
        steps, indices = index.step, index.row
        if not len(steps):
            return 1.0, {}
        bins = Bins(self._most)
        bins.cover(steps[[0, -1]])
        width = int(bins.width)
        starts = range((int(steps[0]) // width + 1) * width, int(steps[-1]) + 1, width)
        lasts = np.append(np.searchsorted(steps, np.array(starts, np.int64)), len(steps)) - 1
        found = zip(indices[lasts].tolist(), steps[lasts].tolist(), strict=True)
        return bins.width, {float(step // width): (row, step) for row, step in found}

    def _columns(self, rows: Rows, indices: Array, fields: dict[str, Any]) -> tuple[Head, Array]:
        subject = self._subject
        found = rows.take(FIRST_LEAF + subject.leaf, indices)
        found = found.reshape(len(indices), self._leaf.size)
        if isinstance(subject, Histogram):
            if subject.bounds:
                return HistogramHead(**fields), _counted(rows, subject.bounds, indices, found)
            return HistogramHead(**fields), _count(found, subject)
        start, stop = subject.elements or (0, self._leaf.size)
        if not start < (stop := min(stop, self._leaf.size)):
            raise SubjectError(f"This leaf has {self._leaf.size} elements. Reset the zoom.")
        group = group_size(stop - start, _SWEEP_CELLS)
        shown = values.real(found[:, start:stop], subject.part)
        placed = group > 1 and subject.pooling == "extreme"
        head = SweepHead(**fields, elements=(start, stop), group=group, placed=placed)
        if not len(indices):
            return head, np.empty((0, group_size(stop - start, group) * (1 + placed)))
        return head, (extremes if placed else means)(shown, 1, group).reshape(len(indices), -1)


def _count(found: Array, subject: Histogram) -> Array:
    """For each row, its least and greatest finite values and the counts in equal bins between."""
    counts = np.zeros((len(found), _HISTOGRAM_BINS))
    if not len(found):
        return np.empty((0, 2 + _HISTOGRAM_BINS))
    low, high = values.finite_range(found, subject.part)
    # Halved, so that the range of two huge values does not overflow.
    start, extent = low[:, np.newaxis] / 2, (high / 2 - low / 2)[:, np.newaxis]
    offsets = _HISTOGRAM_BINS * np.arange(len(found))[:, np.newaxis]
    for strip in values.strips(found):
        strip = values.real(strip, subject.part).astype(float)
        shares = np.nan_to_num((strip / 2 - start) / extent, posinf=0, neginf=0)
        bins = np.minimum((shares * _HISTOGRAM_BINS).astype(int), _HISTOGRAM_BINS - 1) + offsets
        counts += np.bincount(bins[np.isfinite(strip)], minlength=counts.size).reshape(counts.shape)
    return np.column_stack([low, high, counts])


def _counted(rows: Rows, bounds: tuple[int, int], indices: Array, counts: Array) -> Array:
    """The same, from a leaf of counts and the two leaves that bound them."""
    leaves = rows.stored.series.leaves
    if counts.shape[1] > _MOST_BINS or any(at >= len(leaves) or leaves[at].shape for at in bounds):
        raise SubjectError(f"Counts need two scalar bounds, and at most {_MOST_BINS} bins.")
    ends = (rows.take(FIRST_LEAF + at, indices) for at in bounds)
    return np.column_stack([values.real(each) for each in (*ends, counts)])
