"""Monitoring BlackJAX's samplers and their adaptation.

Their states hold no count of steps, and must keep their types, so the host does the counting.
"""

import inspect
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client import extras, settings
from monitor_client.integrations import _fits
from monitor_client.integrations._fits import Options
from monitor_client.lifecycle import active
from monitor_client.protocol.records import Array
from monitor_client.recording.packed import MonitorTag
from monitor_client.tracing import arguments, calls
from monitor_client.tracing.primitives.ask import ask

with extras.needed("blackjax"):
    from blackjax.adaptation.base import return_all_adapt_info
    from blackjax.base import SamplingAlgorithm

__all__ = ["adaptation_info", "monitor"]

_FROM_INFO = {
    "diverging": "is_divergent",
    "energy": "energy",
    "n_steps": "num_integration_steps",
    "acceptance_rate": "acceptance_rate",
}
_KERNEL_ARGUMENTS = 3  # the key, the state and the log density come before a kernel's parameters


def monitor(
    algorithm: Any, *, every: int = 1, chain: Any = None, name: str | None = None
) -> SamplingAlgorithm:
    """A sampling algorithm like ``algorithm``, which records ``posterior`` and ``sample_stats``.

    Steps count from 0 for each chain. They start again, as a new attempt, after ``init`` and for
    each new ``monitor``; so call this once for a fit, outside its loop.

    >>> import blackjax, jax, jax.numpy as jnp
    >>> from monitor_client.integrations.blackjax import monitor
    >>> mala = monitor(blackjax.mala(lambda x: -x @ x / 2, step_size=0.5))
    >>> state, _ = blackjax.util.run_inference_algorithm(
    ...     jax.random.key(0), mala, 100, initial_position=jnp.zeros(2))

    Args:
        every: Keeps every nth draw. The statistics are all kept.
        chain: As for ``snapshot``. Lanes of ``vmap`` and ``pmap`` are chains by themselves.
        name: Goes before the names of the series, as in ``name/posterior``.
    """
    options = Options.check(every, name)
    if not all(callable(getattr(algorithm, part, None)) for part in ("init", "step")):
        raise TypeError(
            f"monitor() takes a sampling algorithm, with init and step, not "
            f"{type(algorithm).__name__}. Write monitor(blackjax.nuts(logdensity, ...)); for a "
            "warm-up, pass adaptation_info_fn=adaptation_info()."
        )
    if settings.disabled():
        return algorithm
    chain = None if chain is None else arguments.chain("monitor()", chain)
    tag, step_size = _fits.new_tag(all_chains=chain is None), _step_size(algorithm.step)

    def init(*args: Any, **kwargs: Any) -> Any:
        return _begin(options, chain, algorithm.init(*args, **kwargs))

    def step(*args: Any, **kwargs: Any) -> Any:
        state, info = result = algorithm.step(*args, **kwargs)
        _record(tag, options, chain, state, info, kwargs.get("step_size", step_size), False)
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

    It returns what ``fn`` does, which by default is what BlackJAX would. The other arguments are
    as for ``monitor``. Each ``adaptation_info`` is one attempt: its steps go on counting if the
    warm-up is run again.

    >>> import blackjax, jax, jax.numpy as jnp
    >>> from monitor_client.integrations.blackjax import adaptation_info
    >>> warmup = blackjax.window_adaptation(
    ...     blackjax.hmc, lambda x: -x @ x / 2, num_integration_steps=3,
    ...     adaptation_info_fn=adaptation_info())
    >>> (state, parameters), _ = warmup.run(jax.random.key(0), jnp.zeros(2), 30)
    """
    options = Options.check(every, name)
    if fn is not None and not callable(fn):
        raise TypeError(f"adaptation_info(): fn is {fn!r}. Pass a function, or nothing.")
    inform: Callable[..., Any] = fn or return_all_adapt_info
    if settings.disabled():
        return inform
    chain = None if chain is None else arguments.chain("adaptation_info()", chain)
    tag = _fits.new_tag(all_chains=chain is None)

    def record(state: Any, info: Any, adaptation_state: Any) -> Any:
        step_size = getattr(adaptation_state, "step_size", None)
        _record(tag, options, chain, state, info, step_size, True)
        return inform(state, info, adaptation_state)

    return record


def _record(
    tag: MonitorTag,
    options: Options,
    chain: Any,
    state: Any,
    info: Any,
    step_size: Any,
    warmup: bool,
) -> None:
    found = {name: getattr(info, field, None) for name, field in _FROM_INFO.items()}
    found |= {"lp": getattr(state, "logdensity", None), "step_size": step_size}
    statistics = {name: jnp.asarray(value) for name, value in found.items() if value is not None}
    draw = getattr(state, "position", state)
    calls.record(tag, options.draws(warmup), draw, every=options.every, chain=chain)
    if statistics:
        statistics = _fits.for_each_chain(statistics, chain)
        calls.record(tag, options.statistics(warmup), statistics, chain=chain)


def _step_size(step: Callable[..., Any]) -> Any:
    """No state or info holds it, but ``step`` closes over it. None if it is not found there."""
    with suppress(TypeError, ValueError, KeyError):
        known = inspect.getclosurevars(step).nonlocals
        if "step_size" in known:
            return known["step_size"]
        parameters = list(inspect.signature(known["kernel"]).parameters)[_KERNEL_ARGUMENTS:]
        return dict(zip(parameters, known["kernel_args"], strict=False))["step_size"]
    return None


def _begin(options: Options, chain: Any, state: Any) -> Any:
    """``state``, which is ready only once the host knows that a fresh fit begins."""
    active.prepare()
    series = options.draws(False), options.statistics(False)
    if not calls.is_traced((state, chain)):
        _fits.restart(series, None if chain is None else np.ravel(chain).tolist())
        return state
    mesh = jax.sharding.get_abstract_mesh()
    devices = min(np.prod([mesh.shape[a] for a in mesh.manual_axes]), jax.local_device_count())
    arrivals, guard = itertools.count(), threading.Lock()
    wait = not _fits.is_staged()

    def answer(chains: Array) -> Array:
        with guard:
            if chain is not None:
                _fits.restart(series, chains.tolist(), wait)
            elif next(arrivals) % devices == 0:  # the first device speaks for all
                _fits.restart(series, None, wait)
        return np.ones(1, np.int32)

    known = ask(answer, 1, jnp.ravel(0 if chain is None else chain))[0] != 0
    return state if wait else _fits.aside(state, known)
