"""Findings from how a run has begun and from its latest rows: a loss that soars, or a stall."""

import numpy as np

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.layout import CHAIN, FIRST_LEAF, STEP, WALL_TIME
from monitor_server.dashboard.health.findings import Evidence, Finding

_ENDS = 64
"""How many rows to read at either end of a series."""
_FEWEST_ROWS = 4
_SOARING = 1000
_STALL_SECONDS = 60.0
_STALL_GAPS = 10


def blow_up(folder: str, rows: Rows) -> Finding | None:
    """A scalar called loss that has come to stand far above where it began."""
    series = rows.stored.series
    for at, leaf in enumerate(series.leaves):
        name = leaf.path or series.name
        is_loss = name.rpartition("/")[2].lower() == "loss" and leaf.dtype.startswith("float")
        if not (is_loss and leaf.size == 1 and rows.count >= _FEWEST_ROWS):
            continue
        some = min(_ENDS, max(rows.count // _ENDS, 2))
        begun = float(np.abs(rows.between(FIRST_LEAF + at, 0, some)).max())
        now = float(np.median(rows.between(FIRST_LEAF + at, rows.count - some, rows.count)))
        if 0 < _SOARING * begun < now < np.inf:
            step, chain = (
                int(rows.between(c, rows.count - 1, rows.count)[0]) for c in (STEP, CHAIN)
            )
            return Finding(
                kind="blow_up",
                title="blowing up",
                text=f"{name} has risen from {begun:.3g} to {now:.3g} by step {step:,}.",
                advice="Lower the learning rate, or clip the gradients.",
                evidence=Evidence(folder=folder, leaf=at, chain=chain),
            )
    return None


def stall(quiet: float, slowest_iteration: float, rows: dict[str, Rows]) -> Finding | None:
    """``quiet`` is how many seconds a running run has had no news."""
    if quiet < max(_STALL_SECONDS, _STALL_GAPS * slowest_iteration):
        return None
    latest = {
        folder: np.sort(each.between(WALL_TIME, max(each.count - _ENDS, 0), each.count))
        for folder, each in rows.items()
        if each.count
    }
    gaps = [np.diff(times).max() for times in latest.values() if len(times) > 1]
    if quiet < _STALL_GAPS * min(gaps, default=0):
        return None
    folder = max(latest, key=lambda folder: latest[folder][-1], default=None)
    return Finding(
        kind="stalled",
        title="stalled",
        text=f"Its process is alive, but has sent no rows or progress for {quiet / 60:,.0f} min.",
        advice="It may be compiling, waiting for data or another host, or done but not closed.",
        evidence=Evidence(folder=folder) if folder else None,
    )
