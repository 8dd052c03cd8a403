"""A scalar against its step: the least and the greatest value in each bin, so no spike is lost."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from monitor_client.protocol.records import Array
from monitor_server.rows import Rows
from monitor_server.store.series import ATTEMPT, CHAIN, STEP
from monitor_server.views.update import SCAN_ROWS, Bins, Update, real

_BINS = 1024
_CELL = np.dtype(
    [
        *((name, np.int64) for name in ("chain", "attempt", "bin", "first", "last")),
        *((name, np.float64) for name in ("low", "high", "final")),  # final: the value at last
        *((name, np.int64) for name in ("count", "non_finite")),
    ]
)


class Lines:
    key_fields = 3

    def __init__(self, column: int, chains: tuple[int, ...]) -> None:
        self._cursor = 0
        self._column = column
        self._chains = chains
        self._bins = Bins(_BINS)
        self._cells = np.empty(0, _CELL)

    def behind(self, rows: Rows) -> bool:
        return self._cursor < rows.count

    def advance(self, rows: Rows) -> Update:
        start, stop = self._cursor, min(self._cursor + SCAN_ROWS, rows.count)
        chain = rows.between(CHAIN, start, stop)
        shown = np.isin(chain, self._chains)
        step, attempt, value = (
            rows.between(column, start, stop)[shown] for column in (STEP, ATTEMPT, self._column)
        )
        value = real(value).reshape(-1)
        finite = np.isfinite(value)
        widened = self._bins.cover(step)

        new = np.empty(len(step), _CELL)
        new["chain"], new["attempt"], new["first"], new["last"] = chain[shown], attempt, step, step
        new["low"] = new["high"] = np.where(finite, value, np.nan)
        new["final"], new["count"], new["non_finite"] = value, 1, ~finite
        touched = widened | np.isin(self._cells["bin"], step >> self._bins.shift)
        changed = self._merge(np.concatenate([self._cells[touched], new]))
        self._cells = np.concatenate([self._cells[~touched], changed])
        self._cursor = stop
        fields = {"kind": "lines", "rows": stop, "width": 1 << self._bins.shift}
        return Update(fields, structured_to_unstructured(changed, np.float64), widened or not start)

    def _merge(self, cells: Array) -> Array:
        if not len(cells):
            return cells
        cells["bin"] = cells["last"] >> self._bins.shift
        cells = cells[np.lexsort((cells["last"], cells["attempt"], cells["chain"]))]
        keys = cells[["chain", "attempt", "bin"]]
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        merged: Array = cells[np.append(starts[1:], len(cells)) - 1]
        merged["first"] = np.minimum.reduceat(cells["first"], starts)
        merged["low"] = np.fmin.reduceat(cells["low"], starts)
        merged["high"] = np.fmax.reduceat(cells["high"], starts)
        for name in ("count", "non_finite"):
            merged[name] = np.add.reduceat(cells[name], starts)
        return merged
