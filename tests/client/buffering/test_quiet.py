"""Steps that call back, but that JAX dispatches as if they had no effect."""

import sys
import threading

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc
from monitor_client.integrations.optax import monitor

from harness.stored import Stored


def double(x, i):
    return mc.snapshot("x", x, i) * 2


def is_dispatched_in_python(step, *arguments):
    """Whether a call that records nothing runs any of JAX's Python."""
    step(*arguments), step(*arguments)
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    try:
        step(*arguments)
    finally:
        sys.setprofile(None)
    return any(file.endswith("pjit.py") for file in files)


def test_jax_keeps_its_fast_dispatch(server):
    skip = lambda x, i: mc.snapshot("x", x, i, every=2) * 2
    optimizer, x = monitor(optax.sgd(0.1)), jnp.ones((2, 10_000))
    state = optimizer.init(x)._replace(monitored_steps=jnp.int32(1))

    with mc.run():
        assert is_dispatched_in_python(jax.jit(skip), x, 1)
        assert not is_dispatched_in_python(jax.jit(mc.buffered(skip)), x, 1)
        assert not is_dispatched_in_python(jax.jit(jax.vmap(mc.buffered(skip), (0, None))), x, 1)
        assert not is_dispatched_in_python(mc.buffered(jax.jit(skip)), x, 1)
        assert not is_dispatched_in_python(jax.jit(optimizer.update), x, state, x)
        assert not is_dispatched_in_python(jax.jit(mc.trace_nans(skip)), x, 1)


STEP = jax.jit(mc.buffered(double))
UNUSED = {
    "alone": lambda x: mc.buffered(double)(x, 0),
    "in a jit": lambda x: STEP(x, 0),
    "in two": lambda x: jax.jit(lambda x: STEP(x, 0))(x),
    "in a branch": lambda x: lax.cond(x > 0, STEP, lambda x, _: x, x, 0),
    "in a loop": lambda x: lax.scan(lambda x, i: (STEP(x, i), None), x, jnp.arange(1)),
    "in vmap": lambda x: jax.vmap(STEP, (0, None))(x[None], 0),
    "in a gradient": lambda x: jax.grad(jax.checkpoint(lambda y: y * STEP(x, 0) + STEP(y, 1)))(x),
}


@pytest.mark.parametrize("place", UNUSED)
def test_a_step_whose_result_is_unused_still_records_also_after_a_call_that_used_it(record, place):
    used = record(jax.jit(UNUSED[place]), 1.0)["x"].step.tolist()
    unused = record(jax.jit(lambda x: (UNUSED[place](x), x + 1)[1]), 1.0)["x"].step.tolist()

    assert 0 in used
    assert sorted(unused) == sorted(used)


@pytest.mark.parametrize("devices", [1, 4])
def test_flush_waits_for_a_step_whose_result_was_dropped(server, devices):
    mesh = jax.make_mesh((devices,), ("a",), axis_types=(AxisType.Auto,))
    x = jax.device_put(jnp.eye(256), NamedSharding(mesh, P("a")))
    slowly = jax.jit(lambda x: lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ x), x))
    step = jax.jit(mc.buffered(lambda x, i: double(slowly(x)[0, 0], i)))

    with mc.run() as run, jax.set_mesh(mesh):
        step(slowly(x), 0), run.flush()
        for i in (1, 2):
            step(slowly(x), i)
            run.flush()
            assert Stored(server.store / run.id)["x"].step.tolist() == list(range(i + 1))


def test_jax_s_own_barrier_still_waits_for_the_user_s_callbacks(server):
    called = threading.Event()

    @jax.jit
    @mc.buffered
    def step(x):
        jax.debug.callback(lambda _: called.set(), x, ordered=False)
        return mc.snapshot("x", x, 0, when=x < 0) * 2

    with mc.run():
        assert is_dispatched_in_python(step, 1.0)
        jax.effects_barrier()

    assert called.is_set()
