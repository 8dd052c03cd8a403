"""Decides which elements fail R-hat or ESS, allowing for chance and for their number.

R-hat is itself an estimate. At an ESS of 650, one healthy element in twelve passes 1.01. So an
R-hat above 1.01 is put down to chance if the chains mix well enough by themselves, and disagree no
more than the unluckiest of so many elements would. A chain that is really somewhere else fails that
test at once.

With many short chains, plain R-hat stays high however good the draws are. Nested R-hat compares
groups of chains instead. It presumes that each group began at one point, which nothing recorded can
confirm, so two more things are measured: whether the draws as a whole still drift, and whether a
chain's last draws remember its first.
"""

import math
from typing import NamedTuple

import numpy as np

from monitor_core.analysis import estimates
from monitor_core.analysis.estimates import Estimator
from monitor_core.protocol.records import Array

_FALSE_ALARMS = 0.005
"""For each kind of test, the share of healthy fits in which some element fails it."""
_ESS_BY_CHANCE = 0.7
"""The share of enough ESS to which an estimate can fall, among many that have enough."""
_MANY_ELEMENTS = 20
_MOST_BY_CHANCE = 0.1
"""Of a leaf's elements. If more have too little ESS, they really do."""
_LEAST_DRIFT = 0.2
"""In standard deviations."""
_LEAST_MEMORY = 0.3
_LASTING_MEMORY = 0.9
_DRAWS_TO_FORGET = 20


class Figures(NamedTuple):
    """Each has a value for every element that was judged in full."""

    r_hat: Array
    ess_bulk: Array
    ess_tail: Array
    ess_within: Array
    """What autocorrelation alone would leave. NaN where nothing hangs on it."""
    disagreement: Array
    drift: Array
    """Of many chains: how far the second half is from the first, in standard deviations."""
    drift_error: Array
    memory: Array
    """Of many chains: the correlation of their first and last quarters."""
    short_memory: Array
    """The same for their first and second quarters."""

    @property
    def ess(self) -> Array:
        return np.minimum(self.ess_bulk, self.ess_tail)


def measure(estimator: Estimator) -> Array:
    """The rows of Figures."""
    elements, chains, _ = estimator.draws.shape
    found = Figures(*(rows := np.full((len(Figures._fields), elements), math.nan)))
    rows[:3] = estimator.r_hat(), estimator.ess_bulk(), estimator.ess_tail()
    doubtful = (found.r_hat > estimates.HIGHEST_R_HAT) | (found.ess < estimates.enough_ess(chains))
    if not estimates.superchains(chains):
        if doubtful.any():
            rows[3:5] = np.where(doubtful, estimator.within_chains(), math.nan)
    elif estimator.judged.any():
        bulk, folded = (np.array(_over_time(each)) for each in estimator.scores)
        rows[5:7] = np.where(bulk[0] >= folded[0], bulk[:2], folded[:2])
        rows[7:] = np.where(bulk[2] >= folded[2], bulk[2:], folded[2:])
    return rows


def highest_r_hat(chains: int, elements: int) -> float:
    """Margossian's threshold for nested R-hat rises as its groups shrink, here also for chance."""
    if not (groups := estimates.superchains(chains)):
        return estimates.HIGHEST_R_HAT
    by_chance = _chi_squared(groups - 1, elements) / (groups - 1) / (chains // groups)
    return max(math.ceil(1000 * math.sqrt(1 + by_chance)) / 1000, estimates.HIGHEST_R_HAT)


class Failures(NamedTuple):
    """Each says which elements."""

    r_hat: Array
    ess: Array
    by_chance: Array
    """Past a threshold, but not failing."""
    agreeing: Array
    """Their chains disagree no more than their autocorrelation explains."""
    drifting: Array
    remembering: Array
    never_forgetting: Array

    @property
    def any(self) -> bool:
        return bool((self.r_hat | self.ess | self.drifting | self.never_forgetting).any())

    @classmethod
    def of(
        cls, figures: Figures, shape: tuple[int, ...], leaves: Array, sizes: Array
    ) -> "Failures":
        """``shape`` is of all draws. ``leaves`` is by element, and ``sizes`` by leaf."""
        (elements, chains, draws), enough = shape, estimates.enough_ess(shape[1])
        high, low = figures.r_hat > highest_r_hat(chains, elements), figures.ess < enough
        agreeing = figures.disagreement < _chi_squared(2 * chains - 1, elements)
        lucky = agreeing & (figures.ess_within >= _ESS_BY_CHANCE * enough)
        few = np.bincount(leaves, low, len(sizes)) <= _MOST_BY_CHANCE * sizes
        ess = low & ~(lucky & (few & (sizes >= _MANY_ELEMENTS))[leaves])
        r_hat = high & (ess | ~lucky)
        errors = math.sqrt(_chi_squared(1, elements))
        remembering = figures.memory > max(_LEAST_MEMORY, errors / math.sqrt(chains))
        lasting = figures.memory > _LASTING_MEMORY * figures.short_memory
        return cls(
            r_hat=r_hat,
            ess=ess,
            by_chance=(high | low) & ~(r_hat | ess),
            agreeing=agreeing,
            drifting=figures.drift > np.maximum(_LEAST_DRIFT, errors * figures.drift_error),
            remembering=remembering,
            never_forgetting=remembering & lasting & (draws >= _DRAWS_TO_FORGET),
        )


def _chi_squared(freedom: int, elements: int) -> float:
    """What none is likely to pass. Each element is tested twice, as it is and folded."""
    return float(estimates.special().chdtri(freedom, _FALSE_ALARMS / (2 * max(elements, 1))))


def _over_time(halves: Array) -> tuple[Array, ...]:
    early, late = np.split(halves, 2, axis=1)
    change, quarter = late.mean(axis=2) - early.mean(axis=2), halves.shape[2] // 2
    first, second, last = (
        (means := part.mean(axis=2)) - means.mean(axis=1, keepdims=True)
        for part in (early[..., :quarter], early[..., -quarter:], late[..., -quarter:])
    )
    error = change.std(axis=1, ddof=1) / math.sqrt(change.shape[1])
    correlations = (
        (first * other).mean(axis=1) / (first.std(axis=1) * other.std(axis=1))
        for other in (last, second)
    )
    return np.abs(change.mean(axis=1)), error, *correlations
