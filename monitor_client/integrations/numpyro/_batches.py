"""This module numbers the draws of a fit that is sampled in batches, as ``extend=True`` asks.

A batch begins where the last one ended. One that is drawn again, from the same state with the same
key, begins where it did before, so that no draw counts twice. A process that has seen no batch of
the fit, as after pre-emption, goes by the count of iterations in NumPyro's state.
"""

from hashlib import blake2b
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client import notices
from monitor_client.integrations.numpyro._kernel import holders

_HINT = (
    "this run() goes on from an earlier one, and its draws take that one's place on the page and "
    "in to_arviz. To add them to it, write monitor(mcmc, extend=True)."
)
_UNKNOWN = (
    "extend=True cannot tell how many draws came before post_warmup_state, so they are numbered "
    "from 0 and take the place of any earlier ones. Give MCMC the num_warmup that the fit began "
    "with, and use a kernel whose state counts its iterations in `i`, as NumPyro's own do."
)
_NO_WARMUP = (
    "num_warmup is 0, so extend=True takes all {:,} iterations of post_warmup_state for earlier "
    "draws. If the fit began with a warm-up, give MCMC that num_warmup: NumPyro will not repeat "
    "it, and the draws will be numbered without a gap."
)


class Start(NamedTuple):
    step: Any = 0
    afresh: bool = True
    """Whether it replaces the stored draws from that step on."""


class Batches:
    """Of the latest fit under one name, in one run."""

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}
        self._end: int | None = None
        """The step after the last batch that ran to its end."""
        self._is_whole = True
        self._warn = notices.Once()

    def begin(self, mcmc: Any, key: Any, extend: bool) -> Start:
        state, start = mcmc.post_warmup_state, Start()
        mark = _fingerprint(key, state) if extend and state is not None else b""
        if state is not None and extend:
            start = self._going_on(mcmc, mark)
        elif state is not None and (_draws_so_far(mcmc) or 0) > 0:
            self._warn("hint", _HINT)
        self._starts = {known: at for known, at in self._starts.items() if at < start.step}
        self._starts[mark], self._end, self._is_whole = start.step, start.step, False
        return start

    def end(self, draws: int) -> None:
        self._end, self._is_whole = (self._end or 0) + draws, True

    def _going_on(self, mcmc: Any, mark: bytes) -> Start:
        if mark in self._starts:
            return Start(self._starts[mark])
        if self._end is not None:
            return Start(self._end, afresh=not self._is_whole)
        if (draws := _draws_so_far(mcmc)) is None or draws < 0:
            self._warn("unknown", _UNKNOWN)
            return Start()
        if draws and not mcmc.num_warmup:
            self._warn("no warm-up", _NO_WARMUP.format(int(draws) * mcmc.thinning))
        return Start(int(draws))


def traced_start(mcmc: Any, extend: bool) -> Start:
    """For a ``run`` under ``jit`` or ``vmap``, which the host does not see begin."""
    if not extend or mcmc.post_warmup_state is None:
        return Start()
    if (draws := _draws_so_far(mcmc)) is None:
        notices.warn(_UNKNOWN)
        return Start()
    return Start(jnp.maximum(draws, 0))


def _draws_so_far(mcmc: Any) -> Any:
    for holder in holders(mcmc.post_warmup_state):
        if (iterations := getattr(holder, "i", None)) is not None:
            return (jnp.max(iterations) - mcmc.num_warmup) // mcmc.thinning
    return None


def _fingerprint(key: Any, state: Any) -> bytes:
    digest = blake2b()
    for leaf in jax.tree.leaves((key, state)):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        digest.update(np.asarray(leaf).tobytes())
    return digest.digest()
