"""Finds a Monte Carlo estimate whose own R-hat stays high, as NetKet reports it at each step.

Its findings are of the kind ``r_hat``. The threshold is the one that NetKet's manual gives.
"""

import numpy as np

from monitor_core.analysis import statistics
from monitor_core.health.findings import Report
from monitor_core.health.window import Window, for_each_scalar

RANK = 51
_R_HAT = statistics.ROUGH_FIGURES[-1]
_HIGHEST = 1.1
_FEWEST_ROWS = 100
"""While it runs. Chains may lag behind a state that changes fast, as it does at first."""
_SHORTEST_STRETCH = 10


@for_each_scalar
def check(window: Window) -> Report | None:
    series, values = window.series, window.recent.values
    if series.layout.leaves[window.leaf].path != _R_HAT:
        return None
    if statistics.place(series, (statistics.ERROR,)) is None:
        return None
    late = values[-max(len(values) // 4, _SHORTEST_STRETCH) :]
    if not len(late := late[np.isfinite(late)]) or (window.live and len(values) < _FEWEST_ROWS):
        return None
    if np.quantile(late, 0.25 if window.live else 0.5) <= _HIGHEST:
        return Report(judged=[f"the R-hat of {series.name}"])
    finding = window.finding(
        int(window.recent.steps[-1]),
        kind="r_hat",
        title=f"R-hat {np.median(late):.2f}",
        text=f"The R-hat of {series.name} is about {np.median(late):.2f} in its last "
        f"{len(late):,} steps, above {_HIGHEST}.",
        advice="Its chains disagree or are too short to tell, so the error bar cannot be trusted. "
        "Use fewer and longer chains, raise sweep_size or n_discard_per_chain, or change the rule.",
    )
    return Report(findings=[finding])
