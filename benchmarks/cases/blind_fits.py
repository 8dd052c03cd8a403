"""Fits by NumPyro, BlackJAX, PyMC and hand, which were written without sight of the rules.

The cases are model-labelled, and each label was checked with recording off. A healthy sampler has
no divergence or saturated tree after its warm-up and, by ArviZ, R-hat of at most 1.01 and bulk and
tail ESS of at least 400. A healthy variational fit is at its optimum. In a broken fit the fault
shows. Each case returns its fit, so that this can be checked again.
"""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, infer, optim, param, plate, sample
from numpyro.infer import autoguide

import monitor_client as mc
from benchmarks.cases import broken, healthy
from monitor_client.integrations import blackjax as bj
from monitor_client.integrations.numpyro import monitor

MIXING = ("r_hat", "ess")
APART = ("modes", "r_hat")

rng = np.random.default_rng(31)
X = rng.normal(size=(40, 3))
Y = 1 + X @ [0.8, -0.5, 0] + 0.5 * rng.normal(size=40)
PASSED = rng.binomial(1, 1 / (1 + np.exp(-X @ [1, -1, 0.3])))
VISITS = rng.poisson(np.exp(1 + 0.4 * X[:, 0]))
WARD = np.arange(40) % 8
BY_WARD = np.linspace(-3, 3, 8)[WARD] + rng.normal(size=40)
CLUSTERS = np.repeat([-3, 3], 20) + 0.6 * rng.normal(size=40)
TIMES = 2 * rng.weibull(1.5, 40)
WALK = np.cumsum(0.5 * rng.normal(size=40))
ANSWERS = rng.binomial(1, 1 / (1 + np.exp(np.linspace(-1, 1, 5) - rng.normal(size=(16, 1)))))
SCORES = rng.normal(size=(40, 1)) * [1.5, 1.2, -1] + 0.5 * rng.normal(size=(40, 3))
EFFECTS, ERRORS = np.array([0.3, -0.2, 0.1, 0.5, -0.4, 0]), np.array([5, 6, 4, 7, 5, 6]) / 10


def run(kernel, warmup=400, draws=700, chains=4, every=1, key=None, start=None, **options):
    options = {"chain_method": "vectorized", "progress_bar": False} | options
    mcmc = infer.MCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=chains, **options)
    fields = ("num_steps", "energy") if isinstance(kernel, infer.HMC) else ()
    key = jax.random.PRNGKey(5) if key is None else key
    monitor(mcmc, every=every).run(key, init_params=start, extra_fields=fields)
    return mcmc


def nuts(model, accept=0.8, **options):
    return run(infer.NUTS(model, target_accept_prob=accept), **options)


def svi(model, guide, optimiser, steps, particles=1):
    fit = infer.SVI(model, guide, optimiser, infer.Trace_ELBO(particles))
    return monitor(fit, every=20).run(jax.random.PRNGKey(2), steps, progress_bar=False)


def normal(name, scale=1.0, *shape):
    return sample(name, dist.Normal(np.zeros(shape), scale))


def flat(name):
    return sample(name, dist.ImproperUniform(dist.constraints.real, (), ()))


def observe(mean, scale, data):
    sample("y", dist.Normal(mean, scale), obs=data)


def regression():
    mean = normal("intercept", 5) + X @ normal("slopes", 2, 3)
    observe(mean, sample("noise", dist.HalfNormal(2)), Y)


def logistic():
    sample("y", dist.Bernoulli(logits=normal("bias", 2) + X @ normal("odds", 2, 3)), obs=PASSED)


def poisson():
    sample("y", dist.Poisson(jnp.exp(normal("base", 2) + X @ normal("risk", 1, 3))), obs=VISITS)


def far_regression():
    observe(normal("price", 100) + X @ normal("premium", 20, 3), 2.0, 50 + 4 * Y)


# NumPyro, healthy


@healthy
def linear_in_turn():
    return nuts(regression, chains=2, draws=1000, chain_method="sequential")


@healthy
def logistic_thinned():
    return nuts(logistic, draws=1500, every=3)


@healthy
def poisson_dense_mass():
    return run(infer.NUTS(poisson, dense_mass=True))


@healthy
def robust_single_chain():
    def model():
        errors = dist.StudentT(sample("nu", dist.Gamma(4, 0.4)), normal("centre", 5), 0.8)
        sample("y", errors, obs=Y)

    return nuts(model, chains=1, draws=2000)


@healthy
def meta_analysis_noncentred():
    def model():
        shifts = sample("between", dist.HalfNormal(0.3)) * normal("raw", 1, 6)
        observe(deterministic("trial", normal("pooled") + shifts), ERRORS, EFFECTS)

    return nuts(model, 0.95)


@healthy
def wards_centred_with_strong_data():
    def model():
        spread = sample("spread", dist.HalfNormal(3))
        with plate("wards", 8):
            ward = normal("ward", spread)
        observe(ward[WARD], 1, BY_WARD)

    return nuts(model)


@healthy
def rasch():
    def model():
        logits = normal("ability", 1, 16, 1) - normal("difficulty", 1.5, 5)
        sample("y", dist.Bernoulli(logits=logits), obs=ANSWERS)

    return nuts(model)


@healthy
def censored_survival():
    def model():
        shape, scale = sample("shape", dist.LogNormal(0, 0.5)), sample("scale", dist.LogNormal())
        hazard = (np.minimum(TIMES, 3) / scale) ** shape
        factor("y", ((TIMES < 3) * jnp.log(shape * hazard) - hazard).sum())

    return nuts(model, 0.9)


@healthy
def lkj_with_constant_elements():
    def model():
        root = sample("root", dist.LKJCholesky(3, 2.0))
        deterministic("correlation", root @ root.T)
        sample("y", dist.MultivariateNormal(scale_tril=root), obs=X)

    return nuts(model, 0.9)


@healthy
def simplex_with_rare_category():
    def model():
        share = sample("share", dist.Dirichlet(np.ones(4)))
        deterministic("first_leads", (share[0] > share[1]).astype(float))
        sample("y", dist.Multinomial(60, share), obs=np.array([27, 23, 10, 0]))

    return nuts(model, 0.9)


@healthy
def ordered_mixture():
    def model():
        low = sample("low", dist.Normal(-3, 1))
        high = deterministic("high", low + sample("gap", dist.LogNormal(1.5, 0.5)))
        parts = dist.Normal(jnp.stack([low, high]), 0.6).log_prob(CLUSTERS[:, None])
        factor("y", jax.nn.logsumexp(parts, 1).sum())

    start = infer.init_to_value(values={"low": -2.0, "gap": 4.0})
    return run(infer.NUTS(model, init_strategy=start), draws=1000)


@healthy
def gaussian_process():
    def model():
        length, height = (sample(name, dist.LogNormal(1, 0.4)) for name in ("length", "height"))
        near = jnp.exp(-np.abs(np.arange(10) - np.arange(10)[:, None]) / length)
        sample("y", dist.MultivariateNormal(0, height * near + 0.1 * np.eye(10)), obs=WALK[::4])

    return nuts(model, chains=1, draws=2000)


@healthy
def autoregression_with_numpyros_thinning():
    def model():
        mean = sample("rho", dist.Uniform(-1, 1)) * WALK[:-1]
        observe(mean, sample("shock", dist.HalfNormal(1)), WALK[1:])

    return nuts(model, 0.9, draws=1600, thinning=2)


@healthy
def units_that_adaptation_absorbs():
    def model():
        observe(normal("offset", 100) + normal("per_gram", 0.1) * 300 * X[:, 0], 30, 40 * Y)

    return nuts(model, warmup=800)


@healthy
def two_hundred_effects():
    return nuts(lambda: observe(normal("gene", 1, 200), 1, np.sin(np.arange(200))), draws=1000)


@healthy
def static_hmc():
    return run(infer.HMC(logistic, trajectory_length=1.5), draws=1000)


@healthy
def sample_adaptive():
    model = lambda: observe(normal("centre", 5), sample("width", dist.LogNormal()), Y)
    return run(infer.SA(model), warmup=4000, draws=100_000, chains=1, thinning=20)


def outliers():
    wild = sample("wild", dist.Bernoulli(0.3).expand([3]))
    observe(normal("centre", 2), 1 + 2.0 * wild, np.array([0.2, -0.5, 2.5]))


def within_gibbs(update, **options):
    kernel = infer.HMCGibbs(infer.NUTS(outliers), update, ["wild"])
    return run(kernel, chains=2, chain_method="sequential", **options)


@healthy
def discrete_gibbs():
    return run(infer.DiscreteHMCGibbs(infer.NUTS(outliers)), chains=1, draws=3000)


@healthy
def svi_mean_field():
    return svi(regression, autoguide.AutoNormal(regression), optim.Adam(0.01), 4000)


@healthy
def svi_full_rank_decayed():
    guide = autoguide.AutoMultivariateNormal(logistic)
    return svi(logistic, guide, optim.Adam(lambda i: 0.05 / (1 + i / 100)), 2500, particles=8)


@healthy
def svi_point_estimate():
    return svi(poisson, autoguide.AutoDelta(poisson), optim.Adam(0.05), 1000)


# NumPyro, broken


@broken("divergences", naming="between")
def meta_analysis_centred():
    def model():
        trial = dist.Normal(normal("pooled"), sample("between", dist.HalfCauchy(1)))
        observe(sample("trial", trial.expand([6])), ERRORS, EFFECTS)

    return nuts(model)


@broken("divergences", naming=("overall", "local"))
def horseshoe_centred():
    def model():
        local = sample("local", dist.HalfCauchy(np.ones(3)))
        observe(1 + X @ normal("weight", sample("overall", dist.HalfCauchy(0.1)) * local, 3), 2, Y)

    return nuts(model, draws=500)


@broken("divergences", "bfmi", *MIXING, naming="drift")
def local_level_funnel():
    def model():
        level = sample("level", dist.GaussianRandomWalk(sample("drift", dist.HalfNormal(1)), 20))
        observe(level, 1, X[:20, 1])

    return nuts(model, draws=500)


@broken("tree_depth", *MIXING, naming=("home", "away"))
def two_flat_intercepts():
    def model():
        observe(flat("home") + flat("away") + normal("slope") * X[:, 0], 0.7, Y)

    return run(infer.NUTS(model, max_tree_depth=8), 200, 300)


@broken("divergences", *APART, "ess", naming=("gain", "dose"))
def product_of_parameters():
    return nuts(lambda: observe(normal("gain", 10) * normal("dose", 10) * X[:, 0], 0.7, Y - 1))


@broken("tree_depth", *MIXING)
def raw_years_without_mass_adaptation():
    def model():
        observe(normal("intercept", 1000) + normal("trend") * np.arange(1985, 2025), 1, WALK)

    return run(infer.NUTS(model, adapt_mass_matrix=False), 100, 200, chains=2)


@broken(*APART, naming="means")
def label_switching():
    def model():
        parts = dist.Normal(normal("means", 5, 2), 0.6).log_prob(CLUSTERS[:, None])
        factor("y", jax.nn.logsumexp(parts, 1).sum())

    return nuts(model, start={"means": jnp.array([[-1.0, 1], [1, -1], [-2, 0], [1, 0]])})


@broken(*APART, naming="loadings")
def factor_with_free_sign():
    def model():
        loadings, unique = normal("loadings", 2, 3), sample("unique", dist.LogNormal(-1, 0.5))
        covariance = jnp.outer(loadings, loadings) + unique * np.eye(3)
        sample("y", dist.MultivariateNormal(0, covariance), obs=SCORES)

    return nuts(model, chains=6, draws=400)


@broken(*APART, naming="frequency")
def one_chain_at_an_alias():
    def model():
        time = np.arange(40)
        wave = normal("level") + jnp.sin(normal("frequency", 10) * time)
        observe(wave, 0.4, np.sin(2 * time) + 0.4 * X[:, 2])

    start = {"level": jnp.zeros(4), "frequency": jnp.array([2, 2, 2 + 2 * np.pi, 2])}
    return run(infer.NUTS(model, step_size=0.001), start=start)


@broken("identical_chains")
def one_key_for_all_chains():
    return nuts(logistic, key=jnp.stack([jax.random.PRNGKey(0)] * 4))


@broken("frozen", "stuck", naming="wild")
def gibbs_step_returns_its_input():
    return within_gibbs(lambda rng_key, gibbs_sites, hmc_sites: gibbs_sites)


@broken("divergences", "stuck", "frozen")
def fixed_step_far_too_large():
    kernel = infer.NUTS(poisson, step_size=3.0, adapt_step_size=False, adapt_mass_matrix=False)
    return run(kernel, 100, 400)


@broken("tree_depth", *MIXING)
def fixed_step_far_too_small():
    kernel = infer.NUTS(logistic, step_size=1e-4, adapt_step_size=False, max_tree_depth=6)
    return run(kernel, 15, 400)


@broken("divergences", "stuck", "frozen")
def no_warm_up():
    return nuts(regression, warmup=0, draws=400)


@broken(*MIXING)
def thirty_draws():
    return nuts(regression, draws=30, chains=2)


@broken("divergences", "blow_up", "tree_depth", *MIXING, naming="separator")
def separation_with_flat_prior():
    def model():
        logits = flat("separator") * X[:, 0]
        sample("sign", dist.Bernoulli(logits=logits), obs=(X[:, 0] > 0).astype(int))
        observe(normal("baseline"), 1, Y)

    return run(infer.NUTS(model, max_tree_depth=7), 300, 400)


@broken("divergences", naming="ceiling")
def hard_boundary():
    def model():
        ceiling = sample("ceiling", dist.LogNormal(1.5, 1))
        factor("uniform", jnp.where(ceiling > TIMES.max(), -40 * jnp.log(ceiling), -jnp.inf))
        observe(normal("centre"), 1, Y)

    return nuts(model)


@broken("bfmi", *MIXING, naming="spread")
def many_effects_with_weak_data():
    def model():
        spread = sample("spread", dist.LogNormal(0, 0.7))
        observe(normal("pupil", spread, 150), 10, 10 * np.sin(np.arange(150)))

    return nuts(model, 0.9, draws=500)


@broken("not_converged")
def svi_stopped_early():
    return svi(far_regression, autoguide.AutoNormal(far_regression), optim.Adam(0.02), 1000)


@broken("non_finite", "blow_up")
def svi_with_unconstrained_scale():
    def guide():
        sample("centre", dist.Normal(param("loc", 0.0), param("width", 1.0), validate_args=False))

    return svi(lambda: observe(normal("centre"), 0.1, Y), guide, optim.Adam(0.1), 600)


@broken("not_learning", "not_converged")
def svi_rate_far_too_small():
    return svi(regression, autoguide.AutoNormal(regression), optim.Adam(1e-7), 2000)


# BlackJAX and hand-written samplers


def density(at):
    residuals = Y - at["offset"] - X @ at["coefs"]
    prior = ((at["coefs"] ** 2).sum() + at["offset"] ** 2 + at["log_sd"] ** 2) / 8
    return -(residuals**2).sum() / 2 * jnp.exp(-2 * at["log_sd"]) - 40 * at["log_sd"] - prior


def near(key):
    z = 0.1 * jax.random.normal(key, (5,))
    return {"offset": 1 + z[0], "coefs": np.array([0.8, -0.5, 0]) + z[2:], "log_sd": z[1] - 0.6}


def over_chains(chain, seeds=(0, 1, 2, 3)):
    return jax.jit(jax.vmap(lambda seed: chain(*jax.random.split(jax.random.key(seed), 3))))(
        jnp.array(seeds)
    )


def draw(algorithm, state, key, draws):
    def step(state, key):
        state, info = algorithm.step(key, state)
        return state, (state.position, info)

    return jax.lax.scan(step, state, jax.random.split(key, draws))[1]


def untuned(algorithm, draws, start=near, every=1, keyed=False):
    algorithm = bj.monitor(algorithm, every=every)

    def chain(first, second, third):
        state = algorithm.init(start(first), second) if keyed else algorithm.init(start(first))
        return draw(algorithm, state, third, draws)

    return over_chains(chain)


def adapted(kind, target, start, **fixed):
    def chain(first, second, third):
        info = bj.adaptation_info()
        warmup = blackjax.window_adaptation(kind, target, adaptation_info_fn=info, **fixed)
        (state, tuned), _ = warmup.run(second, start(first), 400)
        return draw(bj.monitor(kind(target, **tuned)), state, third, 800)

    return over_chains(chain)


@healthy
def window_adapted_nuts():
    return adapted(blackjax.nuts, density, near)


@healthy
def tuned_mala():
    return untuned(blackjax.mala(density, 0.003), 4000, every=2)


@healthy
def tuned_ghmc():
    scales = {"offset": 0.08, "coefs": np.full(3, 0.08), "log_sd": 0.11}
    return untuned(blackjax.ghmc(density, 0.5, scales, 0.4, 0.2), 3000, keyed=True)


@healthy
def tuned_mclmc():
    return untuned(blackjax.mclmc(density, L=0.25, step_size=0.08), 2000, keyed=True)


@healthy
def tuned_barker():
    return untuned(blackjax.barker(density, 0.1), 4000)


@broken("divergences", "bfmi", *MIXING, naming="log_volatility")
def funnel_in_blackjax():
    def target(at):
        v, returns = at["log_volatility"], at["returns"]
        return -(v**2) / 8 - 6 * v - (returns**2).sum() / 2 * jnp.exp(-2 * v)

    start = lambda key: {"log_volatility": 0.0, "returns": jax.random.normal(key, (6,))}
    return adapted(blackjax.nuts, target, start, max_num_doublings=7)


@broken("stuck", "frozen")
def mala_rejects_everything():
    return untuned(blackjax.mala(density, 2.0), 1000)


@broken(*MIXING, naming="salary")
def mala_with_one_wide_direction():
    target = lambda at: -((at["salary"] / 300) ** 2 + (at["traits"] ** 2).sum()) / 2
    start = lambda key: {"salary": jax.random.normal(key), "traits": jnp.zeros(3)}
    return untuned(blackjax.mala(target, 0.5), 2000, start)


@broken("non_finite", "stuck", "divergences", "frozen")
def start_outside_the_support():
    target = lambda at: 3 * jnp.log(at["rate"]) - 2 * at["rate"]
    start = lambda key: {"rate": -1 - jax.random.uniform(key)}
    return untuned(blackjax.hmc(target, 0.1, jnp.ones(1), 5), 600, start)


@broken("frozen", naming="log_sd")
def zero_proposal_scale():
    def propose(key, at):
        z = 0.08 * jax.random.normal(key, (4,))
        return at | {"offset": at["offset"] + z[0], "coefs": at["coefs"] + z[1:]}

    return untuned(blackjax.rmh(density, propose), 5000, lambda key: near(key) | {"log_sd": -0.6})


def by_hand(update, start, draws, warmup=300, name="posterior", **options):
    mc.describe(name, draws=True, warmup=warmup)

    def chain(first, second, _):
        def step(at, i):
            at = update(jax.random.fold_in(second, i), at)
            mc.snapshot(name, at, i)
            return at, at

        trace = jax.lax.scan(step, start(first), jnp.arange(warmup + draws))[1]
        return jax.tree.map(lambda leaf: leaf[warmup:], trace), None

    return over_chains(chain, **options)


def metropolis(scale):
    def update(key, at):
        z = scale * jax.random.normal(key, (5,))
        new = jax.tree.map(jnp.add, at, {"offset": z[0], "log_sd": z[1], "coefs": z[2:]})
        accept = -jax.random.exponential(jax.random.fold_in(key, 1)) < density(new) - density(at)
        return jax.tree.map(lambda a, b: jnp.where(accept, a, b), new, at)

    return update


def gibbs_pair(correlation):
    def update(key, at):
        z = np.sqrt(1 - correlation**2) * jax.random.normal(key, (3,))
        supply = correlation * at["demand"] + z[0]
        return {"supply": supply, "demand": correlation * supply + z[1], "tax": z[2]}

    return update, lambda key: dict.fromkeys(("supply", "demand", "tax"), jax.random.normal(key))


@healthy
def metropolis_from_afar():
    start = lambda key: jax.tree.map(lambda leaf: leaf + 2, near(key))
    return by_hand(metropolis(0.09), start, 8000, warmup=1500)


@healthy
def conjugate_gibbs():
    return by_hand(*gibbs_pair(0.6), 1000, warmup=100, name="state")


@healthy
def gibbs_with_a_heavy_tailed_variance():
    def update(key, at):
        first, second = jax.random.split(key)
        mean = Y[:5].mean() + jnp.sqrt(at["variance"] / 5) * jax.random.normal(first)
        squares = ((Y[:5] - mean) ** 2).sum()
        return {"mean": mean, "variance": squares / (jax.random.normal(second, (5,)) ** 2).sum()}

    return by_hand(update, lambda key: {"mean": 0.0, "variance": 1.0}, 1500)


@broken(*MIXING, naming=("supply", "demand"))
def gibbs_along_a_ridge():
    return by_hand(*gibbs_pair(0.999), 1500)


@broken("identical_chains")
def a_seed_used_twice():
    return by_hand(*gibbs_pair(0.6), 1000, seeds=(1, 2, 3, 2))


@broken("non_finite", "blow_up", naming="stiff")
def langevin_beyond_its_stability():
    def update(key, at):
        z = np.sqrt(0.2) * jax.random.normal(key, (2,))
        return {"soft": 0.9 * at["soft"] + z[0], "stiff": (1 - 0.1 * 22) * at["stiff"] + z[1]}

    return by_hand(update, lambda key: {"soft": 0.0, "stiff": 0.0}, 1000, warmup=100)


# PyMC comes last, since it turns on float64 for the whole process.


def pymc_fit(build, **options):
    import pymc as pm

    from monitor_client.integrations import pymc

    with pm.Model(coords={"ward": list("ABCDEFGH")}):
        build(pm)
        options = {"chain_method": "vectorized", "random_seed": 3, "quiet": True} | options
        return pymc.sample(700, tune=400, chains=4, **options)


@healthy
def pymc_counts():
    def build(pm):
        log_rate = pm.Normal("base", 0, 2) + pm.Normal("exposure") * X[:, 0]
        pm.Poisson("y", pm.math.exp(log_rate), observed=VISITS)

    return pymc_fit(build)


@healthy
def pymc_wards():
    def build(pm):
        means = pm.Normal("means", 0, 3, dims="ward")
        pm.Deterministic("contrast", means - means[0], dims="ward")
        pm.Normal("y", means[WARD], pm.HalfNormal("noise", 2), observed=BY_WARD)

    return pymc_fit(build)


@broken("divergences", naming="ward_sd")
def pymc_wards_that_do_not_differ():
    def build(pm):
        means = pm.Normal("means", 0, pm.HalfNormal("ward_sd"), dims="ward")
        pm.Normal("y", means[WARD], 2, observed=X[:, 2])

    return pymc_fit(build)


@broken(*APART, naming="amplitude")
def pymc_sign_lost_in_a_square():
    def build(pm):
        pm.Normal("y", pm.Normal("amplitude", 0, 3) ** 2, pm.HalfNormal("noise"), observed=Y + 3)

    return pymc_fit(build, initvals=[{"amplitude": each} for each in (2.0, -2.0, -2.0, 2.0)])
