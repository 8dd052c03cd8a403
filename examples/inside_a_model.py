"""Save a tensor every nth call from inside a model that another package jits.

In there we have no step counter and cannot return extra outputs, and the batch's shape varies.
"""

import jax
import jax.numpy as jnp
from jax.example_libraries import stax

import monitor_client as mc


def tap(name, every):
    """A stax layer that records what passes through it."""

    def apply(params, x, **_):
        # With no step, the host counts the calls. Each batch shape is a series of its own...
        mc.snapshot(name, x, every=every)
        # ...so for one chart across all of them, record something of a fixed shape.
        mc.snapshot(f"{name} mean", x.mean(axis=0), every=every)
        return x

    return lambda key, shape: (shape, ()), apply


init, model = stax.serial(stax.Dense(16), stax.Relu, tap("hidden", every=5), stax.Dense(1))


def someone_elses_fit(model, params, batches):
    """Stands for the other package: it owns the jit, the gradient and the loop."""

    @jax.jit
    def update(params, x):
        grads = jax.grad(lambda p: jnp.mean((model(p, x) - jnp.sin(x[:, :1])) ** 2))(params)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)

    for x in batches:
        params = update(params, x)
    return params


_, params = init(jax.random.key(0), (-1, 3))
batches = (jax.random.normal(jax.random.key(i), (8 if i % 2 else 32, 3)) for i in range(100))
someone_elses_fit(model, params, batches)
