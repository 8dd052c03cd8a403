"""Finds a variational fit whose loss was still falling at its end.

The last stretch of the loss is held against the one before. The fall must be more than its noise
explains, and matter: an ELBO is in nats, unless it is a mean over the data, so it matters if it is
half a nat, or a hundredth of all the progress. Noise may hide a fall. So it also counts if a
parameter has gone straight on from the start, and has hardly slowed.
"""

from functools import partial

import numpy as np

from monitor_core.analysis import Work, goals, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import ELEMENTS, Draws
from monitor_core.analysis.timeline import Timeline
from monitor_core.health import curves, metrics
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report
from monitor_core.health.metrics import Metric
from monitor_core.health.parameters import evenly, listed, values
from monitor_core.protocol.records import Array

KIND = "not_converged"
RANK = 85
LANE = "slow"
_MOST_ROWS = 1 << 18
_PARTS = (10, 5)
"""A short stretch sees a fall that has only just slowed, and a long one a fall in much noise."""
_FEWEST_ROWS = 4
_ERRORS = 4
_NATS, _OF_ALL_PROGRESS = 0.5, 0.01
_POINTS, _NAMED = 64, 3
_STRAIGHT, _OF_ITS_PACE = 0.9, 0.5


def check(run: RunView, memo: Memo) -> Reports:
    bars = [bar for own in run.bars.values() for bar in own.values()]
    if run.live and not (bars and all(bar.done == bar.total for bar in bars)):
        return
    report = Report()
    every = metrics.of(run)
    # A network that is trained on an ELBO, such as a VAE, is stopped long before any optimum.
    is_a_training = any(each.is_held_out or each.kind == "term" for each in every) or any(
        each.description.layers for each in run.series()
    )
    for metric in every:
        series, implied = metric.series, metric.series.description.implied
        is_an_energy = statistics.place(series, (statistics.ERROR,)) is not None
        is_an_elbo = (implied and implied.variational) or (
            "elbo" in goals.words(metric.name) and not is_a_training
        )
        if metric.is_minimised and (is_an_energy or is_an_elbo):
            key = f"end of {series.folder} {metric.leaf}"
            work = partial(_judge, metric, _NATS if is_an_elbo else np.inf)
            report += yield from memo.recall(key, Report, (series.version, metric.sign), work)
            yield report


def _judge(metric: Metric, nats: float) -> Work[Report]:
    timeline = Timeline(most=_MOST_ROWS)
    yield from timeline.scan_all(metric.series.rows, metric.series.cuts)
    index, course = curves.values_at(metric, timeline.index)
    for own in np.split(np.arange(len(course)), np.flatnonzero(np.diff(index.chain)) + 1):
        if len(own) < _PARTS[0]:
            continue
        chain, fall = int(index.chain[own[0]]), _last_fall(course[own], nats)
        rows = fall[1] if fall else len(own) // _PARTS[-1]
        start, end = index.step[own[[-1 - rows, -1]]].tolist()
        drifting, is_under_way = yield from _drifting(metric.series, chain)
        if fall or is_under_way:
            text = f"{metric.name} is too noisy to show it, but the fit had not settled at its end."
            if fall:
                text = (
                    f"{metric.name} was still {'falling' if metric.sign > 0 else 'rising'} at its "
                    f"end, by {float(f'{fall[0]:.2g}'):,g} in the last {end - start:,} steps."
                )
            finding = metric.finding(
                *(chain, start, end),
                kind=KIND,
                severity="warning",
                title="not converged",
                text=metric.named(chain, text) + drifting,
                advice="The estimates may be far from their optimum. Take more steps, raise the "
                "learning rate, or start nearer.",
            )
            return Report(findings=[finding])
        yield
    return Report()


def _progress(course: Array) -> float:
    if not (rows := len(course) // _PARTS[0]):
        return 0.0
    return float(np.median(course[:rows]) - np.median(course[-rows:]))


def _last_fall(course: Array, nats: float) -> tuple[float, int] | None:
    """How far it fell, and in how many rows."""
    for parts in _PARTS:
        if (rows := len(course) // parts) >= _FEWEST_ROWS and (progress := _progress(course)) > 0:
            stretches = course[-2 * rows :].reshape(2, rows)
            levels = np.median(stretches, axis=1, keepdims=True)
            # The standard error of a median is 1.86 median deviations, over the root of the count.
            error = 1.86 * np.hypot(*np.median(np.abs(stretches - levels), axis=1)) / np.sqrt(rows)
            fall = float(levels[0, 0] - levels[1, 0])
            if fall > max(_ERRORS * error, min(nats, _OF_ALL_PROGRESS * progress)):
                return fall, rows
    return None


def _drifting(loss: CurrentSeries, chain: int) -> Work[tuple[str, bool]]:
    """A sentence on the parameters that ended on a straight course, and whether one kept pace."""
    if not (series := loss.beside("params")):
        return "", False
    draws = yield from Draws.of(series, None, all_chains=True)
    if chain not in draws.chains or draws.length < _POINTS // 4 or not len(draws.elements):
        return "", False
    own = draws.only(np.array([draws.chains.index(chain)]), evenly(draws.length, _POINTS))
    (path,) = yield from values(own, np.arange(min(len(draws.elements), ELEMENTS)))
    moves = np.diff(path, axis=0)
    late = moves[-len(moves) // _PARTS[-1] :]
    pace, straight = np.abs(late.mean(axis=0)), np.flatnonzero(_is_straight(late))
    keeps_pace = _is_straight(moves) & (pace > _OF_ITS_PACE * np.abs(moves.mean(axis=0)))
    names = [draws.name(at) for at in straight[np.argsort(-pace[straight], kind="stable")][:_NAMED]]
    text = f" Still on the move: {listed(names, len(straight) - _NAMED)}." if names else ""
    return text, bool(keeps_pace[straight].any())


def _is_straight(moves: Array) -> Array:
    return np.asarray(np.abs(moves.sum(axis=0)) > _STRAIGHT * np.abs(moves).sum(axis=0))
