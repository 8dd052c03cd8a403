"""BlackJAX's window adaptation and HMC, on four chains.

The model is a logistic regression on the Wisconsin breast-cancer data (Wolberg, Street and
Mangasarian 1995), as scikit-learn ships it.
"""

import blackjax
import jax
import jax.numpy as jnp
from blackjax.util import run_inference_algorithm
from sklearn.datasets import load_breast_cancer

import monitor_client as mc
from monitor_client.integrations.blackjax import adaptation_info, monitor

x, y = load_breast_cancer(return_X_y=True)
x = ((x - x.mean(axis=0)) / x.std(axis=0))[:, :5]


def logdensity(position):
    logits = x @ position["weights"] + position["bias"]
    prior = -jnp.sum(position["weights"] ** 2) / 2 - position["bias"] ** 2 / 2
    return prior + jnp.sum(y * logits - jax.nn.softplus(logits))


def fit(key):
    first, second = jax.random.split(key)
    warmup = blackjax.window_adaptation(
        blackjax.hmc, logdensity, num_integration_steps=20, adaptation_info_fn=adaptation_info()
    )
    (state, parameters), _ = warmup.run(first, {"weights": jnp.zeros(5), "bias": 0.0}, 300)
    hmc = monitor(blackjax.hmc(logdensity, **parameters))
    return run_inference_algorithm(second, hmc, 500, initial_state=state)[1][0].position


draws = jax.jit(mc.buffered(jax.vmap(fit)))(jax.random.split(jax.random.key(0), 4))
print("mean weights:", draws["weights"].mean(axis=(0, 1)))
