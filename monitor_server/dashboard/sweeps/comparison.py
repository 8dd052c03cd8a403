"""The comparison of runs: their groups, what sets them apart, and their curves.

For a curve, each run is first reduced to the means of its bins, and that is kept in its cache. A
group's bins are as wide or wider, and so are made exactly from those.
"""

import io
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis import Work, tally
from monitor_core.analysis.search import Finder, Listed, QueryError
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.records import Array
from monitor_core.store.files import OutageError
from monitor_core.store.record import FrozenRun
from monitor_core.store.root import Store
from monitor_server.dashboard.charts import values
from monitor_server.dashboard.charts.lines import combined
from monitor_server.dashboard.charts.views import Position, Smoothing
from monitor_server.dashboard.sweeps import tables
from monitor_server.dashboard.sweeps.listing import Keys, RunChoice
from monitor_server.dashboard.sweeps.tables import (
    SINGLY,
    ListColumn,
    Members,
    ResultSpread,
    RunGroup,
    spread,
)
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun

_MOST_RUNS = 1000
_MOST_SETTINGS = 64

_ROWS = 1 << 21
_BINS = 256
_FEWEST_BINS = 32
_CELLS = 16_384
"""The cells that all groups share, so that many groups get fewer bins each."""


class ComparedRuns(RunChoice):
    id: list[str] = Field(default_factory=list, description="In place of a query.")

    def members(self, finder: Finder) -> Members:
        """Oldest first, so that a new run changes no other's colour. Raises QueryError."""
        if self.id:
            known = {run.id: run for run in finder.runs}
            runs = tuple(known[each] for each in dict.fromkeys(self.id) if each in known)
        else:
            runs = self.among(finder)[::-1]
        if len(runs) > _MOST_RUNS:
            raise QueryError(
                f"These are {len(runs):,} runs, and at most {_MOST_RUNS:,} can be compared. Go "
                "back, and narrow the search."
            )
        return runs

    def parted(self, runs: Members) -> dict[str, Members]:
        return tables.partition(runs, tables.keys_for(runs, self.group or [SINGLY]))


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
    problem: str | None = None


class Fit(BaseModel):
    id: str
    label: str
    folder: str = Field(description="Of its draws.")
    rows: int


def contrast(finder: Finder, asked: ComparisonRequest) -> Contrast:
    try:
        runs = asked.members(finder)
    except QueryError as error:
        return Contrast(problem=str(error))
    found, parted = tables.survey(runs), asked.parted(runs)
    settings = tables.keys_for(runs, asked.group) if asked.group else _differing(runs)
    chosen = [each.key for each in tables.arranged(asked.column) if each.kind == "result"]
    results, order = chosen or found.usual_results(), asked.order.removeprefix("-")
    if tables.is_result(order) and order not in (*settings, *results):
        results.append(order)
    ranked = tables.in_order(parted, order, asked.order.startswith("-"))
    differing = set(found.differing)
    (same,) = tables.cells_of(runs[:1], [k for k in found.settings if k not in differing]) or [{}]
    return Contrast(
        groups=tables.described(parted, settings, results),
        ranking=list(ranked),
        columns=[ListColumn.of(key) for key in (*settings, *results)],
        differing=found.differing,
        same=[(key, cell.whole or cell.text) for key, cell in same.items()],
        results=found.results,
        missing=sorted(set(asked.id) - {run.id for run in runs}),
        rows=sum(run.rows for run in runs),
    )


def fits(runs: Members, folders: dict[str, str]) -> list[Fit]:
    """``folders`` are those of the runs that have draws."""
    own = tuple(run for run in runs if run.id in folders)
    named = tables.described(tables.partition(own, [SINGLY]), _differing(own), [])
    return [
        Fit(id=run.id, label=each.label, folder=folders[run.id], rows=run.rows)
        for run, each in zip(own, named, strict=True)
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
            None if self.window else f"the curve {(self.result, self.axis, self.smoothing + 0.0)}"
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
    """For each bin, its first and last x, its mean and its rows."""
    thinned: bool = False


_NOTHING = _Reduction(np.empty((0, 4)))


class Reductions:
    """One curve of each of some runs, reduced to bins."""

    def __init__(self, store: Store, curve: Curve) -> None:
        self._store = store
        self._curve = curve
        self._known: dict[str, _Reduction] = {}

    def recall(self, runs: Members) -> list[Listed]:
        """Blocks. Returns the runs whose rows must be read."""
        for run in runs:
            if self._lacks(run) and run.status != "running":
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
            head = [run.row_count, found.thinned, 0, 0]
            np.save(file := io.BytesIO(), np.vstack([head, found.bins]))
            self._cache(run).write(key, file.getvalue())

    def as_json(self, groups: Mapping[str, Members], opened: list[FrozenRun]) -> Work[str]:
        for run in opened:
            yield from self.read(run)
        bins, cells = min(max(_CELLS // max(len(groups), 1), _FEWEST_BINS), _BINS), {}
        for key, members in groups.items():
            cells[key] = _band([self._known.get(r.id, _NOTHING).bins for r in members], bins)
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
        return run.results is not None and self._curve.result not in run.results

    def _cache(self, run: Listed | FrozenRun) -> Cache:
        return Cache(self._store.cache(run.id), run.started)

    def _reduce(self, run: FrozenRun) -> Work[_Reduction]:
        curve, parts, thinned = self._curve, [], False
        for name, series, at in tally.scalars(Outlines(self._cache(run)).current(run)):
            if name == curve.result:
                timeline = Timeline(most=_ROWS)
                yield from timeline.scan_all(series.rows, series.cuts, series.repeats)
                index, rows, thinned = timeline.index, series.rows, thinned or timeline.thinned
                x = index.step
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
        cells = combined(chains, x, y, curve.window, _BINS, curve.smoothing)
        _, first, last, mean, *_, not_finite = cells.T
        x = np.sort(x, kind="stable").astype(float)
        counts = np.searchsorted(x, last, "right") - np.searchsorted(x, first)
        mean = np.where(not_finite > 0, np.nan, mean)
        return _Reduction(np.column_stack([first, last, mean, counts]), thinned)


def prepare(store: Store, scheduler: Scheduler, run: LiveRun) -> None:
    """Call after each commit. A run with settings is likely to be compared once it has ended."""
    if run.status == "running" or not (summary := summaries.summary(run)).config:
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
    return combined(member, table[:, :2].ravel(), y, bins=bins, weights=weights)
