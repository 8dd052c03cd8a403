"""What can be checked of other platforms without one, and JAX's guards and debugging aids."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc

from harness.platforms import PLATFORMS, callbacks_on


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
        callbacks_on("cuda", function, 0.0)


def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)


def on_each_device(function, *axes):
    specs = {"in_specs": P(axes), "out_specs": P(axes), "axis_names": set(axes)}
    inside = lambda x: function(x[0])[None]
    return lambda x: jax.shard_map(inside, mesh=mesh(), **specs)(jnp.full(4, x))


def sharded(x):
    return recorded(lax.with_sharding_constraint(jnp.full(4, x), NamedSharding(mesh(), P("a"))))


# Each with its number of callbacks. A buffered loop sends when a block is over, and at its end.
LOWERED = {
    "snapshot": (lambda x: mc.snapshot("x", x, 0), 1),
    "progress": (lambda x: mc.progress(x.astype(int), 8), 1),
    "the same call twice": (lambda x: [mc.snapshot("x", x, 0) for _ in "ab"], 2),
    "scan": (recorded, 2),
    "large": (lambda x: recorded(jnp.full(100_000, x)), 2),
    "should_stop": (stoppable, 1),
    "buffered": (mc.buffered(recorded), 2),
    "watch": (watched, 2),
    "gradient": (jax.grad(lambda x: mc.snapshot("x", x, 0, grad=True)), 2),
    "trace_nans": (mc.trace_nans(jnp.log), 2),
    "sharded": (sharded, 2),
    "shard_map": (on_each_device(recorded, "a", "b"), 2),
    "buffered in shard_map": (on_each_device(mc.buffered(recorded), "a", "b"), 2),
    "should_stop on one axis of two": (on_each_device(stoppable, "a"), 1),
}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", LOWERED)
def test_each_path_lowers_to_the_platform_s_own_callbacks(name, platform, monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_CALLBACK", "buffer")  # which only a CPU may heed
    function, callbacks = LOWERED[name]

    assert callbacks_on(platform, function, 0.0) == callbacks


@pytest.mark.parametrize("wrap", [lambda f: f, mc.buffered], ids=["plain", "buffered"])
def test_a_tpu_gets_no_bitcast_that_it_may_lack(wrap):
    dtypes = [bool, "int8", "float8_e5m2", "bfloat16", "float16", "int64", "float64", "complex128"]
    loop = lambda tree: lax.fori_loop(0, 8, lambda i, tree: mc.snapshot("x", tree, i), tree)

    with jax.enable_x64():
        assert callbacks_on("tpu", wrap(loop), [jnp.ones(3, dtype) for dtype in dtypes])


def test_export_refuses_recorded_code_unless_recording_is_disabled(monkeypatch):
    export = lambda: jax.export.export(jax.jit(lambda x: mc.snapshot("x", x, 0) + 1))(0.0)
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        export()

    monkeypatch.setenv("JAX_MONITOR_DISABLED", "1")
    assert export().call(0.0) == 1


def test_debug_nans_repeats_the_rows_of_the_call_that_fails(record):
    def debugged():
        with jax.debug_nans(), pytest.raises(FloatingPointError):
            jax.jit(lambda x: jnp.log(-recorded(x)))(0.0)

    assert record(debugged)["x"].step.tolist() == [0, 2, 4, 6] * 2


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
