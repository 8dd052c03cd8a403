"""Heatmaps of a tensor: one row as an image, or its elements or their histogram by step."""

from typing import Any

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.rows import RowIndex, Rows, batch_rows
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array, Leaf
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.views import (
    Bins,
    Head,
    Histogram,
    HistogramHead,
    Plane,
    PlaneHead,
    SubjectError,
    Sweep,
    SweepHead,
    Update,
)

_CHANNELS = 4
_PLANES_OF_A_BATCH = 36
_STRIP_ELEMENTS = 1 << 23

_MOST_BINS = 512
_FEWEST_BINS = 16
_HISTORY_BYTES = 512 * MIB
_SWEEP_CELLS = 256
_HISTOGRAM_BINS = 64


class Planes:
    key_fields = 1

    def __init__(self, plane: Plane, leaf: Leaf, timeline: Timeline) -> None:
        self._plane = plane
        self._leaf = leaf
        self._timeline = timeline
        axes = plane.batch, plane.down, plane.across, plane.channel
        self._axes = [axis for axis in axes if axis is not None]
        self._shown: list[int] = []

    def advance(self, series: CurrentSeries) -> Update:
        plane, rows, (top, bottom, left, right) = self._plane, series.rows, self._box()
        index, repeats = scan_steps(self._timeline, series, plane.repeat)
        down, across = (group_size(size, plane.cells) for size in (bottom - top, right - left))
        channels = 1 if plane.channel is None else self._leaf.shape[plane.channel]
        batch = self._batch()
        head = PlaneHead(
            rows=self._timeline.cursor,
            loading=self._timeline.cursor < rows.count,
            repeats=repeats,
            box=(top, bottom, left, right),
            group=(down, across),
            shape=(-(-(bottom - top) // down), -(-(right - left) // across), channels),
            placed=down * across > 1 and channels == 1 and plane.pooling == "extreme",
            planes=batch.stop - batch.start,
        )
        cells = np.empty((0, 1 + head.planes * (1 + head.placed) * int(np.prod(head.shape))))
        if head.loading or not len(steps := index.step):
            self._shown = []
            return Update(head, cells, reset=True)

        places = [_place(steps, plane.step)]
        if plane.versus is not None:
            places.append(_place(steps, plane.versus))
            head.versus = int(steps[places[1]])
            head.around_versus = tuple(
                steps.take([places[1] - 1, places[1] + 1], mode="clip").tolist()
            )
        nearby = np.clip(
            [0, places[0] - 1, places[0], places[0] + 1, len(steps)], 0, len(steps) - 1
        )
        head.first, head.previous, head.step, head.next, head.last = steps[nearby].tolist()
        shown = index.row[places].tolist()
        if shown != self._shown:
            width = (right - left) * channels * head.planes
            height = down * max(1, _STRIP_ELEMENTS // (down * width))
            boxes = (
                (at, min(at + height, bottom), left, right) for at in range(top, bottom, height)
            )
            strips = [_pooled(self._values(rows, shown, box), head) for box in boxes]
            cells = np.append(0, np.concatenate(strips, axis=1))[np.newaxis]
            self._shown = shown
        return Update(head, cells, reset=False)

    def _batch(self) -> slice:
        if (axis := self._plane.batch) is None:
            return slice(0, 1)
        first = self._plane.index[axis] if axis < len(self._plane.index) else 0
        return slice(first, min(first + _PLANES_OF_A_BATCH, self._leaf.shape[axis]))

    def _box(self) -> tuple[int, int, int, int]:
        plane, shape = self._plane, self._leaf.shape
        if (
            len(set(self._axes)) < len(self._axes)
            or max(self._axes) >= len(shape)
            or (plane.channel is not None and shape[plane.channel] > _CHANNELS)
            or any(at >= size for at, size in zip(plane.index, shape, strict=False))
        ):
            raise SubjectError(f"This leaf's shape is {list(shape)}. Choose a slice that it has.")
        height, width = 1 if plane.down is None else shape[plane.down], shape[plane.across]
        top, bottom, left, right = plane.box or (0, height, 0, width)
        bottom, right = min(bottom, height), min(right, width)
        if top >= bottom or left >= right:
            raise SubjectError(f"This slice has {height} by {width} elements. Reset the zoom.")
        return top, bottom, left, right

    def _values(self, rows: Rows, shown: list[int], box: tuple[int, int, int, int]) -> Array:
        """The values in ``box``, with the axes batch, down, across and channel."""
        plane, rank = self._plane, len(self._leaf.shape)
        top, bottom, left, right = box
        cuts = {plane.down: slice(top, bottom), plane.across: slice(left, right)}
        cuts |= {plane.channel: slice(None), plane.batch: (batch := self._batch())}
        index = (*plane.index, *[0] * rank)
        region = tuple(cuts.get(at, slice(index[at], index[at] + 1)) for at in range(rank))
        found, *other = (
            rows.take(FIRST_LEAF + plane.leaf, np.array([row]), region)[0] for row in shown
        )
        if other:
            found = np.subtract(found, other[0], dtype=np.result_type(found, float))
        found = np.moveaxis(values.real(found, plane.part), self._axes, range(len(self._axes)))
        return found.reshape(batch.stop - batch.start, bottom - top, right - left, -1)


def _place(steps: Array, step: int | None) -> int:
    found = len(steps) if step is None else int(np.searchsorted(steps, step, side="right"))
    return max(found - 1, 0)


def _pooled(batch: Array, head: PlaneHead) -> Array:
    if head.placed:
        return np.stack([extremes(each[..., 0], *head.group) for each in batch])
    return np.stack([means(each, *head.group) for each in batch])


class Tiles:
    """Finds its rows from the timeline alone, and reads only those that it shows."""

    key_fields = 1

    def __init__(
        self, subject: Sweep | Histogram, leaf: Leaf, timeline: Timeline, bins: int = _MOST_BINS
    ) -> None:
        self._subject = subject
        self._leaf = leaf
        self._timeline = timeline
        self._most = min(max(_HISTORY_BYTES // leaf.nbytes, _FEWEST_BINS), bins)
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
    """Like ``_count``, from a leaf of counts and the two leaves that bound them."""
    leaves = rows.stored.series.leaves
    if counts.shape[1] > _MOST_BINS or any(at >= len(leaves) or leaves[at].shape for at in bounds):
        raise SubjectError(f"Counts need two scalar bounds, and at most {_MOST_BINS} bins.")
    ends = (rows.take(FIRST_LEAF + at, indices) for at in bounds)
    return np.column_stack([values.real(each) for each in (*ends, counts)])


def scan_steps(
    timeline: Timeline, series: CurrentSeries, repeat: int | None
) -> tuple[RowIndex, int]:
    """Scans new rows. Returns a row for each step so far, and the most repeats that a step has."""
    timeline.scan(series.rows, series.cuts, series.repeats)
    index = timeline.index
    if not series.repeats or not len(index.row):
        return index, 1
    starts = index.step_starts()
    counts = np.diff(starts, append=len(index.row))
    chosen = counts - 1 if repeat is None else np.minimum(repeat, counts - 1)
    return index.only(starts + chosen), int(counts.max())


def group_size(length: int, cells: int) -> int:
    return -(-length // cells)


def means(values: Array, down: int, across: int) -> Array:
    """One float64 for each ``down`` by ``across`` elements of the first two axes."""
    if down == across == 1:
        return values.astype(float)
    starts = np.arange(0, values.shape[1], across)
    widths = np.diff(starts, append=values.shape[1]).reshape(-1, *[1] * (values.ndim - 2))
    strips = (values[top : top + down] for top in range(0, len(values), down))
    return np.stack(
        [np.add.reduceat(s.sum(axis=0, dtype=float), starts) / (widths * len(s)) for s in strips]
    )


def extremes(values: Array, down: int, across: int) -> Array:
    """Of each ``down`` by ``across`` elements of a matrix, NaN or else the one furthest from 0.

    A last axis of two holds it and its place in the group, counted row by row.
    """
    starts, cells = np.arange(0, values.shape[1], across), []
    for top in range(0, len(values), down):
        strip = values[top : top + down]
        sizes = np.zeros(len(starts) * across)
        low, high = strip.min(axis=0).astype(float), strip.max(axis=0)
        np.maximum(-low, high, out=sizes[: len(low)])
        column = sizes.reshape(-1, across).argmax(axis=1)
        chosen = strip[:, starts + column].astype(float)
        row = np.abs(chosen).argmax(axis=0)
        cells.append(np.column_stack([chosen[row, np.arange(len(row))], row * across + column]))
    return np.stack(cells)
