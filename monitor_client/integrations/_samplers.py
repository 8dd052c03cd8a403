"""This module records any sampler's draws and statistics, under the names that ArviZ uses."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client.integrations._monitor import Monitor, own_chain
from monitor_core.analysis.current import DRAWS, PARTICLE_WEIGHT, STATISTICS, WARMUP
from monitor_core.analysis.statistics import DEPTH_LIMIT, USUAL_DEPTH_LIMIT
from monitor_core.protocol import limits

_PARTICLES_AT_ONCE = limits.CHAINS // 16
"""Each takes a lane of a call, and so does each of the chains that run side by side."""


def series(*, warmup: bool) -> tuple[str, str]:
    """The names of the draws and of the statistics."""
    stage = WARMUP if warmup else ""
    return stage + DRAWS, stage + STATISTICS


def depth_limit(limit: Any) -> dict[str, Any]:
    """As a statistic, if health could not presume it."""
    usual = limit is None or (isinstance(limit, int) and limit == USUAL_DEPTH_LIMIT)
    return {} if usual else {DEPTH_LIMIT: jnp.asarray(limit)}


def record(
    monitor: Monitor,
    draw: Any,
    statistics: dict[str, Any],
    step: Any = None,
    *,
    warmup: bool,
    when: Any = True,
    chain: Any = None,
) -> None:
    """The draws are thinned, and the statistics are all kept."""
    for_draws, for_statistics = series(warmup=warmup)
    monitor.record(for_draws, draw, step, every=monitor.every, when=when, chain=chain)
    if statistics:
        statistics = _for_each_chain(statistics, chain)
        monitor.record(for_statistics, statistics, step, when=when, chain=chain)


def record_particles(
    monitor: Monitor, particles: Any, weights: Any, *, when: Any = True, chain: Any = None
) -> None:
    """A population as the draws of one chain, in place of the last. None is for equal weights."""
    first = next((leaf for leaf in jax.tree.leaves(particles) if jnp.size(leaf)), None)
    if first is None:
        return
    count, monitor = len(first), monitor.overwriting()
    weights = jnp.full(count, 1 / count) if weights is None else weights
    chain = own_chain(first.ravel()[0]) if chain is None else chain

    def each(particle: Any, weight: Any, index: Any) -> None:
        monitor.record(STATISTICS, {PARTICLE_WEIGHT: weight}, index, when=when, chain=chain)
        monitor.record(DRAWS, particle, index, when=when, chain=chain)

    whole = particles, weights, jnp.arange(count)
    for start in range(0, count, _PARTICLES_AT_ONCE):
        jax.vmap(each)(*jax.tree.map(itemgetter(slice(start, start + _PARTICLES_AT_ONCE)), whole))


def _for_each_chain(statistics: dict[str, Any], chain: Any) -> dict[str, Any]:
    """With a vector of chains, a statistic that they share is repeated for each."""
    if not np.ndim(chain):
        return statistics
    spread = lambda x: x if np.ndim(x) else jnp.broadcast_to(x, np.shape(chain))
    return jax.tree.map(spread, statistics)  # type: ignore[no-any-return]
