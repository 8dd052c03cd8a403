"""Follows each loss, and finds one that has risen far above its start or has lost its progress.

Each chain is held against its own beginning. So is a resumed run that does not go on from where it
was, since it may have another loss. An earlier rise then counts for as long as the loss stays high.
A loss that has not fallen is no finding, as it may have begun at its best, but nor does it show
that the run is well.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentSeries, step_means
from monitor_core.analysis.rows import NO_ROWS, RowIndex, track_keys
from monitor_core.health import losses, window
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.losses import FEWEST_ROWS, LONGEST_STRETCH, PARTS, Course, Loss, continues
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array

KIND = "blow_up"
RANK = 20
_WEIGHT_OF_A_TERM = 1e-3
"""It may count for this little in the whole loss, which will show any harm."""
_NAMED = 3


class _Judged(BaseModel):
    report: Report
    progress: float = 0.0
    """The most that a chain has made."""


def check(run: RunView, memo: Memo) -> Reports:
    every = [(series, loss) for series in run.series() for loss in losses.among(series)]
    highest = max((_priority(loss) for _, loss in every), default=None)
    findings, deciding = [], Report()
    progress: float | None = None
    for series, loss in sorted(every, key=lambda each: not each[1].is_minimised):
        unit = None if loss.is_minimised else progress
        key, judge = f"course of {series.folder} {loss.leaf}", partial(_judge, series, loss, unit)
        found = yield from memo.recall(key, _Judged, (series.version, unit), judge)
        if loss.is_minimised:
            progress = max(progress or 0.0, found.progress)
        findings += found.report.findings
        deciding += found.report if _priority(loss) == highest else Report()
        yield Report(findings=findings)
    judged, flat = deciding.judged, deciding.unjudged[:_NAMED]
    if len(judged) > _NAMED + 1:
        judged = [*judged[:_NAMED], f"{len(judged) - _NAMED:,} more losses"]
    notes, unjudged = (flat, []) if judged else ([], flat)
    yield Report(findings=findings, judged=judged, unjudged=unjudged, notes=notes)


def _priority(loss: Loss) -> tuple[bool, bool]:
    """A whole loss shows whether the run learns. Only where there is none do the others."""
    return loss.is_whole, not loss.is_record


def _judge(series: CurrentSeries, loss: Loss, unit: float | None) -> Work[_Judged]:
    """``unit`` is the progress of the training loss, if that is another."""
    index = yield from _sample(series)
    values = series.rows.take(FIRST_LEAF + loss.leaf, index.row).ravel().astype(float)
    steps_of_a_row = len(index.step_starts()) / max(len(values), 1)
    index, values = step_means(index, values)
    index, values = index.only(finite := np.isfinite(values)), values[finite]
    several, flat, falls = series.tracks.chain[0] != series.tracks.chain[-1], [], []
    report = Report(judged=[f"the course of {loss.name}"])
    for chain, courses in _courses(series, loss, index, values, steps_of_a_row):
        name, latest = loss.name + f" of chain {chain}" * bool(several), courses[-1]
        falls += [course.progress for course in courses]
        if harmed := [course for course in courses if _is_harmed(course, latest, loss, unit)]:
            step = int(index.step[index.chain == chain][-1])
            finding = Finding(
                kind=KIND,
                title="blowing up",
                text=f"{name} {_describe_rise(harmed[0], latest)} by step {step:,}.",
                advice="Lower the learning rate, or clip the gradients.",
                series=series.name,
                leaf=series.layout.leaves[loss.leaf].path,
                of_leaf=True,
                evidence=Evidence(folder=series.folder, leaf=loss.leaf, chain=chain, step=step),
                shown_in="logarithmic_leaf" if harmed[0].best > 0 else "leaf",
            )
            report.findings.append(finding)
            break
        if not any(course.has_fallen_to(latest) for course in courses):
            began, ended = _figures(courses[0].start, latest.level)
            flat.append(f"{name} has not fallen: it began at {began}, and is at {ended}.")
        yield
    if not falls:
        report = Report(unjudged=[f"{loss.name} has fewer than {FEWEST_ROWS} finite values."])
    elif flat and not report.findings:
        report = Report(unjudged=flat[:1])
    return _Judged(report=report, progress=max([0.0, *falls]))


def _is_harmed(course: Course, latest: Course, loss: Loss, unit: float | None) -> bool:
    if loss.is_whole and unit is None:
        return course.has_blown_up(latest)
    weight = 1 if loss.is_whole else _WEIGHT_OF_A_TERM
    return course.has_soared(latest, (unit or 0) / weight, is_a_term=not loss.is_whole)


def _describe_rise(course: Course, latest: Course) -> str:
    if course.has_progressed:
        top, best, now = _figures(course.top, course.best, max(latest.now, latest.level))
        return f"fell from {top} to {best}, and has risen to {now}"
    first, now = _figures(course.first, max(latest.now, latest.level))
    return f"has risen from {first} to {now}"


def _figures(*values: float) -> list[str]:
    """Each with enough digits to show how it differs from the others, however far from zero."""
    shown = []
    for value in values:
        gap = min((abs(value - other) for other in values if other != value), default=math.inf)
        digits = 2 + math.ceil(math.log10(min(max(abs(value) / gap, 10), 1e10)))
        shown.append(f"{value:.{digits}g}")
    return shown


def _courses(
    series: CurrentSeries, loss: Loss, index: RowIndex, values: Array, steps_of_a_row: float
) -> Iterator[tuple[int, list[Course]]]:
    """For each chain, those that have enough rows."""
    tracks, keys = series.tracks, track_keys(index.chain, index.attempt)
    starts = np.searchsorted(keys, track_keys(tracks.chain, tracks.attempt))
    lengths = np.round(tracks.rows * steps_of_a_row).astype(int)
    parts = zip(tracks.chain.tolist(), np.split(values, starts[1:]), lengths, strict=True)
    for chain, attempts in groupby(parts, key=lambda part: part[0]):
        joined: list[tuple[Array, int]] = []
        for _, own, rows in attempts:
            if loss.may_wait and len(own) > 1 and own[0] == own[1]:  # a placeholder, such as 0
                own = own[np.argmax(own != own[0]) :]
            if len(own) and joined and continues(joined[-1][0], own):
                joined[-1] = np.concatenate([joined[-1][0], own]), joined[-1][1] + rows
            elif len(own):
                joined.append((own, rows))
        if courses := [Course.of(own, rows) for own, rows in joined if len(own) >= FEWEST_ROWS]:
            yield chain, courses


def _sample(series: CurrentSeries) -> Work[RowIndex]:
    """A short series whole. Of a long one, both ends of every track and some stretches between."""
    count = series.rows.count
    if count <= window.READ_ROWS:
        return window.with_rows(series, NO_ROWS, series.rows.index(0, count))
    first = yield from window.track_ends(series, LONGEST_STRETCH, last=False)
    found = first.joined((yield from window.track_ends(series, LONGEST_STRETCH, last=True)))
    length = max(window.READ_ROWS // PARTS, 1)
    for start in np.linspace(0, count - length, PARTS).astype(int).tolist():
        found = window.with_rows(series, found, series.rows.index(start, start + length))
        yield
    return found
