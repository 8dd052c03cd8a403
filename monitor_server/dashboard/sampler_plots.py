"""Computes the density, rank, autocorrelation and pair plots of a series of draws."""

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis import Work, estimates, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import Draws, Stretch, is_real
from monitor_core.analysis.rows import NO_ROWS, RowIndex
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts.subjects import CHAINS_AT_ONCE, SubjectError

_RANK_BINS = 20
_LAGS = 100
_DENSITY_POINTS = 256
_WHOLE_VALUES = 64
_POINTS = 2000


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
    draws: int = Field(description="In all chains.")
    pair: Points = Field(description=f"Up to {_POINTS} draws, evenly spaced.")
    divergent: Points = Field(description="Likewise, of the divergent draws.")
    divergences: int | None = Field(description="In every chain in full, as health counts them.")
    divergences_left_out: int = Field(description="Those at steps that are not among the draws.")
    thinned: bool = Field(description="Whether only evenly spaced steps were used.")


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
    divergent = _among(draws, marked)

    def points(chosen: Array) -> Points:
        places = np.flatnonzero(chosen & np.isfinite(xs) & np.isfinite(ys))
        if len(places) > _POINTS:
            places = places[np.linspace(0, len(places) - 1, _POINTS).astype(int)]
        columns = {"x": xs, "y": ys, "chain": draws.table.chain, "step": draws.table.step}
        return Points(**{name: each.ravel()[places].tolist() for name, each in columns.items()})

    chains = []
    if xs.size and estimates.can_be_judged(xs):
        ranks = estimates.arviz().compute_ranks(xs.ravel()).reshape(xs.shape)
        shown = [at for at, c in enumerate(draws.chains) if first_chain is None or c >= first_chain]
        chains = [_of_chain(draws.chains[at], at, xs, ranks) for at in shown[:CHAINS_AT_ONCE]]
    return Plots(
        chains=chains,
        draws=xs.size,
        pair=points(~divergent),
        divergent=points(divergent),
        divergences=len(marked.row) if diverging else None,
        divergences_left_out=len(marked.row) - int(divergent.sum()),
        thinned=draws.thinned,
    )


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
    if np.ptp(draws) <= _WHOLE_VALUES and (draws == np.round(draws)).all():
        counts = np.bincount((own - draws.min()).astype(int), minlength=int(np.ptp(draws)) + 1)
        return draws.min() + np.arange(len(counts)), counts / len(own)
    if own.min() == own.max():
        return np.empty(0), np.empty(0)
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
