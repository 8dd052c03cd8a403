import threading

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc

from harness.processes import cli, until


def spin(x, combine=lambda x: x):
    def body(carry):
        mc.snapshot("i", carry[0], carry[0], every=100)
        return carry[0] + 1, carry[1] + 0 * combine(carry[1])

    return lax.while_loop(lambda _: ~mc.should_stop(), body, (0, x))[0]


def mesh(*names):
    return jax.make_mesh((2,) * len(names), names, (AxisType.Auto,) * len(names))


def in_step(x):
    """It would hang in the collective, unless all devices stop at the same iteration."""
    return spin(x, lambda x: lax.psum(x, "i"))[None]


def on_mesh(grid):
    return jax.jit(
        jax.shard_map(in_step, mesh=grid, axis_names={"i"}, in_specs=P("i"), out_specs=P("i"))
    )


LOOPS = {
    "jit": jax.jit(spin),
    "vmap": jax.vmap(spin),
    "buffered": mc.buffered(spin),
    "pmap": jax.pmap(in_step, "i"),
    "shard_map": lambda x: on_mesh(mesh("i"))(x),
    "partly manual": lambda x: on_mesh(mesh("i", "j"))(x),
    "sharded": lambda x: jax.jit(spin)(jax.device_put(x, NamedSharding(mesh("i"), P("i")))),
    "python": lambda _: next(i for i in range(10**9) if mc.should_stop()),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_a_request_ends_the_loop_and_the_run_is_stopped(server, kind):
    def stop():
        server.await_run(run.id, stoppable=True)
        until(lambda: kind == "python" or server.run(run.id)["rows"])  # the loop has begun
        server.http.post(f"/api/runs/{run.id}/stop")

    with mc.run() as run:
        threading.Thread(target=stop, daemon=True).start()
        counts = jnp.ravel(LOOPS[kind](jnp.ones(2))).tolist()

    assert len(set(counts)) == 1
    assert counts[0] > 0
    assert server.run(run.id).items() >= {"status": "stopped", "stoppable": False}.items()
    with mc.run(resume=run.id) as again:
        again.flush()
        assert not mc.should_stop()


def test_the_command_stops_a_script(script, server):
    client = script("""
        count = jax.lax.while_loop(lambda i: ~mc.should_stop(), lambda i: i + 1, 0)
        mc.snapshot("count", count, 0)
    """)
    server.await_run(client.run_id, stoppable=True)

    assert cli("stop", client.run_id, url=server.url).returncode == 0

    client.finish()
    assert server.run(client.run_id).items() >= {"status": "stopped", "rows": 1}.items()
    assert "nothing to stop" in cli("stop", client.run_id, url=server.url).stderr


def test_a_run_that_does_not_listen_refuses_and_says_what_to_do(server):
    with mc.run() as run:
        run.flush()
        answer = server.http.post(f"/api/runs/{run.id}/stop")

    assert (answer.status_code, "mc.should_stop()" in answer.json()["detail"]) == (409, True)
    assert server.run(run.id)["status"] == "finished"


def test_disabled_it_is_false_and_makes_no_callback(monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_DISABLED", "1")

    assert not jax.make_jaxpr(lambda: mc.should_stop())().effects
    assert not mc.should_stop()


def test_from_python_it_gives_the_device_no_work(server, caplog):
    with mc.run():
        mc.should_stop().delete()  # as by donation
        jax.clear_caches()
        with jax.log_compiles():
            first, second = mc.should_stop(), mc.should_stop()

    assert (isinstance(first, jax.Array), bool(first), first is second) == (True, False, True)
    assert "Compiling" not in caplog.text
