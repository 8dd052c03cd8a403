"""Works out a run's results: the last, least and greatest value of each scalar.

1. Only current rows count, and no superseded series.
2. A step's value is the mean of its repeats. The last value is that of the highest step.
3. The least and the greatest pass over NaN, and are NaN only if every value is.
4. A complex value counts by its real part, and a boolean as 0 or 1. Integers stay exact.
5. A sampler's series has the mean of its rows in place of the last, without the warm-up.
6. Of several chains, each figure is the mean of theirs. In a sweep, only the best group's count.

While a series' steps rise, each row is read once. If they go back, it is read again in full.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from monitor_core.analysis import Work, goals
from monitor_core.analysis.current import (
    GROUPS_OF_EACH_DRAW,
    GROUPS_OF_THE_PRIOR,
    NO_CUTS,
    CurrentRun,
    CurrentSeries,
    current_rows,
    step_means,
)
from monitor_core.analysis.draws import Draws, Stretch, is_real
from monitor_core.analysis.rows import BATCH_ROWS, NO_ROWS, RowIndex, Rows, look_up
from monitor_core.analysis.timeline import Timeline
from monitor_core.analysis.values import BEST_CHAIN, Result, Results, mean, strict
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array


def scalars(run: CurrentRun) -> Iterator[tuple[str, CurrentSeries, int]]:
    """Each result's name, series and leaf. Siblings may share a name.

    A lone scalar, such as a loss, comes first, and a warm-up last.
    """
    found = [(series, _scalar_leaves(series)) for series in run.values()]
    found = [(series, leaves) for series, leaves in found if leaves and not series.superseded]
    found.sort(
        key=lambda pair: (
            "warmup" in (pair[0].role or ""),
            len(pair[1]) > 1,
            pair[0].role != "draws",
            len(pair[1]),
        )
    )
    for series, leaves in found:
        for at in leaves:
            yield "/".join(filter(None, [series.name, series.layout.leaves[at].path])), series, at


def aim(run: CurrentRun) -> str | None:
    """The scalar that it aims at, if any. A sampler's parameter is none, whatever its name."""
    names = (name for name, own, _ in scalars(run) if not (own.role or own.is_of_another_group))
    return goals.aim(names, run.described)


def is_an_optimisers(run: CurrentRun, draws: CurrentSeries) -> bool:
    """Whether a series passes for draws only by the name ``position``, in a run that has an aim."""
    return draws.may_be_an_optimisers and bool(aim(run))


def real_values(values: Array) -> Array:
    """One number for each row of a scalar leaf."""
    return (values.view(np.uint8) if values.dtype == bool else values.real).ravel()


class Tally:
    """For one run, asked of ever later moments."""

    def __init__(self) -> None:
        self._series: dict[str, _SeriesTally] = {}

    def results(self, run: CurrentRun) -> Work[Results]:
        """It pauses only after reading from the store."""
        figures = yield from self._figures(run)
        swept = {
            name: figures[name] for name, own, _ in scalars(run) if own.lanes and name in figures
        }
        if not run.lanes or not swept or not run.lanes.group.any():
            return {name: each.means() for name, each in figures.items()}
        group = run.lanes.group
        best = _best_group(run, group, swept)
        figures |= {name: each.only(group[each.chain] == best) for name, each in swept.items()}
        found = {name: each.means() for name, each in figures.items() if len(each.chain)}
        return found | {BEST_CHAIN: (best, best, best)}

    def by_chain(self, run: CurrentRun) -> Work[dict[int, Results]]:
        """A scalar that has only chain 0, as one from outside the ``vmap``, counts for all.

        A sampler's does not, since its other chains may still be warming up.
        """
        figures = yield from self._figures(run)
        ranges = (each for own in run.values() if not own.superseded for each in own.chains)
        chains = {chain for first, last in set(ranges) for chain in range(first, last + 1)}
        found: dict[int, Results] = {
            chain: {} for chain in (range(run.lanes.count) if run.lanes else sorted(chains) or [0])
        }
        astray = {name for name, own, _ in scalars(run) if run.lanes and not own.lanes}
        sampled = {name for name, own, _ in scalars(run) if own.role}
        for name, each in figures.items():
            columns = (map(strict, column.tolist()) for column in (each.last, each.low, each.high))
            own = dict(zip(each.chain.tolist(), zip(*columns, strict=True), strict=True))
            if list(own) == [0] and name not in sampled:
                own = dict.fromkeys(found, own[0])
            elif name in astray and list(own) != [0]:
                continue
            for chain, result in own.items():
                found[chain][name] = result
        return found

    def _figures(self, run: CurrentRun) -> Work[dict[str, "_Figures"]]:
        parts: dict[str, list[_Figures]] = {}
        leaves, averaged = list(scalars(run)), set()
        warmups = _warmups(run, leaves)
        for name, series, at in leaves:
            if series.role == "draws" and series.is_particles and is_real(series.layout.leaves[at]):
                found = yield from _of_particles(series, at)
            else:
                tally = yield from self._advanced(series, warmups.get(series.folder))
                found = [each[at] for each in (tally.figures, tally.open_figures) if at in each]
            if found:
                parts.setdefault(name, []).extend(found)
            if series.folder in warmups:
                averaged.add(name)
        merged = {name: _merged(*each) for name, each in parts.items()}
        return {name: x.averaged() if name in averaged else x for name, x in merged.items()}

    def _advanced(self, series: CurrentSeries, since: int | None) -> Work["_SeriesTally"]:
        tally = self._series.pop(series.folder, None)  # so that a failure leaves none half done
        if tally is None or tally.since != since or not tally.holds_for(series):
            tally = _SeriesTally(series, since)
        if not (yield from tally.extend(series)):
            tally = _SeriesTally(series, since)
            yield from tally.recount(series)
        self._series[series.folder] = tally
        return tally


def _warmups(
    run: CurrentRun, leaves: list[tuple[str, CurrentSeries, int]]
) -> dict[str, int | None]:
    """For the folder of each of a sampler's series, the first step that counts."""
    found: dict[str, int | None] = {own.folder: None for _, own, _ in leaves if own.role}
    for draws in run.with_role("draws") if found else ():
        if is_an_optimisers(run, draws):
            found.pop(draws.folder, None)
        else:
            alike = draws, draws.statistics, *map(draws.of_its_fit, GROUPS_OF_EACH_DRAW)
            found |= {each.folder: draws.warmup_end() for each in alike if each}
            priors = filter(None, map(draws.beside, GROUPS_OF_THE_PRIOR))
            found |= {each.folder: None for each in priors if not each.role}
    return found


def _best_group(run: CurrentRun, group: Array, swept: Mapping[str, "_Figures"]) -> int:
    """By the scalar that the run aims at. If none has a direction, the first group."""
    apart = {name for name, own, _ in scalars(run) if own.is_of_another_group}
    if (name := goals.aim((each for each in swept if each not in apart), run.described)) is None:
        return int(group[next(iter(swept.values())).chain].min())
    sign = 1 if goals.direction(name, run.described) == "min" else -1
    groups, places, counts = np.unique(group[swept[name].chain], False, True, True)
    with np.errstate(invalid="ignore"):
        means = np.bincount(places, sign * swept[name].last.astype(float) / counts[places])
    return int(groups[np.argmin(np.where(np.isfinite(means), means, np.inf))])


class _Figures(NamedTuple):
    """Of one leaf, for each chain. ``attempt`` and ``step`` are those of its highest row."""

    chain: Array
    attempt: Array
    step: Array
    last: Array
    low: Array
    high: Array
    total: Array
    steps: Array

    @classmethod
    def of(cls, index: RowIndex, values: Array) -> "_Figures":
        """``index`` is by chain and then by step."""
        starts = _starts(index.chain)
        ends = np.append(starts[1:], len(values)) - 1
        extremes = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        with np.errstate(all="ignore"):
            total = np.add.reduceat(values, starts, dtype=float)
        return cls(*index.only(ends)[:3], values[ends], *extremes, total, ends + 1 - starts)

    def only(self, chosen: Array) -> "_Figures":
        return _Figures._make(column[chosen] for column in self)

    def averaged(self) -> "_Figures":
        """A constant stays exact."""
        return self._replace(last=np.clip(self.total / self.steps, self.low, self.high))

    def means(self) -> Result:
        columns = self.last, self.low, self.high
        last, low, high = (strict(mean(column.tolist())) for column in columns)
        return last, low, high


def _of_particles(series: CurrentSeries, leaf: int) -> Work[list[_Figures]]:
    """Resampled by their weights."""
    draws = yield from Draws.of(series, None, [stretch := Stretch(leaf, 0, 1)], all_chains=True)
    values = (yield from draws.read(stretch)).ravel()
    return [_Figures.of(RowIndex(*map(np.ravel, draws.table)), values)] if len(values) else []


class _SeriesTally:
    def __init__(self, series: CurrentSeries, since: int | None) -> None:
        self.since = since
        self.figures: dict[int, _Figures] = {}
        self.open_figures: dict[int, _Figures] = {}
        """Of each chain's highest step, which may get more repeats, if the series has any."""
        self._open = NO_ROWS
        self._cursor = 0
        self._cuts = series.cuts
        self._has_repeats = bool(series.repeats)

    def holds_for(self, series: CurrentSeries) -> bool:
        if self._cursor > series.rows.count or self._has_repeats != bool(series.repeats):
            return False
        if series.cuts is not self._cuts and series.cuts.table() == self._cuts.table():
            self._cuts = series.cuts
        return series.cuts is self._cuts

    def extend(self, series: CurrentSeries) -> Work[bool]:
        """Takes in the new rows. False if one of them may replace one that has been counted."""
        rows = series.rows
        while (start := self._cursor) < rows.count:
            stop = min(start + BATCH_ROWS, rows.count)
            new = self._open.joined(rows.index(start, stop))
            if not self._rises(index := current_rows(new, self._cuts, series.repeats)):
                return False
            yield from self._take(series, index)
            self._cursor = stop
        return True

    def recount(self, series: CurrentSeries) -> Work[None]:
        rows, timeline = series.rows, Timeline()
        yield from timeline.scan_all(rows, series.cuts, series.repeats)
        index = timeline.index
        starts = index.step_starts()  # a step's repeats go with the first of them
        batch = np.repeat(index.row[starts] // BATCH_ROWS, np.diff(starts, append=len(index.row)))
        for number in np.unique(batch):
            part = current_rows(
                self._open.joined(index.only(batch == number)), NO_CUTS, series.repeats
            )
            yield from self._take(series, part)
        self._cursor = rows.count

    def _rises(self, index: RowIndex) -> bool:
        if not len(index.row) or not (known := next(iter(self.figures.values()), None)):
            return True
        starts = _starts(index.chain)
        places, present = look_up(known.chain, index.chain[starts])
        return bool((~present | (index.step[starts] > known.step[places])).all())

    def _take(self, series: CurrentSeries, index: RowIndex) -> Work[None]:
        """``index`` is by chain and then by step, and has the open rows."""
        if self.since is not None:
            index = index.only(index.step >= self.since)
        if self._has_repeats and len(index.row):
            highest = index.step[np.searchsorted(index.chain, index.chain, side="right") - 1]
            self._open, index = index.only(index.step == highest), index.only(index.step < highest)
            self.open_figures = {}
            yield from _add(self.open_figures, series, self._open)
        yield from _add(self.figures, series, index)


def _add(figures: dict[int, _Figures], series: CurrentSeries, index: RowIndex) -> Work[None]:
    if not len(index.row):
        return
    read = _reader(series.rows, index.row)
    for at in _scalar_leaves(series):
        steps, values = step_means(index, read(at)) if series.repeats else (index, read(at))
        new = _Figures.of(steps, values)
        figures[at] = _merged(figures[at], new) if at in figures else new
        if index.row.min() < series.rows.committed:
            yield


def _reader(rows: Rows, wanted: Array) -> Callable[[int], Array]:
    """Gives a scalar leaf's values in these rows, which may be in any order."""
    start, stop = int(wanted.min()), int(wanted.max()) + 1
    if stop - start > 2 * BATCH_ROWS:  # the open rows of a chain that ended long ago
        return lambda at: real_values(rows.take(FIRST_LEAF + at, wanted))
    whole = stop - start == len(wanted) and (wanted[1:] > wanted[:-1]).all()
    picks = slice(None) if whole else wanted - start
    return lambda at: real_values(rows.between(FIRST_LEAF + at, start, stop))[picks]


def _scalar_leaves(series: CurrentSeries) -> list[int]:
    return [at for at, leaf in enumerate(series.layout.leaves) if leaf.size == 1]


def _starts(chain: Array) -> Array:
    return np.flatnonzero(np.append(True, chain[1:] != chain[:-1]))


def _merged(*parts: _Figures) -> _Figures:
    if len(parts) == 1:
        return parts[0]
    every = _Figures(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.lexsort((every.step, every.attempt, every.chain))
    starts = _starts(every.chain[order])
    ends = order[np.append(starts[1:], len(order)) - 1]
    with np.errstate(all="ignore"):
        return every.only(ends)._replace(
            low=np.fmin.reduceat(every.low[order], starts),
            high=np.fmax.reduceat(every.high[order], starts),
            total=np.add.reduceat(every.total[order], starts),
            steps=np.add.reduceat(every.steps[order], starts),
        )
