"""All that we rely on in BlackJAX, and that it does not promise.

An algorithm is only a pair of closures. So we tell what it is by the fields of its state, and by
what its ``step`` closes over.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
from blackjax.adaptation.base import return_all_adapt_info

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
DEPTH_LIMIT = "max_num_doublings"
_KERNEL_ARGUMENTS = 3  # the key, the state and the log density come before a kernel's parameters


class StepParameters:
    """The parameters of an algorithm's ``step``. No state or info holds them."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._fixed = {name: _closed_over(step, name) for name in ("step_size", DEPTH_LIMIT)}
        self._names: list[str] = []
        with suppress(TypeError, ValueError):
            self._names = list(inspect.signature(step).parameters)

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """With the arguments of one call, by name."""
        return self._fixed | dict(zip(self._names, args, strict=False)) | kwargs


def _closed_over(step: Callable[..., Any], name: str) -> Any:
    with suppress(TypeError, ValueError, KeyError):
        known = inspect.getclosurevars(step).nonlocals
        if name in known:
            return known[name]
        parameters = list(inspect.signature(known["kernel"]).parameters)[_KERNEL_ARGUMENTS:]
        return dict(zip(parameters, known["kernel_args"], strict=False))[name]
    return None


class Family(NamedTuple):
    """Algorithms of one kind. Their state tells them even if the user has wrapped their step."""

    module: str
    """Where their step is defined."""
    field: str
    """One that only their state has."""

    def has_step(self, step: Any) -> bool:
        # Many of BlackJAX's steps are one shared function, around a kernel of their own.
        kernel = inspect.isfunction(step) and inspect.getclosurevars(step).nonlocals.get("kernel")
        modules = (getattr(each, "__module__", None) or "" for each in (step, kernel))
        return any(module.startswith(self.module) for module in modules)

    def has_state(self, state: Any) -> bool:
        return type(state).__module__.startswith("blackjax.") and hasattr(state, self.field)


CONTOUR_SGLD = Family("blackjax.sgmcmc.csgld", "energy_pdf")
ORBITAL_HMC = Family("blackjax.mcmc.periodic_orbital", "directions")
NESTED_SAMPLING = Family("blackjax.ns.", "integrator")
COUPLED_HMC = Family("blackjax.mcmc.coupled_hmc", "second")


def is_factory(algorithm: Any) -> bool:
    """Whether it is one such as ``blackjax.nuts``, which has yet to be called."""
    return hasattr(algorithm, "differentiable")


def statistics(state: Any, info: Any) -> dict[str, Any]:
    """Under ArviZ's names, with None for those that the algorithm lacks."""
    found = {name: getattr(info, field, None) for name, field in _FROM_INFO.items()}
    return found | {"lp": getattr(state, "logdensity", None)}


def usual_adaptation_info(state: Any, info: Any, adaptation_state: Any) -> Any:
    """What BlackJAX keeps by default. Of a low-rank adaptation, it leaves out the large buffers."""
    if hasattr(adaptation_state, "grads_buffer"):
        adaptation_state = adaptation_state._replace(draws_buffer=None, grads_buffer=None)
    return return_all_adapt_info(state, info, adaptation_state)


def unwrapped(state: Any) -> Any:
    """The algorithms that tune their inner kernel keep another's state inside their own."""
    return getattr(state, "sampler_state", state)


def paths(state: Any) -> Any:
    """Pathfinder's state, or that of all the paths of a multi-path one."""
    return getattr(state, "path_states", state)


def is_svgd(state: Any) -> bool:
    return _has(state, "kernel_parameters")


def is_smc(state: Any) -> bool:
    return _has(state, "weights", "particles") or is_persistent(state)


def is_persistent(state: Any) -> bool:
    return _has(state, "persistent_particles")


def has_data_mask(state: Any) -> bool:
    return _has(state, "data_mask")


def temperature(state: Any) -> jax.Array | None:
    return getattr(state, "tempering_param", None)


def _has(state: Any, *fields: str) -> bool:
    """Not ``hasattr``, since some states have properties too, which take work."""
    return set(fields) <= set(getattr(state, "_fields", ()))
