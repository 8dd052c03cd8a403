"""The search of every row of a series for values that are not finite."""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.layout import ATTEMPT, CHAIN, FIRST_LEAF, STEP
from monitor_client.protocol.limits import MIB
from monitor_client.protocol.records import Array, Leaf
from monitor_server.dashboard.chores import Job
from monitor_server.dashboard.health.findings import Evidence, Finding
from monitor_server.dashboard.sampler.draws import element_name
from monitor_server.dashboard.views import values
from monitor_server.dashboard.views.timeline import note_first_steps, replaced

_SCAN_ROWS = 1 << 18
_COST_OF_A_READ = MIB // 2
"""However small it is, in bytes that could be read in that time."""


class Sighting(NamedTuple):
    step: int
    row: int
    leaf: int
    element: int
    chain: int
    value: str


class Scan(BaseModel):
    """How far it has come in one series, and the earliest sighting in each attempt."""

    cursor: int = 0
    first_steps: dict[int, int] = Field(default_factory=dict)
    sightings: dict[int, Sighting] = Field(default_factory=dict)

    def advance(self, rows: Rows) -> Job:
        leaves = rows.stored.series.leaves
        leaves_at = [at for at, leaf in enumerate(leaves) if _can_be_odd(leaf)]
        widest = max((leaves[at].nbytes for at in leaves_at), default=0)
        while widest and self.cursor < rows.committed:
            length = min(max(values.BATCH_BYTES // widest, 1), _SCAN_ROWS)
            start, stop = self.cursor, min(self.cursor + length, rows.committed)
            step, attempt = (rows.between(column, start, stop) for column in (STEP, ATTEMPT))
            note_first_steps(self.first_steps, attempt, step)
            # Once a run has blown up, its later rows need not be read.
            earlier = np.ones(len(step), bool)
            for one, sighting in self.sightings.items():
                earlier &= (attempt != one) | (step < sighting.step)
            indices, read = start + np.flatnonzero(earlier), 0
            step, attempt = step[earlier], attempt[earlier]
            for at in leaves_at if len(indices) else ():
                self._search(rows, at, indices, step, attempt)
                read += max(leaves[at].nbytes * len(indices), _COST_OF_A_READ)
                if read >= values.BATCH_BYTES:
                    read = 0
                    yield
            self.cursor = stop
            yield

    def first(self) -> Sighting | None:
        """Among the rows that no later attempt has replaced."""
        standing = (
            sighting
            for attempt, sighting in self.sightings.items()
            if not replaced(self.first_steps, np.array([attempt]), np.array([sighting.step]))[0]
        )
        return min(standing, default=None)

    def _search(self, rows: Rows, at: int, indices: Array, step: Array, attempt: Array) -> None:
        counts = _counts_non_finite(rows.stored.series.leaves[at])
        found = values.take(rows, FIRST_LEAF + at, indices).reshape(len(indices), -1)
        odd = found > 0 if counts else ~np.isfinite(found)
        places = np.flatnonzero(odd.any(axis=1))
        for one in np.unique(attempt[places]).tolist():
            own = places[attempt[places] == one]
            place = own[np.argmin(step[own])]
            element, row = int(np.argmax(odd[place])), int(indices[place])
            chain = int(rows.between(CHAIN, row, row + 1)[0])
            value = str(found[place, element]).replace("nan", "NaN")
            new = Sighting(int(step[place]), row, at, element, chain, value)
            self.sightings[one] = min(new, self.sightings.get(one, new))


def _counts_non_finite(leaf: Leaf) -> bool:
    """As the Optax integration does for a leaf that it has reduced."""
    return leaf.path.rpartition("/")[2] == "nonfinite" and not leaf.shape and "int" in leaf.dtype


def _can_be_odd(leaf: Leaf) -> bool:
    return bool(leaf.size) and (np.dtype(leaf.dtype).kind in "fc" or _counts_non_finite(leaf))


def finding(scans: dict[str, Scan], rows: dict[str, Rows]) -> Finding | None:
    """The earliest of all series. Warm-up counts its own steps, and comes before the rest."""
    found = [
        ("warmup_" not in rows[folder].stored.series.name, sighting.step, folder, sighting)
        for folder, scan in scans.items()
        if folder in rows and (sighting := scan.first())
    ]
    if not found:
        return None
    *_, folder, (step, _, leaf, element, chain, value) = min(found)
    series = rows[folder].stored.series
    name = element_name(series, leaf, element)
    name = f"{name} in {series.name}" if series.leaves[leaf].path else name
    others = f" It reaches {len(found) - 1} other series too." if len(found) > 1 else ""
    return Finding(
        kind="non_finite",
        title="not finite",
        text=f"{name} is {value} at step {step:,} of chain {chain}.{others}",
        advice="Look at the steps just before: a step size may be too large, or a log or root "
        "may have left its domain.",
        evidence=Evidence(folder=folder, leaf=leaf, element=element, chain=chain, step=step),
    )
