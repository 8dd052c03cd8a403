"""A monitored SVI: each update records its loss and the parameters that it leaves."""

from typing import Any

import jax.numpy as jnp

from monitor_client.integrations._fits import aside
from monitor_client.integrations.numpyro._monitored import Monitored, fitting
from monitor_client.recording.packed import Fitter
from monitor_client.tracing import calls, stopping
from monitor_client.tracing.buffering.marking import buffered


class MonitoredSVI(Monitored):
    _monitoring_run: tuple[Fitter, Any, int] | None = None
    """During ``run``: how to record, the first step and the number of steps."""

    def update(self, svi_state: Any, *args: Any, **kwargs: Any) -> Any:
        return self._record(svi_state, super().update(svi_state, *args, **kwargs))  # type: ignore[misc]

    def stable_update(self, svi_state: Any, *args: Any, **kwargs: Any) -> Any:
        return self._record(svi_state, super().stable_update(svi_state, *args, **kwargs))  # type: ignore[misc]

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
        if init_state is None:  # outside buffered, since init leaves arrays on the object
            init_state = self.init(rng_key, *args, init_params=init_params, **kwargs)
        plain = super().run  # type: ignore[misc]

        def fit() -> Any:
            return plain(
                rng_key,
                num_steps,
                *args,
                progress_bar=progress_bar,
                stable_update=stable_update,
                forward_mode_differentiation=forward_mode_differentiation,
                init_state=init_state,
                **kwargs,
            )

        with fitting((init_state, args, kwargs)) as now:
            fitter = self._monitoring.fitter._replace(stoppable=now, has_bar=progress_bar)
            self._monitoring_run = fitter, _step(init_state), num_steps
            try:
                result = fit() if progress_bar else buffered(fit)()
            finally:
                self._monitoring_run = None
            if now:
                stopping.wait_for(result)
        return result

    def _record(self: Any, before: Any, result: Any) -> Any:
        (state, loss), settings, step = result, self._monitoring, _step(before)
        fitter, first, total = self._monitoring_run or (settings.fitter, None, None)
        prefix, due = settings.options.prefix, step % settings.options.every == 0
        calls.record(fitter, f"{prefix}loss", aside(loss, step >= 0), step)
        params = settings.choose(self.get_params(state))
        calls.record(fitter, f"{prefix}params", params, step, when=due)
        if total is not None:
            calls.report(fitter, f"{prefix}svi", step - first, total)
        if fitter.stoppable and fitter.has_bar:  # otherwise the buffer's own callback listens
            stopping.poll()
        return result


def _step(state: Any) -> Any:
    """NumPyro's optimisers count their steps in the first part of their state."""
    return jnp.asarray(state.optim_state[0])
