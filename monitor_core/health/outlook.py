"""Says where a running fit's R-hat and ESS will stand at its end, if it goes on as it has.

ESS grows in step with the draws, and the square of R-hat nears 1 as fast. That holds only once the
chains have crossed their range a few times. Before that, nothing can be said.
"""

import math

from monitor_core.analysis import estimates
from monitor_core.health.findings import Outlook
from monitor_core.health.mixing import Extreme, Mixing
from monitor_core.health.sampler import EARLY_DRAWS, Sampler

_FAR_R_HAT = 1.1
_MIXES_ESS_OF_A_CHAIN = 50
_TELLING_ESS_OF_A_CHAIN = 15
_SETTLED_DRAWS = 1000
_GROWTH_WITHOUT_A_BAR = 10
_LATE_GROWTH = 2
_FAR_ESS = 0.25
"""As a share of enough."""


def r_hat_is_lost(found: Mixing, worst: Extreme, growth: float | None) -> bool:
    """Whether the draws that are still to come cannot mend it."""
    if found.draws < EARLY_DRAWS or worst.value <= _FAR_R_HAT:
        return False
    if worst.ess_within >= _MIXES_ESS_OF_A_CHAIN * found.chains:
        return True  # each chain mixes, and they still disagree
    if growth is None and found.draws < _SETTLED_DRAWS:
        return False
    return math.sqrt(1 + (worst.value**2 - 1) / (growth or _GROWTH_WITHOUT_A_BAR)) > _FAR_R_HAT


def is_late(found: Mixing, growth: float | None) -> bool:
    return growth is not None and growth <= _LATE_GROWTH and found.draws >= EARLY_DRAWS


def ess_is_lost(found: Mixing, growth: float | None) -> bool:
    far = _FAR_ESS * estimates.enough_ess(found.chains)
    return is_late(found, growth) and found.likely_ess * (growth or 1) < far


def show_r_hat(value: float) -> str:
    return f"{value:.3f}" if value < 100 else "over 100"


def of(sampler: Sampler, found: Mixing) -> Outlook:
    series, share = sampler.draws.name, sampler.share_done(found)
    enough, ess = estimates.enough_ess(sampler.chains), found.worst["ess"].value
    figures = f"ESS {math.floor(ess):,} (aim: {enough})"
    if r_hat := found.worst.get("r_hat"):
        name = "nested R-hat" if found.nested else "R-hat"
        figures = f"{name} {show_r_hat(r_hat.value)} (aim: {found.highest_r_hat}) and {figures}"
    done = f", after {math.floor(round(100 * share, 9))}% of its draws" if share else ""
    on_course, words = _course(found, sampler.growth(found), sampler.chains)
    return Outlook(
        series=series, on_course=on_course, text=f"{series} has {figures}{done}. {words}"
    )


def _course(found: Mixing, growth: float | None, chains: int) -> tuple[bool | None, str]:
    if found.passes and found.chains == chains:
        return True, "That is enough already."
    if (r_hat := found.failing.get("r_hat")) and r_hat_is_lost(found, r_hat, growth):
        return False, "It is not on course."
    if growth is None:
        return None, "With a total in mc.progress(), this would say whether it is on course."
    end = float(f"{found.likely_ess * growth:.2g}")
    telling = found.likely_ess >= _TELLING_ESS_OF_A_CHAIN * found.chains and not found.nested
    if end >= estimates.enough_ess(chains):
        if telling:
            return True, f"It is on course, for an ESS of about {end:,.0f} at its end."
    elif telling or is_late(found, growth):
        return False, f"It is not on course: expect an ESS of about {end:,.0f} at its end."
    return None, "It is too early to say whether it is on course."
