"""Where a NaN came from: the series that it has reached, and the step of the call that made it.

Rows do not record what was computed from what. But inputs come before parameters, and those before
gradients and updates. Series that turn at one step are listed in that order, and none is blamed.

A call that ``trace_nans`` has kept does not know the user's step, unless it records. An optimiser's
count may go once in several calls, and a count of calls begins anew after a checkpoint. But the
call's loss is usually recorded, and its row tells the step. A guess stands only if the rows agree.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentSeries, count_chains
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline
from monitor_core.health import losses
from monitor_core.health.examination import Memo, RunView
from monitor_core.health.findings import Evidence, Link
from monitor_core.health.nan_scan import (
    GRADIENT_WORDS,
    UPDATE_WORDS,
    Searched,
    Sighting,
    is_a_count,
)
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.records import Array, Cause

_INPUTS, _PARAMETERS, _OTHERS, _GRADIENTS, _UPDATES = range(5)
_STAGES = {
    _GRADIENTS: GRADIENT_WORDS,
    _UPDATES: UPDATE_WORDS,
    _INPUTS: "inputs?|batch|data|labels?|targets?|images?",
    _PARAMETERS: "params?|parameters?|weights?",
}
_NAMED = 4
_LINKED = 12


@dataclass(frozen=True)
class Seen:
    """The first value of a series that is not finite."""

    searched: Searched
    at: Sighting

    def __str__(self) -> str:
        return f"{self._state} at step {self.at.step:,} of {self.series.chain_name(self.at.chain)}"

    @property
    def series(self) -> CurrentSeries:
        return self.searched.series

    @property
    def path(self) -> str:
        return self.series.layout.leaves[self.at.leaf].path

    @property
    def name(self) -> str:
        if self._is_reduced:
            own = self.path.rpartition("/")[0]
            return f"{own} in {self.series.name}" if own else self.series.name
        own = self.series.labels.name(self.at.leaf, self.at.element)
        return f"{own} in {self.series.name}" if self.path else own

    @property
    def time(self) -> tuple[bool, int]:
        """Warm-up counts its own steps, and comes before the rest."""
        return self.series.role != "warmup", self.at.step

    @property
    def evidence(self) -> Evidence:
        at, folder = self.at, self.series.folder
        return Evidence(
            folder=folder, leaf=at.leaf, element=at.element, chain=at.chain, step=at.step
        )

    @cached_property
    def stage(self) -> int:
        words = re.findall("[a-z]+", self.series.name.lower())
        named = (
            stage for stage, names in _STAGES.items() if any(re.fullmatch(names, w) for w in words)
        )
        return next(named, _OTHERS)

    @cached_property
    def count(self) -> int:
        """Of the values in its row that are not finite."""
        found = 0
        for leaf in self.searched.leaves:
            values = self.searched.read(leaf, np.array([self.at.row]))
            is_reduced = is_a_count(self.series.layout.leaves[leaf])
            found += int(values.sum() if is_reduced else self.searched.odd(leaf, values).sum())
        return found

    @property
    def _is_reduced(self) -> bool:
        return is_a_count(self.series.layout.leaves[self.at.leaf])

    @property
    def _state(self) -> str:
        if not self._is_reduced:
            return f"{self.name} is {self.at.value}"
        values, are = ("value", "is") if self.at.value == "1" else ("values", "are")
        return f"{int(self.at.value):,} {values} of {self.name} {are} not finite"


def in_order(every: Sequence[Seen]) -> list[Seen]:
    first = min(each.time for each in every)
    gradients = [each for each in every if each.time == first and each.stage == _GRADIENTS]

    def stage(seen: Seen) -> int:
        # A loop may record its parameters after the update. They are then as bad as the gradient.
        if seen.stage == _PARAMETERS and seen.time == first and gradients:
            return _UPDATES if seen.count >= gradients[0].count else _PARAMETERS
        return seen.stage

    return sorted(every, key=lambda each: (each.time, stage(each), each.series.folder))


def of_the_others(ordered: Sequence[Seen], finite: Sequence[str]) -> str:
    """Sentences that follow one about the first."""
    first, *rest = ordered
    same = [each.series.name for each in rest if each.time == first.time]
    later = [
        f"{each.series.name} (step {each.at.step:,})" for each in rest if each.time != first.time
    ]
    parts = [
        same and f"{_listed(same)} turn{'s' * (len(same) == 1)} at the same step.",
        later and f"{_listed(later)} follow{'s' * (len(later) == 1)}.",
        finite and f"{_listed(finite)} stayed finite.",
    ]
    return "".join(f" {part}" for part in parts if part)


def links(ordered: Sequence[Seen]) -> list[Link]:
    return [Link(title=each.name, evidence=each.evidence) for each in ordered[:_LINKED]]


def _listed(names: Sequence[str]) -> str:
    if len(names) > _NAMED + 1:
        names = [*names[:_NAMED], f"{len(names) - _NAMED:,} more series"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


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
