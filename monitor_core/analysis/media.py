"""The rows of a text, a table, an image or a video, in the order of their steps.

An array of another size is stored as a sibling, but to its user it is the next picture under the
same name. So these rows are gathered from all the siblings.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from monitor_core.analysis.current import CurrentSeries, current_rows
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.records import Array, Leaf


@dataclass(frozen=True)
class Gallery:
    """One chain's current rows. A step is there once for each of its repeats."""

    steps: Array
    _owners: Array
    _rows: Array
    _sources: list[tuple[str, int]]
    """The folder and the leaf of each owner."""

    @classmethod
    def of(cls, series: CurrentSeries, leaf: int, chain: int) -> Self:
        like = series.layout.leaves[leaf]
        sources = [
            (each, at)
            for each in (series, *series.siblings)
            for at, own in enumerate(each.layout.leaves)
            if (own.path, own.kind) == (like.path, like.kind) and each.replaced == series.replaced
        ]
        parts = []
        for owner, (each, _) in enumerate(sources):
            index = each.rows.index(0, each.rows.count)
            index = current_rows(index.only(index.chain == chain), each.cuts, each.repeats)
            times = each.rows.take(WALL_TIME, index.row)
            parts.append((index.step, times, np.full(len(times), owner), index.row))
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = np.lexsort(columns[1::-1])
        steps, _, owners, rows = (column[order] for column in columns)
        # Of siblings that share a step, the one that recorded it last counts.
        last = owners == owners[np.searchsorted(steps, steps, "right") - 1]
        return cls(
            steps[last], owners[last], rows[last], [(each.folder, at) for each, at in sources]
        )

    def read(self, series: CurrentSeries, at: int) -> tuple[Leaf, Array]:
        """The value of one of its rows, and its form. A string comes in an array with no axes."""
        folder, leaf = self._sources[self._owners[at]]
        series = next(each for each in (series, *series.siblings) if each.folder == folder)
        values = series.rows.take(FIRST_LEAF + leaf, self._rows[[at]])
        return series.layout.leaves[leaf], values[0, ...]
