"""Finds updates that are too small for the dtype of their weights, and are rounded away.

Some always are, and near the end of a schedule all may be. So the more that the run has learnt, the
more must have been lost, and for most of the run.
"""

import numpy as np

from monitor_core.health.findings import Finding
from monitor_core.health.layers import Fate, Probed, for_each_chain

KIND, RANK, LANE = "lost_updates", 17, "slow"
_NEARLY_ALL, _MOST, _HALF = 0.95, 0.7, 0.5
_PRECISE = ("float32", "float64", "complex64", "complex128")


@for_each_chain
def check(probed: Probed, fate: Fate) -> Finding | None:
    # A call that only accumulates gradients intends no update, and so loses none.
    shares = probed.recent("update_lost")
    intended = (shares > 0) | (probed.recent("update_ratio") > 0)
    lost = shares.sum(axis=0) / np.maximum(intended.sum(axis=0), 1)
    learns, gained = not fate.has_failed, fate.aim.by.trend.share if fate.aim else 0
    least = _NEARLY_ALL if gained > _MOST else _MOST if learns else _HALF
    # In float32 the fault is a gradient or a learning rate of next to nothing, and not the dtype.
    found = (lost >= least) & ~np.isin(probed.flags("dtype"), _PRECISE)
    if not found.any() or (learns and found.sum() < intended.any(axis=0).sum() / 2):
        return None
    at = int(np.argmax(np.where(found, lost, 0)))
    step = probed.since("update_lost", at, lambda share: (share >= 0.8 * least) | (share == 0))
    first, last = probed.index.step[[0, -1]]
    # In a warm-up the updates begin small, and grow.
    is_easing = 0 < shares[-1, at] < shares[0, at] - 0.05
    if learns and (step > first + (last - first) / 4 or is_easing):
        return None
    dtype, others = probed.layers[at].dtype, int(found.sum()) - 1
    text = f"{lost[at]:.0%} of the update to {probed.name(at)} is rounded away in {dtype}, "
    text += f"since step {step:,}."
    text += f" So is most of it in {others:,} more layer{'s' * (others > 1)}." * bool(others)
    advice = f"Keep the weights in float32, and cast them to {dtype} only to compute."
    return probed.finding(
        "update_lost", at, step, text, kind=KIND, title="lost updates", advice=advice
    )
