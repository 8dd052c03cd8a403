"""Common mistakes, and what each one says. All raise at trace time, before the loop runs."""

import jax
import jax.numpy as jnp

import monitor_client as mc

MISTAKES = [
    lambda x, i: mc.snapshot("layer", {"weights": x, "activation": jnp.tanh}, i),
    lambda x, i: mc.snapshot("state", {"x": x, "method": "adam"}, i),
    lambda x, i: mc.snapshot(f"x at {i}", x, i),
    lambda x, i: mc.snapshot("x", x, i, every=0),
    lambda x, i: mc.snapshot("x", x, i * 0.1),
    lambda x, i: mc.snapshot("x", x, i + jnp.arange(3)),
]

for mistake in MISTAKES:
    try:
        jax.jit(mistake)(jnp.ones(3), 0)
    except (TypeError, ValueError) as error:
        print(f"{type(error).__name__}: {str(error).splitlines()[0]}\n")
