"""Smooths a line with a debiased exponential average of its finite values.

It is taken over the rows themselves, before any binning, so that a zoom cannot change it.
"""

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis.rows import RowIndex
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts.spans import groups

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
    """Must be shown each row once, in order. Each attempt starts anew."""

    lines: dict[int, tuple[int, Average]] = Field(default_factory=dict)
    """For each chain, the attempt of its latest rows and that attempt's average."""

    def follow(self, index: RowIndex, values: Array, weight: float) -> Array:
        found = values.copy()
        for places in sorted(groups(index.chain, index.attempt), key=lambda each: each[-1]):
            chain, attempt = int(index.chain[places[0]]), int(index.attempt[places[0]])
            if attempt != self.lines.get(chain, (None,))[0]:
                self.lines[chain] = attempt, Average()
            found[places] = self.lines[chain][1].follow(values[places], weight)
        return found
