"""All that we rely on in NumPyro, and that it does not promise."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.ops.provenance import eval_provenance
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


def adaptation(state: Any) -> tuple[Any, list[tuple[Any, Any]]] | None:
    """The number of the warm-up's window, and each block of the mass matrix with its position."""
    for holder in _holders(state):
        adapted = getattr(holder, "adapt_state", None)
        if hasattr(adapted, "window_idx"):
            matrix, position = adapted.inverse_mass_matrix, holder.z  # type: ignore[union-attr]
            blocks = [(matrix, position)]
            if isinstance(matrix, Mapping):  # by the names of the sites, in their order
                blocks = [(matrix[k], OrderedDict((n, position[n]) for n in k)) for k in matrix]
            return adapted.window_idx, blocks  # type: ignore[union-attr]
    return None


def depth_limit(kernel: Any) -> Any:
    """That of NUTS, also inside a Gibbs kernel. A pair is for the warm-up and for the draws."""
    limit = getattr(getattr(kernel, "inner_kernel", kernel), "_max_tree_depth", None)
    return limit[-1] if isinstance(limit, tuple) else limit


class Sites(Messenger):  # type: ignore[misc]
    """Listens to a model's messages while NumPyro sets a fit up."""

    def __init__(self) -> None:
        super().__init__()
        self.dims: dict[str, list[str | None]] = {}
        """The names of each site's axes, after their plates."""
        self.start: dict[str, Any] = {}
        """The first value of each site that is sampled."""
        self.derived: dict[str, None] = {}
        """The deterministic sites."""

    def postprocess_message(self, site: dict[str, Any]) -> None:
        is_kept = site["type"] in ("sample", "deterministic", "param") and not site.get(
            "is_observed"
        )
        if is_kept and site["type"] == "sample":
            self.start.setdefault(site["name"], site["value"])
        elif site["type"] == "deterministic":
            self.derived[str(site["name"])] = None
        with suppress(Exception):  # a site of an odd kind has no labels, and the fit goes on
            if is_kept and hasattr(site["value"], "shape") and any(names := _dimensions(site)):
                cut = [name[: limits.NAME_CHARS] if name else None for name in names]
                self.dims.setdefault(str(site["name"]), cut)


class _Densities(Messenger):  # type: ignore[misc]
    """Works out each site's log density at once, so that its operations have the site's line."""

    def __init__(self) -> None:
        super().__init__()
        self.found: OrderedDict[str, Any] = OrderedDict()

    def postprocess_message(self, site: dict[str, Any]) -> None:
        if site["type"] == "sample":
            self.found[site["name"]] = jnp.sum(site["fn"].log_prob(site["value"]))


def log_densities(model: Callable[[], Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Of each site, in the model's order. No handler of the user's hears of it."""
    given = handlers.substitute(handlers.seed(model, 0), data=dict(values))
    with handlers.block(), (densities := _Densities()):
        try:
            given()
        except ValueError:  # a distribution refuses a constant, and does not say where it is from
            with numpyro.validation_enabled(False):
                given()
    return densities.found


def parents(model: Callable[[], Any], values: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For each sampled site, those that its prior depends on. It traces, and computes nothing."""
    shapes = {k: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for k, x in values.items()}
    sources = eval_provenance(lambda **given: log_densities(model, given), **shapes)
    others = {name: sources.get(name, set()) - {name} for name in values}
    return {name: tuple(sorted(own)) for name, own in others.items() if own}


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
