"""Finds a training loss that leapt up and came back. It reads every row, a stretch at a time.

A spike must be large, against what the loss had gained by then. It must also be out of character.
A loss with heavy tails has a high row now and then, so one row alone must be far beyond where those
tails lead. Nor does a row count that is odd in every epoch, as a smaller last batch is.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import count_chains
from monitor_core.analysis.estimates import special
from monitor_core.analysis.rows import NO_ROWS, track_keys
from monitor_core.health import aims, curves, metrics, trends, window
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report
from monitor_core.health.metrics import Metric
from monitor_core.protocol.records import Array

KIND, RANK, LANE = "spike", 27, "slow"

_CONTEXT = 400
"""The rows on each side that show what is usual."""
_LARGE, _LARGE_IF_LONE = 0.75, 1.5
"""Of the gain so far. A warm restart gives back less."""
_LARGE_IF_UNIQUE, _MANYFOLD = 0.25, 10
"""Restarts come again and again, so less will do for a rise like no other, if it is manyfold."""
_LARGE_IF_SUDDEN, _SUDDEN = 0.05, 50
"""No update undoes so much at once: it takes a bad batch to be 50 times the rows before."""
_LARGER_THAN_AN_EXAMPLE = 8
"""A last batch may be one example, which may be several times worse than a guess."""
_MOST_TRIED = 20
_LONGEST_EPOCH = 4096


class _Spike(BaseModel):
    chain: int
    step: int
    until: int | None
    """The step at which it was back, if it is."""
    usual: float
    peak: float
    is_sudden: bool
    is_mild: bool
    """Whether it is so mild that the rest of the run may yet show to be in character."""


class _Spikes(BaseModel):
    found: list[_Spike]


def check(run: RunView, memo: Memo) -> Reports:
    every = metrics.of(run)
    losses = [each for each in aims.foremost(every) if each.is_minimised]
    if not losses or any(each.kind in ("return", "rival") for each in every):
        return
    metric, series = losses[0], losses[0].series
    known = yield from trends.of(metric, memo)
    starts = {chain: (each.start, each.outcome == "improved") for chain, each in known.items()}
    spikes: list[_Spike] = []
    for start in range(0, series.rows.count, window.READ_ROWS):
        margin = min(_CONTEXT * count_chains(series.chains), window.READ_ROWS)
        stop = min(start + window.READ_ROWS + margin, series.rows.count)
        work = partial(_search, metric, starts, max(start - margin, 0), start, stop)
        key = f"spikes of {series.folder} {metric.leaf} {start}"
        version = stop, series.cuts.table(), metric.sign, bool(series.repeats), starts
        spikes += (yield from memo.recall(key, _Spikes, version, work)).found
    if spikes := [
        each for each in spikes if not (run.live and (each.until is None or each.is_mild))
    ]:
        yield _report(metric, sorted(spikes, key=lambda each: each.step))


def _report(metric: Metric, spikes: list[_Spike]) -> Report:
    first = spikes[0]
    usual, peak = trends.figures(metric.sign * first.usual, metric.sign * first.peak)
    back = "" if first.until is None else f", and was back by step {first.until:,}"
    text = f"{metric.name} leapt from {usual} to {peak} at step {first.step:,}{back}."
    if later := [each.step for each in spikes[1:] if each.chain == first.chain]:
        text += f" It did so again at step {later[0]:,}" + ", and later" * (len(later) > 1) + "."
    advice = "Lower the learning rate, or clip the gradients."
    if first.is_sudden:
        advice = (
            f"Look at the batches up to step {first.step:,}. If they are sound, {advice.lower()}"
        )
    finding = metric.finding(
        first.chain,
        first.step,
        until=first.until,
        positive=first.usual > 0 and metric.sign > 0,
        kind=KIND,
        severity="warning",
        title="spike",
        text=metric.named(first.chain, text),
        advice=advice,
    )
    return Report(findings=[finding])


def _search(
    metric: Metric, starts: Mapping[int, tuple[float, bool]], since: int, start: int, stop: int
) -> Work[_Spikes]:
    """Those that begin in the stretch from the row ``start``. The other rows are its context."""
    series, found = metric.series, []
    index = window.with_rows(series, NO_ROWS, series.rows.index(since, stop))
    if not len(index.row):
        return _Spikes(found=[])
    index, values = curves.values_at(metric, index)
    firsts = np.unique(track_keys(index.chain, index.attempt), return_index=True)[1].tolist()
    for first, last in zip(firsts, [*firsts[1:], len(values)], strict=False):
        first += curves.without_placeholder(metric, values[first:last])
        own, chain = index.only(slice(first, last)), int(index.chain[first])
        if chain not in starts:
            continue
        for at, spike in _spikes(chain, own.step, values[first:last], *starts[chain]):
            found += [spike] * bool(start <= own.row[at] < start + window.READ_ROWS)
        yield
    return _Spikes(found=found)


def _spikes(
    chain: int, steps: Array, values: Array, start: float, has_improved: bool
) -> Iterator[tuple[int, _Spike]]:
    """Each with its first row."""
    width = 16 if len(values) >= 128 else 4
    if len(values) <= 2 * width:
        return
    medians = np.median(values[: len(values) // width * width].reshape(-1, width), axis=1)
    feet = np.concatenate([medians[:2], np.minimum(medians[:-1], medians[1:])])
    usual = np.repeat(feet, width)[: len(values)]
    excess, gain = values - usual, np.maximum(start - usual, 0 if has_improved else np.abs(usual))
    excess[: 2 * width] = 0  # there it is the fall, and no noise
    large = excess > _LARGE * gain
    large |= (excess > _LARGE_IF_SUDDEN * gain) & (usual > 0) & (values > _SUDDEN * usual)
    large |= (excess > _LARGE_IF_UNIQUE * gain) & (usual > 0) & (values > _MANYFOLD * usual)
    high, resume = np.flatnonzero(large & (excess > 0)), 2 * width
    for _ in range(_MOST_TRIED):
        if not len(high := high[high >= resume]):
            return
        at, foot = int(high[0]), usual[high[0]]
        before = slice(max(at - _CONTEXT, 0), at - width // 4)
        common, rare = _tails(values[before], excess[before])
        is_down = np.append(
            values[at + 1 :] < foot + max(min(gain[at], excess[at]) / 2, rare), True
        )
        back = resume = at + 1 + int(np.argmax(is_down))
        rises = values[at:back] - foot
        height, pair = rises.max(), np.minimum(rises[1:], rises[:-1]).max(initial=0)
        if back == len(values) and len(rises) > width:  # that is a blow-up, if anything
            return
        is_sudden = bool(rises[0] > rises[:width].max() / 4 and excess[at - 1] < rises[0] / 4)
        is_abrupt = is_sudden and 0 < _SUDDEN * values[at - width : at].max() < values[at]
        is_lone, peak = pair <= max(4 * rare, height / 10), at + int(np.argmax(rises))
        is_mild = bool(is_lone and height < _LARGER_THAN_AN_EXAMPLE * gain[at])
        if height < (_LARGE_IF_LONE if is_lone else _LARGE) * gain[at] and not is_abrupt:
            rows = np.arange(1, len(medians)) * width
            bumps = np.diff(medians)[(rows < at - 2 * width) | (rows > back + 2 * width)]
            is_mild = height > _LARGE_IF_UNIQUE * gain[at] and height / 8 > bumps.max(initial=0)
            if is_lone or not is_mild:
                continue
        if is_lone and (
            height <= rare * np.clip(np.nan_to_num(rare / common), 2.5, 10) ** 2
            or (is_mild and _recurs(steps, values, usual, peak))
            or _has_lesser_peers(excess, height, at, width)
        ):
            # Early on, many rows that are merely noisy pass for large.
            high = high[(excess[high] > 2 * height) | (high > at + _CONTEXT // 4)]
            continue
        while at > 2 * width and values[at - 1] - foot > max(3 * rare, height / 100):
            at -= 1
        until, resume = steps[back] if back < len(steps) else None, back + 2 * width
        figures = {"usual": foot, "peak": foot + height, "is_sudden": is_sudden, "is_mild": is_mild}
        yield at, _Spike(chain=chain, step=steps[at], until=until, **figures)


def _tails(values: Array, excess: Array) -> tuple[np.float64, np.float64]:
    """How far above the usual one row in 5 is, and one in 50."""
    noise = np.float64(trends.noise_of(values))
    common, rare = np.quantile(excess, [0.8, 0.98])
    return max(common, noise), max(rare, 2.5 * noise)


def _has_lesser_peers(excess: Array, height: float, at: int, width: int) -> bool:
    """Whether other rows fill the gap between this one and the rest, as in a heavy tail."""
    since = np.arange(len(excess)) - at
    apart = (since < -1) | (since > 4 * width)
    peers = np.flatnonzero(apart & (excess > height / 6) & (excess < height / 2))[:_MOST_TRIED]
    # Not those in the wake of another spike.
    return sum(excess[max(row - width, 0) : row + 1].max() < height / 2 for row in peers) >= 3


def _recurs(steps: Array, values: Array, usual: Array, at: int) -> bool:
    """Whether it may end an epoch, and the other epochs' last rows are odd too, high or low."""
    oddness = np.abs(np.log(values / usual) if values.min() > 0 else values - usual)
    surprise = -np.log((np.argsort(np.argsort(-oddness)) + 1) / len(values))
    lengths, step = np.arange(2, _LONGEST_EPOCH), steps[at]
    lengths = lengths[(step % lengths == 0) | ((step + 1) % lengths == 0)]
    for length in lengths:
        others = surprise[((steps - step) % length == 0) & (steps != step)]
        if len(others) and special().gammaincc(len(others), others.sum()) < 0.05 / len(lengths):
            return True
    return False
