"""Judges every element of a series of draws, and keeps what the checks need of the result.

A small model is judged in full. A large one is screened, and then judged worst first, until some
element fails or a whole round of them is clear of the thresholds.

The screen takes one pass. It cuts each chain into batches. If an element mixes well, about the same
share of every batch lies in its lower tail, below its median and in its upper tail. The variance of
those shares gives a rough ESS. Like rank-normalised R-hat, it sees chains that differ in place or
in scale, or that drift, however heavy the tails are. It only decides what is judged in full first.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from monitor_core.analysis import Work, estimates
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.analysis.estimates import Estimator
from monitor_core.health import thresholds
from monitor_core.health.thresholds import Failures, Figures
from monitor_core.protocol.records import Array

_PATH_DRAWS = 256
_PATH_CHAINS = 8
_PATH_ELEMENTS = 32
_FEWEST_TURNS = 16
_REGULAR = 0.8
_SETTLED = 0.05


class Standstill(BaseModel):
    """The longest stretch in which no element of a chain moved."""

    draws: int
    chain: int
    step: int
    until: int
    usual_moves: float
    """The share of all other transitions that moved."""


def longest_standstill(draws: Draws, moved: Array) -> Standstill:
    """``moved`` has the axes chain and transition."""
    # For each draw, how many before it are the same.
    places = np.arange(1, draws.length)
    still = places - np.maximum.accumulate(places * moved, axis=1)
    at, end = np.unravel_index(np.argmax(still), still.shape)
    length = int(still[at, end]) + 1
    step, until = draws.table.step[at, [end + 2 - length, end + 1]].tolist()
    usual = moved.sum() / max(moved.size - length + 1, 1)
    return Standstill(
        draws=length, chain=draws.chains[at], step=step, until=until, usual_moves=usual
    )


def ends_alike(draws: Draws, still: Standstill) -> bool:
    """Whether every element bears out a standstill that was seen in some."""
    at = draws.chains.index(still.chain)
    ends = draws.only(slice(at, at + 1), np.isin(draws.table.step[at], [still.step, still.until]))
    for leaf in draws.elements.leaves:
        every = np.arange(draws.elements.series.leaves[leaf].size)
        values = np.concatenate([own for _, own in ends.values(leaf, every)])
        if not np.array_equal(values[0], values[-1], equal_nan=True):
            return False
    return True


def descends(draws: Draws) -> Work[bool]:
    """Whether the paths are an optimiser's: they turn in a regular pattern, or come to rest.

    A sampler's next turn is as good as a toss of a coin, and its steps do not shrink.
    """
    begun = draws.only(slice(_PATH_CHAINS), slice(_PATH_DRAWS))
    positions = np.arange(min(len(draws.elements), _PATH_ELEMENTS))
    paths = yield from begun.estimate(positions, lambda each: np.moveaxis(each.draws, 0, -1))
    moves = np.nan_to_num(np.diff(paths, axis=1), posinf=0, neginf=0)
    turns = np.sign(moves[:, 1:]) * np.sign(moves[:, :-1])
    repeats = turns[:, 1:] * turns[:, :-1]
    known = np.count_nonzero(repeats)
    if known >= _FEWEST_TURNS and np.count_nonzero(repeats > 0) >= _REGULAR * known:
        return True
    lengths = np.abs(moves).sum(axis=2)
    quarter = max(lengths.shape[1] // 4, 1)
    early, late = lengths[:, :quarter].mean(axis=1), lengths[:, -quarter:].mean(axis=1)
    return bool(early.any() and (late <= _SETTLED * early).all())


_GROWTH_OF_A_ROUND = 3


class Extreme(BaseModel):
    """The worst of some elements."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    leaf: int
    element: int
    value: float
    among: int
    ess_within: float
    """NaN if its R-hat and ESS are beyond doubt."""


class Mixing(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    chains: int
    draws: int
    """In each chain."""
    chains_left_out: int = 0
    share_used: float = 1.0
    """Of the draws, as chains are cut to one length."""
    first_step: int = 0
    last_step: int = 0
    thinned: bool = False
    elements: int = 0
    in_full: int = 0
    """How many were judged in full. The others were screened."""
    highest_r_hat: float = estimates.HIGHEST_R_HAT
    worst: dict[str, Extreme] = Field(default_factory=dict)
    """Of all that were judged in full, by the name of the figure."""
    failing: dict[str, Extreme] = Field(default_factory=dict)
    """By the name of their kind among Failures."""
    likely_ess: float = 0.0
    """The lowest, where chains that differ only by chance do not count against it."""
    standstill: Standstill | None = None
    spoilt: bool = False
    """Whether some element varies, but has no figures because a draw of it is not finite."""
    r_hat_of_halves: float = 0.0
    """The highest between the two halves of a single chain, which has no other R-hat."""

    @property
    def passes(self) -> bool:
        return self.failing.keys() <= {"by_chance"}

    @property
    def nested(self) -> bool:
        return bool(estimates.superchains(self.chains))


def judge(series: CurrentSeries, warmup: int | None, whole: bool = False) -> Work[Mixing]:
    """With ``whole``, it takes no element on the screen's word, however many there are."""
    draws = yield from Draws.of(series, warmup)
    found = Mixing(chains=len(draws.chains), draws=draws.length, elements=len(draws.elements))
    if not found.elements or draws.length < estimates.FEWEST_DRAWS:
        return found
    found.chains_left_out = len(np.unique(draws.offered.chain)) - found.chains
    found.share_used, found.thinned = draws.table.row.size / len(draws.offered.row), draws.thinned
    found.first_step, found.last_step = draws.table.step[0, [0, -1]].tolist()
    found.highest_r_hat = thresholds.highest_r_hat(found.chains, found.elements)
    moved = np.zeros((found.chains, draws.length - 1), bool)

    def measure(estimator: Estimator) -> Array:
        values = np.nan_to_num(estimator.draws)
        moved[:] |= (values[..., 1:] != values[..., :-1]).any(axis=0)
        varies = (values != values[:, :1, :1]).any(axis=(1, 2))
        found.spoilt |= bool((varies & ~estimator.judged).any())
        if found.chains == 1:
            halves = np.fmax.reduce([found.r_hat_of_halves, *estimator.r_hat(of_one_chain=True)])
            found.r_hat_of_halves = float(halves)
        return thresholds.measure(estimator)

    order, parts = (yield from _suspects(draws)), []
    sizes, shape = np.diff(draws.elements.starts), (found.elements, found.chains, found.draws)
    for positions in _rounds(order):
        parts.append((yield from draws.estimate(positions, measure)))
        found.in_full += len(positions)
        figures = Figures(*np.concatenate(parts, axis=1))
        leaves = np.searchsorted(draws.elements.starts, order[: found.in_full], side="right") - 1
        failures = Failures.of(figures, shape, leaves, sizes)
        if not whole and (failures.any or not failures.by_chance[-len(positions) :].any()):
            break
    _sum_up(found, draws, order, figures, failures)
    still = longest_standstill(draws, moved)
    if found.in_full == found.elements or ends_alike(draws, still):
        found.standstill = still
    return found


def _suspects(draws: Draws) -> Work[Array]:
    """The positions of all elements. If they are many, the worst come first."""
    if len(draws.elements) <= ELEMENTS:
        return np.arange(len(draws.elements))
    return (yield from worst_first(draws))


def _rounds(order: Array) -> Iterator[Array]:
    """They grow, since each costs a pass over the rows."""
    start, length = 0, ELEMENTS
    while start < len(order):
        yield order[start : start + length]
        start, length = start + length, length * _GROWTH_OF_A_ROUND


def _sum_up(
    found: Mixing, draws: Draws, order: Array, figures: Figures, failures: Failures
) -> None:
    def keep(table: dict[str, Extreme], key: str, values: Array, among: Array, sign: int) -> None:
        if len(places := np.flatnonzero(among & ~np.isnan(values))):
            at = places[np.argmax(sign * values[places])]
            leaf, element = draws.elements.locate(order[at])
            table[key] = Extreme(
                name=draws.name(order[at]),
                leaf=leaf,
                element=element,
                value=values[at],
                among=len(places),
                ess_within=figures.ess_within[at],
            )

    every = np.ones(found.in_full, bool)
    for key, sign in (("r_hat", 1), ("ess", -1), ("ess_bulk", -1), ("ess_tail", -1)):
        keep(found.worst, key, getattr(figures, key), every, sign)
    for key, values, sign in (
        ("r_hat", figures.r_hat, 1),
        ("ess", figures.ess, -1),
        ("by_chance", np.nan_to_num(figures.r_hat), 1),
        ("drifting", figures.drift, 1),
        ("remembering", figures.memory, 1),
        ("never_forgetting", figures.memory, 1),
    ):
        keep(found.failing, key, values, getattr(failures, key), sign)
    likely = np.fmin.reduce(np.where(failures.agreeing, figures.ess_within, figures.ess))
    found.likely_ess = 0 if math.isnan(likely) else float(likely)


_BATCHES = 32
_GROUPS_OF_CHAINS = 16
_PILOT_DRAWS = 64
"""They give the quantiles."""
_TAIL_DRAWS = 5
_ELEMENTS_AT_ONCE = 1 << 17


def worst_first(draws: Draws) -> Work[Array]:
    """The positions of all elements. Those that never move come last."""
    chains, length = draws.table.row.shape
    groups = min(chains, _GROUPS_OF_CHAINS)
    parts = min(_BATCHES // groups, length)
    group, part = np.arange(chains) * groups // chains, np.arange(length) * parts // length
    batch = (group[:, np.newaxis] * parts + part).ravel()
    found = []
    for leaf in draws.elements.leaves:
        size = draws.elements.series.leaves[leaf].size
        for start in range(0, size, _ELEMENTS_AT_ONCE):
            elements = np.arange(start, min(start + _ELEMENTS_AT_ONCE, size))
            found.append((yield from _rough_ess(draws, leaf, elements, batch)))
    return np.argsort(np.concatenate(found), kind="stable")


def _rough_ess(draws: Draws, leaf: int, elements: Array, batch: Array) -> Work[Array]:
    pilot = np.sort(
        np.concatenate([own for _, own in _pilot(draws).values(leaf, elements)]), axis=0
    )
    tail = len(pilot) * _TAIL_DRAWS // _PILOT_DRAWS
    # An element that is mostly equal to all three limits still shows its other values.
    tests = (np.less, np.less_equal, np.greater)
    limits = pilot[[tail, len(pilot) // 2, -1 - tail]]
    sizes = np.bincount(batch)[:, np.newaxis]
    counts = np.zeros((len(tests), len(sizes), len(elements)), np.float32)
    for places, values in draws.values(leaf, elements):
        for each in np.unique(batch[places]):
            own = values[batch[places] == each]
            kind = np.min_scalar_type(len(own))
            for count, test, limit in zip(counts, tests, limits, strict=True):
                count[each] += test(own, limit).view(np.uint8).sum(axis=0, dtype=kind)
        yield
    found = np.full(len(elements), np.inf)
    for count in counts:
        share = count.sum(axis=0) / len(batch)
        variance = (sizes * (count / sizes - share) ** 2).sum(axis=0) / (len(sizes) - 1)
        found = np.fmin(found, len(batch) * share * (1 - share) / variance)
    return found


def _pilot(draws: Draws) -> Draws:
    chains, length = draws.table.row.shape
    some = _evenly(chains, _GROUPS_OF_CHAINS)
    return draws.only(some, _evenly(length, _PILOT_DRAWS // len(some)))


def _evenly(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(int)
