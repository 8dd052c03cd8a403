"""Finds nothing, but gives the table of a sampler's chains: what each costs, and how it fares."""

from functools import partial

import numpy as np

from monitor_core.analysis import Work, statistics
from monitor_core.analysis.current import WARMUP, CurrentSeries
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline
from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import ChainRow, ChainTable, Report
from monitor_core.protocol.layout import FIRST_LEAF, WALL_TIME
from monitor_core.protocol.records import Array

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
            version = cut, [(each.folder, each.version) for each in stages]
            work = partial(_table, name, stages, cut)
            table = yield from memo.recall(f"chains of {series.folder}", ChainTable, version, work)
            report += Report(chain_tables=[table] if table.rows else [])
            yield report


def _table(name: str, stages: list[CurrentSeries], cut: int | None) -> Work[ChainTable]:
    """From the statistics of each stage. A chain has the row of the latest that it has reached."""
    rows: dict[int, ChainRow] = {}
    for series in stages:
        timeline = series.shared(Timeline, None, None, statistics.MOST_ROWS)
        yield from timeline.scan_all(series.rows, series.cuts)
        index = timeline.index
        early = (index.step < (cut or 0)) | (series.role == "warmup_statistics")
        for warming_up in (True, False):
            rows |= _rows(series, index.only(early == warming_up), warming_up, timeline.stride)
            yield
    drawn = [row for row in rows.values() if not row.warming_up]
    divergences = [row.divergences for row in drawn if row.divergences is not None]
    gradients = [row.gradients * row.iterations for row in drawn if row.gradients is not None]
    return ChainTable(
        series=name,
        rows=[rows[chain] for chain in sorted(rows)[:_ROWS]],
        chains=len(rows),
        divergences=sum(divergences) if divergences else None,
        gradients=round(sum(gradients)) if gradients else None,
    )


def _rows(
    series: CurrentSeries, index: RowIndex, warming_up: bool, stride: int
) -> dict[int, ChainRow]:
    if not len(index.row):
        return {}
    chains, starts, counts = np.unique(index.chain, return_index=True, return_counts=True)
    ends = starts + counts - 1

    def read(paths: tuple[str, ...], rows: Array) -> Array:
        if (at := statistics.place(series, paths)) is None:
            return np.full(len(rows), np.nan)
        return series.rows.take(FIRST_LEAF + at, rows).ravel().astype(float)

    # The time between two attempts is no sampling.
    times = series.rows.take(WALL_TIME, index.row)
    goes_on = np.append((np.diff(index.chain) == 0) & (np.diff(index.attempt) == 0), False)
    seconds = np.add.reduceat(np.diff(times, append=0) * goes_on, starts)
    columns = {
        "step_size": read(statistics.STEP_SIZE, index.row[ends]),
        "gradients": np.add.reduceat(read(statistics.LEAPFROG_STEPS, index.row), starts) / counts,
        "seconds": np.where(seconds > 0, seconds, np.nan)
        / (stride * np.add.reduceat(goes_on, starts, dtype=int)),
        "divergences": np.add.reduceat(read(statistics.DIVERGING, index.row), starts).round(),
    }
    return {
        chain: ChainRow(
            chain=chain,
            name=series.chain_name(chain),
            warming_up=warming_up,
            iterations=stride * int(counts[at]),
            **{name: x[at] if np.isfinite(x[at]) else None for name, x in columns.items()},
        )
        for at, chain in enumerate(chains.tolist())
    }
