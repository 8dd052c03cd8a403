"""What all samplers share: their series, under the names that ArviZ uses, and stopping early."""

import math
import threading
from bisect import bisect_left
from operator import itemgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client import runtime
from monitor_client.integrations._monitor import Monitor
from monitor_client.lifecycle import active
from monitor_client.recording.recorder import Recorder
from monitor_client.recording.stop_on import ending_on
from monitor_client.tracing import emit, hosts
from monitor_core.analysis import divergent
from monitor_core.analysis.current import DRAWS, PARTICLE_WEIGHT, STATISTICS, WARMUP
from monitor_core.analysis.statistics import DEPTH_LIMIT, USUAL_DEPTH_LIMIT
from monitor_core.protocol import limits

MASS = "inverse_mass_matrix"
"""The series with its diagonal, now and then during the warm-up."""

_PARTICLES_AT_ONCE = limits.CHAINS // 16
"""Each takes a lane of a call, and so does each of the chains that run side by side."""


def series(*, warmup: bool) -> tuple[str, str]:
    """The names of the draws and of the statistics."""
    stage = WARMUP if warmup else ""
    return stage + DRAWS, stage + STATISTICS


def depth_limit(limit: Any) -> dict[str, Any]:
    """The limit of a tree's depth as a statistic, unless it is the one that the checks presume."""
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
    """The draws are thinned. The statistics are all kept, and so are the divergent draws, apart."""
    for_draws, for_statistics = series(warmup=warmup)
    monitor.record(for_draws, draw, step, every=monitor.every, when=when, chain=chain)
    if statistics:
        statistics = _for_each_chain(statistics, chain)
        monitor.record(for_statistics, statistics, step, when=when, chain=chain)
    if monitor.every > 1 and not warmup and "diverging" in statistics:
        diverged = statistics["diverging"].astype(bool) & when
        if diverged.ndim == np.ndim(chain):
            monitor.record(divergent.SERIES, draw, step, when=diverged, chain=chain)


def diagonal(matrix: Any, position: Any, chain_axes: int) -> Any:
    """Of a mass matrix, whether dense or not, in the shapes of ``position``."""
    if matrix.ndim == chain_axes + 2:
        matrix = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    leaves, tree = jax.tree.flatten(position)
    ends = np.cumsum([math.prod(np.shape(leaf)[chain_axes:]) for leaf in leaves])
    if matrix.shape[-1:] != (ends[-1],):
        return None
    parts = zip(jnp.split(matrix, ends[:-1], axis=-1), leaves, strict=True)
    return jax.tree.unflatten(tree, [part.reshape(np.shape(leaf)) for part, leaf in parts])


def record_particles(
    monitor: Monitor, particles: Any, weights: Any, *, when: Any = True, chain: Any = None
) -> None:
    """Records particles as one chain's draws, in place of the last. ``weights`` may be None."""
    first = next((leaf for leaf in jax.tree.leaves(particles) if jnp.size(leaf)), None)
    if first is None:
        return
    count, monitor = len(first), monitor.overwriting()
    weights = jnp.full(count, 1 / count) if weights is None else weights
    chain = _own_chain(first.ravel()[0]) if chain is None else chain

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


def across_hosts(chain: Any, chains: int) -> Any:
    """The number of ``chain`` in a multi-host job, where each process has ``chains`` of its own."""
    return hosts.number(np.int32(0)) * chains + chain


def _own_chain(mapped: jax.Array) -> jax.Array:
    """The chain that a row with this scalar would get by itself, under ``vmap`` or ``pmap``."""
    return _lane(lax.stop_gradient(mapped), jnp.int32(emit.device()))  # type: ignore[no-any-return]


@jax.custom_batching.custom_vmap
def _lane(mapped: jax.Array, outer: jax.Array) -> jax.Array:
    return outer


@_lane.def_vmap
def _lanes(size: int, _: Any, mapped: jax.Array, outer: jax.Array) -> tuple[jax.Array, bool]:
    return _lane(mapped[0], outer) * size + jnp.arange(size, dtype=np.int32), True


# Ending a loop of fixed length early, once its draws have converged
#
# An exception would lose the draws. But the host allows the loop its iterations a block at a time.
# Once it learns of convergence, it allows every chain the same last iteration, so that all have as
# many draws.


class EarlyStop:
    """The host's side, for one fit."""

    def __init__(self, recorder: Recorder, series: str, chains: int, ends: range) -> None:
        """``ends`` are the counts of iterations at which the loop may end, its full length last."""
        self.end = ends[-1]
        self._recorder = recorder
        self._series = series
        self._chains = chains
        self._ends = ends
        self._furthest = 0
        self._guard = threading.Lock()

    @classmethod
    def of(cls, monitor: Monitor, chains: int, ends: range, obstacle: str | None) -> Self | None:
        """For the loop inside ``monitor.running``. None unless the run stops on ``Converged``.

        ``obstacle`` says why this fit cannot stop early, if it cannot.
        """
        recorder = active.current() if active.opened() else None
        if recorder is None or not recorder.conditions.stop_on.criterion:
            return None
        if not monitor.stoppable:
            obstacle = "it runs under jit or vmap. Call run outside them"
        if runtime.process_count() > 1:  # one host would wait for another in a collective
            obstacle = "the hosts of a job cannot agree on the last draw. Set num_samples instead"
        if obstacle:
            recorder.conditions.cannot_converge(obstacle)
            return None
        return cls(recorder, monitor.prefix + DRAWS, chains, ends)

    @property
    def draws(self) -> int | None:
        """How many each chain has, if the loop was cut short."""
        return None if self.end == self._ends[-1] else self._ends.index(self.end) + 1

    def allow(self, wanted: int) -> int:
        """How many iterations a chain may do in all, if it would like to do ``wanted``."""
        with self._guard:
            if self.draws is None:
                self._decide()
            allowed = min(wanted, self.end)
            self._furthest = max(self._furthest, allowed)
        return allowed

    def _decide(self) -> None:
        found = self._recorder.conditions.convergence
        if found and self._series in found.series and found.chains >= self._chains:
            self.end = self._ends[bisect_left(self._ends, self._furthest)]
            if self.draws is not None:
                self._recorder.cut_short(ending_on(found))
