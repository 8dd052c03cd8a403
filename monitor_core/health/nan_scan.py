"""Scans a series for the first value that turned NaN or infinite, and for those that began so.

A value that a chain opens with has not turned: ``best_loss`` begins at infinity, and a mask is -inf
throughout. It is excused for as long as it stays the same. A gradient never is.

Each row is read once, and for each track the scan remembers only its earliest sighting. That is
enough, since a later attempt replaces a track from some step on. Only if the sighting's step is
recorded again must the rest of the track be searched again.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis import Work
from monitor_core.analysis.current import NO_CUTS, CurrentSeries, current_rows
from monitor_core.analysis.rows import (
    BATCH_BYTES,
    BATCH_ROWS,
    RowIndex,
    Rows,
    Tracks,
    batch_rows,
    look_up,
    track_keys,
)
from monitor_core.analysis.statistics import MEAN, ROUGH_FIGURES
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.records import Array, Leaf

_COST_OF_A_READ = MIB // 2
"""However small it is, in bytes that could be read in that time."""
GRADIENT_WORDS = "grads?|gradients?"
UPDATE_WORDS = "updates?"
_REDUCED = ("min", "max", "norm")


class Sighting(NamedTuple):
    step: int
    row: int
    leaf: int
    element: int
    chain: int
    attempt: int
    value: str


class Blank(NamedTuple):
    """A leaf in which some element has been the same NaN or infinity since its chain opened."""

    first: Sighting
    is_whole: bool
    """Whether that goes for all its elements."""
    rows: int


def is_a_gradient(series: CurrentSeries) -> bool:
    """Or an optimiser's updates."""
    return bool(re.fullmatch(f"{GRADIENT_WORDS}|{UPDATE_WORDS}", series.name.rpartition("/")[2]))


def watched(leaves: Sequence[Leaf]) -> list[int]:
    """Those that can turn. Of a reduced leaf's figures, only its count tells what happened."""
    reduced = {leaf.path.rpartition("/")[0] for leaf in leaves if is_a_count(leaf)}
    means = (leaf.path.removesuffix(MEAN) for leaf in leaves if leaf.path.endswith(MEAN))
    rough = {prefix + figure for prefix in means for figure in ROUGH_FIGURES}
    return [
        at
        for at, leaf in enumerate(leaves)
        if is_a_count(leaf)
        or (
            leaf.size
            and leaf.path not in rough
            and leaf.dtype.startswith(("float", "complex"))
            and not (leaf.path.rpartition("/")[0] in reduced and leaf.path.endswith(_REDUCED))
        )
    ]


@dataclass(frozen=True)
class Searched:
    """The leaves of a series that are to be scanned."""

    series: CurrentSeries
    leaves: Sequence[int]

    @cached_property
    def openings(self) -> Tracks:
        """Each chain's first track. Its ``start_row`` opens the chain."""
        tracks = self.series.tracks
        return tracks.only(np.unique(tracks.chain, return_index=True)[1])

    @property
    def batch(self) -> int:
        leaves = self.series.layout.leaves
        return min(BATCH_ROWS // 2, *(batch_rows(leaves[at]) for at in self.leaves))

    def read(self, leaf: int, rows: Array) -> Array:
        return self.series.rows.take(FIRST_LEAF + leaf, rows).reshape(len(rows), -1)

    def odd(self, leaf: int, values: Array) -> Array:
        return values > 0 if is_a_count(self.series.layout.leaves[leaf]) else ~np.isfinite(values)

    def unchanged(self, leaf: int, values: Array, before: Array) -> Array:
        if is_a_count(self.series.layout.leaves[leaf]):
            return values <= before
        return (values == before) | (np.isnan(values) & np.isnan(before))  # type: ignore[no-any-return]


class Scan(BaseModel):
    """Of one series. Its tables are by the key of a track."""

    cursor: int = 0
    sightings: dict[int, Sighting] = Field(default_factory=dict)
    overwritten: dict[int, int] = Field(default_factory=dict)
    """The step from which a track is to be searched again."""
    latest: dict[int, tuple[int, int]] = Field(default_factory=dict)
    """The step and row that the next row follows."""
    openings: dict[int, int] = Field(default_factory=dict)
    """The rows against which each chain's values have been held."""
    excused: set[int] = Field(default_factory=set)
    """The leaves that some chain opened with a value that is not finite."""

    def holds_for(self, searched: Searched) -> bool:
        """False once a new attempt has given a chain another opening."""
        if self.cursor > searched.series.rows.committed:
            return False
        if not self.openings:
            return True
        now = dict(zip(*(each.tolist() for each in _opening_rows(searched)), strict=True))
        return all(now.get(chain, row) == row for chain, row in self.openings.items())

    def advance(self, searched: Searched, end: int) -> Work[None]:
        """Over the next batch of the rows up to ``end``."""
        stop = min(self.cursor + searched.batch, end)
        series = searched.series
        index = current_rows(series.rows.index(self.cursor, stop), NO_CUTS, series.repeats)
        keys = track_keys(index.chain, index.attempt)
        for key in set(keys[_against(self._steps(), index) == 0].tolist()):
            self.overwritten[key] = self.sightings.pop(key).step
        yield from self._search(searched, index.only(_against(self.overwritten, index) < 0))
        self.cursor = stop

    def search_again(self, searched: Searched) -> Work[None]:
        rows, repeats, timeline = searched.series.rows, searched.series.repeats, Timeline()
        so_far = Rows(rows.stored, min(self.cursor, rows.committed), rows.tail, self.cursor)
        yield from timeline.scan_all(so_far, NO_CUTS, repeats)
        index = timeline.index.only(_against(self.overwritten, timeline.index) >= 0)
        # Sightings of a search that is cut off must not pass for the earliest.
        again = self.model_copy(update={"sightings": dict(self.sightings), "latest": {}})
        index = index.only(np.argsort(index.step, kind="stable"))
        for start in range(0, len(index.row), searched.batch):
            part = current_rows(index.only(slice(start, start + searched.batch)), NO_CUTS, repeats)
            yield from again._search(searched, part)
        self.sightings, self.overwritten = again.sightings, {}

    def first(self, series: CurrentSeries) -> Sighting | None:
        """The earliest that no later attempt has replaced."""
        if not (every := sorted(self.sightings.values())):
            return None
        replaced = series.cuts.replace(*np.array([(s.chain, s.attempt, s.step) for s in every]).T)
        return None if replaced.all() else every[int(np.argmin(replaced))]

    def blanks(self, searched: Searched) -> Work[list[Blank]]:
        """One for each chain and leaf. It presumes that nothing has turned."""
        found = []
        for leaf in sorted(self.excused):
            tracks, first = searched.series.tracks, searched.openings
            last = tracks.only(np.searchsorted(tracks.chain, first.chain, side="right") - 1)
            for start in range(0, len(first.chain), searched.batch):
                own, ends = (
                    each.only(slice(start, start + searched.batch)) for each in (first, last)
                )
                before, values = (
                    searched.read(leaf, own.start_row),
                    searched.read(leaf, ends.end_row),
                )
                odd = searched.odd(leaf, values) & searched.unchanged(leaf, values, before)
                index = RowIndex(own.chain, own.attempt, own.first_step, own.start_row)
                rows = dict(zip(own.chain.tolist(), own.rows.tolist(), strict=True))
                whole = set(own.chain[odd.all(axis=1)].tolist())
                for _, seen in _earliest(index, leaf, values, odd):
                    found.append(Blank(seen, seen.chain in whole, rows[seen.chain]))
                yield
        return found

    def _steps(self) -> dict[int, int]:
        return {key: sighting.step for key, sighting in self.sightings.items()}

    def _search(self, searched: Searched, index: RowIndex) -> Work[None]:
        """``index`` is by track, and then by step."""
        # Once a track has blown up, its later rows need not be read.
        index, read = index.only(_against(self._steps(), index) < 0), 0
        if not len(index.row):
            return
        before, latest = self._predecessors(index)
        arrival = np.argsort(index.row)
        index, before = index.only(arrival), before[arrival]
        found: dict[int, Sighting] = {}
        for leaf in searched.leaves:
            values = searched.read(leaf, index.row)
            if (odd := searched.odd(leaf, values)).any():
                if not is_a_gradient(searched.series):
                    self._excuse(searched, leaf, index.chain, before, values, odd)
                for key, new in _earliest(index, leaf, values, odd):
                    found[key] = min(new, found.get(key, new))
            if (read := read + max(values.nbytes, _COST_OF_A_READ)) >= BATCH_BYTES:
                read = 0
                yield
        self.sightings |= found
        self.latest |= latest

    def _predecessors(self, index: RowIndex) -> tuple[Array, dict[int, tuple[int, int]]]:
        """The row before each in its track, or -1. And each track's last."""
        keys, starts = np.unique(track_keys(index.chain, index.attempt), return_index=True)
        before, ends = np.roll(index.row, 1), np.append(starts[1:], len(index.row)) - 1
        for key, start in zip(keys.tolist(), starts.tolist(), strict=True):
            step, row = self.latest.get(key, (0, -1))
            before[start] = row if step < index.step[start] else -1
        lasts = zip(index.step[ends].tolist(), index.row[ends].tolist(), strict=True)
        return before, dict(zip(keys.tolist(), lasts, strict=True))

    def _excuse(
        self, searched: Searched, leaf: int, chain: Array, before: Array, values: Array, odd: Array
    ) -> None:
        """Clears in ``odd`` what is as it was both in the chain's opening and in the row before."""
        chains, rows = _opening_rows(searched)
        places, known = look_up(chains, chain)
        doubtful = np.flatnonzero(odd.any(axis=1) & known)
        if not len(doubtful):
            return
        used = np.unique(places[doubtful])
        self.openings |= zip(chains[used].tolist(), rows[used].tolist(), strict=True)
        opening, own = rows[places[doubtful]], values[doubtful]
        same = odd[doubtful] & searched.unchanged(leaf, own, searched.read(leaf, opening))
        if same.any():
            self.excused.add(leaf)
            previous = np.where(before[doubtful] < 0, opening, before[doubtful])
            odd[doubtful] &= ~(same & searched.unchanged(leaf, own, searched.read(leaf, previous)))


def _opening_rows(searched: Searched) -> tuple[Array, Array]:
    return searched.openings.chain, searched.openings.start_row


def is_a_count(leaf: Leaf) -> bool:
    """Of values that are not finite, as the Optax integration records for a reduced leaf."""
    return leaf.path.rpartition("/")[2] == "nonfinite" and not leaf.shape and "int" in leaf.dtype


def _against(steps: dict[int, int], index: RowIndex) -> Array:
    """For each row, -1, 0 or 1 as it is before, at or after its track's step. -1 if it has none."""
    if not steps:
        return np.full(len(index.row), -1)
    keys, limits = np.array(sorted(steps.items())).T
    places, known = look_up(keys, track_keys(index.chain, index.attempt))
    return np.where(known & (index.step >= limits[places]), index.step > limits[places], -1)


def _earliest(
    index: RowIndex, leaf: int, values: Array, odd: Array
) -> Iterable[tuple[int, Sighting]]:
    places = np.flatnonzero(odd.any(axis=1))
    places = places[np.argsort(index.step[places], kind="stable")]
    keys, firsts = np.unique(track_keys(index.chain, index.attempt)[places], return_index=True)
    for key, place in zip(keys.tolist(), places[firsts], strict=True):
        chain, attempt, step, row = (int(column[place]) for column in index)
        element = int(np.argmax(odd[place]))
        value = str(values[place, element]).replace("nan", "NaN")
        yield key, Sighting(step, row, leaf, element, chain, attempt, value)
