"""``jax-monitor demo`` runs this: two samplers, a NaN, a sweep, and a network that dies.

They need only JAX, and all but the network fit the eight-schools model.

The data are from D. B. Rubin, "Estimation in parallel randomized experiments", Journal of
Educational Statistics 6(4), 1981: the effect of coaching on test scores, and its standard error.
"""

import functools
import itertools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.example_libraries import optimizers
from jax.experimental import io_callback
from jax.scipy.stats import cauchy, norm

import monitor_client as mc
from monitor_client import notices

EFFECTS = (28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0)
ERRORS = (15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0)
CHAINS = 4
STEP_SIZE = 0.3
LEAPFROG_STEPS = 12
RATES = (0.001, 0.005, 0.025)
RECKLESS_RATE = 0.5
SEEDS = (0, 1)
_PAUSE_SECONDS = 0.02
_DIMENSIONS = 2 + len(EFFECTS)
_PARTICLES = 16
_FIT_STEPS = 300
_DIVERGENT_ENERGY = 1000
_WIDTHS = (16, 32, 32, 32, 10)
_TRAINING_STEPS = 400
TRAINING_RATES = (0.01, 1.0)


class Draw(NamedTuple):
    mu: jax.Array
    tau: jax.Array
    theta: jax.Array


def constrain(position: jax.Array, centred: bool) -> Draw:
    """A position is mu, log tau, and each school's effect: itself if centred, or standardised."""
    mu, tau = position[0], jnp.exp(position[1])
    return Draw(mu, tau, position[2:] if centred else mu + tau * position[2:])


def log_density(position: jax.Array, centred: bool = False) -> jax.Array:
    """The centred form has a funnel at small tau, in which HMC diverges."""
    mu, tau, theta = constrain(position, centred)
    schools = norm.logpdf(theta, mu, tau) if centred else norm.logpdf(position[2:])
    prior = norm.logpdf(mu, 0, 5) + cauchy.logpdf(tau, 0, 5) + schools.sum()
    likelihood = norm.logpdf(jnp.array(EFFECTS), theta, jnp.array(ERRORS)).sum()
    return prior + likelihood + position[1]  # the last is the Jacobian of exp


def hmc(
    key: jax.Array, position: jax.Array, centred: bool
) -> tuple[jax.Array, dict[str, jax.Array]]:
    def energy(q: jax.Array, p: jax.Array) -> jax.Array:
        return p @ p / 2 - log_density(q, centred)

    def leapfrog(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, p = state
        p += size / 2 * jax.grad(log_density)(q, centred)
        q += size * p
        return q, p + size / 2 * jax.grad(log_density)(q, centred)

    for_momentum, for_size, for_choice = jax.random.split(key, 3)
    size = STEP_SIZE * jax.random.uniform(for_size, minval=0.5, maxval=1.5)
    momentum = jax.random.normal(for_momentum, position.shape)
    proposal = lax.fori_loop(0, LEAPFROG_STEPS, leapfrog, (position, momentum))
    before = energy(position, momentum)
    gain = before - energy(*proposal)
    acceptance = jnp.nan_to_num(jnp.minimum(jnp.exp(gain), 1))
    accepted = jax.random.uniform(for_choice) < acceptance
    position = jnp.where(accepted, proposal[0], position)
    return position, {
        "lp": log_density(position, centred),
        "acceptance_rate": acceptance,
        "energy": jnp.where(accepted, before - gain, before),
        "diverging": ~(gain > -_DIVERGENT_ENERGY),
    }


def sample(draws: int, pause: float, centred: bool = False) -> tuple[Draw, dict[str, jax.Array]]:
    """Draws and statistics, with axes (chain, draw, ...)."""

    def run_chain(chain: jax.Array, key: jax.Array) -> Any:
        def step(position: jax.Array, i: jax.Array) -> tuple[jax.Array, Any]:
            position, stats = hmc(jax.random.fold_in(key, i + 1), position, centred)
            draw = mc.snapshot("posterior", constrain(position, centred), i)
            mc.snapshot("sample_stats", stats, i)
            mc.progress(i, draws, name="sampling", chain=chain)
            _slow_down(pause)
            return position, (draw, stats)

        start = jax.random.normal(jax.random.fold_in(key, 0), (_DIMENSIONS,))
        return lax.scan(step, start, jnp.arange(draws))[1]

    keys = jax.random.split(jax.random.key(0), CHAINS)
    return jax.jit(jax.vmap(run_chain))(jnp.arange(CHAINS), keys)  # type: ignore[no-any-return]


def negative_elbo(params: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    """Of a full-rank Gaussian. Nothing keeps its diagonal positive: that is the demo's NaN."""
    scale = jnp.tril(params["scale"])
    noise = jax.random.normal(key, (_PARTICLES, _DIMENSIONS))
    entropy = jnp.log(jnp.diag(scale)).sum()
    return -jax.vmap(log_density)(params["mean"] + noise @ scale.T).mean() - entropy


@functools.partial(jax.jit, static_argnames=("steps", "pause"))
def fit(steps: int, pause: float, rate: float, seed: int = 0) -> jax.Array:
    """A variational fit by Adam. Returns the loss of each step."""
    init, update, read = optimizers.adam(rate)

    @mc.trace_nans
    def descend(state: Any, i: Any) -> tuple[Any, jax.Array]:
        key = jax.random.fold_in(jax.random.key(seed), i)
        loss, grads = jax.value_and_grad(negative_elbo)(read(state), key)
        return update(i, grads, state), loss

    def step(state: Any, i: jax.Array) -> tuple[Any, jax.Array]:
        mc.snapshot("params", read(state), i, every=5)
        state, loss = descend(state, i)
        mc.snapshot("loss", loss, i)
        mc.progress(i, steps, name="fitting")
        _slow_down(pause)
        return state, loss

    start = init({"mean": jnp.full(_DIMENSIONS, -2.0), "scale": 0.1 * jnp.eye(_DIMENSIONS)})
    return lax.scan(step, start, jnp.arange(steps))[1]


def classification_loss(params: dict[str, Any], key: jax.Array) -> jax.Array:
    """On a fresh batch of noisy points, each near the centre of its class."""
    centres = jnp.array(np.random.default_rng(0).random((_WIDTHS[-1], _WIDTHS[0])))
    for_labels, for_noise = jax.random.split(key)
    labels = jax.random.randint(for_labels, (64,), 0, _WIDTHS[-1])
    x = centres[labels] + 0.3 * jax.random.normal(for_noise, (len(labels), _WIDTHS[0]))
    *hidden, last = params.values()
    for layer in hidden:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    scores = jax.nn.log_softmax(x @ last["w"] + last["b"])
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


def train(steps: int, rate: float) -> None:
    """A small classifier, by sign descent with momentum."""

    @jax.jit
    def step(params: Any, momentum: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(classification_loss)(params, key)
        momentum = jax.tree.map(lambda old, new: 0.9 * old + new, momentum, grads)
        params = jax.tree.map(lambda p, m: p - rate * jnp.sign(m), params, momentum)
        return params, momentum, loss

    keys, probed = jax.random.split(jax.random.key(1), steps), mc.probe(step, every=10)
    params = {
        f"layer{k}": {"w": jax.random.normal(keys[k], (a, b)) / a**0.5, "b": jnp.zeros(b)}
        for k, (a, b) in enumerate(itertools.pairwise(_WIDTHS))
    }
    momentum = jax.tree.map(jnp.zeros_like, params)
    for i, key in enumerate(keys):
        params, momentum, loss = probed(params, momentum, key)
        mc.snapshot("loss", loss, i)
        mc.progress(i, steps, name="training")


def _slow_down(seconds: float) -> None:
    """The loops would otherwise end before anyone could open a browser."""
    if seconds:
        io_callback(lambda: time.sleep(seconds), None)


def main(pause: float = _PAUSE_SECONDS) -> None:
    settings = {"chains": CHAINS, "step_size": STEP_SIZE, "leapfrog_steps": LEAPFROG_STEPS}
    notices.info("demo 1 of 5: a healthy sampler. Watch its Sampler tab, and its verdict.")
    with mc.run("eight schools, HMC", config={**settings, "centred": False}):
        sample(1500, pause)

    notices.info("demo 2 of 5: the same model, centred. It diverges; click the finding.")
    with mc.run("eight schools, centred", config={**settings, "centred": True}):
        sample(750, pause, centred=True)

    notices.info("demo 3 of 5: an optimiser whose loss turns NaN. The finding names the line.")
    with mc.run("eight schools, with a NaN", config={"rate": RECKLESS_RATE, "seed": 0}):
        fit(_FIT_STEPS, pause / 2, RECKLESS_RATE, 0)

    notices.info("demo 4 of 5: a sweep. Search the list for tag=sweep, and group by rate.")
    for rate, seed in itertools.product(RATES, SEEDS):
        with mc.run("sweep", config={"rate": rate, "seed": seed}, tags=["sweep"]):
            fit(_FIT_STEPS, pause / 2, rate, seed)

    notices.info("demo 5 of 5: a network at two rates. One dies; its Layers tab shows where.")
    for rate in TRAINING_RATES:
        with mc.run(f"network, rate {rate}", config={"rate": rate}):
            train(_TRAINING_STEPS, rate)
    notices.info("the demo has ended. The server goes on until Ctrl-C.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
