"""Finds a layer whose units are off, or saturated, for every example, batch after batch.

Some dead units are usual, and sparse ones look dead in a small batch, so three in four must be.
Half are enough where the run fails and the layer's outputs are far too large.
"""

import numpy as np

from monitor_core.health.findings import Finding
from monitor_core.health.layers import Fate, Probed, for_each_chain

KIND, RANK, LANE = "dead_units", 15, "slow"
_ALL, _MOST, _HALF = 0.995, 0.75, 0.5
_OVERDRIVEN = 10
"""An output at which tanh and sigmoid are flat."""
_SPARSEST = 0.05
"""The share of examples for which a sparse but healthy unit is on."""


@for_each_chain
def check(probed: Probed, fate: Fate) -> Finding | None:
    dead, has_failed = probed.recent("dead"), fate.has_failed
    # So many of the sparsest healthy units are off for a whole batch by chance.
    by_chance = (1 - _SPARSEST) ** probed.flags("examples")
    is_overdriven = has_failed & (probed.recent("output_rms")[-1] > _OVERDRIVEN)
    alive = 1 - np.where(is_overdriven, _HALF, _MOST)
    by_chance *= ~is_overdriven | (probed.flags("examples") < 16)
    least, shares = np.minimum(1 - alive * (1 - by_chance), _ALL), np.median(dead, axis=0)
    found = (shares >= least) & (dead[-1] >= 0.9 * least)
    if not has_failed:  # a last layer saturates when it fits well
        found &= ~probed.flags("last") & (len(probed.index.row) > 1)
    if not found.any():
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
    if (aim := fate.aim) and (leap := aim.by.trend.leap) and step > probed.index.step[0]:
        name, (peak,) = aim.by.metric.name, aim.by.figures(leap[1])
        text += f" {name} leapt to {peak} at step {leap[0]:,}."
        advice = "Lower the learning rate."
    elif step == probed.index.step[0]:
        advice = "It began so. Start with smaller weights and a bias of 0, and scale the inputs."
    severity = "problem" if has_failed or shares[at] >= _ALL else "warning"
    return probed.finding(
        "dead", at, step, text, kind=KIND, severity=severity, title="dead units", advice=advice
    )
