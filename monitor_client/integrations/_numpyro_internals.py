"""All that we rely on in NumPyro, and that it does not promise."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger

from monitor_core.protocol import limits

_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "potential_energy",
    "step_size": "adapt_state.step_size",
    "n_steps": "num_steps",
    "acceptance_rate": "accept_prob",
}
_NESTED_STATES = ("hmc_state", "inner_state")  # of the Gibbs kernels, and of the ensembles


def drop_compiled(mcmc_or_kernel: Any) -> None:
    """Makes it forget the functions that it has built, as a copy of it would."""
    vars(mcmc_or_kernel).update(mcmc_or_kernel.__getstate__())


def keep_first_draws(mcmc: Any, draws: int) -> None:
    mcmc._states = jax.tree.map(lambda x: x[:, :draws], mcmc._states)
    mcmc._states_flat = None


def svi_step(state: Any) -> jax.Array:
    """NumPyro's optimisers all count their steps."""
    return jnp.asarray(state.optim_state[0])


def iterations(state: Any) -> Any:
    """How many a kernel has done, its warm-up included. None if its state does not count them."""
    counts = (getattr(holder, "i", None) for holder in _holders(state))
    return next((count for count in counts if count is not None), None)


def _holders(state: Any) -> list[Any]:
    """A kernel's state, and any inside it."""
    return [state, *(getattr(state, name, None) for name in _NESTED_STATES)]


def statistics(state: Any) -> dict[str, Any]:
    """Those that the kernel has, under ArviZ's names."""
    found = {}
    for holder in _holders(state):
        for name, field in _STATISTICS.items():
            try:
                value = attrgetter(field)(holder)
            except AttributeError:
                continue
            if value is not None:
                found[name] = -value if name == "lp" else value
    return found


def depth_limit(kernel: Any) -> Any:
    """That of NUTS, also inside a Gibbs kernel. A pair is for the warm-up and for the draws."""
    limit = getattr(getattr(kernel, "inner_kernel", kernel), "_max_tree_depth", None)
    return limit[-1] if isinstance(limit, tuple) else limit


class Plates(Messenger):  # type: ignore[misc]
    """Names the axes of a model's sites after their plates, from NumPyro's messages.

    It listens while NumPyro sets a fit up, so that the model need not be run once more for it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dims: dict[str, list[str | None]] = {}

    def postprocess_message(self, site: dict[str, Any]) -> None:
        is_kept = site["type"] in ("sample", "deterministic", "param") and not site.get(
            "is_observed"
        )
        with suppress(Exception):  # a site of an odd kind has no labels, and the fit goes on
            if is_kept and hasattr(site["value"], "shape") and any(names := _dimensions(site)):
                cut = [name[: limits.NAME_CHARS] if name else None for name in names]
                self.dims.setdefault(str(site["name"]), cut)


def _dimensions(site: dict[str, Any]) -> list[str | None]:
    """A plate counts its axis from the right, before those of one event."""
    shape, plates = jnp.shape(site["value"]), site.get("cond_indep_stack", ())
    stated = site.get("kwargs", {}).get("event_dim")
    if site["type"] == "sample":
        stated = getattr(site["fn"], "event_dim", None)
    # A deterministic site does not say how many axes an event has, so the sizes must tell.
    ends = range(len(shape) + 1) if stated is None else [len(shape) - stated]
    fitting = [
        end
        for end in ends
        if all(end + plate.dim >= 0 and shape[end + plate.dim] == plate.size for plate in plates)
    ]
    names: list[str | None] = [None] * len(shape)
    for plate in plates if len(fitting) == 1 else ():
        names[fitting[0] + plate.dim] = str(plate.name)
    of_an_event = list(site.get("infer", {}).get("event_dims", ()))  # as ArviZ reads them
    if 0 < len(of_an_event) <= len(shape):
        names[-len(of_an_event) :] = map(str, of_an_event)
    return names
