"""This package monitors BlackJAX's samplers, their adaptation, SMC and variational inference.

Their states hold no count of steps, and must keep their types, so the host does the counting.
What a step returns decides how it is recorded, so a user's own algorithm works like BlackJAX's.
"""

from collections.abc import Callable
from typing import Any

from monitor_client.integrations import _arguments, _samplers
from monitor_client.integrations._monitor import Monitor
from monitor_core import extras, settings

with extras.needed("blackjax"):
    from blackjax.base import SamplingAlgorithm, VIAlgorithm

from monitor_client.integrations.blackjax import _chains, _particles, _refusals, _variational

__all__ = ["adaptation_info", "monitor"]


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
    _refusals.check_algorithm(algorithm)
    if settings.disabled():
        return algorithm
    chain = _arguments.chain("monitor()", chain)
    if isinstance(algorithm, VIAlgorithm):
        return _variational.monitored(algorithm, monitoring, chain)
    parameters, evidence = _chains.Parameters(algorithm.step), _particles.EvidenceSum()

    def init(*args: Any, **kwargs: Any) -> Any:
        state = algorithm.init(*args, **kwargs)
        _refusals.check_state(state)
        series = _particles.series(state) or _samplers.series(warmup=False)
        return monitoring.start_fit(series, chain, state)

    def step(*args: Any, **kwargs: Any) -> Any:
        result = algorithm.step(*args, **kwargs)
        given = parameters.of(args, kwargs)
        before = given.get("state", args[1] if len(args) > 1 else None)
        state, info = _chains.state_and_info(result, before)
        _refusals.check_state(state)
        if _particles.series(state):
            _particles.record(monitoring, chain, before, state, info, evidence)
        else:
            _chains.record(monitoring, chain, state, info, given, warmup=False)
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

    An adaptation that moves several chains together, such as ChEES or MEADS, records each as a
    chain. Each ``adaptation_info`` is one fit: its steps go on counting if the warm-up is run
    again.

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
    inform: Callable[..., Any] = fn or _chains.usual_adaptation_info
    if settings.disabled():
        return inform
    chain = _arguments.chain("adaptation_info()", chain)

    def record(state: Any, info: Any, adaptation_state: Any) -> Any:
        step_size = getattr(adaptation_state, "step_size", None)
        _chains.record(monitoring, chain, state, info, {"step_size": step_size}, warmup=True)
        return inform(state, info, adaptation_state)

    return record
