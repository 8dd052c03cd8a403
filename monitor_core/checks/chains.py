"""Finds nothing, but gives the table of a sampler's chains: what each costs, and how it fares."""

from functools import partial

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.current import WARMUP, CurrentSeries
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import ChainRow, ChainTable, Report
from monitor_core.protocol.layout import WALL_TIME

RANK = 99
LANE = "slow"
_ROWS = 64


def check(run: RunView, memo: Memo) -> Reports:
    report, fits = Report(), {}
    for series in (*run.current.with_role("warmup"), *run.current.with_role("draws")):
        fits[series.name.replace(WARMUP, "") if series.role == "warmup" else series.name] = series
    for name, series in fits.items():
        stages = [own for each in (series.warmup, series) if each and (own := each.statistics)]
        if stages and not series.is_particles:
            cut = series.warmup_end(run.warmup)
            version = cut, series.chain_name(0), [(each.folder, each.version) for each in stages]
            work = partial(_table, name, stages, cut)
            table = yield from memo.recall(f"chains of {series.folder}", ChainTable, version, work)
            report += Report(chain_tables=[table] if table.rows else [])
            yield report


def _table(name: str, stages: list[CurrentSeries], cut: int | None) -> Work[ChainTable]:
    """From the statistics of each stage. A chain has the row of the latest that it has reached."""
    rows: dict[int, ChainRow] = {}
    is_whole = has_each_step = True
    for series in stages:
        timeline = series.shared(Timeline, None, None, statistics.MOST_ROWS)
        yield from timeline.scan_all(series.rows, series.cuts)
        index = timeline.index
        early = np.full(len(index.row), series.role == "warmup_statistics")
        early |= cut is not None and index.step < cut
        is_whole = not timeline.thinned
        has_each_step = statistics.has_every_step(index)
        for warming_up in (True, False):
            rows |= _rows(series, index.only(early == warming_up), warming_up, is_whole)
            yield
    drawn = [row for row in rows.values() if not row.warming_up]
    counts = {row.chain: row.divergences for row in drawn if row.divergences is not None}
    gradients = [row.gradients * row.iterations for row in drawn if row.gradients is not None]
    is_one_fit = not stages[-1].groups  # or no ESS would be of all those gradients
    return ChainTable(
        series=name,
        rows=[rows[chain] for chain in sorted(rows)[:_ROWS]],
        chains=len(rows),
        divergences={chain: n for chain, n in counts.items() if n} if counts else None,
        gradients=round(sum(gradients)) if gradients and has_each_step and is_one_fit else None,
    )


def _rows(
    series: CurrentSeries, index: RowIndex, warming_up: bool, is_whole: bool
) -> dict[int, ChainRow]:
    if not len(index.row):
        return {}
    chains, starts, counts = np.unique(index.chain, return_index=True, return_counts=True)
    ends = starts + counts - 1

    # The time between two attempts is no sampling.
    times = series.rows.take(WALL_TIME, index.row)
    goes_on = np.append((np.diff(index.chain) == 0) & (np.diff(index.attempt) == 0), False)
    seconds = np.add.reduceat(np.diff(times, append=0) * goes_on, starts)
    spanned = np.add.reduceat(np.diff(index.step, append=0) * goes_on, starts)
    diverged = np.add.reduceat(
        statistics.column(series, statistics.DIVERGING, index.row), starts
    ).round()
    columns = {
        "step_size": statistics.column(series, statistics.STEP_SIZE, index.row[ends]),
        "gradients": np.add.reduceat(statistics.gradients(series, index), starts) / counts,
        "seconds": np.where(seconds > 0, seconds, np.nan) / spanned,
        "divergences": np.where(is_whole, diverged, np.nan),
    }
    return {
        chain: ChainRow(
            chain=chain,
            name=series.chain_name(chain),
            warming_up=warming_up,
            iterations=int(index.step[ends[at]] - index.step[starts[at]]) + 1,
            **{name: x[at] if np.isfinite(x[at]) else None for name, x in columns.items()},
        )
        for at, chain in enumerate(chains.tolist())
    }
