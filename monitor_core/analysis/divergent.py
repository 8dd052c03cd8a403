"""Finds the draws of the transitions that diverged.

Under ``every=``, most of them are not among the draws. To add them there would bias every estimate,
so the integrations keep them all in a series of their own.
"""

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import Draws
from monitor_core.analysis.rows import RowIndex, look_up, track_keys
from monitor_core.protocol.layout import WALL_TIME

SERIES = "divergent_draws"


def draws(series: CurrentSeries, warmup: int | None) -> Work[Draws | None]:
    """All that were recorded after ``warmup``, as one chain. None if there are none."""
    diverging = yield from statistics.read(series, statistics.DIVERGING, warmup)
    if not diverging or not diverging.values.any():
        return None
    apart = series.beside(SERIES)
    if apart and apart.layout.leaves == series.layout.leaves and warmup is None:
        # A later fit replaces only the rows of the chains and steps at which it diverges too.
        own = series.of_its_group(apart.index)
        is_new = apart.rows.take(WALL_TIME, own.row) >= series.tracks.start_time.min()
        if is_new.any():
            return _as_one_chain(series, apart, own.only(is_new))
    marked, index = diverging.index.only(diverging.values != 0), series.index
    _, ranks = np.unique(np.concatenate([marked.step, index.step]), return_inverse=True)
    keys = track_keys(np.concatenate([marked.chain, index.chain]), ranks)
    _, diverged = look_up(np.sort(keys[: len(marked.row)]), keys[len(marked.row) :])
    return _as_one_chain(series, series, index.only(diverged)) if diverged.any() else None


def _as_one_chain(series: CurrentSeries, source: CurrentSeries, index: RowIndex) -> Draws:
    table = RowIndex(*(column[np.newaxis] for column in index))
    return Draws(source.rows, index, table, False, series.labels)
