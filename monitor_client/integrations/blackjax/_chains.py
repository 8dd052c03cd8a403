"""This module records a step of a Markov chain, or of several that move together."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.base import return_all_adapt_info

from monitor_client.integrations import _samplers
from monitor_client.integrations._monitor import Monitor

_FROM_INFO = {
    "diverging": "is_divergent",
    "energy": "energy",
    "n_steps": "num_integration_steps",
    "acceptance_rate": "acceptance_rate",
    "step_size": "step_size",
    "energy_change": "energy_change",
    "kinetic_change": "kinetic_change",
    "nonans": "nonans",
    "lbfgs_converged": "lbfgs_converged",
}
_DEPTH_LIMIT = "max_num_doublings"
_KERNEL_ARGUMENTS = 3  # the key, the state and the log density come before a kernel's parameters


class Parameters:
    """Those of an algorithm's ``step``. No state or info holds them."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._fixed = {name: _closed_over(step, name) for name in ("step_size", _DEPTH_LIMIT)}
        self._names: list[str] = []
        with suppress(TypeError, ValueError):
            self._names = list(inspect.signature(step).parameters)

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """With the arguments of one call, by name."""
        return self._fixed | dict(zip(self._names, args, strict=False)) | kwargs


def state_and_info(result: Any, before: Any) -> tuple[Any, Any]:
    """SGLD and its kin return only a state, which may be a position that looks like a pair."""
    is_a_pair = isinstance(result, tuple | list) and len(result) == 2
    form: Any = jax.tree.structure(result)
    if is_a_pair and form != jax.tree.structure(before):
        return result[0], result[1]
    return result, None


def record(
    monitor: Monitor, chain: Any, state: Any, info: Any, parameters: dict[str, Any], *, warmup: bool
) -> None:
    found = {name: getattr(info, field, None) for name, field in _FROM_INFO.items()}
    found["lp"] = getattr(state, "logdensity", None)
    if found["step_size"] is None:
        found["step_size"] = parameters["step_size"]
    if found["nonans"] is not None:  # MCLMC takes back a step that was not finite
        found["diverging"] = jnp.logical_not(found["nonans"])
    found |= _samplers.depth_limit(parameters.get(_DEPTH_LIMIT))
    statistics = {name: jnp.asarray(value) for name, value in found.items() if _is_a_number(value)}
    draw = getattr(state, "position", state)

    def each(draw: Any, statistics: dict[str, Any], chain: Any) -> None:
        _samplers.record(monitor, draw, statistics, warmup=warmup, chain=chain)

    batch = np.shape(statistics.get("lp", 0))
    if (
        np.ndim(chain)
        or len(batch) != 1
        or {np.shape(x)[:1] for x in jax.tree.leaves(draw)} != {batch}
    ):
        return each(draw, statistics, chain)
    (count,) = batch
    # MEADS has a step size for each fold, and a fold's chains lie together.
    spread = lambda x: jnp.repeat(jnp.atleast_1d(x), count // len(jnp.atleast_1d(x)), axis=0)
    chains = None if chain is None else chain * count + jnp.arange(count)
    return jax.vmap(each)(draw, jax.tree.map(spread, statistics), chains)


def usual_adaptation_info(state: Any, info: Any, adaptation_state: Any) -> Any:
    """What BlackJAX keeps by default. Of a low-rank adaptation, it leaves out the large buffers."""
    if hasattr(adaptation_state, "grads_buffer"):
        adaptation_state = adaptation_state._replace(draws_buffer=None, grads_buffer=None)
    return return_all_adapt_info(state, info, adaptation_state)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float)


def _closed_over(step: Callable[..., Any], name: str) -> Any:
    with suppress(TypeError, ValueError, KeyError):
        known = inspect.getclosurevars(step).nonlocals
        if name in known:
            return known[name]
        parameters = list(inspect.signature(known["kernel"]).parameters)[_KERNEL_ARGUMENTS:]
        return dict(zip(parameters, known["kernel_args"], strict=False))[name]
    return None
