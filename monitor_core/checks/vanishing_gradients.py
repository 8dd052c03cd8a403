"""Finds early layers that get next to no gradient, and so do not move.

A gradient of exactly 0 is no such case: that layer is frozen, or behind a dead one. Nor is a small
gradient a fault by itself, since Adam scales it up.
"""

import numpy as np

from monitor_core.health.findings import Finding
from monitor_core.health.layers import Fate, Probed, for_each_chain

KIND, RANK, LANE = "vanishing_gradients", 16, "slow"
_FADED, _GONE = 3e-3, 1e-5
"""Of the gradient of a later layer."""
_STILL = 1e-6
"""An update ratio that would take a million steps to change a layer."""
_DEEP = 2


@for_each_chain
def check(probed: Probed, fate: Fate) -> Finding | None:
    statistics = ("grad_rms", "update_ratio", "output_rms")
    grads, updates, outputs = (np.median(probed.recent(each), axis=0) for each in statistics)
    depths = probed.flags("depth")
    # The queries and keys of attention begin with little gradient, and most embeddings get none.
    known = np.flatnonzero((grads > 0) & np.isin(probed.flags("kind"), ["dense", "convolution"]))
    if not len(known) or np.ptp(depths[known]) < _DEEP:
        return None
    earliest = known[depths[known] == depths[known].min()]
    first = int(earliest[np.argmax(grads[earliest])])
    later = int(known[np.argmax(grads[known])])
    last = int(known[np.argmax(depths[known])])
    name, faded = probed.name(first), grads[first] / grads[later]
    is_frozen = not (updates[first] or probed.recent("update_lost")[:, first].any())
    is_still = not is_frozen and updates[first] < min(_STILL, _FADED * updates[later])
    if faded < (_FADED if is_still or fate.has_failed else _GONE * fate.has_stalled):
        text = f"{name} gets a gradient of {grads[first]:.1g}, where {probed.layers[later].name} "
        text += f"gets {grads[later]:.1g}."
        advice = "Use ReLU or GELU with He's initialisation, or add residual connections and norms."
        step = probed.since("grad_rms", first, lambda own: own < _FADED * grads[later])
    elif fate.has_stalled and outputs[last] < _FADED * outputs[first] and grads[first] < 1e-5:
        text = f"{name} gets a gradient of {grads[first]:.1g}, since outputs shrink from "
        text += f"{outputs[first]:.1g} there to {outputs[last]:.1g} at {probed.layers[last].name}."
        advice = "Start with larger weights, such as He's, or add residual connections and norms."
        step = probed.since("grad_rms", first, lambda own: own < 1e-5)
    else:
        return None
    text += f" It has been so since step {step:,}."
    return probed.finding(
        "grad_rms", first, step, text, kind=KIND, title="vanishing gradients", advice=advice
    )
