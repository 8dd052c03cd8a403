"""Show the iteration number of a sampler: in a Python loop, unrolled under jit, and in scan."""

import jax
import jax.numpy as jnp

import monitor_client as mc


@jax.jit
def metropolis(x, i):
    """One random-walk step on a standard normal."""
    for_move, for_choice = jax.random.split(jax.random.key(i))
    proposal = x + jax.random.normal(for_move)
    accept = jnp.log(jax.random.uniform(for_choice)) < (x**2 - proposal**2) / 2
    return jnp.where(accept, proposal, x)


def step(name, x, i, total):
    x = metropolis(x, i)
    mc.snapshot(name, x, i, every=10)  # steps 0, 10, ..., on each call
    mc.progress(i, total, every=10, name=name)  # and the last, so the bar ends at total
    return x


def python_loop(name, x, total):
    for i in range(total):
        x = step(name, x, i, total)
    return x


def scanned(name, x, total):
    return jax.lax.scan(lambda x, i: (step(name, x, i, total), None), x, jnp.arange(total))[0]


unrolled = jax.jit(python_loop, static_argnames=["name", "total"])

start = jnp.zeros(())
for name, sample in [("python", python_loop), ("unrolled", unrolled), ("scan", scanned)]:
    sample(name, sample(name, start, 100), 100).block_until_ready()
scanned("uneven", start, 103)
