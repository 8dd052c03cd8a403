"""Makes a check of a plain function, which is shown the first and the recent rows of a scalar.

The function needs no generator and no memo. It is called for each scalar and chain, the examination
pauses between calls, and its report is kept until the series has new rows or the run ends.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from monitor_core.analysis import Work, tally
from monitor_core.analysis.current import CurrentSeries, current_rows, step_means
from monitor_core.analysis.rows import NO_ROWS, RowIndex, track_keys
from monitor_core.health import losses
from monitor_core.health.examination import Check, Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array

WINDOW_ROWS = 256
"""At each end of a chain."""
READ_ROWS = 65_536
"""Between two pauses."""


class Points(NamedTuple):
    """Current rows, by step. A value is a float, and the mean of its step's repeats."""

    steps: Array
    values: Array


@dataclass(frozen=True)
class Window:
    """One chain of one scalar. Neither end is empty, and in a short chain they overlap."""

    name: str
    """As in ``list_runs``, such as ``val/loss``."""
    series: CurrentSeries
    leaf: int
    chain: int
    live: bool
    first: Points
    recent: Points

    def finding(self, step: int | None = None, **fields: Any) -> Finding:
        """One that points at this scalar and chain. ``fields`` are kind, title, text and advice."""
        return Finding(
            series=self.series.name,
            leaf=self.series.layout.leaves[self.leaf].path,
            of_leaf=True,
            evidence=Evidence(
                folder=self.series.folder, leaf=self.leaf, chain=self.chain, step=step
            ),
            **fields,
        )


Judge: TypeAlias = Callable[[Window], Report | None]
_Scalar: TypeAlias = tuple[str, CurrentSeries, int]


def for_each_scalar(judge: Judge) -> Check:
    """Of a scalar's chains, the first with a finding is the last to be judged."""
    return partial(_check, judge, lambda run: tally.scalars(run.current))


def for_each_loss(judge: Judge) -> Check:
    """The same, for the scalars that are named like a loss."""
    return partial(_check, judge, _losses)


def _losses(run: RunView) -> Iterator[_Scalar]:
    leaves = {(each.folder, loss.leaf) for each in run.series() for loss in losses.among(each)}
    return (each for each in tally.scalars(run.current) if (each[1].folder, each[2]) in leaves)


def _check(
    judge: Judge, scalars: Callable[[RunView], Iterable[_Scalar]], run: RunView, memo: Memo
) -> Reports:
    found = Report()
    for name, series, leaf in scalars(run):
        key = f"{judge.__module__} of {series.folder} {leaf}"
        work = partial(_judge_chains, judge, name, series, leaf, run.live)
        found += yield from memo.recall(key, Report, (series.version, run.live), work)
        yield found


def _judge_chains(
    judge: Judge, name: str, series: CurrentSeries, leaf: int, live: bool
) -> Work[Report]:
    first = yield from _points(series, leaf, last=False)
    recent = yield from _points(series, leaf, last=True)
    found = Report()
    for chain in first:
        if report := judge(Window(name, series, leaf, chain, live, first[chain], recent[chain])):
            found += report
        if found.findings:
            break
        yield
    return found


def _points(series: CurrentSeries, leaf: int, last: bool) -> Work[dict[int, Points]]:
    """One end of each chain."""
    ends: dict[bool, RowIndex] = series.shared(_no_ends)  # the same for all leaves and checks
    if last not in ends:
        ends[last] = yield from track_ends(series, WINDOW_ROWS + 1, last)
    index = ends[last]
    values = series.rows.take(FIRST_LEAF + leaf, index.row).ravel().real.astype(float)
    chains, starts = np.unique(index.chain, return_index=True)
    found = {}
    for chain, own in zip(
        chains.tolist(), np.split(np.arange(len(values)), starts[1:]), strict=True
    ):
        end = own[-WINDOW_ROWS - 1 :] if last else own[: WINDOW_ROWS + 1]
        steps, means = step_means(index.only(end), values[end])
        # The row too many shows which step may have further repeats outside the window.
        whole = slice(None)
        if len(end) > WINDOW_ROWS and len(means) > 1:
            whole = slice(1, None) if last else slice(-1)
        found[chain] = Points(steps.step[whole], means[whole])
        yield
    return found


def _no_ends() -> dict[bool, RowIndex]:
    return {}


def track_ends(series: CurrentSeries, length: int, last: bool) -> Work[RowIndex]:
    """The first or last rows of each track. It reads inwards, and only until it has them all."""
    tracks, count = series.tracks, series.rows.count
    keys = track_keys(tracks.chain, tracks.attempt)
    wanted = np.minimum(tracks.rows, length)
    found, counts = NO_ROWS, np.zeros(len(keys), int)
    for start in range(0, count, READ_ROWS)[:: -1 if last else 1]:
        stop = min(start + READ_ROWS, count)
        if ((counts < wanted) & (tracks.start_row < stop) & (tracks.end_row >= start)).any():
            found = with_rows(series, found, series.rows.index(start, stop))
            places = np.searchsorted(keys, track_keys(found.chain, found.attempt))
            edges = np.searchsorted(places, places, side="right" if last else "left")
            kept = np.abs(np.arange(len(places)) + last - edges) < wanted[places]
            found, counts = found.only(kept), np.bincount(places[kept], minlength=len(keys))
            yield
    return found


def with_rows(series: CurrentSeries, known: RowIndex, new: RowIndex) -> RowIndex:
    """Those of both that are current."""
    both = known.joined(new)
    in_order = both.only(np.unique(both.row, return_index=True)[1])
    return current_rows(in_order, series.cuts, series.repeats)
