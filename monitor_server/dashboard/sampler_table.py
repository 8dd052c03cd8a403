"""Computes the summary table of a series of draws, and says which draws it took."""

import math
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, WithJsonSchema

from monitor_core.analysis import Work, estimates, statistics
from monitor_core.analysis.current import CurrentSeries, chain_ranges
from monitor_core.analysis.draws import ELEMENTS, Draws, longest_chains, rectangle
from monitor_core.analysis.rows import RowIndex
from monitor_core.health import thresholds
from monitor_core.protocol.records import Array
from monitor_server.dashboard import sampler_order
from monitor_server.dashboard.sampler_order import FIGURES
from monitor_server.diagnostics.cache import Cache

Figure = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "null"}]})]
"""JSON has null for NaN and the infinities."""

_OF_NO_CHAIN = dict.fromkeys(("mcse", "r_hat", "ess_bulk", "ess_tail", "ess_per_second"), math.nan)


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
    nested: bool = Field(description="Whether R-hat is the nested one, for many chains.")
    highest_r_hat: float
    enough_ess: int


class Excerpt(NamedTuple):
    """Which page of which elements."""

    order: str
    query: str
    offset: int
    holding: tuple[int, int] | None
    """A leaf and an element. The page that has it takes the place of ``offset``."""


def summarise(
    series: CurrentSeries, warmup: int | None, all_chains: bool, excerpt: Excerpt, cache: Cache
) -> Work[Table]:
    draws = yield from Draws.of(series, warmup, all_chains=all_chains)
    positions, offset = (
        (yield from sampler_order.matching(draws, excerpt.query)),
        excerpt.offset,
    )
    found = []
    if draws.length:
        version = repr((series.version, warmup, all_chains, excerpt.query, series.labels.digest))
        positions = yield from sampler_order.sort(
            draws, positions, excerpt.order, cache, series.folder, version
        )
        held = draws.elements.position(*excerpt.holding) if excerpt.holding else None
        if len(places := np.flatnonzero(positions == held)):
            offset = int(places[0]) // ELEMENTS * ELEMENTS
        found = yield from _estimates(draws, positions[offset : offset + ELEMENTS])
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
        nested=bool(estimates.superchains(len(draws.chains))),
        highest_r_hat=thresholds.highest_r_hat(len(draws.chains), len(draws.elements)),
        enough_ess=estimates.enough_ess(len(draws.chains)),
    )


def _estimates(draws: Draws, positions: Array) -> Work[list[Estimate]]:
    if not len(positions):
        return []
    columns = yield from draws.estimate(
        positions, lambda each: np.array([figure(each) for figure in FIGURES.values()])
    )
    seconds, found = draws.seconds(), []
    for position, row in zip(positions.tolist(), columns.T.tolist(), strict=True):
        figures = dict(zip(FIGURES, row, strict=True))
        figures["ess_per_second"] = figures["ess_bulk"] / seconds if seconds > 0 else math.nan
        leaf, element = draws.elements.locate(position)
        name = draws.name(position)
        found.append(Estimate(name=name, leaf=leaf, element=element, **figures))
    return found


def _ragged(index: RowIndex) -> Ragged | None:
    longest, every = longest_chains(index), np.unique(index.chain).tolist()
    if longest == every:
        return None
    return Ragged(longest=Selection.of(index, longest), all=Selection.of(index, every))
