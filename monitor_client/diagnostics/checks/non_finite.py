"""Finds the NaN or infinity with the lowest step among a run's current rows.

Each row is read once, and for each track the scan remembers only its earliest sighting. That is
enough, since a later attempt replaces a track from some step on. Only if a repeated step overwrites
the sighting must the rest of the track be searched again.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from monitor_client.analysis import Work
from monitor_client.analysis.current import NO_CUTS, CurrentSeries, current_rows
from monitor_client.analysis.draws import element_name
from monitor_client.analysis.outline import look_up, track_keys
from monitor_client.analysis.rows import BATCH_BYTES, BATCH_ROWS, RowIndex, Rows, batch_rows
from monitor_client.analysis.timeline import Timeline
from monitor_client.diagnostics.findings import Evidence, Finding, Report
from monitor_client.diagnostics.memo import Memo
from monitor_client.diagnostics.view import Reports, RunView
from monitor_client.protocol.layout import FIRST_LEAF
from monitor_client.protocol.limits import MIB
from monitor_client.protocol.records import Array, Leaf

RANK = 10
_COST_OF_A_READ = MIB // 2
"""However small it is, in bytes that could be read in that time."""


class _Sighting(NamedTuple):
    step: int
    row: int
    leaf: int
    element: int
    chain: int
    attempt: int
    value: str


class _Scan(BaseModel):
    """Of one series. Both tables are by the key of a track."""

    cursor: int = 0
    sightings: dict[int, _Sighting] = Field(default_factory=dict)
    overwritten: dict[int, int] = Field(default_factory=dict)
    """The step from which a track is to be searched again."""

    def advance(self, rows: Rows) -> Work[None]:
        """Over the next batch of committed rows: others may yet be lost, and sent anew."""
        stop = min(self.cursor + _batch(rows), rows.committed)
        index = current_rows(rows.index(self.cursor, stop), NO_CUTS)
        keys = track_keys(index.chain, index.attempt)
        for key in keys[_against(self._steps(), index) == 0].tolist():
            self.overwritten[key] = self.sightings.pop(key).step
        yield from self._search(rows, index.only(_against(self.overwritten, index) < 0))
        self.cursor = stop

    def search_again(self, rows: Rows) -> Work[None]:
        timeline = Timeline()
        yield from timeline.scan_all(Rows(rows.stored, self.cursor, (), self.cursor), NO_CUTS)
        index = timeline.index.only(_against(self.overwritten, timeline.index) >= 0)
        # Sightings of a search that is cut off must not pass for the earliest.
        again = _Scan(sightings=dict(self.sightings))
        index, length = index.only(np.argsort(index.step, kind="stable")), _batch(rows)
        for start in range(0, len(index.row), length):
            yield from again._search(rows, index.only(slice(start, start + length)))
        self.sightings, self.overwritten = again.sightings, {}

    def _steps(self) -> dict[int, int]:
        return {key: sighting.step for key, sighting in self.sightings.items()}

    def _search(self, rows: Rows, index: RowIndex) -> Work[None]:
        # Once a track has blown up, its later rows need not be read.
        index = index.only(_against(self._steps(), index) < 0)
        index, read = index.only(np.argsort(index.row)), 0
        found: dict[int, _Sighting] = {}
        for at, leaf in _searched(rows) if len(index.row) else ():
            values = rows.take(FIRST_LEAF + at, index.row).reshape(len(index.row), -1)
            for key, new in _earliest(index, at, values, _counts_non_finite(leaf)):
                found[key] = min(new, found.get(key, new))
            if (read := read + max(values.nbytes, _COST_OF_A_READ)) >= BATCH_BYTES:
                read = 0
                yield
        self.sightings |= found


def check(run: RunView, memo: Memo) -> Reports:
    found: list[tuple[CurrentSeries, _Sighting]] = []
    for series in sorted(run.current.values(), key=lambda each: _bytes(each.rows)):
        # Proposals that overflow are routine while a sampler finds its step size.
        if not _searched(series.rows) or series.superseded or series.role == "warmup_statistics":
            continue
        key, rows = f"scan of {series.folder}", series.rows
        scan = memo.get(key, _Scan)
        if scan is None or scan.cursor > rows.committed:
            scan = memo.put(key, _Scan())
        while scan.cursor < rows.committed:
            yield from scan.advance(rows)
            yield _report([*found, *_first(series, scan)])
        if scan.overwritten:
            yield from scan.search_again(rows)
        found += _first(series, scan)
        yield _report(found)


def _against(steps: dict[int, int], index: RowIndex) -> Array:
    """For each row, -1, 0 or 1 as it is before, at or after its track's step. -1 if it has none."""
    if not steps:
        return np.full(len(index.row), -1)
    keys, limits = np.array(sorted(steps.items())).T
    places, known = look_up(keys, track_keys(index.chain, index.attempt))
    return np.where(known & (index.step >= limits[places]), index.step > limits[places], -1)


def _earliest(
    index: RowIndex, leaf: int, values: Array, counts: bool
) -> Iterable[tuple[int, _Sighting]]:
    odd = values > 0 if counts else ~np.isfinite(values)
    places = np.flatnonzero(odd.any(axis=1))
    places = places[np.argsort(index.step[places], kind="stable")]
    keys, firsts = np.unique(track_keys(index.chain, index.attempt)[places], return_index=True)
    for key, place in zip(keys.tolist(), places[firsts], strict=True):
        chain, attempt, step, row = (int(column[place]) for column in index)
        element = int(np.argmax(odd[place]))
        value = str(values[place, element]).replace("nan", "NaN")
        yield key, _Sighting(step, row, leaf, element, chain, attempt, value)


def _first(series: CurrentSeries, scan: _Scan) -> list[tuple[CurrentSeries, _Sighting]]:
    """The earliest that no later attempt has replaced, if there is one."""
    if not (every := sorted(scan.sightings.values())):
        return []
    replaced = series.cuts.replace(*np.array([(s.chain, s.attempt, s.step) for s in every]).T)
    return [] if replaced.all() else [(series, every[int(np.argmin(replaced))])]


def _counts_non_finite(leaf: Leaf) -> bool:
    """As the Optax integration does for a leaf that it has reduced."""
    return leaf.path.rpartition("/")[2] == "nonfinite" and not leaf.shape and "int" in leaf.dtype


def _searched(rows: Rows) -> list[tuple[int, Leaf]]:
    return [
        (at, leaf)
        for at, leaf in enumerate(rows.stored.series.leaves)
        if leaf.size and (leaf.dtype.startswith(("float", "complex")) or _counts_non_finite(leaf))
    ]


def _batch(rows: Rows) -> int:
    return min(BATCH_ROWS // 2, *(batch_rows(leaf) for _, leaf in _searched(rows)))


def _bytes(rows: Rows) -> int:
    return rows.count * sum(leaf.nbytes for leaf in rows.stored.series.leaves)


def _report(found: list[tuple[CurrentSeries, _Sighting]]) -> Report:
    if not found:
        return Report()
    # Warm-up counts its own steps, and comes before the rest.
    series, first = min(found, key=lambda p: (p[0].role != "warmup", p[1].step, p[0].folder))
    name = element_name(series.layout, first.leaf, first.element)
    name = f"{name} in {series.name}" if series.layout.leaves[first.leaf].path else name
    others = f" It reaches {len(found) - 1} other series too." if len(found) > 1 else ""
    finding = Finding(
        kind="non_finite",
        title="not finite",
        text=f"{name} is {first.value} at step {first.step:,} of chain {first.chain}.{others}",
        advice="Look at the steps just before: a step size may be too large, or a log or root "
        "may have left its domain.",
        evidence=Evidence(
            folder=series.folder,
            leaf=first.leaf,
            element=first.element,
            chain=first.chain,
            step=first.step,
        ),
    )
    return Report(findings=[finding])
