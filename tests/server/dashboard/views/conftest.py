from types import SimpleNamespace

import numpy as np
import pytest

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.records import Leaf, Series
from monitor_server.dashboard.views.picture import Picture


class Table:
    """A series in memory, so that thousands of examples take seconds. It counts what is read."""

    def __init__(self, step, chain, attempt, values):
        index = (np.asarray(step, "i8"), np.asarray(chain, "i4"), np.asarray(attempt, "i4"))
        self.arrays = [*np.broadcast_arrays(*index), index[0] / 4, np.asarray(values)]
        self.columns = [Leaf(path="", dtype=a.dtype.name, shape=a.shape[1:]) for a in self.arrays]
        self.series = Series(name="x", leaves=self.columns[4:])
        self.leaf, self.values_read = self.columns[4], 0

    def read(self, column, rows, region=()):
        found = self.arrays[column][rows][(slice(None), *region)]
        self.values_read += len(found) * (column == 4)
        return found

    def rows(self, count=None, fresh=0):
        """The first ``count``, of which the last ``fresh`` are not committed yet."""
        count = len(self.arrays[0]) if count is None else count
        committed = max(count - fresh, 0)
        tail = (tuple(a[committed:count] for a in self.arrays),) if committed < count else ()
        return Rows(self, committed, tail, count)


def _follow(view, moments):
    picture = Picture(view)
    browsers = {period: ({}, 0) for period in (1, 2, 1000)}

    def look(period):
        cells, version = browsers[period]
        if version < picture.version:
            update, key = picture.since(version), view.key_fields
            new = {tuple(cell[:key]): cell[key:] for cell in update.cells.tolist()}
            browsers[period] = new if update.reset else cells | new, picture.version
        return browsers[period][0]

    for rows in moments:
        while picture.behind(rows):
            if isinstance(update := picture.read(rows), Exception):
                raise update
            picture.apply(update)
            for period in browsers:
                if picture.version % period == 0:
                    look(period)
    for period in browsers:
        np.testing.assert_equal(look(period), look(1))
    return SimpleNamespace(cells=look(1), **picture.since(0).fields)


@pytest.fixture(scope="session")
def table():
    return Table


@pytest.fixture(scope="session")
def follow():
    """Shows a view these moments. Returns what browsers then hold, however often they looked."""
    return _follow
