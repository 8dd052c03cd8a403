"""A monitored SVI: each update records its loss and the parameters that it leaves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from monitor_client.integrations._fits import aside
from monitor_client.integrations.numpyro._monitored import Monitored, State, fitting
from monitor_client.recording.packed import Fitter
from monitor_client.tracing import calls, stopping
from monitor_client.tracing.buffering import carried, tape


class _Tally(NamedTuple):
    done: jax.Array
    tape: tape.State | None


class _Plan(NamedTuple):
    fitter: Fitter
    total: int


class MonitoredSVI(Monitored):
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
        with fitting((init_state, args, kwargs)) as now:
            fitter = self._monitoring.fitter._replace(stoppable=now, has_bar=progress_bar)
            tally = _Tally(jnp.int32(0), carried.start() if now else None)
            result = super().run(  # type: ignore[misc]
                rng_key,
                num_steps,
                *args,
                progress_bar=progress_bar,
                stable_update=stable_update,
                forward_mode_differentiation=forward_mode_differentiation,
                init_state=State(init_state, tally, _Plan(fitter, num_steps)),
                **kwargs,
            )
            if now:
                stopping.wait_for(result)
        return result._replace(state=result.state.inner)

    def _advance(self, before: Any, update: Callable[[Any], Any]) -> Any:
        if not isinstance(before, State):  # the user's own loop
            after, loss = update(before)
            self._record(self._monitoring.fitter, before, after, loss)
            return after, loss
        (after, loss), (done, lines), plan = update(before.inner), before.tally, before.plan

        def record() -> None:
            self._record(plan.fitter, before, after, loss)
            calls.report(plan.fitter, f"{self._monitoring.options.prefix}svi", done, plan.total)

        if lines is None:
            record()
        else:
            lines = carried.record(lines, record, done + 1 == plan.total)
        return State(after, _Tally(done + 1, lines), plan), loss

    def _record(self: Any, fitter: Fitter, before: Any, after: Any, loss: Any) -> None:
        settings, options = self._monitoring, self._monitoring.options
        step = jnp.asarray(before.optim_state[0])  # NumPyro's optimisers all count their steps
        calls.record(fitter, f"{options.prefix}loss", aside(loss, step >= 0), step)
        params = settings.choose(self.get_params(after))
        calls.record(fitter, f"{options.prefix}params", params, step, every=options.every)
