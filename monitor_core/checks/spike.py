"""Finds a training loss that leapt up and came back. It reads every row, a stretch at a time.

A spike must be large, against what the loss had gained by then. It must also be out of character.
A loss with heavy tails has a high row now and then, so one row alone must be far beyond where those
tails lead. Nor does a row count that is odd in every epoch, as a smaller last batch is.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import count_chains
from monitor_core.analysis.rows import NO_ROWS, track_keys
from monitor_core.health import aims, curves, metrics, trends, window
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Report
from monitor_core.health.metrics import Metric
from monitor_core.protocol.records import Array

KIND, RANK, LANE = "spike", 27, "slow"

_CONTEXT = 400
"""The rows on each side that show what is usual."""
_LARGE = 0.75
"""Of the gain so far. A warm restart gives back less."""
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
    if spikes := [each for each in spikes if each.until is not None or not run.live]:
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
        advice = f"Look at the batch of step {first.step:,}. If it is sound, {advice.lower()}"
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
        for at, back, usual, peak, is_sudden in _spikes(values[first:last], *starts[chain]):
            if start <= own.row[at] < start + window.READ_ROWS:
                until = own.step[back] if back < len(own.step) else None
                where = {"chain": chain, "step": own.step[at], "until": until}
                found.append(_Spike(**where, usual=usual, peak=peak, is_sudden=is_sudden))
        yield
    return _Spikes(found=found)


def _spikes(
    values: Array, start: float, has_improved: bool
) -> Iterator[tuple[int, int, float, float, bool]]:
    """Each one's first row, the row at which it is back, its foot and peak, and if it is sudden."""
    width = 16 if len(values) >= 128 else 4
    if len(values) <= 2 * width:
        return
    medians = np.median(values[: len(values) // width * width].reshape(-1, width), axis=1)
    feet = np.concatenate([medians[:2], np.minimum(medians[:-1], medians[1:])])
    usual = np.repeat(feet, width)[: len(values)]
    excess, gain = values - usual, np.maximum(start - usual, 0 if has_improved else np.abs(usual))
    large = excess > _LARGE * gain
    large |= (excess > _LARGE_IF_SUDDEN * gain) & (_SUDDEN * usual > 0) & (_SUDDEN * usual < values)
    high, back = np.flatnonzero(large & (excess > 0)), 2 * width
    for _ in range(_MOST_TRIED):
        if not len(high := high[high >= back]):
            return
        at, foot = int(high[0]), usual[high[0]]
        # Early on, rows that are merely noisy pass for large, and there are many of them.
        before = slice(max(at - _CONTEXT, 0), at - width // 4)
        common, rare = _tails(values[before], excess[before])
        is_down = values[at:] < foot + max(_LARGE * gain[at] / 2, rare)
        is_down[0] = False
        back = at + (int(np.argmax(is_down)) if is_down.any() else len(is_down))
        rises = values[at:back] - foot
        if back == len(values) and len(rises) > width:  # that is a blow-up, if anything
            return
        is_sudden = rises[0] > rises[:width].max() / 4 and excess[at - 1] < rises[0] / 4
        if rises.max() < _LARGE * gain[at] and not (
            is_sudden and values[at] > _SUDDEN * values[at - width : at].max()
        ):
            continue
        if np.minimum(rises[1:], rises[:-1]).max(initial=0) <= 4 * rare:
            after = slice(back, back + _CONTEXT)
            if len(values[after]) >= width:
                common, rare = max((common, rare), _tails(values[after], excess[after]))
            if rises.max() <= rare * np.clip(np.nan_to_num(rare / common), 2.5, 10) ** 2:
                high = high[(high < at) | (excess[high] > 4 * rare) | (high > at + _CONTEXT // 4)]
                continue
            peak = at + int(np.argmax(rises))
            if rises.max() < _LARGER_THAN_AN_EXAMPLE * gain[at] and _recurs(values, usual, peak):
                continue
        while at > 2 * width and values[at - 1] - foot > max(3 * rare, rises.max() / 100):
            at -= 1
        yield at, back, foot, foot + rises.max(), bool(is_sudden)


def _tails(values: Array, excess: Array) -> tuple[float, float]:
    """How far above the usual one row in 5 is, and one in 50."""
    noise = trends.noise_of(values)
    common, rare = np.quantile(excess, [0.8, 0.98])
    return max(common, np.float64(noise)), max(rare, np.float64(2.5 * noise))


def _recurs(values: Array, usual: Array, at: int) -> bool:
    """Whether the rows at some fixed period from this one are odd too, be it high or low."""
    oddness = np.abs(np.log(values / usual) if values.min() > 0 else values - usual)
    surprise = -np.log((np.argsort(np.argsort(-oddness)) + 1) / len(values))
    periods = range(2, min(len(values) // 3, _LONGEST_EPOCH))
    for period in periods:
        others = surprise[at % period :: period]
        count = len(others) - 1
        mean = (others.sum() - surprise[at]) / count
        # Chernoff's bound on the chance of so high a mean, for any of the periods.
        if mean > 1 and count * (mean - 1 - math.log(mean)) > math.log(10 * len(periods)):
            return True
    return False
