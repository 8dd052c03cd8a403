"""Runs in memory, with no server and no store, so that thousands of examples take seconds."""

import numpy as np

from monitor_core.analysis.current import CurrentRun, chain_ranges
from monitor_core.analysis.rows import Rows
from monitor_core.health.examination import Memo, RunView, examine
from monitor_core.protocol.layout import ATTEMPT, CHAIN, FIRST_LEAF, INDEX, STEP
from monitor_core.protocol.records import Leaf, Series


class Table:
    """A series. ``values`` is an array, or a dict of them. It counts the values that are read."""

    def __init__(self, step, chain, attempt, values, name="x", seconds=None, repeats=False):
        self.repeats = repeats
        tree = values if isinstance(values, dict) else {"": np.asarray(values)}
        index = (np.asarray(step, "i8"), np.asarray(chain, "i4"), np.asarray(attempt, "i4"))
        times = index[0] / 4 if seconds is None else np.asarray(seconds, float)
        self.arrays = [*np.broadcast_arrays(*index, times), *tree.values()]
        leaves = [Leaf(path=p, dtype=a.dtype.name, shape=a.shape[1:]) for p, a in tree.items()]
        self.series, self.columns = Series(name=name, leaves=leaves), (*INDEX, *leaves)
        self.leaf, self.values_read, self.steps_read = leaves[0], 0, 0

    def read(self, column, rows, region=()):
        found = self.arrays[column][rows][(slice(None), *region)]
        self.values_read += len(found) * (column >= FIRST_LEAF)
        self.steps_read += len(found) * (column == STEP)
        return found

    def rows(self, count=None, fresh=0):
        """The first ``count``, of which the last ``fresh`` are not committed yet."""
        count = len(self.arrays[STEP]) if count is None else count
        committed = max(count - fresh, 0)
        tail = (tuple(a[committed:count] for a in self.arrays),) if committed < count else ()
        return Rows(self, committed, tail, count, self.repeats)

    def at(self, count=None, fresh=0):
        """The same, as the only series of a run."""
        return current({"x": self.rows(count, fresh)})["x"]


def current(rows, **options):
    """``rows`` is by folder."""
    index = lambda each, column: each.stored.arrays[column][: each.count]
    chains = {folder: chain_ranges(np.unique(index(each, CHAIN))) for folder, each in rows.items()}
    last = max((index(each, ATTEMPT).max() for each in rows.values()), default=0)
    return CurrentRun(rows, chains, last, **options)


def run(*blocks, **options):
    """Of blocks as a writer would send them, in the folders that a server would choose."""
    parts, rows = {}, {}
    for block in blocks:
        step, chain, *rest = block.columns
        parts.setdefault(block.series, []).append((step, chain, 0 * chain + block.fit, *rest))
    for series, own in parts.items():
        step, chain, attempt, times, *leaves = map(np.concatenate, zip(*own, strict=True))
        tree = {leaf.path: values for leaf, values in zip(series.leaves, leaves, strict=True)}
        nth = 1 + sum(each.stored.series.name == series.name for each in rows.values())
        folder = series.name.replace("/", ".") + (f"_{nth}" if nth > 1 else "")
        repeats = any(block.repeats for block in blocks if block.series == series)
        rows[folder] = Table(step, chain, attempt, tree, series.name, times, repeats).rows()
    return current(rows, **options)


def report(run, memo=None, live=False, **fields):
    fields.setdefault("status", "running" if live else "finished")
    *_, last = examine(RunView(run, **fields), memo or Memo())
    return last


def findings(*blocks, **fields):
    return {finding.kind: finding for finding in report(run(*blocks), **fields).findings}
