"""Which values must be static: a name and a shape must be, and step, every and when need not."""

import jax
import jax.numpy as jnp

import monitor_client as mc


def record_largest(x, k, step, every):
    mc.snapshot("largest", jnp.sort(x)[::-1][:k], step, every=every)


x = jnp.arange(10.0)
try:
    jax.jit(record_largest)(x, 3, 0, 2)
except IndexError:
    print("k sets a shape, so it cannot be traced")

compiled = jax.jit(record_largest, static_argnames="k")  # compiles once for each k
for step in range(6):
    compiled(x + step, 3, step, 2)
