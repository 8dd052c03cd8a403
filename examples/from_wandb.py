"""A script that logged to W&B. It trains an autoencoder on digits (Alpaydin and Kaynak 1998)."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import pandas as pd
from sklearn.datasets import load_digits

import monitor_client as mc

config = {"rate": 0.01, "code": 8, "epochs": 6, "batch": 50}
images, labels = load_digits(return_X_y=True)
train, val = jnp.split(jnp.float32(images) / 16, [1500])
shapes = [(64, 48), (48, config["code"]), (config["code"], 48), (48, 64)]
params = [jax.random.normal(jax.random.key(i), s) / s[0] ** 0.5 for i, s in enumerate(shapes)]
optimizer = optax.adam(config["rate"])
state = optimizer.init(params)


def encode(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def decode(params, code):
    return jax.nn.sigmoid(jnp.tanh(code @ params[2]) @ params[3])


def errors(params, x):
    return jnp.mean((decode(params, encode(params, x)) - x) ** 2, axis=1)


@jax.jit
def update(params, state, x):
    loss, grads = jax.value_and_grad(lambda p: errors(p, x).mean())(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


run = mc.run("autoencoder", config=config, tags=["digits"])
step = 0
for epoch in range(config["epochs"]):
    for batch in train.reshape(-1, config["batch"], 64):
        params, state, loss = update(params, state, batch)
        mc.log({"train/loss": loss, "epoch": epoch}, step=step)
        step += 1

    codes = encode(params, val)
    table = pd.DataFrame({"digit": labels[1500:], "error": errors(params, val)})
    figure, axes = plt.subplots(figsize=(4, 3))
    axes.scatter(*codes.T[:2], c=table.digit, cmap="tab10", s=9)
    pictures = decode(params, codes[:18]).reshape(-1, 8, 8)
    frames = decode(params, jnp.linspace(codes[0], codes[1], 20)).reshape(-1, 8, 8)
    mc.log(
        {
            "val/loss": table.error.mean(),
            "remark": f"The hardest digit is {table.groupby('digit').error.mean().idxmax()}.",
            "errors": table,
            "codes": figure,
            "reconstructions": [mc.Image(picture) for picture in pictures],
            "morph": mc.Video(frames, fps=10),
        },
        step=step,
    )
    plt.close(figure)
run.close()
