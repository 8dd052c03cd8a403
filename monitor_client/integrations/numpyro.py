"""Monitors NumPyro's MCMC and SVI.

NumPyro owns the loop and has no hook in it. So ``monitor`` mixes a class into the object's own,
whose ``run`` wraps the loop's state in one that also carries our counters and a row buffer.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client import notices
from monitor_client.integrations import _samplers, _start
from monitor_client.integrations._monitor import CarriedBuffer, Monitor, aside, checked_names
from monitor_client.integrations._samplers import EarlyStop
from monitor_core import extras, settings
from monitor_core.analysis.current import DRAWS
from monitor_core.analysis.statistics import THINNING
from monitor_core.interrupts import suppress

with extras.needed("numpyro"):
    from numpyro.infer import HMC, MCMC, SA, SVI

    from monitor_client.integrations import _numpyro_internals as internals

__all__ = ["monitor"]

_Inference = TypeVar("_Inference")


def monitor(
    mcmc_or_svi: _Inference,
    *,
    every: int = 1,
    sites: Iterable[str] | None = None,
    name: str | None = None,
    extend: bool = False,
) -> _Inference:
    """Makes an ``MCMC`` or an ``SVI`` record its fits, and returns it. Its results are unchanged.

    An ``MCMC`` records ``posterior`` and ``sample_stats``, and ``warmup_posterior`` and
    ``warmup_sample_stats``, and the diagonal of its ``inverse_mass_matrix``. An ``SVI`` records
    ``loss`` and ``params``. Axes are named after the model's plates. ``run`` raises ``Stopped``
    if someone asks the run to stop.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from monitor_client.integrations.numpyro import monitor
    >>> kernel = numpyro.infer.SA(lambda: numpyro.sample("x", dist.Normal()))
    >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=10, num_samples=10, progress_bar=False)
    >>> monitor(mcmc).run(jax.random.key(0))

    Args:
        every: Keeps every nth draw, or every nth step's parameters. Statistics and losses are
            all kept.
        sites: The sites or parameters to record. By default all, deterministic sites included.
        name: Goes before the names of the series and bars, as in ``name/posterior``.
        extend: Makes a ``run`` that goes on from ``post_warmup_state`` add its draws to the latest
            fit, also in a new process with ``run(resume=...)``. Otherwise each ``run`` is a fresh
            fit, which takes the place of the last.
    """
    monitoring = Monitor.of(every, name)
    chosen = None if sites is None else checked_names("sites", sites)
    kind: type[_Monitored]
    if isinstance(mcmc_or_svi, MCMC):
        kind = MonitoredMCMC
    elif isinstance(mcmc_or_svi, SVI):
        kind = _MonitoredSVI
    else:
        raise TypeError(
            f"monitor() takes NumPyro's MCMC or SVI, not {type(mcmc_or_svi).__name__}. "
            "Write monitor(MCMC(kernel, ...)), and call run on what it returns."
        )
    if not isinstance(extend, bool):
        raise TypeError(f"monitor(): extend is {extend!r}, but must be True or False.")
    if extend and kind is _MonitoredSVI:
        raise TypeError(
            "monitor(): extend is for an MCMC. Leave it out: an SVI that is run with init_state "
            "goes on from its last step by itself."
        )
    if not settings.disabled():
        kind.adopt(mcmc_or_svi, monitoring, chosen, extend)
    return mcmc_or_svi


# What MCMC and SVI share


def _chosen_sites(sites: tuple[str, ...] | None, values: Any) -> Any:
    if sites is None:
        return values
    known = list(values) if isinstance(values, Mapping) else []
    if unknown := [site for site in sites if site not in known]:
        raise ValueError(
            f"monitor(): sites has {unknown[0]!r}, which this fit does not have. "
            f"Choose from {sorted(known)}, or leave sites out."
        )
    return {site: values[site] for site in sites}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _WrappedState:
    """One of NumPyro's states, with what we add to the loop's carry. It acts like that state."""

    inner: Any
    monitor_counters: Any
    """A plainer name might hide a field of the inner state."""
    plan: Any = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        """Under NumPyro's own bar, the loop is Python's, and this runs after each compiled call."""
        self.plan.monitor.between_iterations(getattr(self.monitor_counters, "buffer", None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __getitem__(self, key: Any) -> Any:
        return self.inner[key]

    def _replace(self, **fields: Any) -> "_WrappedState":
        return _WrappedState(self.inner._replace(**fields), self.monitor_counters, self.plan)


class _Monitored:
    """A mixin that goes before the object's own class, which may be the user's subclass.

    The object is changed in place, so that ignoring what ``monitor`` returns still works.
    """

    _monitoring: Monitor
    _monitoring_sites: tuple[str, ...] | None
    _monitoring_extends: bool

    @classmethod
    def adopt(
        cls, inference: Any, monitor: Monitor, sites: tuple[str, ...] | None, extends: bool
    ) -> None:
        internals.drop_compiled(inference)  # it was compiled without us
        if not isinstance(inference, cls):
            inference.__class__ = _mixed(cls, type(inference))  # type: ignore[arg-type]
        inference._monitoring, inference._monitoring_sites = monitor, sites
        inference._monitoring_extends = extends

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is of the plain object, which loads without this package."""
        state = dict(self.__getstate__())  # type: ignore[call-overload]
        state = {key: value for key, value in state.items() if not key.startswith("_monitoring")}
        return object.__new__, (type(self).__bases__[1],), self._plain(state)

    def _plain(self, state: dict[str, Any]) -> dict[str, Any]:
        return state


@functools.cache
def _mixed(mixin: type, plain: type) -> type:
    return type(plain.__name__, (mixin, plain), {"__doc__": plain.__doc__})


# SVI


class _SVICounters(NamedTuple):
    done: jax.Array
    buffer: CarriedBuffer


class _SVIPlan(NamedTuple):
    monitor: Monitor
    total: int


class _MonitoredSVI(_Monitored):
    """Each update records its loss, and the parameters that it leaves."""

    _monitoring_dims: Mapping[str, Any] | None = None

    def init(self, *args: Any, **kwargs: Any) -> Any:
        with (sites := internals.Sites()):
            state = super().init(*args, **kwargs)  # type: ignore[misc]
        self._monitoring_dims = sites.dims  # no run need be open yet
        return state

    def update(self, svi_state: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().update  # type: ignore[misc]
        return self._advance(svi_state, lambda state: plain(state, *args, **kwargs))

    def stable_update(self, svi_state: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().stable_update  # type: ignore[misc]
        return self._advance(svi_state, lambda state: plain(state, *args, **kwargs))

    def run(
        self: Any,
        rng_key: Any,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: Any = None,
        init_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        if init_state is None:
            init_state = self.init(rng_key, *args, init_params=init_params, **kwargs)
        with self._monitoring.running((init_state, args, kwargs), has_bar=progress_bar) as monitor:
            counters = _SVICounters(jnp.int32(0), monitor.new_buffer())
            result = super().run(  # type: ignore[misc]
                rng_key,
                num_steps,
                *args,
                progress_bar=progress_bar,
                stable_update=stable_update,
                forward_mode_differentiation=forward_mode_differentiation,
                init_state=_WrappedState(init_state, counters, _SVIPlan(monitor, num_steps)),
                **kwargs,
            )
            monitor.wait_for(result)
        return result._replace(state=result.state.inner)

    def _advance(self, before: Any, update: Callable[[Any], Any]) -> Any:
        if not isinstance(before, _WrappedState):  # the user's own loop
            after, loss = update(before)
            self._record(self._monitoring, before, after, loss)
            return after, loss
        after, loss = update(before.inner)
        (done, buffer), (monitor, total) = before.monitor_counters, before.plan

        def record() -> None:
            self._record(monitor, before, after, loss)
            monitor.progress("svi", done, total)

        buffer = monitor.iteration(buffer, record, done + 1 == total)
        return _WrappedState(after, _SVICounters(done + 1, buffer), before.plan), loss

    def _record(self: Any, monitor: Monitor, before: Any, after: Any, loss: Any) -> None:
        step = internals.svi_step(before)
        monitor.label("loss", {}, {}, variational=True)
        monitor.record("loss", aside(loss, step >= 0), step)
        params = _chosen_sites(self._monitoring_sites, self.get_params(after))
        if self._monitoring_dims:
            monitor.label("params", self._monitoring_dims, {})
        monitor.record("params", params, step, every=monitor.every)


# MCMC


@dataclass(frozen=True, eq=False)
class Presentation:
    """How to record the fit of a model that NumPyro knows only as a potential."""

    draw: Callable[[Any], Any]
    dims: Mapping[str, Any]
    coords: Mapping[str, Any]
    free: tuple[str, ...]
    """The names of the items of a position."""
    facts: Mapping[str, Any]
    """The model's ``derived`` and ``parents``."""


@dataclass(frozen=True)
class _MCMCPlan:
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


class _MCMCCounters(NamedTuple):
    done: jax.Array
    chain: jax.Array
    lengths: jax.Array
    """Warm-up, sampling, thinning and the first draw's step. Traced, so that fits share code."""
    buffer: CarriedBuffer


class _Kernel:
    """Records another kernel's draws. Its state adds counters and a row buffer to the other's."""

    iterations = 0
    """After the warm-up, also if those are left to a later call."""

    def __init__(self) -> None:
        self._dims: Mapping[str, Any] = {}
        self._facts: dict[str, Any] = {}

    def prepare(
        self, inner: Any, plan: _MCMCPlan, lengths: tuple[Any, ...], early_stop: EarlyStop | None
    ) -> None:
        self._early_stop = early_stop
        self._inner, self._plan, self._lengths = inner, plan, lengths
        self._chains = itertools.count()  # sequential chains are started in order

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def label(self) -> None:
        """A fit that goes on from a state is not set up again, and keeps the labels of the last."""
        given = self._plan.presentation
        dims, coords = (given.dims, given.coords) if given else (self._dims, {})
        facts, monitor = given.facts if given else self._facts, self._plan.monitor
        monitor.label(DRAWS, dims, coords, iterations=self.iterations, **facts)

    def wrap(self, inner: Any, chain: Any) -> _WrappedState:
        # Mapped chains run in a compiled loop, and each would carry a buffer for nothing.
        buffer = self._plan.monitor.new_buffer(buffered=self._plan.method != "mapped")
        counters = _MCMCCounters(
            jnp.int32(0), jnp.int32(chain), jnp.array(self._lengths, np.int32), buffer
        )
        return _WrappedState(inner, counters, self._plan)

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> _WrappedState:
        if self._plan.method == "vectorized" and isinstance(self._inner, HMC | SA):
            # Each init wraps their step in one more vmap, unless that is dropped first.
            internals.drop_compiled(self._inner)
        model = lambda: self._inner.model(*model_args, **model_kwargs)
        given = {"model_args": model_args, "model_kwargs": model_kwargs}
        try:
            with (sites := internals.Sites()):
                inner = self._inner.init(rng_key, num_warmup, init_params, **given)
        except (RuntimeError, ValueError):
            densities = partial(internals.log_densities, model)
            _start.replay(self._plan.monitor, densities, sites.start)
            raise
        state = self.wrap(inner, chain := next(self._chains))
        if not chain:
            self._dims, self._facts = sites.dims, {"derived": tuple(sites.derived)}
            with suppress(Exception):  # then the draws alone must tell what depends on a scale
                self._facts["parents"] = internals.parents(model, sites.start)
            self.label()
        if self._plan.method == "mapped":  # a count that is mapped too gives each chain a bar
            zero = (0 * jax.random.key_data(rng_key)[0]).astype(np.int32)
            counters = state.monitor_counters._replace(done=zero)
            state = _WrappedState(state.inner, counters, state.plan)
        return state

    def sample(self, state: _WrappedState, model_args: Any, model_kwargs: Any) -> _WrappedState:
        plan, counters = state.plan, state.monitor_counters
        inner = self._inner.sample(state.inner, model_args, model_kwargs)
        constrain = plan.postprocess or self._inner.postprocess_fn(model_args, model_kwargs)
        draw = _draw(plan, constrain, attrgetter(self._inner.sample_field)(inner))
        depth = internals.depth_limit(self._inner)
        statistics = internals.statistics(inner) | _samplers.depth_limit(depth)
        done, limit = counters.done + 1, self._allow if plan.may_end_early else None
        last = done == counters.lengths[0] + counters.lengths[1]
        record = partial(_record_draw, plan, counters, draw, statistics, (state.inner, inner))
        buffer = plan.monitor.iteration(counters.buffer, record, last, limit)
        return _WrappedState(inner, counters._replace(done=done, buffer=buffer), plan)

    def _allow(self, wanted: int) -> int:
        """The compiled loop serves later fits too, each with an early stop of its own."""
        assert self._early_stop
        return self._early_stop.allow(wanted)

    def get_diagnostics_str(self, state: _WrappedState) -> Any:
        return self._inner.get_diagnostics_str(state.inner)


def _draw(plan: _MCMCPlan, constrain: Callable[[Any], Any], latent: Any) -> Any:
    """What ``get_samples`` will hold, unless the plan says otherwise."""
    constrain = plan.presentation.draw if plan.presentation else constrain
    if plan.method == "vectorized":
        constrain = jax.vmap(constrain, axis_size=plan.chains)
    draw = constrain(latent)
    if plan.removed:
        draw = {site: value for site, value in draw.items() if site not in plan.removed}
    return _chosen_sites(plan.sites, draw)


def _record_draw(
    plan: _MCMCPlan,
    counters: _MCMCCounters,
    draw: Any,
    statistics: dict[str, Any],
    states: tuple[Any, Any],
) -> None:
    """``states`` are the kernel's, before the draw and after it."""
    monitor = plan.monitor
    chain = {"sequential": counters.chain, "vectorized": np.arange(plan.chains)}.get(plan.method)
    if chain is not None:
        chain = _samplers.across_hosts(chain, plan.chains)
    warmup_length, sampling_length, thinning, first_step = counters.lengths
    if plan.thinned and statistics:
        statistics = {**statistics, THINNING: thinning}
    _record_mass(plan, *states, counters.done, counters.done < warmup_length, chain)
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


def _record_mass(
    plan: _MCMCPlan, before: Any, after: Any, step: Any, warming_up: Any, chain: Any
) -> None:
    """At first, and after each window of the adaptation."""
    if not ((old := internals.adaptation(before)) and (new := internals.adaptation(after))):
        return
    window, blocks = new
    parts = [_samplers.diagonal(matrix, position, window.ndim) for matrix, position in blocks]
    mass = parts[0]
    if plan.presentation:
        mass = dict(zip(plan.presentation.free, mass, strict=True))
    elif isinstance(mass, Mapping):
        mass = {site: own for part in parts for site, own in part.items()}
        mass = {site: mass[site] for site in plan.sites or mass if site in mass}
    if jax.tree.leaves(mass):
        due = warming_up & ((step == 0) | (window != old[0]).any())
        plan.monitor.record(_samplers.MASS, mass, step, when=due, chain=chain)


_FIX = 'Pass chain_method="vectorized", or "parallel" with a device for each chain'
_OBSTACLES = {
    "sequential": f"its chains are sequential, and R-hat needs them all at once. {_FIX}",
    "mapped": f"its chain_method is a function, whose loop cannot be cut short. {_FIX}",
}


class MonitoredMCMC(_Monitored):
    """For the length of a fit, its kernel is replaced by one that records."""

    _monitoring_kernel: _Kernel | None = None
    _monitoring_presentation: Presentation | None = None
    _monitoring_warmup_only = False
    _monitoring_lengths: tuple[int, int] | None = None
    """After a fit that ended early, ``num_samples`` as we have left it, and as it was."""

    @property
    def last_state(self) -> Any:
        return _unwrapped(super().last_state)  # type: ignore[misc]

    def warmup(self: Any, *args: Any, **kwargs: Any) -> None:
        self._restore_length()
        self._monitoring_warmup_only = True
        try:
            super().warmup(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._monitoring_warmup_only = False
        self.post_warmup_state = self.last_state

    def run(self: Any, rng_key: Any, *args: Any, extra_fields: Any = (), **kwargs: Any) -> None:
        self._restore_length()
        sampler, warm, own_bar = self.sampler, self.post_warmup_state, self.progress_bar
        lengths = (
            self.num_warmup if warm is None else 0,
            0 if self._monitoring_warmup_only else self.num_samples,
        )
        # NumPyro finds its compiled loop by the kernel's identity.
        kernel = self._monitoring_kernel = self._monitoring_kernel or _Kernel()
        arguments = rng_key, args, kwargs, warm
        with self._monitoring.running(arguments, has_bar=bool(own_bar)) as monitor:
            early_stop = self._plan_stop(monitor, *lengths)
            if early_stop:  # under NumPyro's bar the loop is Python's, and has no blocks
                monitor = monitor.with_our_bar()
            plan = self._plan(monitor, extra_fields, early_stop is not None)
            if monitor.stoppable:
                batches = monitor.of_this_run(_Batches)
                start = batches.begin(self, rng_key, self._monitoring_extends)
                phases = [warmup for warmup, n in zip((True, False), lengths, strict=True) if n]
                begun = (name for w in phases for name in _samplers.series(warmup=w))
                monitor.start_fit(begun if start.afresh else ())
            else:  # it runs later, and its step 0 starts the fit
                start = _traced_start(self, self._monitoring_extends)
            kernel.prepare(sampler, plan, (*lengths, self.thinning, start.step), early_stop)
            kernel.iterations = self.num_samples
            kernel.label()
            self.sampler, self.progress_bar = kernel, own_bar and not early_stop
            try:
                if warm is not None:
                    self.post_warmup_state = self._with_counters(kernel, warm)
                super().run(rng_key, *args, extra_fields=extra_fields, **kwargs)  # type: ignore[misc]
            finally:
                self.sampler, self.post_warmup_state, self.progress_bar = sampler, warm, own_bar
            monitor.wait_for(self.last_state)
        if early_stop and early_stop.draws:
            self._keep(early_stop.draws)
            # A bar with work left would have the run taken for stalled.
            done = start.step * self.thinning + early_stop.end - lengths[0]
            monitor.progress("sampling", done - 1, done, chain=np.arange(self.num_chains))
        if monitor.stoppable:
            batches.end((early_stop and early_stop.draws) or lengths[1] // self.thinning)

    @property
    def _method(self: Any) -> str:
        method = self.chain_method if self.num_chains > 1 else "single"
        return method if isinstance(method, str) else "mapped"

    def _plan_stop(self: Any, monitor: Monitor, warmup: int, sampling: int) -> EarlyStop | None:
        if not sampling:
            return None
        # NumPyro keeps the last of each group, and leaves the odd iterations out at the start.
        ends = range(warmup + sampling, warmup + self.thinning - 1, -self.thinning)[::-1]
        return EarlyStop.of(monitor, self.num_chains, ends, _OBSTACLES.get(self._method))

    def _keep(self: Any, draws: int) -> None:
        """Drops the copies that follow an early stop. ArviZ counts draws by ``num_samples``."""
        internals.keep_first_draws(self, draws)
        self._monitoring_lengths = draws * self.thinning, self.num_samples
        self.num_samples = draws * self.thinning

    def _restore_length(self: Any) -> None:
        if self._monitoring_lengths and self.num_samples == self._monitoring_lengths[0]:
            self.num_samples = self._monitoring_lengths[1]
        self._monitoring_lengths = None

    def _plan(self: Any, monitor: Monitor, extra_fields: Any, may_end_early: bool) -> _MCMCPlan:
        removal = f"~{self.sampler.sample_field}."
        return _MCMCPlan(
            monitor=monitor,
            sites=self._monitoring_sites,
            method=self._method,
            chains=self.num_chains,
            thinned=self.thinning > 1,
            postprocess=self.postprocess_fn,
            removed=tuple(f.removeprefix(removal) for f in extra_fields if f.startswith(removal)),
            may_end_early=may_end_early,
            presentation=self._monitoring_presentation,
        )

    def _with_counters(self: Any, kernel: _Kernel, states: Any) -> _WrappedState:
        if self.num_chains == 1 or self.chain_method == "vectorized":
            return kernel.wrap(states, 0)
        each = jax.vmap(lambda chain: kernel.wrap(None, chain))(jnp.arange(self.num_chains))
        return _WrappedState(states, each.monitor_counters, each.plan)

    def _plain(self, state: dict[str, Any]) -> dict[str, Any]:
        return {key: _unwrapped(value) for key, value in state.items()}


def _unwrapped(state: Any) -> Any:
    return state.inner if isinstance(state, _WrappedState) else state


# An MCMC that is sampled in batches, with extend=True


_HINT = (
    "this run() goes on from an earlier one, and its draws take that one's place on the page and "
    "in to_arviz. To add them to it, write monitor(mcmc, extend=True)."
)
_UNKNOWN = (
    "extend=True cannot tell how many draws came before post_warmup_state, so they are numbered "
    "from 0 and take the place of any earlier ones. Give MCMC the num_warmup that the fit began "
    "with, and use a kernel whose state counts its iterations in `i`, as NumPyro's own do."
)
_NO_WARMUP = (
    "num_warmup is 0, so extend=True takes all {:,} iterations of post_warmup_state for earlier "
    "draws. If the fit began with a warm-up, give MCMC that num_warmup: NumPyro will not repeat "
    "it, and the draws will be numbered without a gap."
)


class _Start(NamedTuple):
    """Where a batch's draws begin."""

    step: Any = 0
    afresh: bool = True
    """Whether it replaces the stored draws from that step on."""


class _Batches:
    """Numbers the draws of the latest fit under one name, in one run.

    A batch begins where the last one ended. One that is drawn again, from the same state with the
    same key, begins where it did before, so that no draw counts twice. A process that has seen no
    batch of the fit, as after pre-emption, goes by the count of iterations in NumPyro's state.
    """

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}
        self._end: int | None = None
        """The step after the last batch that ran to its end."""
        self._is_whole = True
        self._warn = notices.Once()

    def begin(self, mcmc: Any, key: Any, extend: bool) -> _Start:
        state, start = mcmc.post_warmup_state, _Start()
        fingerprint = _fingerprint(key, state) if extend and state is not None else b""
        if state is not None and extend:
            start = self._going_on(mcmc, fingerprint)
        elif state is not None and (_draws_so_far(mcmc) or 0) > 0:
            self._warn("hint", _HINT)
        self._starts = {known: at for known, at in self._starts.items() if at < start.step}
        self._starts[fingerprint], self._end, self._is_whole = start.step, start.step, False
        return start

    def end(self, draws: int) -> None:
        self._end, self._is_whole = (self._end or 0) + draws, True

    def _going_on(self, mcmc: Any, fingerprint: bytes) -> _Start:
        if fingerprint in self._starts:
            return _Start(self._starts[fingerprint])
        if self._end is not None:
            return _Start(self._end, afresh=not self._is_whole)
        if (draws := _draws_so_far(mcmc)) is None or draws < 0:
            self._warn("unknown", _UNKNOWN)
            return _Start()
        if draws and not mcmc.num_warmup:
            self._warn("no warm-up", _NO_WARMUP.format(int(draws) * mcmc.thinning))
        return _Start(int(draws))


def _traced_start(mcmc: Any, extend: bool) -> _Start:
    """For a ``run`` under ``jit`` or ``vmap``, which the host does not see begin."""
    if not extend or mcmc.post_warmup_state is None:
        return _Start()
    if (draws := _draws_so_far(mcmc)) is None:
        notices.warn(_UNKNOWN)
        return _Start()
    return _Start(jnp.maximum(draws, 0))


def _draws_so_far(mcmc: Any) -> Any:
    if (iterations := internals.iterations(mcmc.post_warmup_state)) is None:
        return None
    return (jnp.max(iterations) - mcmc.num_warmup) // mcmc.thinning


def _fingerprint(key: Any, state: Any) -> bytes:
    digest = blake2b()
    for leaf in jax.tree.leaves((key, state)):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        digest.update(np.asarray(leaf).tobytes())
    return digest.digest()
