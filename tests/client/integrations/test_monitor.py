"""The interface is enough for a new integration: here is one, for a toy library."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import monitor_client as mc
from monitor_client.integrations._monitor import Monitor
from monitor_client.lifecycle import active
from monitor_client.tracing import sites
from monitor_core.protocol.messages import STOP

from harness.platforms import ON_ACCELERATOR, as_on_an_accelerator
from harness.processes import until


def solve(step, state, steps):
    """The library's own loop."""
    return lax.fori_loop(0, steps, step, state)


def monitored_solve(monitoring, x, steps, buffered=True):
    with monitoring.running(x, has_bar=False) as monitor:

        def step(i, state):
            x, buffer = state

            def record():
                monitor.record("x", x, i, every=monitor.every)
                monitor.progress("solving", i, steps)

            return x + 1, monitor.iteration(buffer, record, i + 1 == steps)

        state = solve(step, (x, monitor.new_buffer(buffered)), steps)
        monitor.wait_for(state)
    return state[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_it_records_and_reports_under_the_user_s_name(record, server, transform):
    monitoring = Monitor.of(3, "mine")

    run = record(transform(lambda x: monitored_solve(monitoring, x, 10)), jnp.int32(100))

    assert (run.result, run["mine/x"].value.tolist()) == (110, [100, 103, 106, 109])
    assert server.run(run.id)["progress"] == {"mine/solving": {"done": 10, "total": 10}}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_starting_a_fit_has_the_host_count_from_zero_again(record, transform):
    monitor = Monitor.of(1, "mine")

    def fit(x):
        x = monitor.start_fit(["x"], state=x)
        return lax.fori_loop(0, 3, lambda _, x: monitor.record("x", x) or x + 1, x)

    run = record(lambda: [transform(fit)(jnp.float32(x)).item() for x in (0, 10)])

    assert run["mine/x"].step.tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize("where", [nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize("buffered", [True, False])
def test_a_request_to_stop_ends_the_library_s_loop(server, monkeypatch, buffered, where):
    if not buffered:  # no row fits a buffer
        monkeypatch.setattr(sites, "bursts", lambda *_, **__: {})
    run = mc.run()
    active.current().listen_for(STOP)
    server.await_run(run.id, stoppable=True)
    server.http.post(f"/api/runs/{run.id}/stop")
    until(lambda: active.current().listen_for(STOP).stop)

    with pytest.raises(mc.Stopped), run, where():
        monitored_solve(Monitor.of(1, None), jnp.int32(0), 1000, buffered)

    assert server.run(run.id)["status"] == "stopped"
    if where is nullcontext and not ON_ACCELERATOR:
        assert mc.open_run(run.url)["x"].step.values.tolist() == [0]
    else:  # there it asks before its first step
        assert not server.run(run.id)["rows"]
