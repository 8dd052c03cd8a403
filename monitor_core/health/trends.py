"""Sums up a curve: where it began, its best, where it is, and whether it has improved.

Two questions decide that. Is the gain more than the curve's own noise would give? And is it worth
anything, as a share of what there was to gain? Where the answers leave a doubt, it is *unclear*,
which is neither a finding nor green.
"""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from monitor_core.analysis import Work, goals
from monitor_core.health import curves
from monitor_core.health.curves import Curve
from monitor_core.health.examination import Memo
from monitor_core.health.metrics import Metric
from monitor_core.protocol.records import Array

Outcome = Literal["improved", "unclear", "flat"]

_PARTS = 8
"""A level is taken over so small a part of a curve."""
_FINE_PARTS = 32
"""Its best is taken over a smaller one."""
_SURE, _LIKELY = 4, 2
"""In standard errors."""
_PRECISION = 0.015
"""Of a figure that is shown."""
_NOTHING, _LITTLE, _PLENTY = 0.03, 0.1, 1 / 3
"""Shares of what there was to gain."""
_LARGEST_MEAN = 20
"""A loss above this is likely a sum, with a constant in it that no model can take away."""
_FROM_ZERO = goals.word_set("mse rmse mae xent xe ce bce crossentropy perplexity ppl bpc logloss")
_UP_TO_ONE = goals.SCORES - goals.word_set("psnr")


class Trend(BaseModel):
    """Of one chain. Lower is better in all of its values."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    outcome: Outcome
    rows: int
    first_step: int
    last_step: int
    first: float
    start: float
    """Over as many of its first rows as it takes to tell it from its end."""
    level: float
    """Over its last stretch."""
    error: float
    """The standard error of that."""
    noise: float
    """The standard deviation of one row, in its second half."""
    end: float
    """Over no more rows than it takes to be precise."""
    share: float
    """Its gain, out of what there was to gain. It is 0 if noise explains it."""
    is_settled: bool
    """Whether its second half added next to nothing."""
    at_once: bool
    """Whether it made nearly all of its gain in its first tenth."""
    half_step: int
    """By which it had made half of its best gain."""
    best: float
    best_step: int
    has_peaked: bool
    """Whether its best is surely better than all of its last stretch."""
    was_better: bool
    """Whether its best is surely better than its start."""
    leap: tuple[int, float] | None
    """The step and value of its worst, if that is far beyond its start and its end."""


class _Trends(BaseModel):
    by_chain: dict[int, Trend]


def of(metric: Metric, memo: Memo) -> Work[dict[int, Trend]]:
    """By chain."""

    def work() -> Work[_Trends]:
        found = {}
        for chain, own in (yield from curves.read(metric)):
            found[chain] = _resumed([summarise(metric, curve) for curve in own])
            yield
        return _Trends(by_chain=found)

    series = metric.series
    key, version = f"trend of {series.folder} {metric.leaf}", (series.version, metric[3:6])
    return (yield from memo.recall(key, _Trends, version, work)).by_chain


def _resumed(parts: list[Trend]) -> Trend:
    """A flat stretch after a resume is well, if it has kept what an earlier one gained."""
    latest = parts[-1]
    earlier = next((each for each in parts[:-1] if each.outcome == "improved"), None)
    if earlier is None or latest.outcome == "improved":
        return latest
    if latest.level > (earlier.start + earlier.level) / 2:
        return latest.model_copy(update={"outcome": "unclear"})
    kept = {"outcome", "first_step", "start", "share", "half_step", "was_better"}
    return latest.model_copy(update=earlier.model_dump(include=kept))


def summarise(metric: Metric, curve: Curve) -> Trend:
    steps, values, count = curve.steps, curve.values, len(curve.values)
    length = max(count // _PARTS, 1)
    # A median ignores a loss's spikes, but would also ignore rewards, or errors, that are rare.
    blocks = _Blocks(values, median=metric.is_loss and bool(np.mean(values != 0) > 0.75))
    level, error = blocks.levels(length)[-1], blocks.error(length)
    noise, usual = noise_of(values[count // 2 :]), np.quantile(values[count // 2 :], 0.95) - level
    worst = int(np.argmax(values))
    leapt = values[worst] - max(values[0], level) > max(10 * noise, 10 * usual, abs(values[0]) / 2)
    # No later explosion can make the start worse than its first value allows.
    trusts_first = metric.is_loss and (leapt or noise < abs(level) / 4)
    highest = values[0] + 3 * noise if trusts_first else math.inf
    start, certainty = blocks.opening(length, highest)
    start = values[0] if start == highest and noise < abs(level) / 4 else start
    if (np.diff(values) < 0).all():  # a few rows show no noise but their own bend
        start, certainty = values[0], math.inf
    end = blocks.centre(values[-_rows_to_show(noise, level, length) :])
    gain, room = start - level, _room(metric, start, values)
    early = values[max(count // 20, 1) :][: max(count // 10, 1)]

    smooth = max(count // _FINE_PARTS, 1)
    levels, ends = blocks.levels(smooth), steps[::-smooth][: count // smooth][::-1]
    at, doubt = int(np.argmin(levels)), blocks.error(smooth)
    best, lately = levels[at], levels[-max(length // smooth, 2) :].min()
    trend = Trend(
        outcome="flat",
        rows=curve.rows,
        first_step=steps[0],
        last_step=steps[-1],
        first=values[0],
        start=start,
        level=level,
        error=error,
        noise=noise,
        end=end,
        share=gain / room if certainty >= _SURE else 0,
        is_settled=blocks.centre(values[count * 3 // 8 : count * 5 // 8]) - level
        < max(gain / 6, 2 * error),
        at_once=np.median(early) - level < gain / 5,
        half_step=ends[np.argmax(levels <= max((start + best) / 2, best))],
        best=best,
        best_step=ends[at]
        if smooth == 1
        else steps[np.searchsorted(steps, ends[at]) - smooth // 2],
        has_peaked=lately - best > _SURE * doubt,
        was_better=start - best > max(1.5 * _SURE * doubt, _LITTLE * room),
        leap=(steps[worst], values[worst]) if leapt and metric.is_loss else None,
    )
    if certainty >= _SURE:
        trend.outcome = _worth(metric, trend, values)
    elif (certainty >= _LIKELY and gain > _LITTLE * room) or (
        not trend.leap and _may_hide_a_gain(metric, blocks, values, room)
    ):
        trend.outcome = "unclear"
    return trend


def _may_hide_a_gain(metric: Metric, blocks: "_Blocks", values: Array, room: float) -> bool:
    """Whether its first third and its last, for all their noise, leave room for a large gain."""
    third, length = max(len(values) // 3, 1), max(len(values) // _PARTS, 1)
    gain = blocks.centre(values[:third]) - blocks.centre(values[-third:])
    error = blocks.error(length) * math.sqrt(2 * length / third)
    if gain > max(_LIKELY * error, _LITTLE * room):
        return True
    is_halved = values[0] - blocks.centre(values[-third:]) > abs(values[0]) / 2
    return metric.is_loss and (gain + _LIKELY * error > room / 2 or (is_halved and third < 100))


def _worth(metric: Metric, trend: Trend, values: Array) -> Outcome:
    """Of a gain that noise does not explain."""
    share, gain, noise = trend.share, trend.start - trend.level, trend.noise
    at_once = trend.at_once and len(values) >= _FINE_PARTS
    if metric.kind == "return":
        if at_once and values[0] == 0 and noise:  # a mean over episodes, before any had ended
            return "unclear"
        # A running mean begins with one episode, which may be as poor as that by chance.
        halfway = np.argmax(values < trend.level + gain / 2)
        if halfway < len(values) / 16 and gain < 1.5 * min(abs(trend.start), abs(trend.level)):
            return "flat" if at_once and halfway < 4 and noise < gain / 4 else "unclear"
        if share < _LITTLE and gain < 10 * noise:
            return "flat"
        return "improved" if share > 0.25 else "unclear"
    if metric.measure in _UP_TO_ONE:
        return "improved" if share > _LITTLE else "unclear" if share > _NOTHING / 2 else "flat"
    if share >= _PLENTY:
        return "improved"
    if trend.leap and trend.leap[0] <= trend.half_step + (trend.last_step - trend.first_step) / 2:
        return "flat" if share < _LITTLE else "unclear"
    from_zero = metric.measure in _FROM_ZERO
    if not from_zero and not 0 < metric.sign * trend.level < _LARGEST_MEAN:
        if not trend.is_settled:
            return "improved" if share > _NOTHING / 3 else "flat"
        return "improved" if gain > 3 * noise else "unclear"
    if share < _NOTHING:
        may_be_a_minimum = trend.is_settled and gain > 10 * noise and not from_zero
        return "unclear" if may_be_a_minimum else "flat"
    # A model that ignores its input gains as much, in its first steps, by learning the mean.
    return "unclear" if share < _LITTLE or at_once else "improved"


def _room(metric: Metric, start: float, values: Array) -> float:
    """What there was to gain: up to 1 or 100 for a score such as an accuracy, or else its size."""
    lowest, highest = -values.max(), -values.min()
    if metric.sign < 0 and metric.measure in _UP_TO_ONE and lowest >= 0 and highest <= 100:
        return max((1 if highest <= 1 else 100) + start, 1e-3)
    return abs(start) or float(np.abs(values).max()) or 1.0


def _rows_to_show(noise: float, level: float, most: int) -> int:
    return int(np.clip(np.nan_to_num(np.square(np.divide(noise, _PRECISION * level))), 1, most))


def noise_of(values: Array) -> float:
    """The standard deviation of a value, from second differences, which a trend does not move."""
    if len(values) < 3:
        return float(np.ptp(values)) / 2 if len(values) else 0.0
    bends = np.abs(np.diff(values, 2))
    # Their median is 0 where most values are alike, as when they are held or rounded.
    return float(np.median(bends) / 1.65 or np.mean(bends) / 1.95)


class _Blocks:
    """A curve's levels over blocks of rows. Their scatter shows the error of one, also where the
    noise is heavy-tailed or slow, as in a running mean."""

    def __init__(self, values: Array, median: bool) -> None:
        self._values, self._median = values, median
        self._levels: dict[int, Array] = {}

    def centre(self, values: Array) -> float:
        return float(np.median(values) if self._median else np.mean(values))

    def levels(self, length: int) -> Array:
        if length not in self._levels:
            rows = self._values[len(self._values) % length :].reshape(-1, length)
            self._levels[length] = np.median(rows, axis=1) if self._median else rows.mean(axis=1)
        return self._levels[length]

    def error(self, length: int) -> float:
        if length == 1:
            return noise_of(self._values)
        # A few long blocks may be alike by chance, so shorter ones set a floor.
        shorter = max(length // 4, 1)
        return max(noise_of(self.levels(length)), self.error(shorter) * math.sqrt(shorter / length))

    def opening(self, longest: int, highest: float) -> tuple[float, float]:
        """Its start, and by how many standard errors that is worse than its end.

        A quick fall shows only in the first rows, and a slow one only in many, so it tries each.
        """
        level, error = self.levels(longest)[-1], self.error(longest)
        lately = np.quantile(self._values[-max(longest // 2, _PARTS) :], 0.95) - level
        noise = noise_of(self._values[len(self._values) // 2 :])
        length = 1
        while length < longest:
            start = min(self.centre(self._values[:length]), highest)
            later = self.levels(length)[len(self.levels(length)) // 2 :]
            usual = np.quantile(later, 0.99) - level
            doubt = math.hypot(max(self.error(length), noise_of(later)), error)
            # A setback in its second half says nothing against a large gain that it has won back.
            is_back = start - level > max(abs(start) / 2, 3 * lately, 2 * _SURE * noise)
            if is_back or start - level > max(1.5 * usual, _SURE * doubt, 0):
                return start, math.inf
            length *= 4 if length < longest // 16 else 2
        start = min(self.centre(self._values[:longest]), highest)
        if start <= level:
            return start, 0.0
        return start, (start - level) / (math.sqrt(2) * error) if error else math.inf


def figures(*values: float) -> list[str]:
    """Each with enough digits to show how it differs from the others, however far from zero."""
    shown = []
    for value in values:
        gap = min((abs(value - other) for other in values if other != value), default=math.inf)
        digits = 2 + math.ceil(math.log10(min(max(abs(value) / gap, 10), 1e10)))
        shown.append(f"{value + 0:.{digits}g}")
    return shown
