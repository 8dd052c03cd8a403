"""Small real fits, healthy and broken. The rules for samplers were written with these in view.

PyMC and NetKet turn on 64 bits for the whole process, so they come last.
"""

import os
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import HMC, MCMC, NUTS, SVI, DiscreteHMCGibbs, Trace_ELBO, autoguide

import monitor_client as mc
from benchmarks.cases import broken, healthy
from monitor_client.integrations import blackjax as monitored
from monitor_client.integrations.numpyro import monitor

KEY = jax.random.key(1)
X = np.random.default_rng(0).normal(size=60)
Y = 1 + 2 * X + np.random.default_rng(1).normal(size=60)
EFFECTS, ERRORS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.linspace(9, 18, 8)
TWO_GROUPS = np.concatenate([X[:30] / 2 - 3, X[30:] / 2 + 3])
MIXING = "r_hat", "ess"

# NumPyro


def mcmc(kernel, warmup=500, draws=1000, chains=4, method="vectorized", every=1, key=KEY, **given):
    options = {"num_chains": chains, "chain_method": method, "progress_bar": False}
    fit = monitor(MCMC(kernel, num_warmup=warmup, num_samples=draws, **options), every=every)
    return fit.run(key, **given) if draws > 1 else fit.warmup(key, **given)


def regression(x=X, y=Y, width=10.0):
    a, b = (numpyro.sample(name, dist.Normal(0, width)) for name in ("intercept", "slope"))
    numpyro.sample("y", dist.Normal(a + b * x, numpyro.sample("sd", dist.HalfNormal(3))), obs=y)


def schools(centred):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(5))
    with numpyro.plate("school", 8):
        if centred:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


def mixture(ordered):
    prior = dist.Normal(0, 3).expand([2]).to_event(1)
    if ordered:
        prior = dist.TransformedDistribution(prior, dist.transforms.OrderedTransform())
    parts = dist.Normal(numpyro.sample("centres", prior), 0.5)
    numpyro.sample(
        "y", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts), obs=TWO_GROUPS
    )


def scales(**sizes):
    for name, size in sizes.items():
        numpyro.sample(name, dist.Normal(0, size))


@healthy
def linear_regression():
    mcmc(NUTS(regression))


@healthy
def chains_in_turn():
    mcmc(NUTS(regression), chains=2, method="sequential")


@healthy
def non_centred_hierarchy():
    mcmc(NUTS(partial(schools, False), target_accept_prob=0.95), every=2)


@healthy
def ordered_mixture():
    mcmc(NUTS(partial(mixture, True)))


@healthy
def scales_that_adaptation_learns():
    mcmc(NUTS(partial(scales, tiny=1e-3, unit=1.0, huge=1e4)), warmup=1000, chains=2)


@healthy
def collinear_with_a_dense_mass():
    mcmc(NUTS(partial(regression, X + 300, Y, 1000.0), dense_mass=True), warmup=1000, chains=2)


@healthy
def correlation_matrix_and_constants():
    def model():
        factor = numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
        numpyro.deterministic("correlation", factor @ factor.T)
        numpyro.deterministic("known", jnp.float32(2.5))
        numpyro.deterministic("effects", jnp.append(0.0, numpyro.sample("b", dist.Normal())))

    mcmc(NUTS(model, target_accept_prob=0.95), chains=2)


@healthy
def a_discrete_site():
    def model():
        k = numpyro.sample("k", dist.Bernoulli(0.3))
        numpyro.sample("x", dist.Normal(k, 1.5))

    mcmc(DiscreteHMCGibbs(NUTS(model)), chains=1, draws=2000)


@broken("divergences", naming="tau")
def centred_hierarchy():
    mcmc(NUTS(partial(schools, True)))


@broken("divergences", naming="tau")
def centred_hierarchy_thinned():
    mcmc(NUTS(partial(schools, True)), every=10, key=jax.random.key(2))


@broken("divergences", "stuck", "r_hat", naming=("tau", "period"))
def a_funnel_beside_a_precise_period():
    def model():
        numpyro.sample("period", dist.Normal(365.2422, 0.001))
        schools(True)

    mcmc(NUTS(model), warmup=400, every=5)


@broken("divergences", "stuck", naming="precision")
def funnel_of_a_precision():
    def model():
        numpyro.sample("noise", dist.HalfNormal(1))
        precision = numpyro.sample("precision", dist.LogNormal(0, 3))
        numpyro.sample("u", dist.Normal(0, precision**-0.5).expand([6]))

    mcmc(NUTS(model))


@broken("divergences", naming="rate")
def a_wall_in_the_density():
    def model():
        numpyro.sample("other", dist.Normal().expand([3]))
        numpyro.factor("wall", jnp.where(numpyro.sample("rate", dist.Normal()) > 1, -1e6, 0))

    mcmc(NUTS(model), chains=2)


@broken("modes", naming="centres")
def label_switching():
    starts = {"centres": jnp.array([[-3.0, 3], [-3, 3], [3, -3], [-3, 3]])}
    mcmc(NUTS(partial(mixture, False)), init_params=starts)


@broken("tree_depth", naming=("intercept", "slope"))
def years_as_a_predictor():
    mcmc(NUTS(partial(regression, X + 3000, Y, 1e4)), warmup=1000, draws=1, chains=2)


@broken("tree_depth", naming=("tiny", "huge"))
def scales_far_apart_without_adaptation():
    model = partial(scales, tiny=1e-3, unit=1.0, huge=100.0)
    mcmc(NUTS(model, adapt_mass_matrix=False), warmup=400, draws=1, chains=2)


@broken("tree_depth", naming=("a", "b"))
def two_intercepts():
    def model():
        a, b = (numpyro.sample(name, dist.Normal(0, 300)) for name in "ab")
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        numpyro.sample("y", dist.Normal(a + b + slope * X, 1), obs=Y)

    mcmc(NUTS(model), warmup=300, draws=300, chains=2)


@broken("identical_chains")
def one_key_in_numpyro():
    mcmc(NUTS(regression), key=jnp.stack([KEY] * 4), draws=500)


@broken("stuck", "divergences")
def a_fixed_step_far_too_large():
    mcmc(HMC(regression, step_size=3.0, adapt_step_size=False, num_steps=3, trajectory_length=None))


@broken("non_finite", naming="y")
def a_negative_scale():
    def model():
        numpyro.sample("y", dist.Normal(0, numpyro.sample("a", dist.Uniform(0, 1)) - 2), obs=Y)

    with pytest.raises((RuntimeError, ValueError)):
        mcmc(NUTS(model), chains=1)


def svi(rate, steps, y=Y, guide=autoguide.AutoNormal):
    model = partial(regression, X, y, 50.0)
    fit = SVI(model, guide(model), optax.adam(rate), Trace_ELBO())
    monitor(fit).run(KEY, steps, progress_bar=False)


@healthy
def svi_that_settles():
    svi(0.02, 3000)


@healthy
def map_estimate():
    svi(0.05, 2000, guide=autoguide.AutoDelta)


@broken("not_converged", naming="intercept_auto_loc")
def svi_far_from_its_goal():
    svi(1e-3, 1000, Y + 20)


@broken("not_converged", naming="intercept_auto_loc")
def svi_on_a_slow_slope():
    svi(0.01, 2000, Y + 40)


# BlackJAX


def normal(p):
    return -sum(jnp.sum(x**2) for x in jax.tree.leaves(p)) / 2


def funnel(p):
    return (
        -(p["log_scale"] ** 2) / 18
        + dist.Normal(0, jnp.exp(p["log_scale"] / 2)).log_prob(p["x"]).sum()
    )


def starts(key, spread=1.0, **shapes):
    keys = zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True)
    return {name: spread * jax.random.normal(own, shape) for (name, shape), own in keys}


def scan(sampler, state, key, draws):
    def step(state, given):
        mc.progress(given[0], draws)
        return sampler.step(given[1], state)[0], None

    return jax.lax.scan(step, state, (jnp.arange(draws), jax.random.split(key, draws)))[0]


def each_chain(chain, chains=4):
    jax.jit(mc.buffered(jax.vmap(chain)))(jax.random.split(KEY, chains), jnp.arange(chains))


def kernel(algorithm, draws=2000, start=None, chains=4, shared=False, keyed=False, warmup=0):
    sampler = monitored.monitor(algorithm)
    if warmup:
        mc.describe("posterior", warmup=warmup)

    def chain(key, number):
        first, second, rest = jax.random.split(key, 3)
        position = starts(first, a=(), b=(3,)) | (start(number) if start else {})
        state = sampler.init(position=position, **({"rng_key": second} if keyed else {}))
        return scan(sampler, state, KEY if shared else rest, draws)

    each_chain(chain, chains)


def adapted(density, shapes, warmup=500, draws=1000, chains=4, algorithm=blackjax.nuts, **options):
    info = monitored.adaptation_info()
    adaptation = blackjax.window_adaptation(algorithm, density, adaptation_info_fn=info, **options)
    options.pop("target_acceptance_rate", None)

    def chain(key, _):
        first, second, rest = jax.random.split(key, 3)
        (state, found), _ = adaptation.run(second, starts(first, **shapes), warmup)
        return draws and scan(monitored.monitor(algorithm(density, **found)), state, rest, draws)

    each_chain(chain, chains)


def walk(size, density=normal):
    return blackjax.additive_step_random_walk(density, blackjax.mcmc.random_walk.normal(size))


def two_modes(p, tilt=0.0):
    return normal(p | {"a": jnp.abs(p["a"]) - 8}) + tilt * jnp.sign(p["a"])


@healthy
def adapted_nuts():
    adapted(normal, {"a": (), "b": (20,)})


@healthy
def mala():
    kernel(blackjax.mala(normal, 0.6))


@healthy
def one_chain_of_mala():
    kernel(blackjax.mala(normal, 0.6), chains=1)


@healthy
def random_walk():
    kernel(walk(1.1), 5000)


@healthy
def antithetic_hmc():
    kernel(blackjax.hmc(normal, 0.3, jnp.ones(4), 8))


@healthy
def persistent_momentum():
    kernel(blackjax.ghmc(normal, 0.5, jnp.ones(4), 0.1, 0.05), 5000, keyed=True)


@healthy
def barker():
    kernel(blackjax.barker(normal, 1.3), 3000)


@healthy
def a_far_start_that_is_cut():
    kernel(blackjax.mala(normal, 0.6), start=lambda _: {"a": 50.0}, warmup=300)


@healthy
def meads():
    info = monitored.adaptation_info()
    adaptation = blackjax.meads_adaptation(normal, 16, adaptation_info_fn=info)
    (states, found), _ = adaptation.run(KEY, jax.random.normal(KEY, (16, 5)), 400)
    sampler = monitored.monitor(blackjax.ghmc(normal, **found))
    each_chain(lambda key, at: scan(sampler, jax.tree.map(lambda x: x[at], states), key, 1000), 16)


@broken("divergences", "stuck", "bfmi", naming="log_scale")
def neals_funnel():
    adapted(funnel, {"log_scale": (), "x": (9,)})


@broken("tree_depth", naming=("a", "b"))
def a_ridge_in_the_warm_up():
    density = lambda p: normal(p) / 100 - ((p["a"] - p["b"]) / 0.003) ** 2 / 2
    adapted(density, {"a": (), "b": (), "c": (2,)}, 400, draws=0, chains=2)


@broken("stuck", "tree_depth")
def a_step_size_that_collapses():
    noisy = lambda p: normal(p) + 5 * jax.lax.stop_gradient(jnp.sin(1e7 * p["a"]))
    adapted(noisy, {"a": (), "b": (2,)}, 400, 0, algorithm=blackjax.hmc, num_integration_steps=5)


@broken("modes", naming="a")
def modes_of_equal_height():
    kernel(blackjax.mala(two_modes, 0.6), start=lambda chain: {"a": 8.0 * (-1) ** chain})


@broken("modes", naming="a")
def one_chain_in_a_lower_mode():
    density = partial(two_modes, tilt=6.0)
    kernel(blackjax.mala(density, 0.6), start=lambda chain: {"a": jnp.where(chain, 8.0, -8.0)})


@broken("identical_chains")
def one_key_for_mala():
    kernel(blackjax.mala(normal, 0.6), shared=True)


@broken("identical_chains")
def one_key_for_a_random_walk():
    kernel(walk(1.1), 5000, shared=True)


@broken("frozen", naming="b")
def a_zero_in_the_proposal():
    kernel(walk(jnp.array([1.2, 1.2, 0, 1.2])), 4000)


@broken(*MIXING, naming="a")
def one_wide_parameter():
    kernel(blackjax.mala(lambda p: normal(p | {"a": p["a"] / 50}), 0.6))


@broken(*MIXING, naming="a")
def a_far_start_that_is_left_in():
    kernel(walk(1.1), 4000, start=lambda _: {"a": 300.0})


@broken(*MIXING, naming="a")
def an_improper_posterior():
    kernel(blackjax.mala(lambda p: normal(p["b"]), 0.6))


# Loops written by hand


def by_hand(update, start, draws=1500, chains=4, name="posterior", bar=True):
    """``update(key, state, step)`` gives the next state, and ``start(key, chain)`` the first."""

    def chain(key, number):
        def step(state, i):
            state = update(jax.random.fold_in(key, i), state, i)
            mc.snapshot(name, state, i)
            if bar:
                mc.progress(i, draws)
            return state, None

        return jax.lax.scan(step, start(key, number), jnp.arange(draws))[0]

    each_chain(chain, chains)


def relax(key, x, rho=0.5):
    """Leaves a standard normal as it is."""
    return rho * x + jnp.sqrt(1 - rho**2) * jax.random.normal(key, jnp.shape(x))


def gibbs(key, state, _, skip=()):
    """For the mean and the variance of Y."""
    first, second = jax.random.split(key)
    mean = Y.mean() + jnp.sqrt(state["variance"] / len(Y)) * jax.random.normal(first)
    variance = jnp.sum((Y - mean) ** 2) / jnp.sum(jax.random.normal(second, Y.shape) ** 2)
    return {"mean": mean, "variance": variance} | {name: state[name] for name in skip}


def from_one(*_):
    return {"mean": jnp.float32(1), "variance": jnp.float32(1)}


def of_shapes(**shapes):
    return lambda key, _: starts(key, **shapes)


def relaxing(rhos=None):
    def update(key, state, _):
        keys = dict(zip(state, jax.random.split(key, len(state)), strict=True))
        return {k: relax(keys[k], x, (rhos or {}).get(k, 0.5)) for k, x in state.items()}

    return update


@healthy
def conjugate_gibbs():
    by_hand(gibbs, from_one)


@healthy
def gibbs_without_a_bar():
    by_hand(gibbs, from_one, bar=False, name="draws")


@healthy
def slow_but_long():
    by_hand(relaxing({"a": 0.95}), of_shapes(a=(), b=(2,)), 12_000)


@healthy
def two_thousand_parameters():
    by_hand(relaxing(), of_shapes(a=(), z=(2000,)), 600)


@healthy
def hundreds_of_short_chains():
    by_hand(relaxing(), of_shapes(a=(), b=(3,)), 50, 256)


@healthy
def heavy_tails():
    by_hand(lambda key, *_: {"x": jax.random.cauchy(key, (4,))}, of_shapes(x=(4,)))


@healthy
def rare_indicators():
    draw = lambda key, *_: {"on": jax.random.bernoulli(key, np.array([0, 0.002, 0.1, 0.5, 1]))}
    by_hand(draw, draw)


@healthy
def a_cholesky_factor():
    def draw(key, *_):
        x = jax.random.normal(key, (3, 10))
        return {"factor": jnp.linalg.cholesky(jnp.corrcoef(x)), "correlation": jnp.corrcoef(x)}

    by_hand(draw, draw)


@healthy
def modes_that_every_chain_visits():
    def update(key, state, _):
        first, second = jax.random.split(key)
        side = jnp.where(jax.random.bernoulli(first, 0.1), -1, 1) * jnp.sign(state["x"])
        return {"x": side * (8 + jax.random.normal(second))}

    by_hand(update, of_shapes(x=()), 3000)


@healthy
def a_precise_period():
    draw = lambda key, *_: {"period": 365.2422 + 0.001 * jax.random.normal(key)}
    by_hand(draw, draw)


@healthy
def switching_labels_that_are_ignored():
    mc.describe("posterior", ignore=["label"])
    update = lambda key, state, _: state | {"x": relax(key, state["x"])}
    by_hand(update, lambda _, chain: {"x": jnp.float32(0), "label": 1.0 * chain})


@broken("frozen", naming="variance")
def a_forgotten_update():
    by_hand(partial(gibbs, skip=["variance"]), from_one)


@broken("frozen", naming="z")
def the_last_of_thousands_is_skipped():
    update = lambda key, state, _: {"z": relax(key, state["z"]).at[-1].set(state["z"][-1])}
    by_hand(update, lambda *_: {"z": jnp.zeros(2000)}, 600)


@broken("identical_chains", naming="b")
def one_block_shares_its_key():
    def update(key, state, i):
        return {"a": relax(key, state["a"]), "b": relax(jax.random.fold_in(KEY, i), state["b"])}

    by_hand(update, of_shapes(a=(), b=(2,)))


@broken("identical_chains")
def many_short_chains_with_one_key():
    update = lambda _, state, i: gibbs(jax.random.fold_in(KEY, i), state, i)
    by_hand(
        update, lambda key, _: jax.tree.map(jnp.exp, starts(key, mean=(), variance=())), 40, 128
    )


@broken(*MIXING, naming="b")
def one_slow_block():
    by_hand(relaxing({"b": 0.99}), of_shapes(a=(), b=(3,), c=()))


@broken("modes", naming="z")
def one_of_thousands_is_apart():
    shift = lambda z: jnp.zeros(2000).at[1500].set(9 * jnp.sign(z[1500]))
    update = lambda key, state, _: {"z": jax.random.normal(key, (2000,)) + shift(state["z"])}
    by_hand(update, lambda _, chain: {"z": jnp.full(2000, chain - 0.5)}, 600)


@broken("non_finite", naming="b")
def a_draw_that_turns_nan():
    spoil = lambda state, i: state | {"b": jnp.where(i == 700, jnp.nan, state["b"])}
    by_hand(lambda key, state, i: spoil(relaxing()(key, state, i), i), of_shapes(a=(), b=()))


# PyMC and NetKet


def pymc_schools(centred, **options):
    os.environ.setdefault("PYTENSOR_FLAGS", "cxx=,mode=FAST_COMPILE")
    import pymc as pm

    from monitor_client.integrations.pymc import sample

    with pm.Model():
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, ERRORS, observed=EFFECTS)
        sample(tune=500, chains=2, chain_method="vectorized", random_seed=1, quiet=True, **options)


@healthy
def pymc_non_centred():
    pymc_schools(False, target_accept=0.95, idata_kwargs={"log_likelihood": True})


@broken("divergences", naming="tau")
def pymc_centred():
    pymc_schools(True)


def ground_state(sweep_size):
    import netket as nk

    from monitor_client.integrations.netket import Logger

    spins = nk.hilbert.Spin(1 / 2, 10)
    ising = nk.operator.IsingJax(spins, nk.graph.Chain(10), h=1.0)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=32, sweep_size=sweep_size)
    state = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=512, seed=0, sampler_seed=0)
    driver = nk.driver.VMC(ising, nk.optimizer.Sgd(0.05), variational_state=state)
    driver.run(200, out=Logger(), show_progress=False)


@healthy
def netket_that_mixes():
    ground_state(20)


@broken("r_hat", naming="Energy")
def netket_with_one_flip_a_sample():
    ground_state(1)
