"""Finds the step that the run's own series give to a call that ``trace_nans`` has kept.

Unless that call records, nothing in it says what the user's step is. An optimiser's count may go
once in several calls, and a count of calls begins anew after a checkpoint. But the call's loss is
usually recorded, and its row tells the step. A guess stands only if the rows bear it out.
"""

from functools import partial

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentSeries, count_chains
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline
from monitor_core.health import losses
from monitor_core.health.memo import Memo
from monitor_core.health.view import RunView
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.records import Array, Cause

_SETTLED_SECONDS = 60.0
"""Rows that come this long after a call say nothing more of it."""


class _Date(BaseModel):
    step: int | None


def dated(run: RunView, memo: Memo, cause: Cause) -> Work[Cause]:
    if cause.step is not None:
        return cause
    kept = {each.series for each in run.causes}
    if not (own := [series for series in run.series() if series.name not in kept]):
        return cause.at(cause.guess)
    series = max(own, key=lambda each: (_loss(each) is not None, each.rows.count))
    tracks = series.tracks
    settled = run.live and tracks.end_time.max() > cause.time + _SETTLED_SECONDS
    version = series.folder, int(tracks.attempt.max()), None if settled else series.version
    key = f"step of {cause.series} {cause.chain} {cause.time}"
    return cause.at(
        (yield from memo.recall(key, _Date, version, partial(_date, series, cause))).step
    )


def _loss(series: CurrentSeries) -> int | None:
    return next((loss.leaf for loss in losses.among(series) if loss.is_minimised), None)


def _date(series: CurrentSeries, cause: Cause) -> Work[_Date]:
    timeline = Timeline(chain=cause.chain if count_chains(series.chains) > 1 else None)
    yield from timeline.scan_all(series.rows, series.cuts, series.repeats)
    index, leaf = timeline.index, _loss(series)
    is_a_loss = leaf is not None
    if leaf is None:
        floats = (x.size == 1 and x.dtype.startswith("float") for x in series.layout.leaves)
        leaf = next((at for at, is_one in enumerate(floats) if is_one), None)
    values = np.zeros(len(index.row))
    if leaf is not None:
        values = series.rows.take(FIRST_LEAF + leaf, index.row).ravel().astype(float)
    if is_a_loss and (step := _by_its_loss(index.step, values, cause)) is not None:
        return _Date(step=step)
    return _Date(step=cause.guess if _bears_out(series, index, values, cause) else None)


def _by_its_loss(steps: Array, values: Array, cause: Cause) -> int | None:
    same = np.unique(steps[np.isin(values, [x for x in cause.results if x is not None])])
    if len(same) == 1:
        return int(same[0])
    finite, failed = _turning(steps, values)
    return failed if None in cause.results and failed and finite == failed - 1 else None


def _bears_out(series: CurrentSeries, index: RowIndex, values: Array, cause: Cause) -> bool:
    """Whether the series turns at the guess, or else counts from 0 and was near it at the time."""
    if (guess := cause.guess) is None or not len(index.row):
        return False
    finite, failed = _turning(index.step, values)
    if failed is not None and not (finite or 0) <= guess <= failed:
        return False
    if guess == failed:
        return True
    steps, ahead = index.step[index.attempt == index.attempt[-1]], index.row[index.step > guess + 1]
    is_behind = (series.rows.take(WALL_TIME, ahead[:1]) < cause.time).any()
    return bool(steps[0] == 0 and steps[-1] >= guess and not is_behind)


def _turning(steps: Array, values: Array) -> tuple[int | None, int | None]:
    """The steps of the last row before the first that is not finite, and of that one."""
    if not len(bad := np.flatnonzero(~np.isfinite(values))):
        return None, None
    earlier = steps[steps < steps[bad[0]]]
    return int(earlier[-1]) if len(earlier) else None, int(steps[bad[0]])
