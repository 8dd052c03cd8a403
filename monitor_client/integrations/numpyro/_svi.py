"""A monitored SVI: each update records its loss and the parameters that it leaves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from monitor_client.integrations._fits import aside
from monitor_client.integrations.numpyro._monitored import Monitored, WrappedState, fitting
from monitor_client.recording.packed import MonitorTag
from monitor_client.tracing import calls, stopping
from monitor_client.tracing.buffering import carried, tape


class _Counters(NamedTuple):
    done: jax.Array
    tape: tape.TapeState | None


class _Plan(NamedTuple):
    tag: MonitorTag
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
            tag = self._monitoring.tag._replace(stoppable=now, has_bar=progress_bar)
            counters = _Counters(jnp.int32(0), carried.start() if now else None)
            result = super().run(  # type: ignore[misc]
                rng_key,
                num_steps,
                *args,
                progress_bar=progress_bar,
                stable_update=stable_update,
                forward_mode_differentiation=forward_mode_differentiation,
                init_state=WrappedState(init_state, counters, _Plan(tag, num_steps)),
                **kwargs,
            )
            if now:
                stopping.wait_for(result)
        return result._replace(state=result.state.inner)

    def _advance(self, before: Any, update: Callable[[Any], Any]) -> Any:
        if not isinstance(before, WrappedState):  # the user's own loop
            after, loss = update(before)
            self._record(self._monitoring.tag, before, after, loss)
            return after, loss
        (after, loss), (done, lines), plan = update(before.inner), before.counters, before.plan

        def record() -> None:
            self._record(plan.tag, before, after, loss)
            calls.report(plan.tag, f"{self._monitoring.options.prefix}svi", done, plan.total)

        if lines is None:
            record()
        else:
            lines = carried.record(lines, record, done + 1 == plan.total)
        return WrappedState(after, _Counters(done + 1, lines), plan), loss

    def _record(self: Any, tag: MonitorTag, before: Any, after: Any, loss: Any) -> None:
        settings, options = self._monitoring, self._monitoring.options
        step = jnp.asarray(before.optim_state[0])  # NumPyro's optimisers all count their steps
        calls.record(tag, f"{options.prefix}loss", aside(loss, step >= 0), step)
        params = settings.choose(self.get_params(after))
        calls.record(tag, f"{options.prefix}params", params, step, every=options.every)
