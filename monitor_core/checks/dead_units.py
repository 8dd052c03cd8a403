"""Finds a layer whose units are off, or saturated, for every example, batch after batch.

Some dead units are usual, and sparse ones look dead in a small batch. So where the run learns,
nearly all must be. Where it does not, most are enough to be the cause.
"""

import numpy as np

from monitor_core.health.aims import Judgement
from monitor_core.health.findings import Finding
from monitor_core.health.layers import Probed, for_each_chain

KIND, RANK, LANE = "dead_units", 15, "slow"
_ALL, _NEARLY_ALL, _MOST = 0.995, 0.85, 0.6
_SPARSEST = 0.03
"""The share of examples for which a sparse but healthy unit is on."""


@for_each_chain
def check(probed: Probed, aim: Judgement | None) -> Finding | None:
    dead = probed.recent("dead")
    has_failed = bool(aim and (aim.has_failed or aim.has_relapsed))
    learns = bool(aim and aim.outcome == "improved")
    # So many of the sparsest healthy units are off for a whole batch by chance.
    by_chance = (1 - _SPARSEST) ** probed.flags("examples")
    least = np.minimum(1 - (1 - (_MOST if has_failed else _NEARLY_ALL)) * (1 - by_chance), _ALL)
    if has_failed:
        least = np.where(probed.flags("examples") >= 16, _MOST, least)
    shares = np.median(dead, axis=0)
    # A last layer saturates when it fits well.
    found = (
        (shares >= least) & (dead[-1] >= 0.9 * least) & ~(probed.flags("last") & (not has_failed))
    )
    if (len(probed.index.row) < 2 and not has_failed) or not found.any():
        return None
    at = int(np.argmax(found & (shares >= min(shares[found].max(), _ALL))))
    step = probed.since("dead", at, lambda share: share >= 0.9 * least[at])
    text = f"{probed.name(at)} has been dead since step {step:,}: "
    if shares[at] < _ALL:
        text = f"{probed.name(at)} has been mostly dead since step {step:,}: {shares[at]:.0%} of "
    text += "its units are off, or saturated, for every example."
    if others := int(found.sum()) - 1:
        text += f" So are most of those in {others:,} more layer{'s' * (others > 1)}."
    advice = "Lower the learning rate, or use an activation with no flat part, such as leaky_relu."
    if aim and (leap := aim.by.trend.leap) and step > probed.index.step[0]:
        name, (peak,) = aim.by.metric.name, aim.by.figures(leap[1])
        text += f" {name} leapt to {peak} at step {leap[0]:,}."
        advice = "Lower the learning rate."
    elif step == probed.index.step[0]:
        advice = "It began so. Start with smaller weights and a bias of 0, and scale the inputs."
    severity = "problem" if has_failed or (shares[at] >= _ALL and not learns) else "warning"
    return probed.finding(
        "dead", at, step, text, kind=KIND, severity=severity, title="dead units", advice=advice
    )
