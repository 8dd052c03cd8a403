"""Slices, crops and shrinks one row of a tensor, to be shown as a heatmap or an image."""

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.rows import Rows
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array, Leaf
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.pooling import extremes, group_size, means
from monitor_server.dashboard.charts.repeats import scan_steps
from monitor_server.dashboard.charts.subjects import Plane, SubjectError
from monitor_server.dashboard.charts.update import PlaneHead, Update

_CHANNELS = 4
_PLANES_OF_A_BATCH = 36
_STRIP_ELEMENTS = 1 << 23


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
        """With the axes batch, down, across and channel."""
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
