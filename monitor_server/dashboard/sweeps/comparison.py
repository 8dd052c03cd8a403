"""The comparison of runs: their groups, what sets them apart, and their curves.

For a curve, each run is first reduced to the means of its bins, and that is kept in its cache. A
group's bins are as wide or wider, and so are made exactly from those.
"""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis import Work, tally
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.lanes import MOST_FITS, Lanes
from monitor_core.analysis.search import CONFIG, Finder, Listed, QueryError
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.records import Array
from monitor_core.store.files import OutageError
from monitor_core.store.record import FrozenRun
from monitor_core.store.root import Store
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.lines import bins_for, member_means
from monitor_server.dashboard.charts.views import Position, Smoothing
from monitor_server.dashboard.sweeps import tables
from monitor_server.dashboard.sweeps.groups import Groups, ResultSpread, RunGroup, spread
from monitor_server.dashboard.sweeps.listing import Keys, RunChoice
from monitor_server.dashboard.sweeps.tables import ListColumn, Members
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun

_MOST_RUNS = 1000
_MOST_LINES = 4096
_MOST_SETTINGS = 64

_ROWS = 1 << 21
_BINS = 256
_WHOLE_RUN = -1


class ComparedRuns(RunChoice):
    id: list[str] = Field(
        default_factory=list, description="In place of a query. A lane's is id/chain."
    )

    @property
    def has_lanes(self) -> bool:
        return self.by_chain or any("/" in key for key in self.id)

    def chosen(self, finder: Finder, whole: Finder) -> Groups:
        """Oldest first, so that a new run changes no other's colour. Raises QueryError.

        ``finder`` may have lanes, and ``whole`` then has their sweeps.
        """
        if self.id:
            known = {run.key: run for run in (*whole.runs, *finder.runs)}
            runs = tuple(known[each] for each in dict.fromkeys(self.id) if each in known)
        else:
            parts = [list(own) for _, own in groupby(self.among(finder), lambda run: run.id)]
            runs = tuple(chain.from_iterable(reversed(parts)))
        if not self.group:
            groups = Groups.singly(runs, _differing(runs) if len(runs) <= _MOST_LINES else [])
        else:
            groups = Groups.of(runs, runs, self.group) if self.id else self.grouped(finder, runs)
        if (count := len({run.id for run in groups.runs})) > _MOST_RUNS:
            raise QueryError(
                f"These are {count:,} runs, and at most {_MOST_RUNS:,} can be compared. Go "
                "back, and narrow the search."
            )
        if len(groups.members) > _MOST_LINES:
            raise QueryError(
                f"These are {len(groups.members):,} lines, and at most {_MOST_LINES:,} can be "
                "drawn. Group the lanes, or narrow the search."
            )
        return groups


class ComparisonRequest(ComparedRuns):
    order: str = ""
    column: Keys = Field(description="The results to show, in place of the usual ones.")


class Contrast(BaseModel):
    groups: list[RunGroup] = Field(
        default_factory=list, description="Without grouping, each run is one."
    )
    ranking: list[str] = Field(default_factory=list, description="Their keys, in the order asked.")
    columns: list[ListColumn] = Field(default_factory=list)
    differing: list[str] = Field(default_factory=list, description="The keys of such settings.")
    same: list[tuple[str, str]] = Field(
        default_factory=list, description="The key and the text of each setting that all share."
    )
    results: list[str] = Field(default_factory=list, description="Names.")
    missing: list[str] = Field(default_factory=list, description="Ids that no run has.")
    rows: int = Field(default=0, description="Of all the runs.")
    sweeps: bool = Field(default=False, description="Whether any run has lanes, or is one.")
    problem: str | None = None


class Fit(BaseModel):
    id: str
    label: str
    folder: str = Field(description="Of its draws.")
    rows: int = 0
    lane: int | None = Field(description="In a sweep, the first lane of its group.")
    groups_left_out: int = Field(description="Of its run.")


def contrast(finder: Finder, whole: Finder, asked: ComparisonRequest) -> Contrast:
    try:
        groups = asked.chosen(finder, whole)
    except QueryError as error:
        return Contrast(problem=str(error))
    runs = groups.runs
    found = tables.survey(runs)
    chosen = [key for key in tables.arranged(asked.column) if not key.startswith(CONFIG)]
    results, order = chosen or found.usual_results(), asked.order.removeprefix("-")
    if tables.is_result(order) and order not in (*groups.texts, *results):
        results.append(order)
    differing = set(found.differing)
    (same,) = tables.cells_of(runs[:1], [k for k in found.settings if k not in differing]) or [{}]
    return Contrast(
        groups=groups.described(results),
        ranking=list(groups.in_order(order, asked.order.startswith("-")).members),
        columns=found.columns([*groups.texts, *results]),
        differing=found.differing,
        same=[(key, cell.whole or cell.text) for key, cell in same.items()],
        results=found.results,
        missing=sorted(set(asked.id) - {run.key for run in runs}),
        rows=sum({run.id: run.rows for run in runs}.values()),
        sweeps=any(run.lanes for run in runs),
    )


def fits_of(run_id: str, draws: CurrentSeries) -> list[Fit]:
    """A sweep has one for each group, labelled with its settings."""
    folder, left_out = draws.folder, max(len(draws.groups) - MOST_FITS, 0)
    return [
        Fit(id=run_id, label=x.group_name, folder=folder, lane=x.group, groups_left_out=left_out)
        for x in list(map(draws.group_of, draws.groups[:MOST_FITS])) or [draws]
    ]


def fits(runs: Members, found: dict[str, list[Fit]]) -> list[Fit]:
    """``found`` has what ``fits_of`` gives, for the runs that have draws."""
    own = tuple(run for run in runs if run.id in found)
    named = Groups.singly(own, _differing(own)).described([])
    return [
        fit.model_copy(
            update={"label": " · ".join(filter(None, [each.label, fit.label])), "rows": run.rows}
        )
        for run, each in zip(own, named, strict=True)
        for fit in found[run.id]
    ]


def _differing(runs: Members) -> list[str]:
    found = tables.survey(runs)
    shown = set(found.differing[:_MOST_SETTINGS])
    return [key for key in found.settings if key in shown]


class Curve(BaseModel):
    result: str
    axis: Literal["step", "time"] = "step"
    start: Position | None = None
    end: Position | None = None
    smoothing: Smoothing = 0

    @property
    def window(self) -> tuple[float, float] | None:
        return None if self.start is None or self.end is None else (self.start, self.end)

    @property
    def key(self) -> str | None:
        """Its key in a run's cache. A zoom has none."""
        return (
            None if self.window else f"the curves {(self.result, self.axis, self.smoothing + 0.0)}"
        )


class CurvesRequest(ComparedRuns, Curve):
    pass


class GroupCurves(BaseModel):
    cells: dict[str, list[list[float | None]]] = Field(description="Of each group's band, by key.")
    last: dict[str, ResultSpread] = Field(
        description="Of its runs' last values, if they are known."
    )
    lacking: int = Field(description="The runs that do not have this result.")
    unreadable: int
    thinned: bool = Field(description="Whether some run is drawn from evenly spaced steps only.")


class _Reduction(NamedTuple):
    bins: Array
    """For each bin, its lane, its first and last x, its mean and its rows. They are by lane."""
    thinned: bool = False

    def of(self, run: Listed) -> Array:
        """Without the lane. A whole sweep has the mean of its best group."""
        if not run.lanes or not len(self.bins) or self.bins[0, 0] == _WHOLE_RUN:
            return self.bins[:, 1:]
        if run.chain is not None:
            return self._lanes([run.chain])[0]
        best = np.flatnonzero(run.lanes.group == (run.best_chain or 0))
        cells = _band(self._lanes(best.tolist()), _BINS)
        return _as_bins(cells, np.ones(len(cells)))

    def _lanes(self, chains: Sequence[int]) -> list[Array]:
        ends = (np.searchsorted(self.bins[:, 0], chains, side) for side in ("left", "right"))
        return [self.bins[start:stop, 1:] for start, stop in zip(*ends, strict=True)]


_NOTHING = _Reduction(np.empty((0, 5), order="F"))


class Reductions:
    """One curve of each of some runs, reduced to bins."""

    def __init__(self, store: Store, curve: Curve) -> None:
        self._store = store
        self._curve = curve
        self._known: dict[str, _Reduction] = {}

    def recall(self, runs: Members) -> list[Listed]:
        """Blocks. Returns the runs whose rows must be read."""
        runs = tuple({run.id: run for run in runs}.values())
        for run in runs:
            if self._lacks(run) and run.status != "running" and run.chain is None:
                self._known[run.id] = _NOTHING
            elif key := self._curve.key:
                with suppress(ValueError, EOFError):
                    table = np.load(io.BytesIO(self._cache(run).read(key) or b""))
                    rows, thinned, *_ = table[0]
                    if rows == run.rows:
                        self._known[run.id] = _Reduction(table[1:], bool(thinned))
        return [run for run in runs if run.id not in self._known]

    def read(self, run: FrozenRun) -> Work[None]:
        try:
            found = self._known[run.id] = yield from self._reduce(run)
        except OutageError:
            raise
        except (OSError, RuntimeError, ValueError):  # its health says what is damaged
            return
        if key := self._curve.key:
            head = [run.row_count, found.thinned, 0, 0, 0]
            np.save(file := io.BytesIO(), np.asfortranarray(np.vstack([head, found.bins])))
            self._cache(run).write(key, file.getvalue())

    def as_json(self, groups: Mapping[str, Members], opened: list[FrozenRun]) -> Work[str]:
        for run in opened:
            yield from self.read(run)
        bins, cells = bins_for(len(groups), _BINS), {}
        for key, members in groups.items():
            cells[key] = _band([self._known.get(r.id, _NOTHING).of(r) for r in members], bins)
            yield
        runs = list(chain.from_iterable(groups.values()))
        last = {key: spread(each, f"{self._curve.result}.last") for key, each in groups.items()}
        return GroupCurves(
            cells={key: each.tolist() for key, each in cells.items()},
            last={key: found for key, found in last.items() if found},
            lacking=sum(map(self._lacks, runs)),
            unreadable=sum(run.id not in self._known for run in runs),
            thinned=any(each.thinned for each in self._known.values()),
        ).model_dump_json()

    def _lacks(self, run: Listed) -> bool:
        return run.results is not None and self._curve.result not in run.scalars

    def _cache(self, run: Listed | FrozenRun) -> Cache:
        return Cache(self._store.cache(run.id), run.started)

    def _reduce(self, run: FrozenRun) -> Work[_Reduction]:
        curve, parts, thinned, by_lane = self._curve, [], False, True
        for name, series, at in tally.scalars(Outlines(self._cache(run)).current(run)):
            if name == curve.result:
                timeline = Timeline(most=_ROWS)
                yield from timeline.scan_all(series.rows, series.cuts, series.repeats)
                index, rows, thinned = timeline.index, series.rows, thinned or timeline.thinned
                x, by_lane = index.step, by_lane and bool(series.lanes)
                if curve.axis == "time":
                    x = values.seconds(rows.take(WALL_TIME, index.row), run.started)
                y = tally.real_values(rows.take(FIRST_LEAF + at, index.row))
                parts.append((index.chain, index.step, x, y))
                yield
        if not parts:
            return _NOTHING
        chains, step, x, y = map(np.concatenate, zip(*parts, strict=True))
        if len(parts) > 1:  # siblings
            order = np.lexsort((step, chains))
            chains, x, y = chains[order], x[order], y[order]
        found = member_means(chains, x, y, curve.window, _BINS, curve.smoothing)
        if by_lane:
            lane, place = cells = np.nonzero(found.counts)
            ends = found.starts[place], found.ends[place]
            columns = found.members[lane], *ends, found.means[cells], found.counts[cells]
            return _Reduction(np.array(columns).T, thinned)
        bins = _as_bins(found.cells(), found.counts.sum(0).compress(found.counts.any(0)))
        return _Reduction(np.insert(bins, 0, _WHOLE_RUN, axis=1), thinned)


def _as_bins(cells: Array, rows: Array) -> Array:
    """A band as one line, which has a gap wherever one of its members has."""
    _, first, last, mean, *_, not_finite = cells.T
    return np.column_stack([first, last, np.where(not_finite > 0, np.nan, mean), rows])


def prepare(store: Store, scheduler: Scheduler, run: LiveRun) -> None:
    """Call after each commit. A run with settings is likely to be compared once it has ended."""
    if run.status == "running":
        return
    if not ((summary := summaries.summary(run)).config or Lanes.of(summary.described)):
        return

    def work(frozen: FrozenRun) -> Work[None]:
        listed = (summary.listed(summary.results),)
        for key in tables.survey(listed).usual_results():
            reductions = Reductions(store, Curve(result=key.removesuffix(".last")))
            if reductions.recall(listed) and not run.superseded:
                yield from reductions.read(frozen)

    scheduler.submit(f"the curves of run {run.id}", lambda: work(run.freeze()))


def _band(tables: list[Array], bins: int) -> Array:
    """Each bin of a run stands as two points, at its ends."""
    member = np.repeat(np.arange(len(tables)), [2 * len(table) for table in tables])
    table = np.concatenate(tables)
    y, weights = (np.repeat(table[:, column], 2) for column in (2, 3))
    return member_means(member, table[:, :2].ravel(), y, bins=bins, weights=weights).cells()
