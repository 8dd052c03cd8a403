"""Finds a running run that has work left, and has been silent for far longer than usual."""

import numpy as np

from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import overall_bar

KIND = "stalled"
RANK = 80
_SECONDS = 60.0
_USUAL_GAPS = 10
_LATEST_ROWS = 64
_FIRST_SECONDS = 900.0  # while a loop has yet to show its pace
_COMPILING_SECONDS = 3_600.0


def check(run: RunView, memo: Memo) -> Reports:
    standings = (overall_bar(bars) for bars in run.bars.values() if bars)
    going = [bar for bar in standings if bar.done != bar.total]
    if not run.live or not (going if run.bars else run.current):
        return
    slowest, quiet = max((1 / bar.rate for bar in going if bar.rate), default=0), run.quiet_seconds
    if quiet < max(_SECONDS, _USUAL_GAPS * slowest):
        return
    if run.loop.compiling is not None and quiet < _COMPILING_SECONDS:
        return
    latest = {}
    for series in run.series():
        count = series.rows.count
        times = series.rows.between(WALL_TIME, max(count - _LATEST_ROWS, 0), count)
        latest[series.folder] = np.sort(times)
        yield None
    gaps = [np.diff(times).max() for times in latest.values() if len(times) > 1]
    if quiet < (_USUAL_GAPS * min(gaps, default=0) if gaps or slowest else _FIRST_SECONDS):
        return
    folder = max(latest, key=lambda folder: latest[folder][-1], default=None)
    finding = Finding(
        kind=KIND,
        title="stalled",
        text=f"Its process is alive, but has sent no rows or progress for {quiet / 60:,.0f} min.",
        advice=(
            f"JAX is still compiling {run.loop.compiling}. Put long Python loops in a scan."
            if run.loop.compiling
            else "It may be waiting for data or another host, or be done but not closed."
        ),
        evidence=Evidence(folder=folder) if folder else None,
        shown_in="charts_by_time",
    )
    yield Report(findings=[finding])
