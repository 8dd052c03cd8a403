"""This module ends a sampler's loop of fixed length early, once its draws have converged.

An exception would lose the draws. So the loop runs to its end, but skips every iteration beyond
those that the host has allowed. The host allows them a block at a time. Once it hears of
convergence, it allows every chain the same last iteration, so that all have as many draws.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client import runtime
from monitor_client.buffering import pace
from monitor_client.lifecycle import active
from monitor_client.recording.recorder import Recorder
from monitor_client.recording.stop_on import ending_on
from monitor_client.tracing.ask import ask
from monitor_core.protocol.records import Array

_BLOCKS_AT_ONCE = 5
"""Of the tape's. A stop is seconds late anyway, and each question costs a callback."""


class Allowance(NamedTuple):
    """What the loop carries."""

    iterations: jax.Array
    block: jax.Array
    stamp: jax.Array

    @classmethod
    def first(cls) -> Self:
        return cls(jnp.int32(1), jnp.int32(1), jnp.int32(pace.UNTIMED))

    def renewed(self, done: jax.Array, answer: Callable[[Array], Array]) -> "Allowance":
        """After the iteration that brings the loop to ``done``: the last, if none is added."""
        renew = lambda: Allowance(*ask(answer, len(self), jnp.stack(self)))
        return lax.cond(done == self.iterations, renew, lambda: self)  # type: ignore[no-any-return]


class Finish:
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
    def of(cls, series: str, chains: int, ends: range, obstacle: str | None) -> Self | None:
        """None unless the run stops on ``Converged``. ``obstacle`` is why this fit cannot."""
        recorder = active.current() if active.opened() else None
        if recorder is None or not recorder.conditions.stop_on.criterion:
            return None
        if runtime.process_count() > 1:  # one host would wait for another in a collective
            obstacle = "the hosts of a job cannot agree on the last draw. Set num_samples instead"
        if obstacle:
            recorder.conditions.cannot_converge(obstacle)
            return None
        return cls(recorder, series, chains, ends)

    @property
    def draws(self) -> int | None:
        """In each chain, if the loop was cut short."""
        return None if self.end == self._ends[-1] else self._ends.index(self.end) + 1

    def answer(self, question: Array) -> Array:
        done, block, stamp = question.tolist()
        seconds = pace.seconds_since(stamp)
        block = pace.next_block(block, seconds and seconds / _BLOCKS_AT_ONCE)
        with self._guard:
            if self.draws is None:
                self._decide()
            allowed = min(done + block, self.end)
            self._furthest = max(self._furthest, allowed)
        return np.array([allowed, block, pace.stamp()], np.int32)

    def _decide(self) -> None:
        found = self._recorder.conditions.convergence
        if found and self._series in found.series and found.chains >= self._chains:
            self.end = self._ends[bisect_left(self._ends, self._furthest)]
            if self.draws is not None:
                self._recorder.cut_short(ending_on(found))
