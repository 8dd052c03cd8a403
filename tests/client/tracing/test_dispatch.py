"""Steps that call back, but that JAX dispatches as if they had no effect."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.interpreters import partial_eval
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc
from monitor_client.integrations.optax import monitor
from monitor_client.lifecycle import active
from monitor_client.tracing import jax_internals
from monitor_client.tracing.emit import emit_p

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


@pytest.mark.unsampled
def test_jax_keeps_its_fast_dispatch(server):
    skip = lambda x, i: mc.snapshot("x", x, i, every=2) * 2
    optimizer, x = monitor(optax.sgd(0.1)), jnp.ones((2, 10_000))
    state = optimizer.init(x)._replace(monitored_steps=jnp.int32(1))

    with mc.run():
        assert not is_dispatched_in_python(jax.jit(skip), x, 1)
        assert not is_dispatched_in_python(jax.jit(lambda x: x + mc.should_stop()), x)
        assert not is_dispatched_in_python(jax.jit(mc.buffered(skip)), x, 1)
        assert not is_dispatched_in_python(jax.jit(jax.vmap(mc.buffered(skip), (0, None))), x, 1)
        assert not is_dispatched_in_python(mc.buffered(jax.jit(skip)), x, 1)
        assert not is_dispatched_in_python(jax.jit(optimizer.update), x, state, x)
        assert not is_dispatched_in_python(jax.jit(mc.trace_nans(skip)), x, 1)


@pytest.mark.unsampled
def test_jax_removes_dead_code_just_once_when_it_compiles(server, monkeypatch):
    """A further pass would remove the branches and the inner jits that have shed their effect."""
    rule, passes = partial_eval.dce_rules[emit_p], []

    def spy(*given):
        passes.append(jax_internals.is_last_pass())
        return rule(*given)

    monkeypatch.setitem(partial_eval.dce_rules, emit_p, spy)
    with mc.run():
        jax.jit(lambda x: double(x, 0))(1.0)
        jax.jit(lambda x: double(x, 1)).lower(1.0).compile()

    assert passes == [True, True]


def note(x, i):
    """It has no outputs, so only its effect keeps it alive."""
    lax.cond(x > 0, lambda: (mc.snapshot("x", x, i), None)[1], lambda: None)


def with_custom_jvp(fn):
    call = jax.custom_jvp(lambda x: (fn(x, 0), x)[1])
    call.defjvp(lambda primals, tangents: (call(*primals), *tangents))
    return call


def with_custom_vjp(fn):
    call = jax.custom_vjp(lambda x: (fn(x, 0), x)[1])
    call.defvjp(lambda x: (call(x), None), lambda _, cotangent: (cotangent,))
    return call


def in_branch(fn, x):
    return lax.cond(x > 0, lambda x: (fn(x, 0), x)[1], lambda x: x, x)


def in_scan(fn, x):
    return lax.scan(lambda x, i: (x, fn(x, i)), x, jnp.arange(1))


def in_while(fn, x):
    return lax.while_loop(lambda i: i < 1, lambda i: (fn(x, i), i + 1)[1], 0)


def in_gradient(fn, x):
    return jax.grad(jax.checkpoint(lambda y: (fn(x, 0), y * y)[1]))(x)


def in_shards(fn, x):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))
    return jax.shard_map(lambda x: (fn(x, 0), x)[1], mesh=mesh, in_specs=P(), out_specs=P())(x)


PLACES = {
    "alone": lambda fn, x: fn(x, 0),
    "in a jit": lambda fn, x: jax.jit(lambda x: fn(x, 0))(x),
    "in a branch": in_branch,
    "in a scan": in_scan,
    "in a while": in_while,
    "in a nest": lambda fn, x: in_branch(lambda x, _: in_scan(jax.jit(fn), x), x),
    "in vmap": lambda fn, x: jax.vmap(fn, (0, None))(x[None], 0),
    "in checkpoint": lambda fn, x: jax.checkpoint(fn)(x, 0),
    "in custom_jvp": lambda fn, x: with_custom_jvp(fn)(x),
    "in custom_vjp": lambda fn, x: with_custom_vjp(fn)(x),
    "in a gradient": in_gradient,
    "in a gradient of a branch": lambda fn, x: in_gradient(lambda x, _: in_branch(fn, x), x),
    "in shards": in_shards,
}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: jax.jit(lambda x, i: note(x, i)), id="no outputs"),
        pytest.param(lambda: lambda x, i: double(x, i), id="bare", marks=pytest.mark.thorough),
        pytest.param(lambda: jax.jit(mc.buffered(double)), id="jit", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("place", PLACES)
def test_a_step_whose_result_is_unused_still_records_also_after_calls_that_used_it(
    record, place, make
):
    step, x = make(), jnp.float32(1)
    used = jax.jit(lambda x: PLACES[place](step, x))
    unused = jax.jit(lambda x: (PLACES[place](step, x), None)[1])

    def program():
        step(x, 0)
        PLACES[place](step, x)  # eager control flow compiles each piece as a whole program
        return [call(x) for call in (used, used, unused, unused, unused.lower(x).compile())]

    devices = 4 if place == "in shards" else 1
    assert record(program)["x"].step.tolist() == [0] * (1 + 6 * devices)


@pytest.mark.unsampled
def test_an_earlier_pass_keeps_the_effect_of_code_that_was_once_a_whole_program(record):
    step, x = jax.jit(lambda x: note(x, 0)), jnp.float32(1)
    record(step, x)

    pruned, _ = partial_eval.dce_jaxpr(jax.make_jaxpr(lambda x: step(x))(x).jaxpr, [])

    assert pruned.effects


@pytest.mark.parametrize("spread", ["pmap", "sharded jit"])
def test_a_step_on_several_devices_records_at_each_call(record, spread):
    mesh = jax.make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))
    if spread == "pmap":
        step, rows = jax.pmap(note, in_axes=(0, None)), 4
    else:
        split = NamedSharding(mesh, P("a")), None
        step, rows = jax.jit(lambda x, i: note(x.sum(), i), in_shardings=split), 1

    stored = record(lambda: [step(np.ones(4, np.float32), i) for i in range(3)])

    assert sorted(stored["x"].step.tolist()) == sorted([0, 1, 2] * rows)


def test_a_step_records_with_jax_s_checks_on(record):
    with jax.enable_checks():
        assert record(jax.jit(lambda x: note(x, 0)), 1.0)["x"].step.tolist() == [0]


@pytest.mark.parametrize("devices", [1, 4])
def test_flush_waits_for_a_step_whose_result_was_dropped(server, devices):
    mesh = jax.make_mesh((devices,), ("a",), axis_types=(AxisType.Auto,))
    x = jax.device_put(jnp.eye(256), NamedSharding(mesh, P("a")))
    slowly = jax.jit(lambda x: lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ x), x))
    step = jax.jit(lambda x, i: note(slowly(x)[0, 0] + 1, i))

    with mc.run() as run, jax.set_mesh(mesh):
        step(slowly(x), 0), run.flush()
        for i in (1, 2):
            step(slowly(x), i)
            run.flush()
            assert Stored(server.store / run.id)["x"].step.tolist() == list(range(i + 1))


def test_no_row_of_a_step_is_lost_to_the_next_run_or_at_exit(script, server):
    code = """
        @jax.jit
        def step(x, i):
            mc.snapshot("x", jax.lax.fori_loop(0, 10, lambda _, x: jnp.tanh(x @ x), x)[0, 0], i)

        x = jax.jit(lambda x: x @ x)
        for name in ("first", "second"):
            print(mc.run(name).id)
            for i in range(10):
                step(x(jnp.eye(256)), i)
    """
    first, second = script(code).finish().stdout.split()

    for run in (first, second):
        assert Stored(server.store / run)["x"].step.tolist() == list(range(10))


@pytest.mark.parametrize("callback", ["io", "buffer"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_inside_a_step_s_callback_stops_the_run(server, monkeypatch, kind, callback):
    def interrupt(*_):
        raise kind

    def interrupted():
        step(1.0, 0), step(1.0, 1).block_until_ready()
        monkeypatch.setattr(active, "deliver", interrupt)
        step(1.0, 2).block_until_ready()

    monkeypatch.setenv("JAX_MONITOR_CALLBACK", callback)
    step = jax.jit(lambda x, i: double(x, i))
    with pytest.raises(kind), mc.run() as run:
        interrupted()

    stored = Stored(server.store / run.id)
    assert (stored.attrs["status"], stored["x"].step.tolist()) == ("stopped", [0, 1])


def test_a_loop_keeps_its_effect_so_that_jax_s_own_barrier_waits_for_it(server):
    loop = lambda x: lax.fori_loop(0, 2, lambda i, x: double(x, i), x)

    with mc.run():
        assert is_dispatched_in_python(jax.jit(lambda x: jax.jit(loop)(x)), 1.0)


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
