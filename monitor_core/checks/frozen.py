"""Finds a sampled parameter that never moves, while others do.

A discrete one may simply be certain. Nothing tells that from a fault, so it is left to the user.
"""

from monitor_core.health.findings import Report
from monitor_core.health.mixing import Mixing
from monitor_core.health.parameters import listed
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, and_others, with_mixing

KIND = "frozen"
RANK = 24
LANE = "slow"
_ENOUGH_DRAWS = 400
"""In all chains. A block of a Gibbs sampler that seldom accepts has moved by then."""
_NAMED = 3


@with_mixing
def check(sampler: Sampler, found: Mixing) -> Report:
    report, name = Report(), sampler.draws.name
    is_early = found.draws < EARLY_DRAWS or found.draws * found.chains < _ENOUGH_DRAWS
    if is_early and sampler.growth(found) != 1:
        return report
    ignoring = lambda leaves: f"mc.describe({name!r}, ignore={leaves!r})"
    if certain := [sampler.parameters.paths[leaf] for leaf in found.certain]:
        report.unjudged.append(
            f"{listed(certain[:_NAMED], len(certain) - _NAMED)} in {name} never changed. If that "
            f"is certain, and not left out of the updates, call {ignoring(certain[:_NAMED])}."
        )
    if frozen := sampler.unmuted(KIND, found.frozen):
        worst, chain = frozen[0], sampler.draws.chain_name(found.first_chain)
        finding = sampler.finding(
            worst,
            kind=KIND,
            title="frozen",
            text=f"{sampler.name_of(worst)} never moves: in {chain} "
            f"it is {worst.value:.6g} in all {found.draws:,} draws.{and_others(frozen)}",
            advice="Check that the sampler updates it, and that its step or mass is not 0. If it "
            f"is meant to be constant, call {ignoring([sampler.parameters.paths[worst.leaf]])}.",
        )
        report.findings.append(finding)
    return report
