"""Sums up how a loss has gone, and says whether that is a blow-up.

An ELBO or an energy has no natural zero, and no loss has a natural unit. So a rise is held against
other differences, wherever there are any: the loss's progress, and its noise.
"""

from typing import NamedTuple

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.health import metrics
from monitor_core.protocol.records import Array

FEWEST_ROWS = 4
PARTS = 16
LONGEST_STRETCH = 256

_ROWS_FOR_NOISE = 16
_LAG = 8
_BEYOND_NOISE = 10
_FAR_BEYOND_NOISE = 30
"""For a loss that has not fallen, and may only wander."""
_EARLY_RISE = 100
_SUDDEN_RISE = 1000
_RELAPSE = 0.5
"""The share of its progress that a loss may give back, as at a warm restart."""
_SWING, _SOON = 4, 8
"""How far a drift may overshoot, and how many times longer than its fall it may take."""
_RUNAWAY_RELAPSE = 0.1
_RUNAWAY_GROWTH = 1.5
_RUNAWAY_STRETCHES = 5
_RISE_OF_A_BYSTANDER = 10
_LEAP = 0.1
"""Of its progress. A resumed loss that is further than this from where it was is another loss."""


def among(series: CurrentSeries) -> list[metrics.Metric]:
    return [each for each in metrics.among(series) if each.is_loss]


class Course(NamedTuple):
    """Levels are the medians of stretches of rows, so that a spike moves none of them."""

    first: float
    opening: tuple[float, float]
    """The least and the greatest of its first few values."""
    levels: Array
    length: int
    """Of a stretch."""
    is_short: bool
    """Whether it has too few different values to tell a rise from noise."""
    start: float
    start_range: float
    best_noise: float
    tail: float
    """How far single rows have stood out, up to its best. A heavy tail makes that far."""
    now: float
    lately: float
    """The least of its last values: of two for ``now``, and of a stretch or more for this."""

    @classmethod
    def of(cls, values: Array, rows: int) -> "Course":
        """``values`` may be a sample of its ``rows``."""
        count = len(values)
        length = min(max(rows // PARTS, FEWEST_ROWS), LONGEST_STRETCH, count // 2)
        levels = np.median(values[count % length :].reshape(-1, length), axis=1)
        enough = max(length, min(_ROWS_FOR_NOISE, count // 2))
        end = max(count % length + (int(np.argmin(levels)) + 1) * length, enough)
        opening = values[: max(min(enough, _ROWS_FOR_NOISE) // 2, FEWEST_ROWS)]
        doubt = 1 + _ROWS_FOR_NOISE / count  # a few rows may be calm by chance
        return cls(
            first=values[0],
            opening=(opening.min(), opening.max()),
            levels=levels,
            length=length,
            is_short=int(np.count_nonzero(np.diff(values))) + 1 < 2 * FEWEST_ROWS,
            start=float(np.median(values[:length])),
            start_range=float(np.ptp(values[: max(count // PARTS, FEWEST_ROWS)])),
            best_noise=_noise_before(values, end, enough) * doubt,
            tail=_tail(values[: max(end, count // 2)]) * doubt,
            now=values[-2:].min(),
            lately=values[-max(length, 2 * FEWEST_ROWS) :].min(),
        )

    @property
    def top(self) -> float:
        return max(self.first, self.start)

    @property
    def best(self) -> float:
        return float(self.levels.min())

    @property
    def level(self) -> float:
        return float(self.levels[-1])

    @property
    def progress(self) -> float:
        return self.top - self.best

    @property
    def has_progressed(self) -> bool:
        return self.progress > _BEYOND_NOISE * self.best_noise

    @property
    def has_only_risen(self) -> bool:
        return bool((np.diff(self.levels) > 0).all())

    @property
    def has_crept_up(self) -> bool:
        """Whether it fell, and then rose by degrees, and not far."""
        is_slow = self.has_progressed and self._is_gradual() and not self._is_running_away()
        return is_slow and self.level - self.best < _RISE_OF_A_BYSTANDER * self.progress

    def has_exploded(self, latest: "Course", times: float) -> bool:
        """Of a loss that may grow while all is well, and so is held against its size."""
        size = max(abs(self.top), abs(self.best), self.start_range, self.best_noise)
        return bool(0 < times * size < min(self.now, latest.now, latest.level))

    def has_blown_up(self, latest: "Course") -> bool:
        """Of a loss that is minimised. It counts only if the ``latest`` course is as high."""
        lost, now = min(self.level, latest.level) - self.best, min(self.now, latest.now)
        scale = max(self.progress, self.best_noise, self.opening[1] - self.opening[0])
        if now - self.top > _SUDDEN_RISE * scale:
            return True
        if self.is_short:
            return False
        noise = max(self.best_noise, self.tail / _BEYOND_NOISE)
        if self.has_progressed:
            share = _RUNAWAY_RELAPSE if self._is_running_away() else _RELAPSE
            if self._may_be_a_swing():
                share = _SWING
            return lost > max(share * self.progress, _BEYOND_NOISE * noise)
        if lost > _FAR_BEYOND_NOISE * noise:
            # A slow drift has no unit but the loss's own size.
            return not self._is_gradual() or self._is_running_away() or lost > abs(self.best)
        # It may have blown up so early that its first stretch is high too.
        low, high = self.opening
        return 0 < _EARLY_RISE * (high - low) < min(self.lately, latest.lately) - high

    def has_soared(self, latest: "Course", unit: float, is_a_term: bool) -> bool:
        """Of a loss that may rise while all is well. ``unit`` is the training loss's progress."""
        scale = max(self.progress, self.best_noise, self.start_range, unit)
        if min(self.now, latest.now) - self.top > _SUDDEN_RISE * scale:
            return True
        if self.is_short or (is_a_term and not self.has_progressed):
            return False
        return min(self.level, latest.level) - self.top > _RISE_OF_A_BYSTANDER * scale

    def _may_be_a_swing(self) -> bool:
        """Whether it rose by degrees, soon after it fell, as a loss that only drifts will do."""
        falling = 1 + np.argmax(self.levels < self.top - self.progress / 2)
        return bool(self._is_gradual() and len(self.levels) < _SOON * falling)

    def _is_gradual(self) -> bool:
        """Whether no two stretches made most of its rise, or its stretches are too few to say."""
        leaps = self.levels[2:] - self.levels[:-2]
        return bool(len(leaps) < 3 or leaps.max() < 0.75 * (self.level - self.best))

    def _is_running_away(self) -> bool:
        """Whether its rise grows exponentially, which that of a cyclic schedule does not."""
        rises = self.levels[-_RUNAWAY_STRETCHES:] - self.best
        return bool(rises[0] > 0 and (rises[1:] > _RUNAWAY_GROWTH * rises[:-1]).all())


def continues(before: Array, after: Array) -> bool:
    """Whether a resumed loss goes on from where it was."""
    end, start = np.median(before[-FEWEST_ROWS:]), np.median(after[:FEWEST_ROWS])
    leeway = 5 * _noise(before[-_ROWS_FOR_NOISE:]) + _LEAP * abs(before[0] - end)
    return bool(abs(start - end) <= leeway)


def _noise(values: Array) -> float:
    return float(np.median(np.abs(np.diff(values)))) if len(values) > 1 else 0.0


def _tail(values: Array) -> float:
    above = values[1:-1] - np.maximum(values[:-2], values[2:])
    return float(np.quantile(above, 0.95, method="higher")) if len(above) else 0.0


def _noise_before(values: Array, end: int, rows: int) -> float:
    """A loss that is rounded, or held between updates, has it in its changes and not its rows."""
    if noise := _noise(values[end - rows : end]):
        return noise * _wandering(values[: max(end, len(values) // 2)], len(values))
    changes = np.flatnonzero(np.diff(values, prepend=np.nan))
    stop = max(int(np.searchsorted(changes, end)), min(_ROWS_FOR_NOISE, len(changes) // 2), 2)
    return _noise(values[changes[:stop][-_ROWS_FOR_NOISE:]])


def _wandering(values: Array, rows: int) -> float:
    """How much further than in one row its noise may carry it in ``rows``, as in a running mean.

    That is 1 for independent noise, and grows to the root of ``rows`` for a random walk.
    """
    if len(values) < 3 * _LAG or not (noise := _noise(values)):
        return 1.0
    # Second differences, since they see nothing in a steady trend.
    bends = values[2 * _LAG :] - 2 * values[_LAG:-_LAG] + values[: -2 * _LAG]
    slowness = (np.median(np.abs(bends)) / noise) ** 2
    independent, of_a_walk = 4, _LAG  # 3 and twice the lag, each with a margin for chance
    share = np.clip((slowness - independent) / (of_a_walk - independent), 0, 1)
    return float(1 + np.nan_to_num(share) * np.sqrt(rows) / 3)
