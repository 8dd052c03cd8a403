"""Finds transitions that diverged after the warm-up."""

import numpy as np

from monitor_core.analysis import statistics
from monitor_core.analysis.statistics import Statistic
from monitor_core.health.findings import Report
from monitor_core.health.sampler import Sampler, with_statistic

KIND = "divergences"
RANK = 40
LANE = "slow"


@with_statistic(statistics.DIVERGING)
def check(sampler: Sampler, diverging: Statistic) -> Report:
    if not (count := int(np.count_nonzero(diverging.values))):
        return Report(judged=["divergences"])
    marked = diverging.index.only(diverging.values != 0)
    first = int(np.argmin(marked.step))
    chain, step = int(marked.chain[first]), int(marked.step[first])
    among = f"{len(diverging.values):,}{' evenly spaced' if diverging.thinned else ''} transitions"
    finding = sampler.finding(
        kind=KIND,
        title=f"{count:,} divergence{'s' if count > 1 else ''}",
        text=f"{count:,} of {among} of {sampler.draws.name} diverged, the first at step {step:,} "
        f"of chain {chain}.",
        advice="See where they gather in the pair plot. Reparametrise, or raise the target "
        "acceptance rate.",
        evidence={"chain": chain, "step": step},
    )
    return Report(findings=[finding])
