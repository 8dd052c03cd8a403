"""The Sampler tab: the summary table of a series of draws, its search and order, and its plots."""

import io
import math
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis import Work, divergent, estimates, statistics
from monitor_core.analysis.current import CurrentSeries, chain_ranges
from monitor_core.analysis.draws import ELEMENTS, Draws, Stretch, is_real, longest_chains, rectangle
from monitor_core.analysis.estimates import Estimator
from monitor_core.analysis.rows import NO_ROWS, RowIndex
from monitor_core.analysis.statistics import Statistic
from monitor_core.analysis.values import ranked
from monitor_core.health import thresholds
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts.views import CHAINS_AT_ONCE, Figure, SubjectError
from monitor_server.diagnostics.cache import Cache

_OF_NO_CHAIN = dict.fromkeys(
    ("mcse", "r_hat", "ess_bulk", "ess_tail", "ess_per_second", "ess_per_gradient"), math.nan
)

_NAMES_AT_ONCE = 2000
_INDEX_CHARACTERS = set("0123456789[],")

_RANK_BINS = 20
_LAGS = 100
_DENSITY_POINTS = 256
_WHOLE_VALUES = 64
_POINTS = 2000


class Estimate(BaseModel):
    """Of one element. What cannot be estimated is null."""

    name: str
    leaf: int
    element: int = Field(description="Its index in the flattened leaf.")
    mean: Figure
    sd: Figure
    q5: Figure
    q50: Figure
    q95: Figure
    mcse: Figure = Field(description="Of the mean.")
    r_hat: Figure
    ess_bulk: Figure
    ess_tail: Figure
    ess_per_second: Figure = Field(description="Of the bulk.")
    ess_per_gradient: Figure


class Selection(BaseModel):
    """Some chains, cut to the same length."""

    chains: list[tuple[int, int]] = Field(description="Ranges [first, last].")
    draws: int = Field(description="In each chain.")
    same_steps: bool = Field(description="Whether they are at shared steps, as to_arviz's are.")

    @classmethod
    def of(cls, index: RowIndex, chains: list[int]) -> Self:
        steps = rectangle(index, chains).step
        same = bool((steps == steps[:1]).all())
        return cls(
            chains=list(chain_ranges(np.array(chains))), draws=steps.shape[1], same_steps=same
        )


class Ragged(BaseModel):
    """The two ways to make the chains equal, where some are far shorter than others."""

    longest: Selection
    all: Selection


class Energy(BaseModel):
    """The densities of the energy about its chain's mean, and of its change in one transition."""

    grid: list[float]
    marginal: list[float]
    transition: list[float]
    bfmi: Figure = Field(description="Of the chain that has the lowest.")


class Table(BaseModel):
    estimates: list[Estimate]
    elements: int = Field(description="In the series.")
    matches: int = Field(description="Those that the query finds.")
    offset: int = Field(description="Of this page, among the matches.")
    page: int = Field(default=ELEMENTS, description="The elements on a full page.")
    chains: int
    draws: int = Field(description="In each chain.")
    thinned: bool = Field(description="Whether only evenly spaced steps were used.")
    left_out: int = Field(description="Draws by which the chains were ragged.")
    ragged: Ragged | None
    marked: bool = Field(description="Whether the warm-up is a series of its own.")
    particles: bool = Field(description="Whether the draws are particles, resampled by weight.")
    divergences: int | None
    energy: Energy | None
    nested: bool = Field(description="Whether R-hat is the nested one, for many chains.")
    highest_r_hat: float
    enough_ess: int


class TableRequest(NamedTuple):
    """Which page of which elements."""

    order: str
    query: str
    offset: int
    holding: tuple[int, int] | None
    """A leaf and an element. The page that has it takes the place of ``offset``."""


def summarise(
    series: CurrentSeries, warmup: int | None, all_chains: bool, request: TableRequest, cache: Cache
) -> Work[Table]:
    draws = yield from Draws.of(series, warmup, all_chains=all_chains)
    positions = yield from _matching(draws, request.query)
    found, offset = [], request.offset
    if draws.length:
        said = series.labels.digest, series.group_name
        version = repr((series.version, warmup, all_chains, request.query, said))
        positions = yield from _sort(draws, positions, request.order, cache, series.folder, version)
        held = draws.elements.position(*request.holding) if request.holding else None
        if len(places := np.flatnonzero(positions == held)):
            offset = int(places[0]) // ELEMENTS * ELEMENTS
        steps = yield from statistics.read(series, statistics.LEAPFROG_STEPS, warmup)
        page = positions[offset : offset + ELEMENTS]
        found = yield from _estimates(draws, page, _gradients(series, draws, steps))
        if series.is_particles:
            found = [each.model_copy(update=_OF_NO_CHAIN) for each in found]
    diverging = yield from statistics.read(series, statistics.DIVERGING, warmup)
    return Table(
        estimates=found,
        elements=len(draws.elements),
        matches=len(positions),
        offset=offset,
        chains=len(draws.chains),
        draws=draws.length,
        thinned=draws.thinned,
        left_out=len(draws.offered.row) - draws.table.row.size,
        ragged=_ragged(draws.offered),
        marked=series.warmup_apart,
        particles=series.is_particles,
        divergences=int(np.count_nonzero(diverging.values)) if diverging else None,
        energy=_energy((yield from statistics.read(series, statistics.ENERGY, warmup))),
        nested=bool(estimates.superchains(len(draws.chains))),
        highest_r_hat=thresholds.highest_r_hat(len(draws.chains), len(draws.elements)),
        enough_ess=estimates.enough_ess(len(draws.chains)),
    )


def _gradients(series: CurrentSeries, draws: Draws, steps: Statistic | None) -> float:
    """Those that its chains took to make the draws. NaN unless every transition was recorded."""
    if not (steps and series.statistics and statistics.has_every_step(steps.index)):
        return math.nan
    used = np.isin(steps.index.chain, draws.chains) & (steps.index.step <= draws.table.step.max())
    return float(statistics.gradients(series.statistics, steps.index.only(used)).sum()) or math.nan


def _energy(energy: Statistic | None) -> Energy | None:
    if not energy or energy.thinned or not np.isfinite(energy.values).all():
        return None
    every = np.split(energy.values.astype(float), np.flatnonzero(np.diff(energy.index.chain)) + 1)
    if not (chains := [own for own in every if estimates.can_be_judged(own[np.newaxis])]):
        return None
    marginal = np.concatenate([own - own.mean() for own in chains])
    if not np.ptp(changes := np.concatenate(list(map(np.diff, chains)))):
        return None
    curves = [_smooth_density(marginal), _smooth_density(changes)]
    ends = np.concatenate([grid[[0, -1]] for grid, _ in curves])
    grid = np.linspace(ends.min(), ends.max(), _DENSITY_POINTS)
    first, second = (np.interp(grid, *curve, left=0, right=0).tolist() for curve in curves)
    bfmi = min(map(estimates.bfmi, chains))
    return Energy(grid=grid.tolist(), marginal=first, transition=second, bfmi=bfmi)


def _estimates(draws: Draws, positions: Array, gradients: float) -> Work[list[Estimate]]:
    if not len(positions):
        return []
    columns = yield from draws.estimate(
        positions, lambda each: np.array([figure(each) for figure in FIGURES.values()])
    )
    seconds, found = draws.seconds(), []
    for position, row in zip(positions.tolist(), columns.T.tolist(), strict=True):
        figures = dict(zip(FIGURES, row, strict=True))
        figures["ess_per_second"] = figures["ess_bulk"] / seconds if seconds > 0 else math.nan
        figures["ess_per_gradient"] = figures["ess_bulk"] / gradients
        leaf, element = draws.elements.locate(position)
        name = draws.name(position)
        found.append(Estimate(name=name, leaf=leaf, element=element, **figures))
    return found


def _ragged(index: RowIndex) -> Ragged | None:
    longest, every = longest_chains(index), np.unique(index.chain).tolist()
    if longest == every:
        return None
    return Ragged(longest=Selection.of(index, longest), all=Selection.of(index, every))


def _quantile(share: float) -> Callable[[Estimator], Array]:
    return lambda each: estimates.quantiles(each.draws, [share])[0]


def _sd(each: Estimator) -> Array:
    if each.draws[0].size < 2:
        return np.full(len(each.draws), math.nan)
    return each.draws.std(axis=(1, 2), ddof=1)  # type: ignore[no-any-return]


FIGURES: dict[str, Callable[[Estimator], Array]] = {
    "mean": lambda each: each.draws.mean(axis=(1, 2)),
    "sd": _sd,
    "q5": _quantile(0.05),
    "q50": _quantile(0.5),
    "q95": _quantile(0.95),
    "mcse": Estimator.mcse,
    "r_hat": Estimator.r_hat,
    "ess_bulk": Estimator.ess_bulk,
    "ess_tail": Estimator.ess_tail,
}
_IN_STEP_WITH = {"ess_per_second": "ess_bulk", "ess_per_gradient": "ess_bulk"}
ORDERS = rf"^(-?({'|'.join(['name', *FIGURES, *_IN_STEP_WITH])}))?$"


def _matching(draws: Draws, query: str) -> Work[Array]:
    """The positions of those whose names have all its words."""
    elements, found = draws.elements, [np.empty(0, int)]
    for leaf, start, stop in zip(
        elements.leaves, elements.starts, elements.starts[1:], strict=False
    ):
        path = (elements.series.leaves[leaf].path or elements.series.name).casefold()
        if not (words := [word for word in query.casefold().split() if word not in path]):
            found.append(np.arange(start, stop))
        elif leaf in draws.labels.leaves or all(map(_INDEX_CHARACTERS.intersection, words)):
            for first in range(start, stop, _NAMES_AT_ONCE):
                some = range(first, min(first + _NAMES_AT_ONCE, stop))
                names = ((at, draws.name(at).casefold()) for at in some)
                found.append(np.array([at for at, n in names if all(w in n for w in words)], int))
                yield
    return np.concatenate(found)


def _sort(
    draws: Draws, positions: Array, order: str, cache: Cache, key: str, version: str
) -> Work[Array]:
    """What cannot be estimated comes last either way.

    A large model's figures take a while, so they are kept in ``cache`` for its other pages.
    """
    figure, sign = order.removeprefix("-"), -1 if order.startswith("-") else 1
    if not figure or not len(positions):
        return positions
    if figure == "name":
        series = draws.elements.series
        parts = {leaf: positions[places] for leaf, places, _ in draws.elements.by_leaf(positions)}
        leaves = sorted(parts, key=lambda leaf: ranked(series.leaves[leaf].path))
        for leaf in leaves:
            if any(axis.labels for axis in draws.labels.axes(leaf)):
                parts[leaf] = _by_label(draws, leaf, parts[leaf])
                yield
        return np.concatenate([parts[leaf] for leaf in leaves])[::sign]
    figure = _IN_STEP_WITH.get(figure, figure)
    key = f"{figure} of {key}"
    if (values := _load(cache, key, version)) is None:
        values = yield from draws.estimate(positions, FIGURES[figure])
        if len(values) > ELEMENTS:
            np.savez(file := io.BytesIO(), version=version, values=values)
            cache.write(key, file.getvalue())
    return positions[np.argsort(sign * values, kind="stable")]


def _by_label(draws: Draws, leaf: int, positions: Array) -> Array:
    first, shape = draws.elements.position(leaf, 0), draws.elements.series.leaves[leaf].shape
    keys = list(np.unravel_index(positions - first, shape))
    for at, (_, labels) in enumerate(draws.labels.axes(leaf)):
        if labels:
            ranks = [ranked(str(label)) for label in labels]
            keys[at] = np.argsort(sorted(range(len(ranks)), key=ranks.__getitem__))[keys[at]]
    return positions[np.lexsort(keys[::-1])]


def _load(cache: Cache, key: str, version: str) -> Array | None:
    with suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile):
        if (data := cache.read(key)) and (saved := np.load(io.BytesIO(data)))["version"] == version:
            return saved["values"]  # type: ignore[no-any-return]
    return None


class ChainPlots(BaseModel):
    chain: int
    grid: list[float]
    density: list[float] = Field(description="For whole numbers, the share of each.")
    ranks: list[int] = Field(description="Counts in equal bins of the rank among all chains.")
    autocorrelation: list[float] = Field(description="From lag 0.")


class Points(BaseModel):
    x: list[float]
    y: list[float]
    chain: list[int]
    step: list[int]


class Plots(BaseModel):
    chains: list[ChainPlots] = Field(description=f"Up to {CHAINS_AT_ONCE}.")
    discrete: bool = Field(description="Whether the densities are shares of whole numbers.")
    draws: int = Field(description="In all chains.")
    pair: Points = Field(description=f"Up to {_POINTS} draws, evenly spaced.")
    divergent: Points = Field(description="Likewise, of the divergent draws.")
    divergences: int | None = Field(description="In every chain in full, as health counts them.")
    divergences_left_out: int = Field(description="Those whose draws were not recorded.")


def plot(
    series: CurrentSeries,
    warmup: int | None,
    all_chains: bool,
    x: Stretch,
    y: Stretch,
    first_chain: int | None,
) -> Work[Plots]:
    leaves = series.layout.leaves
    for leaf, _, stop in (x, y):
        if leaf >= len(leaves) or stop > leaves[leaf].size or not is_real(leaves[leaf]):
            raise SubjectError("This series has no such real element. Choose one from its table.")
    draws = yield from Draws.of(series, warmup, [x, y], all_chains)
    (xs,), (ys,) = (yield from draws.read(x)), (yield from draws.read(y))
    diverging = yield from statistics.read(series, statistics.DIVERGING, warmup)
    marked = diverging.index.only(diverging.values != 0) if diverging else NO_ROWS
    pair = _points(draws, xs, ys, ~_among(draws, marked))
    ringed, recorded = Points(x=[], y=[], chain=[], step=[]), 0
    if apart := (yield from divergent.draws(series, warmup)):
        (across,), (up,) = (yield from apart.read(x)), (yield from apart.read(y))
        ringed, recorded = _points(apart, across, up, True), across.size

    chains = []
    if xs.size and estimates.can_be_judged(xs):
        # Ties are broken at random, or the ranks of a discrete parameter would stand in blocks.
        order = np.lexsort((np.random.default_rng(0).random(xs.size), xs.ravel()))
        ranks = 1 + np.argsort(order).reshape(xs.shape)
        shown = [at for at, c in enumerate(draws.chains) if first_chain is None or c >= first_chain]
        chains = [_of_chain(draws.chains[at], at, xs, ranks) for at in shown[:CHAINS_AT_ONCE]]
    return Plots(
        chains=chains,
        discrete=bool(chains) and _is_discrete(xs),
        draws=xs.size,
        pair=pair,
        divergent=ringed,
        divergences=len(marked.row) if diverging else None,
        divergences_left_out=max(len(marked.row) - recorded, 0),
    )


def _points(draws: Draws, xs: Array, ys: Array, chosen: Array | bool) -> Points:
    places = np.flatnonzero(chosen & np.isfinite(xs) & np.isfinite(ys))
    if len(places) > _POINTS:
        places = places[np.linspace(0, len(places) - 1, _POINTS).astype(int)]
    columns = {"x": xs, "y": ys, "chain": draws.table.chain, "step": draws.table.step}
    return Points(**{name: each.ravel()[places].tolist() for name, each in columns.items()})


def _of_chain(chain: int, at: int, draws: Array, ranks: Array) -> ChainPlots:
    grid, density = _density(draws, at)
    moves = estimates.can_be_judged(draws[at : at + 1])
    return ChainPlots(
        chain=chain,
        grid=grid.tolist(),
        density=density.tolist(),
        ranks=np.histogram(ranks[at], _RANK_BINS, (0.5, draws.size + 0.5))[0].tolist(),
        autocorrelation=estimates.arviz().autocorr(draws[at])[: _LAGS + 1].tolist()
        if moves
        else [],
    )


def _density(draws: Array, chain: int) -> tuple[Array, Array]:
    own = draws[chain]
    if _is_discrete(draws):
        counts = np.bincount((own - draws.min()).astype(int), minlength=int(np.ptp(draws)) + 1)
        return draws.min() + np.arange(len(counts)), counts / len(own)
    if own.min() == own.max():
        return np.empty(0), np.empty(0)
    return _smooth_density(own)


def _is_discrete(draws: Array) -> bool:
    return bool(np.ptp(draws) <= _WHOLE_VALUES and (draws == np.round(draws)).all())


def _smooth_density(own: Array) -> tuple[Array, Array]:
    # Within 0 and 1, since it fails on draws that are huge, or that differ only in their last bits.
    low, extent = own.min(), np.ptp(own)
    grid, density, _ = estimates.arviz().kde((own - low) / extent, grid_len=_DENSITY_POINTS)
    return low + extent * grid, density / extent


def _among(draws: Draws, marked: RowIndex) -> Array:
    """For each draw, whether ``marked`` has its chain and step."""
    found = np.zeros(draws.table.step.shape, bool)
    for at, chain in enumerate(draws.chains):
        found[at] = np.isin(draws.table.step[at], marked.step[marked.chain == chain])
    return found
