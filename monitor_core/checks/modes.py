"""Finds chains that each mix well, but in different places, and compares their log densities."""

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.estimates import Estimator
from monitor_core.health.findings import Report
from monitor_core.health.mixing import Mode
from monitor_core.health.parameters import listed
from monitor_core.health.sampler import EARLY_DRAWS, Sampler, for_each_sampler

KIND = "modes"
RANK = 45
LANE = "slow"
_ERRORS, _ALIKE = 4, 0.1
_NAMED = 4


@for_each_sampler
def check(sampler: Sampler) -> Work[Report]:
    found = yield from sampler.mixing()
    apart = sampler.unmuted(KIND, [each for each in found.disagreeing if each.modes])
    if not apart or (found.draws < EARLY_DRAWS and sampler.growth(found) != 1):
        return Report()
    worst, *others = apart
    main, odd, *_ = worst.modes
    places = "; ".join(f"{_chains(sampler, m)} near {m.centre:g}" for m in worst.modes[:_NAMED])
    text = f"The chains mix well, but in different modes of {sampler.name_of(worst)}: {places}."
    if names := [each.name for each in others]:
        text += f" They are also apart in {listed(names[:_NAMED], len(names) - _NAMED)}."
    leaves = [sampler.parameters.paths[each.leaf] for each in apart[:_NAMED]]
    symmetric = (
        "order the components or fix the sign, or judge only what the labels do not change, with "
        f"mc.describe({sampler.draws.name!r}, ignore={leaves!r})"
    )
    several = (
        "start the chains near the best mode, tighten the priors, or use tempering, as SMC does"
    )
    if (gap := (yield from _gap(sampler, main, odd))) is None:
        advice = f"If labels or signs can switch, {symmetric}. Otherwise {several}."
    elif gap:
        lower = _chains(sampler, odd if gap > 0 else main)
        text += f" Their log densities differ: that of {lower} is lower by {abs(gap):,.1f}."
        advice = f"To mend it, {several}."
    else:
        text += " Their log densities agree, as in label switching."
        advice = f"To mend it, {symmetric}."
    advice = f"More draws cannot help. {advice}"
    finding = sampler.finding(
        worst, kind=KIND, title="modes", text=text, advice=advice, evidence={"chain": odd.chains[0]}
    )
    return Report(findings=[finding])


def _chains(sampler: Sampler, mode: Mode) -> str:
    if len(mode.chains) == 1:
        return sampler.draws.chain_name(mode.chains[0])
    lanes = sampler.draws.lanes
    names = [lanes.name(each) if lanes else str(each) for each in mode.chains[:_NAMED]]
    return f"{'lanes' if lanes else 'chains'} {listed(names, len(mode.chains) - _NAMED)}"


def _gap(sampler: Sampler, first: Mode, second: Mode) -> Work[float | None]:
    """How much higher the first's log density is: 0 if chance explains it, and None if unknown."""
    if not (
        read := (yield from statistics.read(sampler.draws, statistics.LOG_DENSITY, sampler.warmup))
    ):
        return None
    means, errors = [], []
    for mode in (first, second):
        own = read.values[np.isin(read.index.chain, mode.chains)].astype(float)
        means.append(own.mean() if len(own) else np.nan)
        errors.append(Estimator(own.reshape(1, 1, -1)).mcse()[0])
    if not np.isfinite([gap := means[0] - means[1], error := np.hypot(*errors)]).all():
        return None
    return float(gap) if abs(gap) > max(_ERRORS * error, _ALIKE) else 0.0
