"""Judges every element of a series of draws, and keeps what the checks need of the result.

A small model is judged in full. A large one is screened, and then judged worst first, until some
element fails or a whole round of them is clear of the thresholds.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from monitor_core.analysis import Work, estimates
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.analysis.estimates import Estimator
from monitor_core.health import movement, screening, thresholds
from monitor_core.health.movement import Standstill
from monitor_core.health.thresholds import Failures, Figures
from monitor_core.protocol.records import Array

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
    still = movement.longest_standstill(draws, moved)
    if found.in_full == found.elements or movement.ends_alike(draws, still):
        found.standstill = still
    return found


def _suspects(draws: Draws) -> Work[Array]:
    """The positions of all elements. If they are many, the worst come first."""
    if len(draws.elements) <= ELEMENTS:
        return np.arange(len(draws.elements))
    return (yield from screening.worst_first(draws))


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
