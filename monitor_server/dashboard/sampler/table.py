"""Computes the summary table of a series of draws, and says which draws it took."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, WithJsonSchema

from monitor_client.analysis import Work, estimates, statistics
from monitor_client.analysis.current import CurrentSeries, chain_ranges
from monitor_client.analysis.draws import (
    ELEMENTS,
    Draws,
    count_elements,
    element_name,
    longest_chains,
    rectangle,
    stretches,
)
from monitor_client.analysis.rows import RowIndex

_QUANTILES = (0.05, 0.5, 0.95)

Figure = Annotated[float, WithJsonSchema({"type": ["number", "null"]})]
"""JSON has null for NaN and the infinities."""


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
    page: int = Field(default=ELEMENTS, description="The elements on a full page.")
    chains: int
    draws: int = Field(description="In each chain.")
    thinned: bool = Field(description="Whether only evenly spaced steps were used.")
    left_out: int = Field(description="Draws by which the chains were ragged.")
    ragged: Ragged | None
    marked: bool = Field(description="Whether the warm-up is a series of its own.")
    divergences: int | None
    highest_r_hat: float
    enough_ess: int


def summarise(
    series: CurrentSeries, warmup: int | None, all_chains: bool, offset: int
) -> Work[Table]:
    wanted, found = stretches(series.layout, offset), []
    draws = yield from Draws.of(series, warmup, wanted, all_chains)
    seconds = draws.seconds() if draws.length else 0
    for stretch in wanted if draws.length else ():
        for element, sample in enumerate((yield from draws.read(stretch)), stretch.start):
            convergence = estimates.convergence(sample)
            q5, q50, q95 = np.quantile(sample, _QUANTILES).tolist()
            estimate = Estimate(
                name=element_name(series.layout, stretch.leaf, element),
                leaf=stretch.leaf,
                element=element,
                mean=sample.mean(),
                sd=sample.std(ddof=1) if sample.size > 1 else math.nan,
                q5=q5,
                q50=q50,
                q95=q95,
                mcse=estimates.mcse(sample),
                ess_per_second=convergence.ess_bulk / seconds if seconds > 0 else math.nan,
                **convergence._asdict(),
            )
            found.append(estimate)
            yield
    diverging = yield from statistics.read(series, statistics.DIVERGING, warmup)
    return Table(
        estimates=found,
        elements=count_elements(series.layout),
        chains=len(draws.chains),
        draws=draws.length,
        thinned=draws.thinned,
        left_out=len(draws.offered.row) - draws.table.row.size,
        ragged=_ragged(draws.offered),
        marked=series.warmup_apart,
        divergences=int(np.count_nonzero(diverging.values)) if diverging else None,
        highest_r_hat=estimates.HIGHEST_R_HAT,
        enough_ess=estimates.enough_ess(len(draws.chains)),
    )


def _ragged(index: RowIndex) -> Ragged | None:
    longest, every = longest_chains(index), np.unique(index.chain).tolist()
    if longest == every:
        return None
    return Ragged(longest=Selection.of(index, longest), all=Selection.of(index, every))
