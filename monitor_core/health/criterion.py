"""Tests the criterion on which a user has asked a fit to stop.

Unlike a finding, it makes no allowance for chance, and takes no element on the screen's word.
"""

from typing import NamedTuple

from monitor_core.analysis import Work
from monitor_core.health import mixing
from monitor_core.health.memo import Memo
from monitor_core.health.sampler import Sampler, samplers
from monitor_core.health.view import RunView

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
        if not (each := (yield from _of_sampler(sampler, ess, r_hat))):
            return None
        found.append(each)
    if not found:
        return None
    return found[0]._replace(ess=min(f.ess for f in found), r_hat=max(f.r_hat for f in found))


def _of_sampler(sampler: Sampler, ess: float, r_hat: float) -> Work[Reached | None]:
    known = yield from sampler.mixing()
    if known.chains < sampler.chains:
        return None
    if _meets(known, ess, r_hat) and known.in_full < known.elements:
        known = yield from mixing.judge(sampler.draws, sampler.warmup, whole=True)
    return _meets(known, ess, r_hat)


def _meets(known: mixing.Mixing, ess: float, r_hat: float) -> Reached | None:
    doubtful = known.chains_left_out or known.spoilt or _DOUBTS & known.failing.keys()
    if doubtful or "ess" not in known.worst:
        return None
    lowest = known.worst["ess"].value
    highest = known.worst["r_hat"].value if "r_hat" in known.worst else known.r_hat_of_halves
    met = lowest >= ess and highest <= r_hat
    return Reached(known.chains, known.draws, lowest, highest) if met else None
