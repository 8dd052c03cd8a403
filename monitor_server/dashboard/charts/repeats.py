"""A picture of a tensor has room for one row of each step. This chooses it among the repeats."""

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline


def scan_steps(
    timeline: Timeline, series: CurrentSeries, repeat: int | None
) -> tuple[RowIndex, int]:
    """Reads on. Gives a row for each step so far, and the most repeats that a step has."""
    timeline.scan(series.rows, series.cuts, series.repeats)
    index = timeline.index
    if not series.repeats or not len(index.row):
        return index, 1
    starts = index.step_starts()
    counts = np.diff(starts, append=len(index.row))
    chosen = counts - 1 if repeat is None else np.minimum(repeat, counts - 1)
    return index.only(starts + chosen), int(counts.max())
