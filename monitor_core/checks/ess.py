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
    worst, growth = found.failing.get("ess"), sampler.growth(found)
    if not worst or not (growth == 1 or convergence.ess_is_lost(found, growth)):
        return Report()
    ess = math.floor(worst.value)
    finding = sampler.finding(
        worst,
        kind=KIND,
        title=f"ESS {ess}",
        text=f"The bulk or tail ESS of {sampler.name_of(worst)} is {ess}, below "
        f"{estimates.enough_ess(found.chains)}{and_others(found, worst, growth)}.",
        advice=f"Its estimates are noisy. Draw more, or reparametrise.{sampler.about_warmup}",
    )
    return Report(findings=[finding])
