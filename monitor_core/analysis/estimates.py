"""Computes R-hat and ESS as Vehtari et al. (2021) define them, for many elements at once.

The results are ArviZ's, and the tests hold them to that. ArviZ takes one element at a time, which
is too slow to follow a large model while it runs. Draws have the axes element, chain and draw.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monitor_core.protocol.records import Array

FEWEST_DRAWS = 4
HIGHEST_R_HAT = 1.01
MANY_CHAINS = 64
"""From here on, R-hat is the nested one of Margossian et al. (2024)."""

_ESS_OF_A_CHAIN = 100
_ESS = 400
_TAILS = (0.05, 0.95)
_SUPERCHAINS = 16
_FEWEST_IN_A_SUPERCHAIN = 8


@functools.cache
def arviz() -> Any:
    """Imported late, since it takes over a second."""
    from arviz_stats.base.array import array_stats

    return array_stats


@functools.cache
def special() -> Any:
    """Likewise."""
    from scipy import special

    return special


def enough_ess(chains: int) -> int:
    return min(_ESS_OF_A_CHAIN * chains, _ESS)


def superchains(chains: int) -> int:
    """Into how many groups of consecutive chains nested R-hat puts them. 0 if they are few."""
    return min(_SUPERCHAINS, chains // _FEWEST_IN_A_SUPERCHAIN) if chains >= MANY_CHAINS else 0


def can_be_judged(draws: Array) -> Array:
    """For each element. A constant has no R-hat, and nor has one that is not finite."""
    if draws.shape[-1] < FEWEST_DRAWS:
        return np.zeros(draws.shape[:-2], bool)
    extent = np.ptp(draws, axis=(-2, -1))
    return (extent > 0) & (extent < math.inf)  # type: ignore[no-any-return]


def quantiles(draws: Array, shares: Sequence[float]) -> Array:
    """As ``np.quantile``, with the axes share and element. NumPy sorts faster than it selects."""
    rising = np.sort(draws.reshape(len(draws), -1), axis=1).T
    places = np.multiply(shares, len(rising) - 1)
    low, high = rising[np.floor(places).astype(int)], rising[np.ceil(places).astype(int)]
    weights = (places % 1)[:, np.newaxis]
    # A median must round as a mean of two does, or the two would not be equally far from it.
    found = np.where(weights == 0.5, (low + high) / 2, low + (high - low) * weights)
    return np.where(np.isnan(rising[-1]), math.nan, found)


class Scores(NamedTuple):
    """The normal scores of the draws' ranks, with each chain split in two."""

    bulk: Array
    folded: Array
    """Of their distances from the median."""


class Estimator:
    """Works out only what is asked for. What cannot be estimated is NaN."""

    def __init__(self, draws: Array) -> None:
        self.draws = draws
        self.judged = can_be_judged(draws)

    @functools.cached_property
    def _bulk(self) -> Array:
        return _normal_scores(_split(self.draws))

    @functools.cached_property
    def scores(self) -> Scores:
        halves = _split(self.draws)
        (middle,) = quantiles(halves, [0.5])[..., np.newaxis, np.newaxis]
        return Scores(self._bulk, _normal_scores(np.abs(halves - middle)))

    @functools.cached_property
    def _tails(self) -> Array:
        limits = quantiles(self.draws, _TAILS)[..., np.newaxis, np.newaxis]
        return (_split(self.draws) <= limits).astype(float)

    def r_hat(self, of_one_chain: bool = False) -> Array:
        """Like ArviZ, it gives none for a single chain, unless asked to compare its halves."""
        chains = self.draws.shape[1]
        if not self.judged.any() or (chains == 1 and not of_one_chain):
            return self._unknown
        measure = _nested_r_hat if superchains(chains) else _r_hat
        return self._known(np.fmax(*map(measure, self.scores)))

    def ess_bulk(self) -> Array:
        return self._known(_ess(self._bulk)) if self.judged.any() else self._unknown

    def ess_tail(self) -> Array:
        if not self.judged.any():
            return self._unknown
        return self._known(np.minimum(*map(_ess, self._tails)))

    def mcse(self) -> Array:
        """Of the mean."""
        if not self.judged.any():
            return self._unknown
        sd = self.draws.std(axis=(1, 2), ddof=1)
        return self._known(sd / np.sqrt(_ess(_split(self.draws))))

    def within_chains(self) -> tuple[Array, Array]:
        """The ESS that autocorrelation alone would leave, and how far the chains disagree for it.

        The second is chi-squared, with a degree of freedom for each half of a chain but one, if
        all chains draw from one distribution.
        """
        own = [_ess(each, pooled=False) for each in (*self.scores, *self._tails)]
        spreads = (
            each.mean(axis=2).var(axis=1) / each.var(axis=2).mean(axis=1) * ess
            for each, ess in zip(self.scores, own, strict=False)
        )
        return np.minimum.reduce([own[0], *own[2:]]), np.fmax(*spreads)

    @property
    def _unknown(self) -> Array:
        return np.full(len(self.draws), math.nan)

    def _known(self, values: Array) -> Array:
        return np.where(self.judged, values, math.nan)


def bfmi(energies: Array) -> float:
    """Of one chain."""
    chain = energies.astype(float)
    if not can_be_judged(chain[np.newaxis]):
        return math.nan
    return float(np.mean(np.diff(chain) ** 2) / chain.var(ddof=1))


def _split(draws: Array) -> Array:
    """All first halves, and then all second halves."""
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(draws: Array) -> Array:
    """Equal draws share the mean of their ranks."""
    flat = draws.reshape(len(draws), -1)
    count = flat.shape[1]
    order = (np.argsort(flat, axis=1) + count * np.arange(len(flat))[:, np.newaxis]).ravel()
    rising = flat.ravel()[order]
    is_first = np.append(True, rising[1:] != rising[:-1])
    is_first[::count] = True
    scores, table = np.empty(len(rising)), _score_table(count)
    if is_first.all():
        scores[order] = np.tile(table[::2], len(flat))
    else:
        ties = np.diff(firsts := np.flatnonzero(is_first), append=len(rising))
        scores[order] = np.repeat(table[2 * (firsts % count) + ties - 1], ties)
    return scores.reshape(draws.shape)


@functools.lru_cache(2)
def _score_table(count: int) -> Array:
    """For the ranks 1, 1.5, 2 and so on, with Blom's offset."""
    ranks = 1 + np.arange(2 * count - 1) / 2
    return special().ndtri((ranks - 3 / 8) / (count + 1 / 4))  # type: ignore[no-any-return]


def _r_hat(draws: Array) -> Array:
    between, within = draws.mean(axis=2).var(axis=1, ddof=1), draws.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt(between / within + 1 - 1 / draws.shape[2])  # type: ignore[no-any-return]


def _nested_r_hat(halves: Array) -> Array:
    """Equations 4 to 8 of Margossian et al. Both halves of a chain are in its superchain."""
    chains = halves.shape[1] // 2
    means, variances = halves.mean(axis=2), halves.var(axis=2, ddof=1)
    members = np.array_split(np.arange(chains), superchains(chains))
    groups = [np.append(each, each + chains) for each in members]
    between = np.var([means[:, group].mean(axis=1) for group in groups], axis=0, ddof=1)
    within = [means[:, g].var(axis=1, ddof=1) + variances[:, g].mean(axis=1) for g in groups]
    return np.sqrt(1 + between / np.mean(within, axis=0))  # type: ignore[no-any-return]


def _ess(draws: Array, pooled: bool = True) -> Array:
    """With Geyer's initial monotone sequence. Unless ``pooled``, the chains' means are ignored."""
    _, chains, length = draws.shape
    means = draws.mean(axis=2, keepdims=True)
    padded = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(draws - means, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = np.fft.irfft(power, padded)[:, :length] / length
    variance = covariance[:, :1] + pooled * means.var(axis=1, ddof=1)
    rho = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    rho[:, 0] = 1

    count = max((length - 3) // 2, 0) + 1
    pairs = rho[:, : 2 * count : 2] + rho[:, 1 : 2 * count : 2]
    ends = pairs <= 0
    ends[:, -1] = True
    last = ends.argmax(axis=1)
    each, kept = np.arange(len(draws)), np.arange(count) < last[:, np.newaxis]
    even = rho[each, 2 * last]
    tau = -1 + 2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=kept)
    tau += np.where((even > 0) | (pairs[each, last] >= 0), even, 0)
    total = chains * length
    found: Array = total / np.maximum(tau, 1 / math.log10(total))
    found[variance[:, 0] <= 0] = total
    return found
