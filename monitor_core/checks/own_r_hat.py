"""Finds a Monte Carlo estimate whose own R-hat stays high, as NetKet reports it at each step.

Its findings are of the kind ``r_hat``. The threshold is the one that NetKet's manual gives.
"""

from functools import partial

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report

RANK = 51
LANE = "slow"
_R_HAT = statistics.ROUGH_FIGURES[-1]
_HIGHEST = 1.1
_FEWEST_ROWS = 100
"""While it runs. Chains may lag behind a state that changes fast, as it does at first."""
_SHORTEST_STRETCH = 10


def check(run: RunView, memo: Memo) -> Reports:
    report = Report()
    for series in run.series():
        if statistics.place(series, (statistics.ERROR,)) is not None:
            key, work = f"own R-hat of {series.folder}", partial(_judge, series, run.live)
            report += yield from memo.recall(key, Report, (series.version, run.live), work)
            yield report


def _judge(series: CurrentSeries, live: bool) -> Work[Report]:
    read = yield from statistics.of(series, (_R_HAT,), None)
    if not read or len(read.values) < (_FEWEST_ROWS if live else 1):
        return Report()
    latest = np.argsort(read.index.step)[-max(len(read.values) // 4, _SHORTEST_STRETCH) :]
    if not len(late := read.values[latest][np.isfinite(read.values[latest])]):
        return Report()
    if np.quantile(late, 0.25 if live else 0.5) <= _HIGHEST:
        return Report(judged=[f"the R-hat of {series.name}"])
    finding = Finding(
        kind="r_hat",
        title=f"R-hat {np.median(late):.2f}",
        text=f"The R-hat of {series.name} is about {np.median(late):.2f} in its last "
        f"{len(late):,} rows, above {_HIGHEST}.",
        advice="Its chains disagree or are too short to tell, so the error bar cannot be trusted. "
        "Use fewer and longer chains, raise sweep_size or n_discard_per_chain, or change the rule.",
        series=series.name,
        leaf=_R_HAT,
        evidence=Evidence(folder=read.folder, leaf=read.leaf, step=int(read.index.step[latest[0]])),
    )
    return Report(findings=[finding])
