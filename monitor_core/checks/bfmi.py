"""Finds a chain whose energy drifts slowly, by its E-BFMI. The threshold is ArviZ's."""

import numpy as np

from monitor_core.analysis import estimates, statistics
from monitor_core.analysis.statistics import Statistic
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, with_statistic

KIND = "bfmi"
RANK = 70
LANE = "slow"
_LOWEST = 0.3


@with_statistic(statistics.ENERGY)
def check(sampler: Sampler, energy: Statistic) -> Report:
    # E-BFMI compares consecutive energies, so it means nothing once they are thinned.
    if energy.thinned:
        return Report()
    chains, starts = np.unique(energy.index.chain, return_index=True)
    each = zip(np.split(energy.values, starts[1:]), chains.tolist(), strict=False)
    found = [(estimates.bfmi(own), chain) for own, chain in each if len(own) >= EARLY_DRAWS]
    if not (low := [pair for pair in found if pair[0] < _LOWEST]):
        return Report(judged=["E-BFMI"] if found else [])
    value, chain = min(low)
    value = min(value, _LOWEST - 0.01)  # or it could be rounded up to the threshold
    finding = Finding(
        kind=KIND,
        title=f"E-BFMI {value:.2f}",
        text=f"E-BFMI of chain {chain} of {sampler.draws.name} is {value:.2f}, below {_LOWEST}.",
        advice="The energy drifts slowly, so the tails are poorly explored. Reparametrise.",
        series=sampler.draws.name,
        evidence=Evidence(folder=energy.folder, leaf=energy.leaf, chain=chain),
    )
    return Report(findings=[finding])
