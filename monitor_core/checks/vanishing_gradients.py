"""Finds early layers that get next to no gradient, and so do not move.

A gradient of exactly 0 is no such case: that layer is frozen, or behind a dead one. Nor is a small
gradient a fault by itself, since Adam scales it up.
"""

import numpy as np

from monitor_core.health.aims import Judgement
from monitor_core.health.findings import Finding
from monitor_core.health.layers import Probed, for_each_chain

KIND, RANK, LANE = "vanishing_gradients", 16, "slow"
_FADED, _FADED_IF_FAILING = 1e-5, 3e-3
"""Of the gradient of a later layer."""
_STILL = 1e-7
"""An update ratio at which float32 hardly changes."""
_DEEP = 2


@for_each_chain
def check(probed: Probed, aim: Judgement | None) -> Finding | None:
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
    has_failed, name = bool(aim and aim.has_failed), probed.name(first)
    faded = grads[first] / grads[later]
    if faded < _FADED_IF_FAILING if has_failed else faded < _FADED and updates[first] < _STILL:
        text = f"{name} gets a gradient of {grads[first]:.1g}, where {probed.layers[later].name} "
        text += f"gets {grads[later]:.1g}."
        advice = "Use ReLU or GELU with He's initialisation, or add residual connections and norms."
        step = probed.since("grad_rms", first, lambda own: own < _FADED_IF_FAILING * grads[later])
    elif has_failed and outputs[last] < _FADED_IF_FAILING * outputs[first] and grads[first] < 1e-5:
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
