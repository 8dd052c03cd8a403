"""This module records variational inference: its loss and parameters, and what it then draws."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from blackjax.base import VIAlgorithm

from monitor_client.integrations import _samplers
from monitor_client.integrations._monitor import Monitor, aside

_LOSS, _PARAMS, _ELBO = "loss", "params", "elbo"


def monitored(algorithm: Any, monitor: Monitor, chain: Any) -> VIAlgorithm:
    def init(*args: Any, **kwargs: Any) -> Any:
        result = algorithm.init(*args, **kwargs)
        if type(result) is not tuple:
            return monitor.start_fit((_LOSS, _PARAMS), chain, result)
        # Pathfinder does all its work here, and returns an info too.
        state: Any = getattr(result[0], "path_states", result[0])
        if hasattr(state, _ELBO):
            monitor.record(_ELBO, jnp.max(state.elbo), 0, chain=chain)
        return result

    def step(*args: Any, **kwargs: Any) -> Any:
        state, info = result = algorithm.step(*args, **kwargs)
        if hasattr(info, _ELBO):  # what BlackJAX calls so is what it minimises
            loss = aside(info.elbo, info.elbo != 0)
            monitor.record(_LOSS, {"negative_elbo": loss}, chain=chain)
        if hasattr(state, "opt_state"):
            params = {key: value for key, value in state._asdict().items() if key != "opt_state"}
            monitor.record(_PARAMS, params, every=monitor.every, chain=chain)
        return result

    def sample(*args: Any, **kwargs: Any) -> Any:
        result = algorithm.sample(*args, **kwargs)
        if not monitor.has_a_run:  # the fit's has ended, and draws alone are no reason for another
            return result
        state = args[1] if len(args) > 1 else kwargs.get("state")
        draws = monitor.start_fit(_samplers.series(warmup=False), chain, _draws(result, state))
        _samplers.record_particles(monitor, draws, None, chain=chain)
        return result

    return VIAlgorithm(init, step, sample)


def _draws(result: Any, state: Any) -> Any:
    """With one leading axis."""
    if hasattr(state, _ELBO):  # Pathfinder adds their log densities, and takes a shape
        draws, densities = result
        shape = jnp.shape(densities)
        return jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), draws)
    return result.position if type(result) is type(state) else result  # Schrödinger-Föllmer's
