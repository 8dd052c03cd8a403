"""This kernel records another's draws. Its state adds counters and a tape to the other's."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import HMC, SA

from monitor_client.integrations import _samplers
from monitor_client.integrations._finishing import Allowance, Finish
from monitor_client.integrations._monitor import CarriedBuffer, Monitor, across_hosts
from monitor_client.integrations.numpyro._monitored import WrappedState, choose
from monitor_client.integrations.numpyro._plates import Plates
from monitor_core.analysis.current import DRAWS
from monitor_core.protocol.records import Array

_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "potential_energy",
    "step_size": "adapt_state.step_size",
    "n_steps": "num_steps",
    "acceptance_rate": "accept_prob",
}
_NESTED_STATES = ("hmc_state", "inner_state")  # of the Gibbs kernels, and of the ensembles


@dataclass(frozen=True, eq=False)
class Presentation:
    """How to record the fit of a model that NumPyro knows only as a potential."""

    draw: Callable[[Any], Any]
    dims: Mapping[str, Any]
    coords: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """All that the traced code depends on. It is part of the state's type, so JAX sees a change."""

    monitor: Monitor
    sites: tuple[str, ...] | None
    method: str
    chains: int
    thinned: bool
    postprocess: Callable[[Any], Any] | None
    removed: tuple[str, ...]
    may_end_early: bool
    presentation: Presentation | None


class _Counters(NamedTuple):
    done: jax.Array
    chain: jax.Array
    lengths: jax.Array
    """Warm-up, sampling, thinning and the first draw's step. Traced, so that fits share code."""
    tape: CarriedBuffer
    allowance: Allowance | None


class Kernel:
    def __init__(self) -> None:
        self._dims: Mapping[str, Any] = {}

    def prepare(
        self, inner: Any, plan: Plan, lengths: tuple[Any, ...], finish: Finish | None
    ) -> None:
        self._finish = finish
        self._inner, self._plan, self._lengths = inner, plan, lengths
        self._chains = itertools.count()  # sequential chains are started in order

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def label(self) -> None:
        """A fit that goes on from a state is not set up again, and keeps the labels of the last."""
        stated = self._plan.presentation
        dims, coords = (stated.dims, stated.coords) if stated else (self._dims, {})
        self._plan.monitor.label(DRAWS, dims, coords)

    def wrap(self, inner: Any, chain: Any) -> WrappedState:
        # A tape cannot be sent from under vmap, where both branches of a cond run.
        blank = self._plan.monitor.new_tape(buffered=self._plan.method != "mapped")
        allowance = Allowance.first() if self._plan.may_end_early else None
        counters = _Counters(
            jnp.int32(0), jnp.int32(chain), jnp.array(self._lengths, np.int32), blank, allowance
        )
        return WrappedState(inner, counters, self._plan)

    def init(self, rng_key: Any, *args: Any, **kwargs: Any) -> WrappedState:
        if self._plan.method == "vectorized" and isinstance(self._inner, HMC | SA):
            # Each init wraps their step in one more vmap, unless they are reset as for a copy.
            vars(self._inner).update(self._inner.__getstate__())
        with (plates := Plates()):
            state = self.wrap(self._inner.init(rng_key, *args, **kwargs), next(self._chains))
        if plates.dims != self._dims:
            self._dims = plates.dims
            self.label()
        if self._plan.method == "mapped":  # a count that is mapped too gives each chain a bar
            zero = (0 * jax.random.key_data(rng_key)[0]).astype(np.int32)
            state = WrappedState(
                state.inner, state.monitor_counters._replace(done=zero), state.plan
            )
        return state

    def sample(self, state: WrappedState, model_args: Any, model_kwargs: Any) -> WrappedState:
        step = partial(self._step, model_args=model_args, model_kwargs=model_kwargs)
        counters = state.monitor_counters
        allowed = counters.allowance and counters.done < counters.allowance.iterations
        return state.plan.monitor.unless_stopped(step, state, counters.tape, allowed)  # type: ignore[no-any-return]

    def _step(self, state: WrappedState, model_args: Any, model_kwargs: Any) -> WrappedState:
        plan, counters = state.plan, state.monitor_counters
        inner = self._inner.sample(state.inner, model_args, model_kwargs)
        constrain = plan.postprocess or self._inner.postprocess_fn(model_args, model_kwargs)
        draw = _draw(plan, constrain, attrgetter(self._inner.sample_field)(inner))
        statistics = _statistics(inner) | _samplers.depth_limit(_depth_limit(self._inner))
        done, allowance = counters.done + 1, counters.allowance
        if allowance is None:
            last = done == counters.lengths[0] + counters.lengths[1]
        else:
            allowance = allowance.renewed(done, self._allow)
            last = done == allowance.iterations
        record = partial(_record, plan, counters, draw, statistics)
        tape = plan.monitor.iteration(counters.tape, record, last)
        return WrappedState(
            inner, counters._replace(done=done, tape=tape, allowance=allowance), plan
        )

    def _allow(self, question: Array) -> Array:
        """The compiled loop serves later fits too, each with a finish of its own."""
        assert self._finish
        return self._finish.answer(question)

    def get_diagnostics_str(self, state: WrappedState) -> Any:
        return self._inner.get_diagnostics_str(state.inner)


def _draw(plan: Plan, constrain: Callable[[Any], Any], latent: Any) -> Any:
    """What ``get_samples`` will hold, unless the plan says otherwise."""
    constrain = plan.presentation.draw if plan.presentation else constrain
    if plan.method == "vectorized":
        constrain = jax.vmap(constrain, axis_size=plan.chains)
    draw = constrain(latent)
    if plan.removed:
        draw = {site: value for site, value in draw.items() if site not in plan.removed}
    return choose(plan.sites, draw)


def holders(state: Any) -> list[Any]:
    """A kernel's state, and any inside it."""
    return [state, *(getattr(state, name, None) for name in _NESTED_STATES)]


def _statistics(state: Any) -> dict[str, Any]:
    """Those that the kernel has, under ArviZ's names."""
    found = {}
    for holder in holders(state):
        for name, field in _STATISTICS.items():
            try:
                value = attrgetter(field)(holder)
            except AttributeError:
                continue
            if value is not None:
                found[name] = -value if name == "lp" else value
    return found


def _depth_limit(kernel: Any) -> Any:
    """Of NUTS, also inside a Gibbs kernel. A pair is for the warm-up and for the draws."""
    limit = getattr(getattr(kernel, "inner_kernel", kernel), "_max_tree_depth", None)
    return limit[-1] if isinstance(limit, tuple) else limit


def _record(plan: Plan, counters: _Counters, draw: Any, statistics: dict[str, Any]) -> None:
    monitor = plan.monitor
    chain = {"sequential": counters.chain, "vectorized": np.arange(plan.chains)}.get(plan.method)
    if chain is not None:
        chain = across_hosts(chain, plan.chains)
    warmup_length, sampling_length, thinning, first_step = counters.lengths
    for warmup, index, length, first in (
        (True, counters.done, warmup_length, 0),
        (False, counters.done - warmup_length, sampling_length, first_step),
    ):
        inside = (index >= 0) & (index < length)
        # NumPyro keeps the last of each group, and leaves the odd iterations out at the start.
        step, rest = jnp.divmod(index - length % thinning, thinning)
        kept = inside & (step >= 0) & (rest == thinning - 1)
        step, index, length = first + step, first * thinning + index, first * thinning + length
        _samplers.record(monitor, draw, statistics, step, warmup=warmup, when=kept, chain=chain)
        bar = "warmup" if warmup else "sampling"
        # A stopped bar catches up with its rows' steps, but thinned ones are not iterations.
        also = kept if plan.thinned and monitor.stoppable else None
        turns = plan.chains if plan.method == "sequential" else None
        monitor.progress(bar, index, length, when=inside, also=also, chain=chain, chains=turns)
