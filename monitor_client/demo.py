"""``jax-monitor demo`` runs this: HMC on the eight-schools model, then a variational fit of it.

The data are from D. B. Rubin, "Estimation in parallel randomized experiments", Journal of
Educational Statistics 6(4), 1981: the effect of coaching on test scores, and its standard error.
"""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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
_DIMENSIONS = 2 + len(EFFECTS)
_PARTICLES = 16
_DIVERGENT_ENERGY = 1000


class Draw(NamedTuple):
    mu: jax.Array
    tau: jax.Array
    theta: jax.Array


def constrain(position: jax.Array) -> Draw:
    """The non-centred form: a position is mu, log tau, and each school's standardised effect."""
    mu, tau = position[0], jnp.exp(position[1])
    return Draw(mu, tau, mu + tau * position[2:])


def log_density(position: jax.Array) -> jax.Array:
    mu, tau, theta = constrain(position)
    prior = norm.logpdf(mu, 0, 5) + cauchy.logpdf(tau, 0, 5) + norm.logpdf(position[2:]).sum()
    likelihood = norm.logpdf(jnp.array(EFFECTS), theta, jnp.array(ERRORS)).sum()
    return prior + likelihood + position[1]  # the last is the Jacobian of exp


def hmc(key: jax.Array, position: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    def energy(q: jax.Array, p: jax.Array) -> jax.Array:
        return p @ p / 2 - log_density(q)

    def leapfrog(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, p = state
        p += size / 2 * jax.grad(log_density)(q)
        q += size * p
        return q, p + size / 2 * jax.grad(log_density)(q)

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
        "lp": log_density(position),
        "acceptance_rate": acceptance,
        "energy": jnp.where(accepted, before - gain, before),
        "diverging": ~(gain > -_DIVERGENT_ENERGY),
    }


def sample(draws: int, pause: float, seed: int = 0) -> tuple[Draw, dict[str, jax.Array]]:
    """Draws and statistics, with axes (chain, draw, ...)."""

    def run_chain(chain: jax.Array, key: jax.Array) -> Any:
        def step(position: jax.Array, i: jax.Array) -> tuple[jax.Array, Any]:
            position, stats = hmc(jax.random.fold_in(key, i + 1), position)
            draw = mc.snapshot("posterior", constrain(position), i)
            mc.snapshot("sample_stats", stats, i)
            mc.progress(i, draws, name="sampling", chain=chain)
            _dawdle(pause)
            return position, (draw, stats)

        start = jax.random.normal(jax.random.fold_in(key, 0), (_DIMENSIONS,))
        return lax.scan(step, start, jnp.arange(draws))[1]

    keys = jax.random.split(jax.random.key(seed), CHAINS)
    return jax.jit(jax.vmap(run_chain))(jnp.arange(CHAINS), keys)  # type: ignore[no-any-return]


def fit(steps: int, pause: float, seed: int = 0) -> jax.Array:
    """Adam on the negative ELBO of a full-rank Gaussian. Returns the loss of each step."""
    init, update, read = optimizers.adam(0.02)

    def loss(params: dict[str, jax.Array], key: jax.Array) -> jax.Array:
        scale = jnp.tril(params["scale"])
        noise = jax.random.normal(key, (_PARTICLES, _DIMENSIONS))
        entropy = jnp.log(jnp.abs(jnp.diag(scale))).sum()
        return -jax.vmap(log_density)(params["mean"] + noise @ scale.T).mean() - entropy

    def step(state: Any, i: Any) -> tuple[Any, jax.Array]:
        key = jax.random.fold_in(jax.random.key(seed), i)
        value, grads = jax.value_and_grad(loss)(read(state), key)
        mc.snapshot("loss", value, i)
        mc.snapshot("params", read(state), i, every=5)
        mc.progress(i, steps, name="fitting")
        _dawdle(pause)
        return update(i, grads, state), value

    start = init({"mean": jnp.full(_DIMENSIONS, -2.0), "scale": 0.1 * jnp.eye(_DIMENSIONS)})
    return jax.jit(lambda state: lax.scan(step, state, jnp.arange(steps))[1])(start)  # type: ignore[no-any-return]


def _dawdle(seconds: float) -> None:
    """Both loops would otherwise end before anyone could open a browser."""
    if seconds:
        io_callback(lambda: time.sleep(seconds), None)


def main() -> None:
    settings = {"chains": CHAINS, "step_size": STEP_SIZE, "leapfrog_steps": LEAPFROG_STEPS}
    with mc.run("eight schools, HMC", config={**settings, "draws": 1500}):
        sample(1500, pause=0.025)
    with mc.run("eight schools, variational fit", config={"optimiser": "adam", "steps": 800}):
        fit(800, pause=0.025)
    notices.say("the demo has ended. The server goes on until Ctrl-C.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
