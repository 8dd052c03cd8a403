"""Monitors BlackJAX's samplers, their adaptation, SMC and variational inference.

Their states hold no count of steps, and must keep their types, so the host does the counting.
What a step returns decides how it is recorded, so a user's own algorithm works like BlackJAX's.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client import notices
from monitor_client.integrations import _samplers
from monitor_client.integrations._monitor import Monitor, aside, checked_chain
from monitor_core import extras, settings
from monitor_core.analysis.statistics import FULL_TEMPERATURE, PARTICLES_ESS, SMC, TEMPERATURE
from monitor_core.protocol.records import Array

with extras.needed("blackjax"):
    from blackjax.base import SamplingAlgorithm, VIAlgorithm

    from monitor_client.integrations import _blackjax_internals as internals

__all__ = ["adaptation_info", "monitor"]

_MASS_EVERY = 10
"""Nothing tells when an adaptation has changed its matrix."""
_SVGD = "particles"
_EVIDENCE, _INCREMENT = "log_evidence", "log_evidence_increment"
_LOSS, _PARAMS, _ELBO = "loss", "params", "elbo"


def monitor(algorithm: Any, *, every: int = 1, chain: Any = None, name: str | None = None) -> Any:
    """An algorithm like ``algorithm``, with the same results, which records each step.

    MCMC and stochastic gradient MCMC record ``posterior`` and ``sample_stats``. SMC records its
    temperature, ESS and evidence as ``smc``, and its latest particles as ``posterior``.
    Variational inference records ``loss`` and ``params``, and what ``sample`` draws as
    ``posterior``. SVGD records ``particles``. An algorithm that cannot be recorded rightly raises
    ``TypeError``, which says what to do instead.

    Steps count from 0 for each chain. They start again, as a fresh fit, after ``init`` and for
    each new ``monitor``; so call this once for a fit, outside its loop.

    >>> import blackjax, jax, jax.numpy as jnp
    >>> from monitor_client.integrations.blackjax import monitor
    >>> mala = monitor(blackjax.mala(lambda x: -x @ x / 2, step_size=0.5))
    >>> state, _ = blackjax.util.run_inference_algorithm(
    ...     jax.random.key(0), mala, 100, initial_position=jnp.zeros(2))

    Args:
        algorithm: What a call such as ``blackjax.nuts(...)`` returns.
        every: Keeps every nth draw, or every nth step's parameters. The statistics are all kept.
            Above 1, tempered SMC keeps its particles only once the temperature is 1.
        chain: As for ``snapshot``. Lanes of ``vmap`` and ``pmap`` are chains by themselves.
        name: Goes before the names of the series, as in ``name/posterior``.
    """
    monitoring = Monitor.of(every, name, all_chains=chain is None)
    _check_algorithm(algorithm)
    if settings.disabled():
        return algorithm
    chain = checked_chain("monitor()", chain)
    if isinstance(algorithm, VIAlgorithm):
        return _monitored_vi(algorithm, monitoring, chain)
    parameters, evidence = internals.StepParameters(algorithm.step), _EvidenceSum()

    def init(*args: Any, **kwargs: Any) -> Any:
        state = algorithm.init(*args, **kwargs)
        _check_state(state)
        series = _population_series(state) or _samplers.series(warmup=False)
        return monitoring.start_fit(series, chain, state)

    def step(*args: Any, **kwargs: Any) -> Any:
        result = algorithm.step(*args, **kwargs)
        given = parameters.of(args, kwargs)
        before = given.get("state", args[1] if len(args) > 1 else None)
        state, info = _state_and_info(result, before)
        _check_state(state)
        if _population_series(state):
            _record_population(monitoring, chain, before, state, info, evidence)
        else:
            _record_chains(monitoring, chain, state, info, given, warmup=False)
        return result

    return SamplingAlgorithm(init, step)


def adaptation_info(
    fn: Callable[..., Any] | None = None,
    *,
    every: int = 1,
    chain: Any = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """An ``adaptation_info_fn`` that records ``warmup_posterior`` and ``warmup_sample_stats``.

    A window adaptation also records the diagonal of its ``inverse_mass_matrix``. One that moves
    several chains together, such as ChEES or MEADS, records each as a chain. Each
    ``adaptation_info`` is one fit: its steps go on counting if the warm-up is run again.

    >>> import blackjax, jax, jax.numpy as jnp
    >>> from monitor_client.integrations.blackjax import adaptation_info
    >>> warmup = blackjax.window_adaptation(
    ...     blackjax.hmc, lambda x: -x @ x / 2, num_integration_steps=3,
    ...     adaptation_info_fn=adaptation_info())
    >>> (state, parameters), _ = warmup.run(jax.random.key(0), jnp.zeros(2), 30)

    Args:
        fn: Your own ``adaptation_info_fn``, whose results are returned. By default, BlackJAX's.
        every: Keeps every nth draw. The statistics are all kept.
        chain: As for ``monitor``.
        name: As for ``monitor``.
    """
    monitoring = Monitor.of(every, name, call="adaptation_info", all_chains=chain is None)
    if fn is not None and not callable(fn):
        raise TypeError(f"adaptation_info(): fn is {fn!r}. Pass a function, or nothing.")
    inform: Callable[..., Any] = fn or internals.usual_adaptation_info
    if settings.disabled():
        return inform
    chain = checked_chain("adaptation_info()", chain)

    def record(state: Any, info: Any, adaptation_state: Any) -> Any:
        step_size = getattr(adaptation_state, "step_size", None)
        _record_chains(monitoring, chain, state, info, {"step_size": step_size}, warmup=True)
        matrix = getattr(adaptation_state, _samplers.MASS, None)
        if _is_a_number(matrix) and np.shape(getattr(state, "logdensity", 0)) == np.shape(chain):
            mass = _samplers.diagonal(jnp.asarray(matrix), state.position, np.ndim(chain))
            if mass is not None:
                monitoring.record(_samplers.MASS, mass, every=_MASS_EVERY * every, chain=chain)
        return inform(state, info, adaptation_state)

    return record


# A Markov chain, or several that move together


def _state_and_info(result: Any, before: Any) -> tuple[Any, Any]:
    """SGLD and its kin return only a state, which may be a position that looks like a pair."""
    is_a_pair = isinstance(result, tuple | list) and len(result) == 2
    form: Any = jax.tree.structure(result)
    if is_a_pair and form != jax.tree.structure(before):
        return result[0], result[1]
    return result, None


def _record_chains(
    monitor: Monitor, chain: Any, state: Any, info: Any, parameters: dict[str, Any], *, warmup: bool
) -> None:
    found = internals.statistics(state, info)
    if found["step_size"] is None:
        found["step_size"] = parameters["step_size"]
    if found["nonans"] is not None:  # MCLMC takes back a step that was not finite
        found["diverging"] = jnp.logical_not(found["nonans"])
    found |= _samplers.depth_limit(parameters.get(internals.DEPTH_LIMIT))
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


def _is_a_number(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float)


# SMC and SVGD, whose state is a population of particles


class _EvidenceSum:
    """Adds up the increments of the evidence on the host, since no state has room for their sum."""

    def __init__(self) -> None:
        self._sums: dict[int, dict[float, float]] = {}
        """For each chain, by the temperature. A loop may go back to an earlier state."""
        self._warn = notices.Once()

    def __call__(self, chains: Array, leaves: dict[str, Array]) -> None:
        """A row arrives with the temperature before its step in the place of the evidence."""
        for row, chain in enumerate(chains.tolist()):
            before, after = float(leaves[_EVIDENCE][row]), float(leaves[TEMPERATURE][row])
            if before == 0:
                self._sums[chain] = {before: 0.0}
            sums = self._sums.setdefault(chain, {})
            if before not in sums:
                self._warn(
                    "unknown",
                    f"SMC goes on from a state whose earlier steps this monitor has not seen, so "
                    f"{_EVIDENCE} is NaN. To get it, add up {_INCREMENT} over all the steps.",
                )
            sums[after] = sums.get(before, math.nan) + float(leaves[_INCREMENT][row])
            leaves[_EVIDENCE][row] = sums[after]


def _population_series(state: Any) -> tuple[str, ...]:
    """Those that an algorithm with this state records. There are none unless it has particles."""
    state = internals.unwrapped(state)
    if internals.is_svgd(state):
        return (_SVGD,)
    return (SMC, *_samplers.series(warmup=False)) if internals.is_smc(state) else ()


def _record_population(
    monitor: Monitor, chain: Any, before: Any, state: Any, info: Any, evidence: _EvidenceSum
) -> None:
    before, state = internals.unwrapped(before), internals.unwrapped(state)
    if internals.is_svgd(state):
        return monitor.record(_SVGD, state.particles, every=monitor.every, chain=chain)
    persistent = internals.is_persistent(state)
    # Persistent sampling weighs the particles of all its steps, and draws the latest from them.
    weights = state.persistent_weights if persistent else state.weights
    moves = getattr(getattr(info, "update_info", None), "acceptance_rate", None)
    found = {
        TEMPERATURE: internals.temperature(state),
        PARTICLES_ESS: jnp.sum(weights) ** 2 / jnp.sum(weights**2),
        _EVIDENCE: state.log_Z if persistent else None,
        _INCREMENT: getattr(info, "log_likelihood_increment", None),
        "acceptance_rate": None if moves is None else jnp.mean(moves),
        "data_share": jnp.mean(state.data_mask) if internals.has_data_mask(state) else None,
    }
    summing = monitor
    if found[_INCREMENT] is not None and internals.temperature(before) is not None:
        found[_EVIDENCE], summing = internals.temperature(before), monitor.completed_by(evidence)
    row = {name: jnp.asarray(x, weights.dtype) for name, x in found.items() if x is not None}
    summing.record(SMC, row, chain=chain)
    last = monitor.every == 1 or row.get(TEMPERATURE, 1) >= FULL_TEMPERATURE
    own = None if persistent else weights
    return _samplers.record_particles(monitor, state.particles, own, when=last, chain=chain)


# Variational inference


def _monitored_vi(algorithm: Any, monitor: Monitor, chain: Any) -> VIAlgorithm:
    def init(*args: Any, **kwargs: Any) -> Any:
        result = algorithm.init(*args, **kwargs)
        if type(result) is not tuple:
            return monitor.start_fit((_LOSS, _PARAMS), chain, result)
        # Pathfinder does all its work here, and returns an info too.
        state = internals.paths(result[0])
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
        draws = monitor.start_fit(_samplers.series(warmup=False), chain, _vi_draws(result, state))
        _samplers.record_particles(monitor, draws, None, chain=chain)
        return result

    return VIAlgorithm(init, step, sample)


def _vi_draws(result: Any, state: Any) -> Any:
    """With one leading axis."""
    if hasattr(state, _ELBO):  # Pathfinder adds their log densities, and takes a shape
        draws, densities = result
        shape = jnp.shape(densities)
        return jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), draws)
    return result.position if type(result) is type(state) else result  # Schrödinger-Föllmer's


# What cannot be recorded rightly, and what to do instead


_UNWEIGHTED = "so R-hat and the estimates on the page would be wrong"
_REFUSALS = {
    internals.CONTOUR_SGLD: (
        f"contour SGLD: its draws need importance weights, {_UNWEIGHTED}. In your loop, call "
        'mc.snapshot("csgld", state, step), and reweight the draws afterwards'
    ),
    internals.ORBITAL_HMC: (
        f"orbital HMC: each step gives several weighted draws, {_UNWEIGHTED}. In your loop, call "
        'mc.snapshot("orbit", {"positions": state.positions, "weights": state.weights}, step)'
    ),
    internals.NESTED_SAMPLING: (
        "nested sampling: its posterior is known only once its dead points have been weighed. To "
        'watch the evidence, call mc.snapshot("evidence", state.integrator, step) in your loop'
    ),
    internals.COUPLED_HMC: (
        "coupled HMC: its two chains are made to meet, which R-hat would take for convergence. In "
        'your loop, call mc.snapshot("posterior", state.first.position, step)'
    ),
}


def _check_algorithm(algorithm: Any) -> None:
    if internals.is_factory(algorithm) or inspect.isfunction(algorithm):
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
    for family, why in _REFUSALS.items():
        if family.has_step(algorithm.step):
            raise TypeError(f"monitor() cannot record {why}.")


def _check_state(state: Any) -> None:
    for family, why in _REFUSALS.items():
        if family.has_state(state):
            raise TypeError(f"monitor() cannot record {why}.")
