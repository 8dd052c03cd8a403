"""This module refuses what cannot be recorded rightly, and says what to do instead."""

import inspect
from typing import Any, NamedTuple


class _Refusal(NamedTuple):
    module: str
    """Of BlackJAX, where its step is defined."""
    field: str
    """Of its state. It tells the algorithm even if the user has wrapped the step."""
    why: str


_UNWEIGHTED = "so R-hat and the estimates on the page would be wrong"
_REFUSALS = (
    _Refusal(
        "sgmcmc.csgld",
        "energy_pdf",
        f"contour SGLD: its draws need importance weights, {_UNWEIGHTED}. In your loop, call "
        'mc.snapshot("csgld", state, step), and reweight the draws afterwards',
    ),
    _Refusal(
        "mcmc.periodic_orbital",
        "directions",
        f"orbital HMC: each step gives several weighted draws, {_UNWEIGHTED}. In your loop, call "
        'mc.snapshot("orbit", {"positions": state.positions, "weights": state.weights}, step)',
    ),
    _Refusal(
        "ns.",
        "integrator",
        "nested sampling: its posterior is known only once its dead points have been weighed. To "
        'watch the evidence, call mc.snapshot("evidence", state.integrator, step) in your loop',
    ),
    _Refusal(
        "mcmc.coupled_hmc",
        "second",
        "coupled HMC: its two chains are made to meet, which R-hat would take for convergence. In "
        'your loop, call mc.snapshot("posterior", state.first.position, step)',
    ),
)


def check_algorithm(algorithm: Any) -> None:
    if hasattr(algorithm, "differentiable") or inspect.isfunction(algorithm):
        raise TypeError(
            "monitor() takes an algorithm, and not a function of BlackJAX's. If that makes one, "
            "call it first: monitor(blackjax.nuts(logdensity, ...)). If it runs a loop of its own, "
            "as mclmc_find_L_and_step_size does, write mc.watch(function) to record that loop."
        )
    parts = (getattr(algorithm, part, None) for part in ("init", "step"))
    if inspect.isclass(algorithm) or not all(map(callable, parts)):
        raise TypeError(
            f"monitor() takes a sampling algorithm, with init and step, not "
            f"{type(algorithm).__name__}. Write monitor(blackjax.nuts(logdensity, ...)); for a "
            "warm-up, pass adaptation_info_fn=adaptation_info()."
        )
    for refusal in _REFUSALS:
        if any(each.startswith(f"blackjax.{refusal.module}") for each in _homes(algorithm.step)):
            raise TypeError(f"monitor() cannot record {refusal.why}.")


def check_state(state: Any) -> None:
    if type(state).__module__.startswith("blackjax."):
        for refusal in _REFUSALS:
            if hasattr(state, refusal.field):
                raise TypeError(f"monitor() cannot record {refusal.why}.")


def _homes(step: Any) -> list[str]:
    """Many of BlackJAX's steps are one shared function, around a kernel of their own."""
    kernel = inspect.isfunction(step) and inspect.getclosurevars(step).nonlocals.get("kernel")
    return [getattr(each, "__module__", None) or "" for each in (step, kernel)]
