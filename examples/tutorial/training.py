"""The tutorial's training run: a network learns to read digits (Alpaydin and Kaynak 1998)."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import monitor_client as mc
from monitor_client.integrations.optax import monitor

images, labels = map(jnp.asarray, load_digits(return_X_y=True))
STEPS = 2_000


def loss(params, x, y):
    x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
    logits = jnp.tanh(x @ params["hidden"]) @ params["output"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


@jax.jit
@mc.buffered
def train(images, rate, seed):
    optimizer = monitor(optax.adam(rate), every=50)
    keys = jax.random.split(jax.random.key(seed), 3)

    @mc.trace_nans
    def step(i, carry):
        params, state = carry
        batch = jax.random.randint(jax.random.fold_in(keys[0], i), (16,), 0, 1_500)
        value, grads = jax.value_and_grad(loss)(params, images[batch], labels[batch])
        mc.snapshot("train/loss", value, i)
        mc.snapshot("val/loss", loss(params, images[1_500:], labels[1_500:]), i, every=10)
        mc.progress(i, STEPS)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {
        "hidden": jax.random.normal(keys[1], (64, 32)),
        "output": jax.random.normal(keys[2], (32, 10)) / 6,
    }
    return jax.lax.fori_loop(0, STEPS, step, (params, optimizer.init(params)))[0]


if __name__ == "__main__":
    with mc.run("digits"):
        train(images, rate=0.003, seed=0)

    with mc.run("digits, with a blank image"):
        train(images.at[42].set(0), rate=0.003, seed=0)
