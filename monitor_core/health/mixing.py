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
from dataclasses import replace

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from monitor_core.analysis import Work, estimates
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.analysis.estimates import Estimator
from monitor_core.health import motion, thresholds
from monitor_core.health.parameters import Parameters, evenly, values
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
        both = np.concatenate([own for _, own in ends.values(leaf, every)])
        if not np.array_equal(both[0], both[-1], equal_nan=True):
            return False
    return True


def descends(draws: Draws) -> Work[bool]:
    """Whether the paths are an optimiser's: they turn in a regular pattern, or come to rest.

    A sampler's next turn is as good as a toss of a coin, and its steps do not shrink.
    """
    begun = draws.only(slice(_PATH_CHAINS), slice(_PATH_DRAWS))
    positions = np.arange(min(len(draws.elements), _PATH_ELEMENTS))
    paths = yield from values(begun, positions)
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
_FIRST_OF_A_LEAF = 4
"""So many are in the first round, lest a leaf that fails throughout hide the others."""
_NAMED_OF_A_LEAF = 3
_LEAVES_WITH_MODES = 16
_APART = 1.5
_MIXES_BY_ITSELF = 15
"""The ESS of one chain. That of a random walk is about 5, however long it is."""
_BULK = (0.16, 0.5, 0.84)


class Mode(BaseModel):
    centre: float
    chains: list[int]


class Extreme(BaseModel):
    """The worst of some elements."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    leaf: int
    element: int
    value: float
    among: int
    ess_within: float = math.nan
    """NaN if its R-hat and ESS are beyond doubt."""
    next_worst: list[str] = Field(default_factory=list)
    """The names of a few of the others, if they are of one leaf."""
    modes: list[Mode] = Field(default_factory=list)
    """If the chains mix well in different places. That with the most chains is first."""


class Mixing(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    chains: int
    draws: int
    """In each chain."""
    chains_left_out: int = 0
    share_used: float = 1.0
    """Of the draws, as chains are cut to one length."""
    first_chain: int = 0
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
    by_leaf: dict[str, list[Extreme]] = Field(default_factory=dict)
    """The same for each leaf that fails, the worst first."""
    motionless: int = 0
    """How many elements never move."""
    frozen: list[Extreme] = Field(default_factory=list)
    """For each leaf, those of them that should."""
    certain: list[Extreme] = Field(default_factory=list)
    """The same for the discrete leaves in which nothing moves."""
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
    def disagreeing(self) -> list[Extreme]:
        return self.by_leaf.get("r_hat") or self.by_leaf.get("never_forgetting", [])

    def has_modes(self, leaf: int) -> bool:
        return any(each.modes for each in self.disagreeing if each.leaf == leaf)

    @property
    def nested(self) -> bool:
        return bool(estimates.superchains(self.chains))


def judge(draws: Draws, parameters: Parameters, whole: bool = False) -> Work[Mixing]:
    """With ``whole``, it takes no element on the screen's word, however many there are."""
    draws = replace(draws, left_out=parameters.ignored)
    found = Mixing(chains=len(draws.chains), draws=draws.length, elements=len(draws.elements))
    if not found.elements or draws.length < estimates.FEWEST_DRAWS:
        return found
    found.chains_left_out = len(np.unique(draws.offered.chain)) - found.chains
    found.share_used, found.thinned = draws.table.row.size / len(draws.offered.row), draws.thinned
    found.first_step, found.last_step = draws.table.step[0, [0, -1]].tolist()
    found.first_chain = draws.chains[0]
    is_constant = yield from _note_motionless(found, draws, parameters)
    found.highest_r_hat = thresholds.highest_r_hat(found.chains, found.elements)
    moved = np.zeros((found.chains, draws.length - 1), bool)

    def measure(estimator: Estimator) -> Array:
        own = np.nan_to_num(estimator.draws)
        moved[:] |= (own[..., 1:] != own[..., :-1]).any(axis=0)
        varies = (own != own[:, :1, :1]).any(axis=(1, 2))
        found.spoilt |= bool((varies & ~estimator.judged).any())
        if found.chains == 1:
            halves = np.fmax.reduce([found.r_hat_of_halves, *estimator.r_hat(of_one_chain=True)])
            found.r_hat_of_halves = float(halves)
        return thresholds.measure(estimator)

    order, parts = (yield from _suspects(draws)), []
    sizes, shape = np.diff(draws.elements.starts), (found.elements, found.chains, found.draws)
    for positions in _rounds(order):
        parts.append((yield from draws.estimate(positions, measure)))
        parts[-1][:, is_constant[positions]] = math.nan  # or rounding would be judged
        found.in_full += len(positions)
        figures = Figures(*np.concatenate(parts, axis=1))
        leaves = np.searchsorted(draws.elements.starts, order[: found.in_full], side="right") - 1
        failures = Failures.of(figures, shape, leaves, sizes)
        if not whole and (failures.any or not failures.by_chance[-len(positions) :].any()):
            break
    _sum_up(found, draws, order, leaves, figures, failures)
    yield from _note_modes(found, draws)
    still = longest_standstill(draws, moved)
    if found.in_full == found.elements or ends_alike(draws, still):
        found.standstill = still
    return found


def _note_motionless(found: Mixing, draws: Draws, parameters: Parameters) -> Work[Array]:
    """Gives for each position whether it has one value throughout."""
    is_constant, derived = np.zeros(found.elements, bool), parameters.derived
    for leaf, start in zip(draws.elements.leaves, draws.elements.starts, strict=False):
        layout = draws.elements.series.leaves[leaf]
        still = yield from motion.motionless(draws, leaf)
        found.motionless += len(still.elements)
        is_constant[start + still.elements] = still.are_constant
        if leaf in derived or (still.is_discrete and still.are_constant.sum() < layout.size):
            continue
        if len(places := np.flatnonzero(~motion.of_a_matrix(layout, still))):
            own = _extreme(draws, start + still.elements[places], float(still.values[places[0]]))
            (found.certain if still.is_discrete else found.frozen).append(own)
    if found.motionless == found.elements:  # then it is the chains that are stuck
        found.frozen, found.certain = [], []
    return is_constant


def _note_modes(found: Mixing, draws: Draws) -> Work[None]:
    """It costs a pass over the rows, so only where R-hat is as high as one chain apart makes it."""
    least = 0 if found.nested else math.sqrt(1 + _APART / found.chains)
    if suspects := [each for each in found.disagreeing if each.value > least][:_LEAVES_WITH_MODES]:
        suspects.sort(key=lambda each: draws.elements.leaves.index(each.leaf))
        positions = [draws.elements.position(each.leaf, each.element) for each in suspects]
        paths = yield from values(draws, np.array(positions))
        for at, each in enumerate(suspects):
            each.modes = _modes(draws, paths[..., at])


def _modes(draws: Draws, paths: Array) -> list[Mode]:
    """Chains are apart where the bulk of one ends before that of any other begins."""
    ess = np.nan_to_num(Estimator(paths[:, np.newaxis]).ess_bulk())
    mixes = ess.min() >= _MIXES_BY_ITSELF
    if estimates.superchains(len(paths)):  # they are short, and many have a low ESS by chance
        mixes = np.median(ess) >= min(_MIXES_BY_ITSELF, draws.length / 4)
    if not mixes:
        return []
    low, middle, high = np.quantile(paths, _BULK, axis=1)
    order = np.argsort(low)
    gaps = low[order][1:] > np.maximum.accumulate(high[order])[:-1]
    groups = sorted(np.split(order, np.flatnonzero(gaps) + 1), key=lambda g: (-len(g), g.min()))
    decimals = 1 - math.floor(math.log10(np.median(high - low) or 1))
    chains = np.array(draws.chains)
    modes = [
        Mode(
            centre=round(float(np.median(middle[own])), decimals) + 0.0,  # never -0
            chains=sorted(chains[own].tolist()),
        )
        for own in groups
    ]
    return modes if len(modes) > 1 else []


def _suspects(draws: Draws) -> Work[Array]:
    """The positions of all elements. If they are many, the worst come first."""
    if len(draws.elements) <= ELEMENTS:
        return np.arange(len(draws.elements))
    order = yield from worst_first(draws)
    leaves = np.searchsorted(draws.elements.starts, order, side="right") - 1
    is_later = np.ones(len(order), bool)
    by_leaf = np.argsort(leaves, kind="stable")
    is_later[by_leaf] = (
        np.arange(len(order)) - draws.elements.starts[leaves[by_leaf]] >= _FIRST_OF_A_LEAF
    )
    return np.asarray(order[np.argsort(is_later, kind="stable")])


def _rounds(order: Array) -> Iterator[Array]:
    """They grow, since each costs a pass over the rows."""
    start, length = 0, ELEMENTS
    while start < len(order):
        yield order[start : start + length]
        start, length = start + length, length * _GROWTH_OF_A_ROUND


def _extreme(draws: Draws, positions: Array, value: float, ess_within: float = math.nan) -> Extreme:
    """``positions`` has the worst first."""
    leaf, element = draws.elements.locate(positions[0])
    return Extreme(
        name=draws.name(positions[0]),
        leaf=leaf,
        element=element,
        value=value,
        among=len(positions),
        ess_within=ess_within,
        next_worst=[draws.name(each) for each in positions[1:_NAMED_OF_A_LEAF]],
    )


def _sum_up(
    found: Mixing, draws: Draws, order: Array, leaves: Array, figures: Figures, failures: Failures
) -> None:
    def ranked(figure: Array, among: Array, sign: int) -> Array:
        places = np.flatnonzero(among & ~np.isnan(figure))
        return places[np.argsort(-sign * figure[places], kind="stable")]

    def extreme(figure: Array, places: Array) -> Extreme:
        return _extreme(draws, order[places], figure[places[0]], figures.ess_within[places[0]])

    for key, sign in (("r_hat", 1), ("ess", -1), ("ess_bulk", -1), ("ess_tail", -1)):
        if len(
            places := ranked(figure := getattr(figures, key), np.ones(found.in_full, bool), sign)
        ):
            found.worst[key] = extreme(figure, places)
    for key, figure, sign in (
        ("r_hat", figures.r_hat, 1),
        ("ess", figures.ess, -1),
        ("by_chance", np.nan_to_num(figures.r_hat), 1),
        ("drifting", figures.drift, 1),
        ("remembering", figures.memory, 1),
        ("never_forgetting", figures.memory, 1),
    ):
        if len(places := ranked(figure, getattr(failures, key), sign)):
            found.failing[key] = extreme(figure, places)
            own = (
                places[leaves[places] == leaf] for leaf in dict.fromkeys(leaves[places].tolist())
            )
            found.by_leaf[key] = [extreme(figure, each) for each in own]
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
    for places, read in draws.values(leaf, elements):
        for each in np.unique(batch[places]):
            own = read[batch[places] == each]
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
    some = evenly(chains, _GROUPS_OF_CHAINS)
    return draws.only(some, evenly(length, _PILOT_DRAWS // len(some)))
