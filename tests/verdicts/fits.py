"""Real samplers and optimisers, healthy and broken. Each function makes one run from a key."""

import functools
from dataclasses import dataclass, field

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from monitor_core.protocol.records import Description

HEALTHY, BROKEN = {}, {}


@dataclass
class Fit:
    series: dict
    """By name, a dict of leaves with the axes chain and step."""
    described: dict = field(default_factory=dict)


def healthy(make):
    return HEALTHY.setdefault(make.__name__, make)


def broken(make):
    return BROKEN.setdefault(make.__name__, make)


# Samplers.


def normal(x):
    return -x @ x / 2


def two_modes(x, at=0):
    return normal(x.at[at].set(jnp.abs(x[at]) - 8))


@functools.cache
def compiled(method, density, length, size):
    if method == "metropolis":
        step = blackjax.mcmc.random_walk.normal(size)
        sampler = blackjax.additive_step_random_walk(density, step)
    elif method == "mala":
        sampler = blackjax.mala(density, size)
    else:
        sampler = blackjax.hmc(density, size, jnp.ones(method), 5)

    def chain(key, start):
        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return jax.lax.scan(step, sampler.init(start), jax.random.split(key, length))[1]

    return jax.jit(jax.vmap(chain))


def sample(key, method, shape, size, density=normal, start=0.0, warmup=0, name="posterior"):
    """``shape`` is chains, draws and elements. Chains begin around ``start``."""
    (chains, draws, elements), (first, rest) = shape, jax.random.split(key)
    run = compiled(elements if method == "hmc" else method, density, warmup + draws, size)
    starts = start + jax.random.normal(first, (chains, elements))
    return Fit({name: {"x": np.asarray(run(jax.random.split(rest, chains), starts))[:, warmup:]}})


def apart(chains, elements, at=0):
    return jnp.zeros((chains, elements)).at[:, at].set(8.0 * (-1) ** jnp.arange(chains))


@healthy
def metropolis(key):
    return sample(key, "metropolis", (4, 4000, 3), 1.3)


@healthy
def metropolis_that_seldom_accepts(key):
    return sample(key, "metropolis", (4, 20_000, 2), 7.0)


@healthy
def metropolis_with_its_warm_up_described(key):
    fit = sample(key, "metropolis", (4, 4000, 3), 1.3, start=60.0, name="state")
    return Fit(fit.series, {"state": Description(draws=True, warmup=300)})


@healthy
def one_chain_of_mala(key):
    return sample(key, "mala", (1, 2000, 10), 0.5)


@healthy
def mala_recorded_as_position(key):
    return sample(key, "mala", (4, 1500, 10), 0.5, name="position")


@healthy
def thousands_of_parameters(key):
    return sample(key, "hmc", (4, 1000, 2000), 0.17)


@healthy
def hundreds_of_short_chains(key):
    return sample(key, "mala", (256, 40, 5), 0.3, start=3.0, warmup=200)


@broken
def steps_too_small(key):
    return sample(key, "metropolis", (4, 4000, 3), 0.02)


@broken
def steps_too_large(key):
    return sample(key, "metropolis", (4, 4000, 3), 60.0)


@broken
def chains_in_two_modes(key):
    return sample(key, "mala", (4, 1000, 3), 0.5, two_modes, apart(4, 3))


@broken
def unconverged_under_another_name(key):
    return sample(key, "mala", (4, 1000, 3), 0.5, two_modes, apart(4, 3), name="state")


@broken
def warm_up_left_in(key):
    return sample(key, "metropolis", (4, 4000, 3), 1.3, start=200.0)


def two_modes_far_down(x):
    return two_modes(x, 1500)


@broken
def one_of_thousands_in_two_modes(key):
    return sample(key, "hmc", (4, 1000, 2000), 0.17, two_modes_far_down, apart(4, 2000, 1500))


@broken
def short_chains_with_no_warm_up(key):
    return sample(key, "mala", (256, 40, 5), 0.03, start=10.0)


@broken
def short_chains_in_two_modes(key):
    return sample(key, "mala", (256, 40, 3), 0.5, two_modes, apart(256, 3), warmup=50)


def schools(centred):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(5))
    z = numpyro.sample("z", dist.Normal(*((mu, tau) if centred else (0, 1))).expand([8]))
    effects, errors = np.linspace(-3, 20, 8), np.linspace(9, 18, 8)
    numpyro.sample("y", dist.Normal(z if centred else mu + tau * z, errors), obs=effects)


def ridge():
    x = numpyro.sample("x", dist.Normal(0, 100).expand([2]))
    numpyro.sample("y", dist.Normal(x.sum(), 0.02), obs=0.0)


@functools.cache
def nuts_of(model, draws, **options):
    lengths = {"num_warmup": 400, "num_samples": draws, "num_chains": 4}
    return MCMC(NUTS(model, **options), **lengths, chain_method=jax.vmap, progress_bar=False)


def nuts(key, mcmc, *arguments):
    mcmc.run(key, *arguments, extra_fields=("energy", "num_steps"))
    return Fit({"posterior": mcmc.get_samples(True), "sample_stats": mcmc.get_extra_fields(True)})


@healthy
def nuts_on_a_hierarchy(key):
    return nuts(key, nuts_of(schools, 1000, target_accept_prob=0.95), False)


@broken
def nuts_in_a_funnel(key):
    return nuts(key, nuts_of(schools, 1000), True)


@broken
def nuts_on_a_ridge(key):
    return nuts(key, nuts_of(ridge, 200))


# Optimisers.

STEPS = 1000


@jax.jit
def train(key, rates, epsilon=1.0):
    """An MLP, by SGD with momentum on batches. With ``epsilon`` 0, a late batch has a root of 0."""
    keys = jax.random.split(key, 4)
    x = jax.random.normal(keys[0], (512, 8))
    y = jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2
    params = [jax.random.normal(k, s) / 4 for k, s in zip(keys[1:], [(8, 32), (32,)], strict=False)]
    optimiser = optax.inject_hyperparams(optax.sgd)(0.0, momentum=0.9)

    def loss(params, rows, floor=1.0):
        penalty = 1e-6 * jnp.sqrt(floor * params[1] @ params[1])
        return jnp.mean((jnp.tanh(x[rows] @ params[0]) @ params[1] - y[rows]) ** 2) + penalty

    def step(carry, given):
        (params, state, best), (index, key, rate) = carry, given
        rows, floor = jax.random.choice(key, 384, (32,)), jnp.where(index == 700, epsilon, 1.0)
        value, grads = jax.value_and_grad(loss)(params, rows, floor)
        state.hyperparams["learning_rate"] = rate
        updates, state = optimiser.update(grads, state)
        held_out = loss(params, jnp.arange(384, 512))
        carry = optax.apply_updates(params, updates), state, jnp.minimum(best, held_out)
        return carry, {"train_loss": value, "val_loss": held_out, "best_loss": best}

    given = jnp.arange(STEPS), jax.random.split(keys[3], STEPS), rates
    return jax.lax.scan(step, (params, optimiser.init(params), jnp.inf), given)[1]


def trained(key, rates, epsilon=1.0):
    rates = jnp.broadcast_to(jnp.asarray(rates, "float32"), STEPS)
    return Fit({"metrics": jax.tree.map(lambda x: x[None], train(key, rates, epsilon))})


@healthy
def training(key):
    return trained(key, 0.02)


@healthy
def training_with_restarts(key):
    return trained(key, 0.03 * (1 + np.cos(np.pi * (np.arange(STEPS) % 240) / 240)) / 2)


@broken
def a_rate_far_too_high(key):
    return trained(key, 2.0)


@broken
def a_rate_that_jumps(key):
    steps = np.arange(STEPS)
    return trained(key, np.select([steps < 600, steps < 608], [0.02, 2.0], 0.0))


@broken
def a_rate_of_zero(key):
    return trained(key, 0.0)


@broken
def a_root_of_zero(key):
    return trained(key, 0.02, 0.0)


def valley(x):
    return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@functools.partial(jax.jit, static_argnums=1)
def descend(key, method):
    solver = {"gd": optax.sgd(0.002), "adam": optax.adam(0.05), "lbfgs": optax.lbfgs()}[method]
    solver = optax.with_extra_args_support(solver)

    def step(carry, _):
        x, state = carry
        value, grad = jax.value_and_grad(valley)(x)
        updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=valley)
        return (x + updates, state), (x, value)

    one = lambda x: jax.lax.scan(step, (x, solver.init(x)), length=STEPS)[1]
    return jax.vmap(one)(jax.random.uniform(key, (4, 3), minval=-1))


@healthy
def four_starts_of_gradient_descent(key):
    return Fit({"position": {"": descend(key, "gd")[0]}})


@healthy
def four_starts_of_lbfgs(key):
    return Fit({"position": {"": descend(key, "lbfgs")[0]}})


@healthy
def four_starts_of_adam_with_their_loss(key):
    positions, values = descend(key, "adam")
    return Fit({"position": {"": positions}, "loss": {"": values}})


@healthy
def variational_inference(key):
    model = functools.partial(schools, False)
    svi = SVI(model, AutoNormal(model), optax.adam(0.02), Trace_ELBO())
    return Fit({"loss": {"": svi.run(key, STEPS, progress_bar=False).losses[None]}})
