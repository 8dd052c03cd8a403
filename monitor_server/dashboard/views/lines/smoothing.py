"""Smooths a line with a debiased exponential average of its finite values.

It is taken over the rows themselves, before any binning, so that a zoom cannot change it.
"""

import numpy as np
from pydantic import BaseModel, Field

from monitor_client.analysis.rows import RowIndex
from monitor_client.protocol.records import Array
from monitor_server.dashboard.views.lines.laps import Laps, groups

_NEGLIGIBLE = 1e-300


class Average(BaseModel):
    """Of one line so far."""

    total: float = 0
    count: int = 0

    def follow(self, values: Array, weight: float) -> Array:
        """The average at each of these values, or NaN where the value is not finite."""
        finite, found = np.isfinite(values), np.full(len(values), np.nan)
        if not len(totals := (1 - weight) * values[finite]):
            return found
        totals[0] += weight * self.total
        reach = 1
        while reach < len(totals) and weight**reach > _NEGLIGIBLE:  # a prefix sum, by doubling
            totals[reach:] += weight**reach * totals[:-reach]
            reach *= 2
        counts = self.count + np.arange(1, len(totals) + 1)
        found[finite] = totals / (1 - weight**counts)
        self.total, self.count = float(totals[-1]), int(counts[-1])
        return found


class Smoother(BaseModel):
    """Must be shown each row once, in order. Each attempt and each lap starts anew."""

    laps: Laps = Field(default_factory=Laps)
    lines: dict[str, tuple[int, Average]] = Field(default_factory=dict)
    """For each chain and attempt, its latest lap and that lap's average."""

    def follow(self, index: RowIndex, values: Array, weight: float) -> Array:
        laps, found = self.laps.number(index.chain, index.attempt, index.step), values.copy()
        for chain, attempt, places in groups(index.chain, index.attempt):
            key = f"{chain} {attempt}"
            for own in np.split(places, np.flatnonzero(np.diff(laps[places])) + 1):
                if (lap := int(laps[own[0]])) != self.lines.get(key, (None,))[0]:
                    self.lines[key] = lap, Average()
                found[own] = self.lines[key][1].follow(values[own], weight)
        return found
