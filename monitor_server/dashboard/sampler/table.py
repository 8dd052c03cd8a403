"""The summary table of a series of draws."""

import math

import numpy as np
from pydantic import BaseModel, Field

from monitor_server.dashboard.sampler import estimates, statistics
from monitor_server.dashboard.sampler.draws import (
    ELEMENTS,
    Draws,
    Source,
    element_name,
    is_real,
    stretches,
)

_QUANTILES = (0.05, 0.5, 0.95)


class Estimate(BaseModel):
    """Of one element. What cannot be estimated is null."""

    name: str
    leaf: int
    element: int = Field(description="Its index in the flattened leaf.")
    mean: float
    sd: float
    q5: float
    q50: float
    q95: float
    mcse: float = Field(description="Of the mean.")
    r_hat: float
    ess_bulk: float
    ess_tail: float
    ess_per_second: float = Field(description="Of the bulk.")


class Table(BaseModel):
    estimates: list[Estimate]
    elements: int = Field(description=f"In the series. A page has {ELEMENTS}.")
    chains: int
    draws: int = Field(description="In each chain.")
    thinned: bool = Field(description="Whether only evenly spaced steps were used.")
    left_out: int = Field(description="Draws by which the chains were ragged.")
    marked: bool = Field(description="Whether the warm-up is a series of its own.")
    divergences: int | None


def summarise(source: Source, warmup: int | None, offset: int) -> Table:
    series = source.rows.stored.series
    wanted = stretches(series, offset)
    draws, found = Draws.of(source.rows, warmup, wanted), []
    if draws.length:
        seconds = draws.seconds()
        for stretch in wanted:
            for element, sample in enumerate(draws.read(stretch), stretch.start):
                convergence = estimates.convergence(sample)
                q5, q50, q95 = np.quantile(sample, _QUANTILES).tolist()
                estimate = Estimate(
                    name=element_name(series, stretch.leaf, element),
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
    diverging = statistics.divergences(source, warmup)
    elements = sum(leaf.size for leaf in series.leaves if is_real(leaf))
    return Table(
        estimates=found,
        elements=elements,
        chains=len(draws.chains),
        draws=draws.length,
        thinned=draws.thinned,
        left_out=draws.left_out,
        marked=source.marked,
        divergences=int(np.count_nonzero(diverging.values)) if diverging else None,
    )
