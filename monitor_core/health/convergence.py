"""Whether a running fit is on course to converge, and whether it has met the user's ``Converged``.

ESS grows in step with the draws, and the square of R-hat nears 1 as fast. That holds only once the
chains have crossed their range a few times. Before that, nothing can be predicted.

Unlike a finding, the test of ``Converged`` makes no allowance for chance, and judges every element
in full.
"""

import math
from typing import NamedTuple

from monitor_core.analysis import Work, estimates
from monitor_core.health import mixing
from monitor_core.health.examination import Memo, RunView
from monitor_core.health.findings import Outlook
from monitor_core.health.mixing import Extreme, Mixing
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, samplers

OF_MODES = "The chains are in different modes, so more draws cannot help."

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


def outlook(sampler: Sampler, found: Mixing) -> Outlook:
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


_DOUBTS = {"drifting", "remembering"}


class Reached(NamedTuple):
    chains: int
    draws: int
    """In each chain."""
    ess: float
    """The lowest, of the bulk or a tail."""
    r_hat: float
    """The highest."""


def reached(view: RunView, memo: Memo, ess: float, r_hat: float) -> Work[Reached | None]:
    """None unless every element that varies meets it, in every series of draws and all chains."""
    found = []
    for sampler in (yield from samplers(view, memo)):
        if len(fits := sampler.fits()) < len(sampler.groups):
            return None
        own = []
        for fit in fits:
            if not (each := (yield from _of_sampler(fit, ess, r_hat))):
                return None
            own.append(each)
        chains, draws = sum(f.chains for f in own), min(f.draws for f in own)
        found += [each._replace(chains=chains, draws=draws) for each in own]
    if not found:
        return None
    return found[0]._replace(ess=min(f.ess for f in found), r_hat=max(f.r_hat for f in found))


def _of_sampler(sampler: Sampler, ess: float, r_hat: float) -> Work[Reached | None]:
    known = yield from sampler.mixing()
    if known.chains < sampler.chains:
        return None
    if _meets(known, ess, r_hat) and known.in_full < known.elements:
        known = yield from mixing.judge((yield from sampler.table()), sampler.parameters, True)
    return _meets(known, ess, r_hat)


def _meets(known: mixing.Mixing, ess: float, r_hat: float) -> Reached | None:
    doubtful = known.chains_left_out or known.spoilt or _DOUBTS & known.failing.keys()
    if doubtful or "ess" not in known.worst:
        return None
    lowest = known.worst["ess"].value
    highest = known.worst["r_hat"].value if "r_hat" in known.worst else known.r_hat_of_halves
    met = lowest >= ess and highest <= r_hat
    return Reached(known.chains, known.draws, lowest, highest) if met else None
