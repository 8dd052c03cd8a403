"""A program may return one large array and record its sum, which XLA on CPU cannot compile."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc

from harness.stored import assert_same_bits

X = np.linspace(-2, 3, 4 * 8192, dtype=np.float32).reshape(4, -1)


def summed(watch, x):
    y = jnp.tanh(x) * 1.1 + x
    watch("total", y.sum(), 0)
    return y


def norm_recorded_in_a_call(watch, x):
    y = x * 1.1 + 0.3
    jax.jit(lambda total: watch("total", total, 0))(jnp.linalg.norm(y))
    return y


def sum_in_the_result(watch, x):
    return x - watch("total", jnp.tanh(x).sum(), 0)


def sharded(f, kind=AxisType.Auto):
    def call(x):
        with jax.set_mesh(mesh := jax.make_mesh((4,), ("a",), (kind,))):
            return jax.jit(f)(jax.device_put(x, NamedSharding(mesh, P("a"))))

    return call


def on_each_device(f):
    return sharded(jax.shard_map(f, in_specs=P("a"), out_specs=P("a")))


@pytest.mark.parametrize(
    ("step", "wrap"),
    [
        (summed, jax.jit),
        (summed, jax.pmap),
        (summed, sharded),
        (summed, partial(sharded, kind=AxisType.Explicit)),
        (summed, on_each_device),
        (summed, lambda f: jax.jit(mc.buffered(f))),
        (norm_recorded_in_a_call, jax.jit),
        (sum_in_the_result, jax.jit),
    ],
)
def test_it_compiles_and_its_result_keeps_every_bit(record, step, wrap):
    stored = record(wrap(partial(step, mc.snapshot)), X)

    bare = wrap(partial(step, lambda _, value, step: value))(X)
    assert_same_bits(stored.result, bare)
    assert stored.result.sharding.is_equivalent_to(bare.sharding, X.ndim)
    assert len(stored["total"].step) == (4 if wrap in (jax.pmap, on_each_device) else 1)


def test_the_result_is_not_copied_and_may_take_a_donated_place(record):
    step = jax.jit(partial(summed, mc.snapshot), donate_argnums=0)

    memory = step.lower(X).compile().memory_analysis()

    assert memory.alias_size_in_bytes == X.nbytes
    assert memory.temp_size_in_bytes < X.nbytes
