"""The same line under every loop and transformation: exact rows, and unchanged results."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc

from harness.cases import combinations, costly, thorough
from harness.stored import assert_same_bits

STEPS, EVERY, WIDTH = 7, 3, 4


def kernel(x):
    """Exact in float32, so the expected rows do not depend on how XLA fuses it."""
    return x * 2 + 1


def unrolled(body, x):
    for i in range(STEPS):
        x = body(i, x)
    return x


def scan(body, x):
    return lax.scan(lambda x, i: (body(i, x), None), x, jnp.arange(STEPS))[0]


def fori_loop(body, x):
    return lax.fori_loop(0, STEPS, body, x)


def while_loop(body, x):
    return lax.while_loop(lambda c: c[0] < STEPS, lambda c: (c[0] + 1, body(*c)), (0, x))[1]


def cond(body, x):
    return scan(lambda i, x: lax.cond(i >= 0, body, lambda i, x: body(i + 99, x), i, x), x)


def checkpointed(body, x):
    return scan(jax.checkpoint(body), x)


def mesh(shape=(4,), names=("a",), kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(names))


def summed(f):
    return lambda x: (f(x) ** 2).sum()


def shard_map(f, on=None, spec=None, **options):
    spec = spec or P("a")
    return jax.shard_map(f, mesh=on or mesh(), in_specs=spec, out_specs=spec, **options)


def per_device(f):
    return lambda x: f(x[0])[None]


def sharded(f, kind=AxisType.Auto):
    def call(x):
        with jax.set_mesh(on := mesh(kind=kind)):
            return jax.jit(f)(jax.device_put(x, NamedSharding(on, P("a"))))

    return call


def sharded_input(f):
    return lambda x: jax.jit(f)(jax.device_put(x, NamedSharding(mesh(), P("a"))))


def two_axes(f):
    return jax.jit(shard_map(per_device(per_device(f)), mesh((2, 2), ("a", "b")), P("a", "b")))


def partly_manual(f):
    return jax.jit(shard_map(per_device(f), mesh((2, 2), ("a", "b")), axis_names={"a"}))


# The transformation, and the axes of its input that become chains.
TRANSFORMATIONS = {
    "eager": (lambda f: f, ()),
    "jit": (jax.jit, ()),
    "vmap": (jax.vmap, (3,)),
    "jit of vmap": (lambda f: jax.jit(jax.vmap(f)), (3,)),
    "vmap of jit of vmap": (lambda f: jax.vmap(jax.jit(jax.vmap(f))), (2, 3)),
    "vmap over axis 1": (lambda f: lambda x: jax.jit(jax.vmap(f, 1))(x.T), (3,)),
    "jvp": (lambda f: lambda x: jax.jvp(f, (x,), (x,)), ()),
    "jacfwd": (lambda f: jax.jit(jax.jacfwd(f)), ()),
    "grad": (lambda f: jax.grad(summed(f)), ()),
    "jit of grad": (lambda f: jax.jit(jax.grad(summed(f))), ()),
    "hessian": (lambda f: jax.jit(jax.hessian(summed(f))), ()),
    "checkpoint": (jax.checkpoint, ()),
    "grad of checkpoint": (lambda f: jax.jit(jax.grad(jax.checkpoint(summed(f)))), ()),
    "vmap of grad": (lambda f: jax.jit(jax.vmap(jax.grad(summed(f)))), (3,)),
    "grad of vmap": (lambda f: jax.jit(jax.grad(summed(jax.vmap(f)))), (3,)),
    "pmap": (jax.pmap, (4,)),
    "pmap of vmap": (lambda f: jax.pmap(jax.vmap(f)), (4, 2)),
    "pmap of grad": (lambda f: jax.pmap(jax.grad(summed(f))), (4,)),
    "shard_map": (lambda f: shard_map(per_device(f)), (4,)),
    "jit of shard_map of vmap": (lambda f: jax.jit(shard_map(jax.vmap(f))), (8,)),
    "grad of shard_map": (lambda f: jax.jit(jax.grad(summed(shard_map(per_device(f))))), (4,)),
    "shard_map over two axes": (two_axes, (2, 2)),
    "shard_map over one axis of two": (partly_manual, (2,)),
    "jit of a sharded input": (sharded_input, ()),
    "sharded jit": (sharded, ()),
    "sharded jit of vmap": (lambda f: sharded(jax.vmap(f)), (4,)),
    "explicitly sharded jit": (partial(sharded, kind=AxisType.Explicit), ()),
    "explicitly sharded jit of vmap": (lambda f: sharded(jax.vmap(f), AxisType.Explicit), (4,)),
}
LOOPS = [unrolled, scan, fori_loop, while_loop, cond, checkpointed]
PATHS = ["io", "buffer", "buffered inside", "buffered outside"]


def matrix():
    """By default, every transformation takes every path, with the loops in turn.

    But the two callbacks differ only in lowering, which sees no transformation but the devices.
    """
    for column, name in enumerate(TRANSFORMATIONS):
        reverse_mode = "grad" in name or "hessian" in name
        loops = [loop for loop in LOOPS if not (reverse_mode and loop is while_loop)]
        # These set a mesh, which JAX does not allow while buffered traces.
        paths = PATHS[:-1] if "sharded jit" in name else PATHS
        for (row, path), loop in itertools.product(enumerate(paths), loops):
            in_turn = loop is loops[(row + column) % len(loops)]
            differs = path != "buffer" or name == "jit" or "pmap" in name or "shard" in name
            marks = () if in_turn and differs else thorough
            yield pytest.param(loop, name, path, id=f"{loop.__name__}-{name}-{path}", marks=marks)


def branching(body, x):
    for i in range(STEPS):
        x = lax.cond(jnp.int32(i) + 1 > 0, partial(body, i), partial(body, i + 99), x)
    return x


STEP_PATHS = {
    "output": {"outside": lambda f: mc.buffered(jax.jit(f))},
    "quiet": {"each": lambda step: jax.jit(mc.buffered(step))},
    "twin": {"each": lambda step: mc.buffered(jax.jit(step))},
}


def step_matrix():
    """By default, each transformation takes one of the paths of a step, in turn."""
    for column, name in enumerate(TRANSFORMATIONS):
        paths = [path for path in STEP_PATHS if path != "output" or "sharded jit" not in name]
        for path, loop in itertools.product(paths, [unrolled, branching, scan]):
            in_turn = path == paths[column % 2] and loop is [unrolled, branching][column // 2 % 2]
            marks = () if in_turn else thorough
            yield pytest.param(loop, name, path, id=f"{loop.__name__}-{name}-{path}", marks=marks)


def same(f):
    return f


def check(record, loop, name, width=WIDTH, inside=same, outside=same, each=same):
    transform, lanes = TRANSFORMATIONS[name]
    chains = math.prod(lanes)
    x = jnp.arange(chains * width, dtype=float).reshape(*lanes, width)

    def monitored(i, x):
        x = kernel(x)
        mc.snapshot("state", {"x": x, "i": jnp.int32(i)}, i, every=EVERY)
        mc.progress(i, STEPS)
        return x

    stored = record(outside(transform(inside(partial(loop, each(monitored))))), x)

    bare = transform(partial(loop, lambda i, x: kernel(x)))(x)
    jax.tree.map(assert_same_bits, stored.result, bare)
    rows, steps = stored["state"].sorted(), range(0, STEPS, EVERY)
    assert rows.keys == [(chain, step) for chain in range(chains) for step in steps]
    starts = np.asarray(x).reshape(chains, width)
    expected = [(start + 1) * 2 ** (step + 1) - 1 for start in starts for step in steps]
    assert_same_bits(rows.leaves["x"], np.float32(expected))
    assert rows.leaves["i"].tolist() == rows.step.tolist()
    assert {bar["done"] for bar in stored.attrs["bars"]["progress"].values()} == {STEPS}


@pytest.mark.parametrize(("loop", "name", "path"), list(matrix()))
@costly
def test_rows_are_exact_and_results_unchanged(record, monkeypatch, loop, name, path):
    monkeypatch.setenv("JAX_MONITOR_CALLBACK", "buffer" if path == "buffer" else "io")
    wrapping = {path.split()[1]: mc.buffered} if path.startswith("buffered") else {}
    check(record, loop, name, **wrapping)


@pytest.mark.parametrize(("loop", "name", "path"), list(step_matrix()))
@costly
def test_so_it_is_for_a_buffered_step(record, loop, name, path):
    check(record, loop, name, **STEP_PATHS[path])


@pytest.mark.parametrize("name", [n for n in TRANSFORMATIONS if "pmap" in n or "shard" in n])
@costly
def test_large_rows_do_not_hang_when_devices_hold_every_thread(record, name):
    check(record, scan, name, width=32_768)


@pytest.mark.parametrize(
    ("name", "loop"),
    combinations(
        ["eager", "jit", "vmap of jit of vmap", "jacfwd", "pmap"], [unrolled, scan, while_loop]
    ),
)
@costly
def test_no_tracer_is_kept(record, loop, name):
    with jax.checking_leaks():
        check(record, loop, name)
        check(record, loop, name, inside=mc.buffered)


@pytest.mark.parametrize("name", ["grad", "hessian", "grad of checkpoint"])
@costly
def test_no_tracer_is_kept_under_grad(record, name):
    with jax.checking_leaks():  # it trips on any effect in grad of scan, JAX's own included
        check(record, unrolled, name)


@pytest.mark.parametrize("wrap", [lambda f: f, mc.buffered], ids=["plain", "buffered"])
@pytest.mark.parametrize(
    ("name", "every"), combinations(["jit", "jit of vmap", "pmap", "sharded jit"], [1, 10])
)
@costly
def test_recording_the_carry_of_an_inexact_loop_changes_no_bit(record, name, every, wrap):
    def langevin(watch, x):
        def step(x, i):
            noise = jax.random.normal(jax.random.key(i), x.shape)
            x = x - 0.01 * (jnp.tanh(x) + x / jnp.linalg.norm(x)) + 0.1 * noise
            watch("x", x, i, every=every)
            return x, x

        return lax.scan(step, x, jnp.arange(100))[1]

    transform, lanes = TRANSFORMATIONS[name]
    x = jax.random.normal(jax.random.key(0), (*lanes, 64))
    stored = record(transform(wrap(partial(langevin, mc.snapshot))), x)

    bare = np.asarray(transform(partial(langevin, lambda *_, **__: None))(x))
    assert_same_bits(stored.result, bare)
    assert_same_bits(stored["x"].sorted().value, bare[..., ::every, :].reshape(-1, 64))


def test_a_short_buffered_loop_numbers_its_devices(record):
    """JAX 0.8.0 aborts if the loop itself asks which device it is on."""
    check(record, cond, "jit of shard_map of vmap", outside=mc.buffered)


def test_nested_shard_maps_record_each_device_or_are_refused_as_any_callback_is(record):
    inner = jax.shard_map(
        per_device(partial(mc.snapshot, "x", step=0)),
        in_specs=P("b"),
        out_specs=P("b"),
        axis_names={"b"},
    )
    nested = partial(record, partly_manual(inner), jnp.arange(4).reshape(2, 2))

    if jax.__version_info__ >= (0, 10, 2):
        assert nested()["x"].sorted().value.tolist() == [0, 1, 2, 3]
    else:
        with pytest.raises(NotImplementedError, match="callbacks are only supported"):
            nested()


def test_a_compiled_function_fires_on_every_call_without_a_retrace(record):
    traces = []

    @jax.jit
    def f(x, i, every):
        traces.append(1)
        return mc.snapshot("x", x, i, every=every) + 1

    first = record(lambda: [f(float(i), i, 2) for i in range(5)])
    second = record(lambda: [f(float(i), i, 3) for i in range(5)])

    assert first["x"].value.tolist() == [0, 2, 4]
    assert second["x"].value.tolist() == [0, 3]
    assert len(traces) == 1


def test_a_skipped_step_never_reaches_the_host(record, monkeypatch):
    from monitor_client.lifecycle import active

    calls, deliver = [], active.deliver
    monkeypatch.setattr(active, "deliver", lambda *a: calls.append(1) or deliver(*a))
    tree = {str(n): jnp.ones((3, n)) for n in range(20)}

    record(jax.vmap(partial(scan, lambda i, x: mc.snapshot("x", x, i, every=EVERY))), tree)

    assert len(calls) == 3  # steps 0, 3 and 6, each with all leaves of all chains


def test_it_works_inside_custom_derivatives_and_linear_solves(record):
    @jax.custom_vjp
    def spy(x):
        return x

    spy.defvjp(lambda x: (x, None), lambda _, g: (mc.snapshot("cotangent", g),))

    def both():
        jax.jit(jax.grad(lambda x: 3 * spy(x)))(1.0)
        return jax.scipy.sparse.linalg.cg(lambda v: 2 * mc.snapshot("v", v), jnp.ones(2))[0]

    stored = record(both)
    assert stored["cotangent"].value.tolist() == [3]
    assert stored.result.tolist() == [0.5, 0.5]
    assert len(stored["v"].step) >= 1


def test_it_works_under_the_strictest_settings(record):
    def body(i, x):
        mc.progress(i.astype(jnp.uint8), 7)
        mc.progress(i, name="open")
        return mc.snapshot("x", x, i.astype(jnp.int16), every=jnp.uint32(2), when=i > 0)

    x = {"a": jnp.ones((2, 3), jnp.bfloat16), "b": jnp.ones(2, jnp.complex64)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        stored = record(jax.jit(jax.vmap(partial(scan, body))), x)

    assert stored["x"].sorted().step.tolist() == [2, 4, 6] * 2


def test_it_works_with_jit_disabled(record):
    with jax.disable_jit():
        check(record, scan, "jit of vmap")


@pytest.mark.parametrize("name", ["grad", "hessian"])
def test_a_step_keeps_the_call_inside_a_loop_that_never_changes_its_value(record, name):
    def f(x):
        return scan(lambda i, y: y * mc.snapshot("weights", x, i), x)

    stored = record(TRANSFORMATIONS[name][0](f), jnp.ones(2))

    assert stored["weights"].step.tolist() == list(range(STEPS))


@pytest.mark.parametrize("name", ["grad", "hessian", "grad of checkpoint"])
def test_so_does_a_call_without_a_step_and_none_is_lost_further_in(record, name):
    def f(watch, x):
        def body(i, y):
            jax.jit(partial(watch, "in a call"))(x)
            lax.cond(x[0] > 0, partial(watch, "in a branch"), same, x)
            return y * watch("weights", x)

        return scan(body, x)

    transform, x = TRANSFORMATIONS[name][0], jnp.full(2, 1.5)
    stored = record(transform(partial(f, mc.snapshot)), x)

    assert stored["weights"].step.tolist() == list(range(STEPS))
    assert stored.names == ["in a branch", "in a call", "weights"]
    assert_same_bits(stored.result, transform(partial(f, lambda _, x: x))(x))
