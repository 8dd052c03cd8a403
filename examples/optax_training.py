"""Optax trains a small network, on handwritten digits (Alpaydin and Kaynak 1998)."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

from monitor_client.integrations.optax import monitor

x, y = load_digits(return_X_y=True)
first, second = jax.random.split(jax.random.key(0))
params = {
    "hidden": jax.random.normal(first, (64, 32)) / 8,
    "output": jax.random.normal(second, (32, 10)) / 6,
}


def loss(params):
    logits = jnp.tanh(x / 16 @ params["hidden"]) @ params["output"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


# A model of over 1 MiB is summarised, leaf by leaf.
optimizer = monitor(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01)), every=20)


@jax.jit
def step(params, state):
    updates, state = optimizer.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


state = optimizer.init(params)
for _ in range(300):
    params, state = step(params, state)
print("loss:", loss(params))
