"""Reads what a sampler says about its own transitions, such as which diverged."""

from dataclasses import dataclass

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import is_real
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.layout import FIRST_LEAF
from monitor_core.protocol.records import Array

DIVERGING = ("diverging", "is_divergent")
ENERGY = ("energy",)
LOG_DENSITY = ("lp", "logdensity", "log_density", "logp", "log_prob")
LEAPFROG_STEPS = ("n_steps", "num_steps", "num_integration_steps")
THINNING = "thinning"
"""How many transitions a row stands for, where the library keeps only the last of them."""
STEP_SIZE = ("step_size",)
TREE_DEPTH = ("tree_depth", "num_trajectory_expansions")
DEPTH_LIMIT = "max_tree_depth"
USUAL_DEPTH_LIMIT = 10
"""Of NUTS in every library. A sampler with another limit records it beside its statistics."""

SMC, TEMPERATURE, PARTICLES_ESS = "smc", "temperature", "ess"
"""The series that SMC records beside its particles, and two of its leaves."""
FULL_TEMPERATURE = 1 - 1e-6
"""A sum of steps may fall short of 1 by rounding."""

MEAN, ERROR = "mean", "error_of_mean"
"""The leaves of a Monte Carlo estimate, as NetKet calls them."""
ROUGH_FIGURES = (ERROR, "tau_corr", "R_hat")
"""Beside such a mean. They are NaN when they cannot be estimated, which is no fault."""

MOST_ROWS = 4_000_000


@dataclass(frozen=True)
class Statistic:
    folder: str
    leaf: int
    index: RowIndex
    values: Array
    thinned: bool


def read(
    draws: CurrentSeries, paths: tuple[str, ...], warmup: int | None
) -> Work[Statistic | None]:
    """The statistic with one of these paths, of every chain of the fit, however ragged they are."""
    return of(draws.statistics, paths, warmup, draws)


def of(
    series: CurrentSeries | None,
    paths: tuple[str, ...],
    warmup: int | None,
    fit: CurrentSeries | None = None,
) -> Work[Statistic | None]:
    """The same, from any series. ``fit`` may confine it to a group of lanes."""
    if series is None or (at := place(series, paths)) is None:
        return None
    timeline = series.shared(Timeline, None, warmup, MOST_ROWS)  # of all chains
    yield from timeline.scan_all(series.rows, series.cuts)
    index = fit.of_its_group(timeline.index) if fit else timeline.index
    values = series.rows.take(FIRST_LEAF + at, index.row).ravel()
    return Statistic(series.folder, at, index, values, timeline.thinned)


def gradients(series: CurrentSeries, index: RowIndex) -> Array:
    """For each of these rows, those that it took. NaN if they are not recorded."""
    return column(series, LEAPFROG_STEPS, index.row) * column(series, (THINNING,), index.row, 1)


def has_every_step(index: RowIndex) -> bool:
    return not ((np.diff(index.step) > 1) & (np.diff(index.chain) == 0)).any()


def column(
    series: CurrentSeries, paths: tuple[str, ...], rows: Array, missing: float = np.nan
) -> Array:
    if (at := place(series, paths)) is None:
        return np.full(len(rows), missing, float)
    return series.rows.take(FIRST_LEAF + at, rows).ravel().astype(float)


def place(series: CurrentSeries, paths: tuple[str, ...]) -> int | None:
    """Of the real scalar with one of these paths, among the leaves."""
    leaves = enumerate(series.layout.leaves)
    return next((at for at, x in leaves if x.path in paths and x.size == 1 and is_real(x)), None)
