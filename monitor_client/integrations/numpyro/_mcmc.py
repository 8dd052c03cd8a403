"""For the length of a fit, a monitored MCMC has its kernel replaced by one that records."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client.integrations import _samplers
from monitor_client.integrations._finishing import Finish
from monitor_client.integrations._monitor import Monitor
from monitor_client.integrations.numpyro._batches import Batches, traced_start
from monitor_client.integrations.numpyro._kernel import Kernel, Plan, Presentation
from monitor_client.integrations.numpyro._monitored import Monitored, WrappedState

_FIX = 'Pass chain_method="vectorized", or "parallel" with a device for each chain'
_OBSTACLES = {
    "sequential": f"its chains are sequential, and R-hat needs them all at once. {_FIX}",
    "mapped": f"its chain_method is a function, whose loop cannot be cut short. {_FIX}",
}


class MonitoredMCMC(Monitored):
    _monitoring_kernel: Kernel | None = None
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
        kernel = self._monitoring_kernel = self._monitoring_kernel or Kernel()
        arguments = rng_key, args, kwargs, warm
        with self._monitoring.running(arguments, has_bar=bool(own_bar)) as monitor:
            finish = self._finish(monitor, *lengths)
            if finish:  # NumPyro's bar would go through every skipped iteration in Python
                monitor = monitor.with_our_bar()
            plan = self._plan(monitor, extra_fields, finish is not None)
            if monitor.stoppable:
                batches = monitor.of_this_run(Batches)
                start = batches.begin(self, rng_key, self._monitoring_extends)
                phases = [warmup for warmup, n in zip((True, False), lengths, strict=True) if n]
                begun = (name for w in phases for name in _samplers.series(warmup=w))
                monitor.start_fit(begun if start.afresh else ())
            else:  # it runs later, and its step 0 starts the fit
                start = traced_start(self, self._monitoring_extends)
            kernel.prepare(sampler, plan, (*lengths, self.thinning, start.step), finish)
            kernel.label()
            self.sampler, self.progress_bar = kernel, own_bar and not finish
            try:
                if warm is not None:
                    self.post_warmup_state = self._with_counters(kernel, warm)
                super().run(rng_key, *args, extra_fields=extra_fields, **kwargs)  # type: ignore[misc]
            finally:
                self.sampler, self.post_warmup_state, self.progress_bar = sampler, warm, own_bar
            monitor.wait_for(self.last_state)
        if finish and finish.draws:
            self._keep(finish.draws)
            # A bar with work left would have the run taken for stalled.
            done = start.step * self.thinning + finish.end - lengths[0]
            monitor.progress("sampling", done - 1, done, chain=np.arange(self.num_chains))
        if monitor.stoppable:
            batches.end((finish and finish.draws) or lengths[1] // self.thinning)

    @property
    def _method(self: Any) -> str:
        method = self.chain_method if self.num_chains > 1 else "single"
        return method if isinstance(method, str) else "mapped"

    def _finish(self: Any, monitor: Monitor, warmup: int, sampling: int) -> Finish | None:
        if not sampling:
            return None
        # NumPyro keeps the last of each group, and leaves the odd iterations out at the start.
        ends = range(warmup + sampling, warmup + self.thinning - 1, -self.thinning)[::-1]
        series = _samplers.series(warmup=False)[0]
        return monitor.finish(series, self.num_chains, ends, _OBSTACLES.get(self._method))

    def _keep(self: Any, draws: int) -> None:
        """The rest are copies of the last. ArviZ takes the number of draws from ``num_samples``."""
        self._states = jax.tree.map(lambda x: x[:, :draws], self._states)
        self._states_flat = None
        self._monitoring_lengths = draws * self.thinning, self.num_samples
        self.num_samples = draws * self.thinning

    def _restore_length(self: Any) -> None:
        if self._monitoring_lengths and self.num_samples == self._monitoring_lengths[0]:
            self.num_samples = self._monitoring_lengths[1]
        self._monitoring_lengths = None

    def _plan(self: Any, monitor: Monitor, extra_fields: Any, may_end_early: bool) -> Plan:
        removal = f"~{self.sampler.sample_field}."
        return Plan(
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

    def _with_counters(self: Any, kernel: Kernel, states: Any) -> WrappedState:
        if self.num_chains == 1 or self.chain_method == "vectorized":
            return kernel.wrap(states, 0)
        each = jax.vmap(lambda chain: kernel.wrap(None, chain))(jnp.arange(self.num_chains))
        return WrappedState(states, each.monitor_counters, each.plan)

    def _plain(self, state: dict[str, Any]) -> dict[str, Any]:
        return {key: _unwrapped(value) for key, value in state.items()}


def _unwrapped(state: Any) -> Any:
    return state.inner if isinstance(state, WrappedState) else state
