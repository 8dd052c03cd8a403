"""Each update of a monitored SVI records its loss, and the parameters that it leaves."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from monitor_client.integrations._monitor import CarriedBuffer, Monitor, aside
from monitor_client.integrations.numpyro._monitored import Monitored, WrappedState, choose
from monitor_client.integrations.numpyro._plates import Plates


class _Counters(NamedTuple):
    done: jax.Array
    tape: CarriedBuffer


class _Plan(NamedTuple):
    monitor: Monitor
    total: int


class MonitoredSVI(Monitored):
    _monitoring_dims: Mapping[str, Any] | None = None

    def init(self, *args: Any, **kwargs: Any) -> Any:
        with (plates := Plates()):
            state = super().init(*args, **kwargs)  # type: ignore[misc]
        self._monitoring_dims = plates.dims  # no run need be open yet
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
            counters = _Counters(jnp.int32(0), monitor.new_tape())
            result = super().run(  # type: ignore[misc]
                rng_key,
                num_steps,
                *args,
                progress_bar=progress_bar,
                stable_update=stable_update,
                forward_mode_differentiation=forward_mode_differentiation,
                init_state=WrappedState(init_state, counters, _Plan(monitor, num_steps)),
                **kwargs,
            )
            monitor.wait_for(result)
        return result._replace(state=result.state.inner)

    def _advance(self, before: Any, update: Callable[[Any], Any]) -> Any:
        if not isinstance(before, WrappedState):  # the user's own loop
            after, loss = update(before)
            self._record(self._monitoring, before, after, loss)
            return after, loss
        monitor, tape = before.plan.monitor, before.monitor_counters.tape
        step = jax.jit(partial(self._step, update), inline=True)  # so that it is traced once
        no_loss = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, before)[1])
        return monitor.unless_stopped(lambda at: step(at[0]), (before, no_loss), tape)

    def _step(self, update: Callable[[Any], Any], before: WrappedState) -> tuple[Any, Any]:
        after, loss = update(before.inner)
        (done, tape), (monitor, total) = before.monitor_counters, before.plan

        def record() -> None:
            self._record(monitor, before, after, loss)
            monitor.progress("svi", done, total)

        tape = monitor.iteration(tape, record, done + 1 == total)
        return WrappedState(after, _Counters(done + 1, tape), before.plan), loss

    def _record(self: Any, monitor: Monitor, before: Any, after: Any, loss: Any) -> None:
        step = jnp.asarray(before.optim_state[0])  # NumPyro's optimisers all count their steps
        monitor.record("loss", aside(loss, step >= 0), step)
        params = choose(self._monitoring_sites, self.get_params(after))
        if self._monitoring_dims:
            monitor.label("params", self._monitoring_dims, {})
        monitor.record("params", params, step, every=monitor.every)
