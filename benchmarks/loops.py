"""Loops that do little but record. They are chaotic, so that their rows do not compress."""

from functools import partial

import jax
from jax import lax

import monitor_client as mc

LARGE_SHAPE = (512, 512)  # float32, so 1 MiB


def _compiled(rows, start):
    def step(i, x):
        return mc.snapshot("x", 3.9 * x * (1 - x), i)

    loop = jax.jit(mc.buffered(lambda x: lax.fori_loop(0, rows, step, x)))
    return partial(loop.lower(start).compile(), start)


def scalars(rows):
    return _compiled(rows, 0.3)


def large_rows(rows):
    return _compiled(
        rows, jax.random.uniform(jax.random.key(0), LARGE_SHAPE, minval=0.1, maxval=0.9)
    )
