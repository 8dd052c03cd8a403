"""What can be checked of other platforms without one, and JAX's guard against transfers."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import monitor_client as mc


def recorded(x):
    def step(x, i):
        mc.progress(i, 8)
        return mc.snapshot("x", x + 1, i, every=2), None

    return lax.scan(step, x, jnp.arange(8))[0]


def stoppable(x):
    return lax.while_loop(lambda x: (x < 8) & ~mc.should_stop(), lambda x: x + 1, x)


def watched(x):
    return mc.watch(lambda x: lax.fori_loop(0, 8, lambda _, x: x + 1, x), name="x")(x)


PATHS = [recorded, stoppable, watched, mc.buffered(recorded)]
IDS = ["snapshot", "should_stop", "watch", "buffered"]


@pytest.mark.parametrize("function", PATHS, ids=IDS)
def test_a_missing_cpu_backend_is_reported_before_the_loop_runs(function, monkeypatch):
    def without_cpu(backend=None):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", without_cpu)

    with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
        jax.jit(function).trace(0.0).lower(lowering_platforms=("cuda",))


def test_eager_calls_pass_a_guard_against_transfers(record):
    values, steps = jnp.arange(3.0), jnp.arange(3)

    def lane(value, step):
        mc.snapshot("shared", value, 7)
        mc.snapshot("own", value, step, every=2)
        mc.snapshot("stacked", value, step, stack=True)
        mc.progress(step, 3)
        return mc.should_stop()

    def guarded():
        with jax.transfer_guard("disallow"):
            return mc.should_stop(), jax.vmap(lane, out_axes=None)(values, steps)

    run = record(guarded)

    assert [bool(answer) for answer in run.result] == [False, False]
    assert run["shared"].value.tolist() == [0, 1, 2]
    assert run["own"].step.tolist() == [0, 2]
    assert run["stacked"].value.tolist() == [[0, 1, 2]]
