"""No second terminal: a script with its own server, which can be stopped and reads its rows back.

Power iteration finds the main axis of Anderson's iris measurements (Fisher 1936).
"""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_iris

import monitor_client as mc

covariance = jnp.cov(load_iris().data.T)


def iterate(carry):
    step, axis = carry
    axis = covariance @ axis
    variance = jnp.linalg.norm(axis)
    mc.snapshot("estimate", {"axis": axis / variance, "variance": variance}, step)
    return step + 1, axis / variance


def going(carry):
    return (carry[0] < 50) & ~mc.should_stop()  # the run's page now has a Stop button


with mc.serve("runs"), mc.run("iris") as run:
    jax.lax.while_loop(going, iterate, (0, jnp.ones(4)))

estimate = mc.open_run(f"runs/{run.id}")["estimate"]
print("variance along the main axis:", float(estimate["variance"].sel(chain=0)[-1]))
