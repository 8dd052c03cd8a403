"""Calls from Python, which the writer's thread turns into rows."""

import mmap
import time
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import monitor_client as mc
from monitor_client.tracing import via_python
from monitor_core.protocol import limits

from harness.cases import costly
from harness.processes import until
from harness.stored import Stored, assert_same_bits

SLOWLY = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: x @ x, x))
DONATING = jax.jit(lambda x: x * 0, donate_argnums=0)


@jax.jit
def once_opened(gate, values):
    """Its matrix product makes it too costly for JAX to run on the caller's thread."""
    waits = lambda state: (gate[state[0] % gate.size] == 0) & (state[0] < 10**7)
    spin = lambda state: (state[0] + 1, state[1] @ state[1])
    _, eye = jax.lax.while_loop(waits, spin, (0, jnp.eye(64)))
    return [jnp.where(eye[0, 0] == 1, each, jnp.zeros_like(each)) for each in values]


@contextmanager
def unready(*values):
    """Arrays that the device computes only when the block ends.

    A callback cannot hold the device, since from JAX 0.11 the caller waits for it. So a loop
    watches memory that NumPy shares with the device.
    """
    gate = np.frombuffer(mmap.mmap(-1, 4096), np.int32)  # JAX copies unaligned memory
    shared = jax.device_put(gate, jax.devices("cpu")[0])
    assert shared.unsafe_buffer_pointer() == gate.ctypes.data
    gate[:] = 1
    jax.block_until_ready([DONATING(each) for each in once_opened(shared, values)])
    gate[:] = 0
    try:
        arrays = once_opened(shared, values)
        assert not arrays[0].is_ready()
        yield arrays
    finally:
        gate[:] = 1


def test_it_does_not_wait_for_the_device_and_the_array_may_then_be_donated(server):
    with mc.run() as run:
        with unready(np.float32([1, 2]), np.int32(6), np.True_) as (x, step, when):
            mc.snapshot("x", {"x": x, "n": 1}, 0)
            mc.snapshot("x", {"x": x, "n": 2}, step, every=3, when=when)
            mc.snapshot("x", {"x": x, "n": 3}, step, every=4)
            mc.snapshot("chains", x, 0, chain=np.arange(2))
            mc.snapshot("x", {"x": np.float32([5, 6]), "n": 4}, 7)
            assert not x.is_ready()
            DONATING(x), DONATING(step)
        run.flush()
        stored = Stored(server.store / run.id)

    assert x.is_deleted()
    assert stored["x"].step.tolist() == [0, 6, 7]
    assert stored["x"].leaves["x"].tolist() == [[1, 2], [1, 2], [5, 6]]
    assert stored["chains"].value.tolist() == [1, 2]


def test_a_row_is_live_and_is_not_dated_before_its_array_was_made(server):
    with mc.run() as run:
        with unready(np.float32(1)) as (x,):
            mc.snapshot("x", x, 0)
            called = time.time()
            backlog = run._recorder.backlog
            until(lambda: backlog._unready_at > called + 0.1)
        until(lambda: server.run(run.id).get("rows"))

    assert Stored(server.store / run.id)["x"].wall_time[0] > called + 0.1


def test_an_array_that_is_not_ready_holds_back_its_own_series_and_no_other(server, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE_BYTES", 2_800)  # what is held leaves no room
    with mc.run() as run:
        with unready(np.float32(0), np.zeros(500, np.float32)) as (x, large):
            mc.snapshot("held", x)
            mc.snapshot("held", np.float32(1))
            mc.snapshot("large", large, 0)
            for step in range(50):
                mc.snapshot("free", 1.0, step)
            called = time.time()
            until(lambda: server.run(run.id).get("rows") == 50)
        mc.snapshot("held", np.float32(2))

    stored = Stored(server.store / run.id)
    assert stored["held"].step.tolist() == stored["held"].value.tolist() == [0, 1, 2]
    assert stored["free"].step.tolist() == list(range(50))
    assert stored["free"].wall_time.max() <= called


@pytest.mark.parametrize("ready", [False, True])
def test_a_row_follows_the_loop_that_made_its_array_and_if_ready_precedes_the_next(record, ready):
    loop = jax.jit(
        lambda x, at: jax.lax.fori_loop(at, at + 3, lambda i, x: mc.snapshot("x", x, i), x)
    )

    def program():
        x = jnp.eye(256)
        for at in range(0, 20, 4):
            x = loop(SLOWLY(x), at)
            mc.snapshot("x", x.block_until_ready() if ready else x, at + 3)

    steps = record(program)["x"].step.tolist()

    assert all(steps.index(at + 3) > steps.index(at + 2) for at in range(0, 20, 4))
    # The next loop may call back before the device has copied an array that was not ready.
    assert (steps if ready else sorted(steps)) == list(range(20))


def test_an_array_may_be_changed_after_the_call(record):
    def program():
        x = np.zeros(2)
        for step in range(3):
            mc.snapshot("x", x, step)
            x += 1

    assert record(program)["x"].value[:, 0].tolist() == [0, 1, 2]


def test_python_numbers_in_a_jitted_function_are_recorded_at_each_call(record):
    step = jax.jit(lambda: mc.snapshot("x", 1.0, 0))

    assert len(record(lambda: (mc.snapshot("x", 1.0, 0), step(), step()))["x"].step) == 3


@pytest.mark.parametrize("wrong", [{"step": 1.5}, {"every": 0}, {"when": 1}, {"chain": -1}])
def test_a_wrong_call_is_refused_also_after_sound_ones(server, wrong):
    with mc.run():
        mc.snapshot("x", 1.0, 0)
        with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
            mc.snapshot("x", 1.0, **{"step": 0, **wrong})


VALUES = [0.5, 2**40, True, np.float32(2), np.int8([1, 2]), {"a": 1.5, "b": np.float64(2)}]
calls = st.fixed_dictionaries(
    {
        "name": st.sampled_from("ab"),
        "value": st.sampled_from(VALUES)
        | st.sampled_from([jnp.float32, jnp.bfloat16]).map(lambda t: t(3)),
        "step": st.none() | st.integers(-3, 9) | st.just(2**40) | st.just(np.int32(4)),
        "every": st.integers(1, 3),
        "when": st.sampled_from([True, True, False, np.True_]),
        "chain": st.none() | st.integers(0, 2),
    }
)


@settings(max_examples=5)
@given(st.lists(calls, min_size=10, max_size=25))
@costly
def test_the_short_way_stores_what_the_long_way_does(record, program):
    run = lambda: [mc.snapshot(**call) for call in program]
    short = record(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(via_python, "record", lambda *_: False)
        patch.setattr(via_python, "checked", set())
        long = record(run)

    assert sorted(short.names) == sorted(long.names)
    for name in {call["name"] for call in program} & set(short.names):
        for ours, theirs in zip(short.siblings(name), long.siblings(name), strict=True):
            assert ours.keys == theirs.keys
            jax.tree.map(assert_same_bits, ours.leaves, theirs.leaves)
