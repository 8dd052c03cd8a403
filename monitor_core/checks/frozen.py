"""Finds a sampled parameter that never moves, while others do.

A discrete one may simply be certain. Nothing tells that from a fault, so it is only a warning.
"""

from monitor_core.health.findings import Report
from monitor_core.health.mixing import Mixing
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, and_others, with_mixing

KIND = "frozen"
RANK = 24
LANE = "slow"
_ENOUGH_DRAWS = 400
"""In all chains. A block of a Gibbs sampler that seldom accepts has moved by then."""


@with_mixing
def check(sampler: Sampler, found: Mixing) -> Report:
    is_early = found.draws < EARLY_DRAWS or found.draws * found.chains < _ENOUGH_DRAWS
    frozen = sampler.unmuted(KIND, found.frozen + found.certain)
    if not frozen or (is_early and sampler.growth(found) != 1):
        return Report()
    worst, chain = frozen[0], sampler.draws.chain_name(found.first_chain)
    is_discrete, path = worst in found.certain, sampler.parameters.paths[worst.leaf]
    finding = sampler.finding(
        worst,
        kind=KIND,
        severity="warning" if is_discrete else "problem",
        title="frozen",
        text=f"{sampler.name_of(worst)} never moves: in {chain} it is {worst.value:.6g} in all "
        f"{found.draws:,} draws.{and_others(frozen)}",
        advice="Check that the sampler updates it, and that its step or mass is not 0. If it is "
        f"{'certain' if is_discrete else 'meant to be constant'}, call "
        f"mc.describe({sampler.draws.name!r}, ignore={[path]!r}).",
    )
    return Report(findings=[finding])
