"""Heatmaps of one chain: a vector's latest row in each bin of steps, or a matrix's latest row."""

import math

import numpy as np

from monitor_client.protocol.limits import MIB
from monitor_client.protocol.records import Array, Leaf
from monitor_server.rows import Rows
from monitor_server.store.series import CHAIN, STEP
from monitor_server.views.update import SCAN_ROWS, Bins, Update, real

_BINS = 512
_VECTOR_CELLS = 256
_MATRIX_CELLS = 128
_FETCH_BYTES = 16 * MIB


class Tiles:
    """Finds its rows from steps and chains alone, and reads only those that it shows."""

    key_fields = 1

    def __init__(self, column: int, leaf: Leaf, chain: int) -> None:
        self._cursor = 0
        self._column = column
        self._chain = chain
        self._over_time = len(leaf.shape) == 1
        self._matrix = (math.prod(leaf.shape[:-1]), leaf.shape[-1])
        most = _VECTOR_CELLS if self._over_time else _MATRIX_CELLS
        self._group = tuple(-(-size // most) for size in self._matrix)
        self._batch = max(1, _FETCH_BYTES // leaf.nbytes)
        self._bins = Bins(_BINS)
        self._chosen: dict[int, tuple[int, int]] = {}  # bin: row, step
        self._unsent: set[int] = set()
        self._reset = True

    def behind(self, rows: Rows) -> bool:
        return self._cursor < rows.count or bool(self._unsent)

    def advance(self, rows: Rows) -> Update:
        if self._cursor < rows.count:
            self._scan(rows, min(self._cursor + SCAN_ROWS, rows.count))
        shape = [-(-size // group) for size, group in zip(self._matrix, self._group, strict=True)]
        cells = np.empty((0, 2 + math.prod(shape)))
        if self._cursor == rows.count and self._unsent:
            bins = sorted(self._unsent, key=self._chosen.__getitem__)[-self._batch :]
            self._unsent.difference_update(bins)
            indices, steps = np.array([self._chosen[bin_] for bin_ in bins]).T
            values = self._shrink(rows.at(self._column, indices).reshape(-1, *self._matrix))
            cells = np.column_stack([bins, steps, values.reshape(len(bins), -1)])
        fields = {
            "kind": "vector" if self._over_time else "matrix",
            "rows": self._cursor,
            "width": 1 << self._bins.shift,
            "shape": shape,
            "group": self._group,
        }
        reset, self._reset = self._reset, False
        return Update(fields, cells, reset)

    def _scan(self, rows: Rows, stop: int) -> None:
        found = np.flatnonzero(rows.between(CHAIN, self._cursor, stop) == self._chain)
        steps = rows.between(STEP, self._cursor, stop)[found]
        if self._over_time and self._bins.cover(steps):
            earlier = sorted(self._chosen.values())
            self._chosen = {step >> self._bins.shift: (row, step) for row, step in earlier}
            self._unsent, self._reset = set(self._chosen), True
        bins = steps >> self._bins.shift if self._over_time else np.zeros_like(steps)
        distinct, from_end = np.unique(bins[::-1], return_index=True)
        for bin_, index in zip(distinct.tolist(), len(bins) - 1 - from_end, strict=True):
            self._chosen[bin_] = (self._cursor + int(found[index]), int(steps[index]))
            self._unsent.add(bin_)
        self._cursor = stop

    def _shrink(self, values: Array) -> Array:
        """The mean of each group of elements, a strip at a time: a row may be gigabytes long."""
        height, width = self._matrix
        down, across = self._group
        if down == across == 1:
            return real(values)
        starts = np.arange(0, width, across)
        sizes = np.diff(starts, append=width)
        strips = []
        with np.errstate(all="ignore"):
            for top in range(0, height, down):
                strip = values[:, top : top + down]
                strip = np.abs(strip) if np.iscomplexobj(strip) else strip
                columns = strip[:, 0] if down == 1 else strip.sum(axis=1, dtype=np.float64)
                sums = np.add.reduceat(columns, starts, axis=1, dtype=np.float64)
                strips.append(sums / (sizes * strip.shape[1]))
        return np.stack(strips, axis=1)
