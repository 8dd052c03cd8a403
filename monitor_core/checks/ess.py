"""Finds elements with too few effective draws."""

import math

from monitor_core.analysis import estimates
from monitor_core.health import convergence
from monitor_core.health.findings import Report
from monitor_core.health.mixing import Mixing
from monitor_core.health.sampler import Sampler, and_others, with_mixing

KIND = "ess"
RANK = 60
LANE = "slow"


@with_mixing
def check(sampler: Sampler, found: Mixing) -> Report:
    failing, growth = sampler.unmuted(KIND, found.by_leaf.get("ess", [])), sampler.growth(found)
    if not failing or not (growth == 1 or convergence.ess_is_lost(found, growth)):
        return Report()
    worst, ess = failing[0], math.floor(failing[0].value)
    # Until the end, most of the others only need more draws.
    others = and_others(failing, found.in_full < found.elements) * (growth == 1)
    advice = f"Its estimates are noisy. Draw more, or reparametrise.{sampler.about_warmup}"
    finding = sampler.finding(
        worst,
        kind=KIND,
        title=f"ESS {ess}",
        text=f"The bulk or tail ESS of {sampler.name_of(worst)} is {ess}, below "
        f"{estimates.enough_ess(found.chains)}.{others}",
        advice=convergence.OF_MODES if found.has_modes(worst.leaf) else advice,
    )
    return Report(findings=[finding])
