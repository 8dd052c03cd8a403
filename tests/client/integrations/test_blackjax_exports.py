"""All that BlackJAX exports is recorded rightly, or refused with what to do instead."""

import inspect

import blackjax as bj
import httpx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from blackjax.smc import extend_params, resampling
from packaging.version import Version

import monitor_client as mc
from monitor_client.integrations.blackjax import adaptation_info, monitor
from monitor_client.lifecycle import active

from harness.cases import costly, thorough
from harness.stored import assert_same_bits

KEY, STEPS, PARTICLES = jax.random.key(0), 5, 400
X, ONES = jnp.array([1.0, 100.0]), jnp.ones(2)
CLOUD = jax.random.normal(KEY, (PARTICLES, 2))
SGD = optax.sgd(0.01)


def logp(x):
    return -x @ x / 2


def likelihood(x):
    return -2 * jnp.sum((x - 1) ** 2)


def gradient(x, batch):
    return jax.tree.map(jnp.negative, x)


def walk(key, x=0):
    return x + jax.random.normal(key, (2,))


def joint(theta, x):
    return logp(theta - x) + logp(x)


INNER = {
    "mcmc_step_fn": bj.mala.build_kernel(),
    "mcmc_init_fn": bj.mala.init,
    "resampling_fn": resampling.systematic,
    "num_mcmc_steps": 5,
}
STEP_SIZE = extend_params({"step_size": 0.1})
SMC = {"logprior_fn": logp, "loglikelihood_fn": likelihood, **INNER}
FIXED = {**SMC, "mcmc_parameters": STEP_SIZE}
TUNED = {**SMC, "initial_parameter_value": STEP_SIZE, "target_ess": 0.5}

CHAINS = {
    **dict.fromkeys(["hmc", "mhmc", "multinomial_hmc"], (logp, 0.1, ONES, 2)),
    **dict.fromkeys(["nuts", "dhmc", "dynamic_hmc", "dmhmc"], (logp, 0.1, ONES)),
    **dict.fromkeys(["mala", "barker", "barker_proposal", "adjusted_mclmc_dynamic"], (logp, 0.1)),
    **dict.fromkeys(["slice_sampling", "coordinate_slice"], (logp,)),
    **dict.fromkeys(["rmh", "irmh", "additive_step_random_walk"], (logp, walk)),
    **dict.fromkeys(["laplace_hmc", "laplace_mhmc"], (joint, ONES, 0.1, ONES, 2)),
    **dict.fromkeys(["laplace_dhmc", "laplace_dmhmc"], (joint, ONES, 0.1, ONES)),
    **dict.fromkeys(["sgld", "sghmc", "sgnht"], (gradient,)),
    "rmhmc": (logp, 0.1, ONES, 2),
    "ghmc": (logp, 0.1, ONES, 0.5, 0.5),
    "gist_step_size": (logp, ONES, 0.1),
    "gist_trajectory_length": (logp, ONES, 0.1),
    "mclmc": (logp, 1.0, 0.1),
    "mgrad_gaussian": (logp, jnp.eye(2)),
    "adjusted_mclmc": {"logdensity_fn": logp, "step_size": 0.1, "num_integration_steps": 2},
    "elliptical_slice": {"loglikelihood_fn": logp, "mean": ONES, "cov": ONES},
}
POPULATIONS = {
    "adaptive_tempered_smc": {**FIXED, "target_ess": 0.5},
    "tempered_smc": FIXED,
    "persistent_sampling_smc": {**FIXED, "n_schedule": STEPS},
    "adaptive_persistent_sampling_smc": {**FIXED, "max_iterations": STEPS, "target_ess": 0.5},
    "partial_posteriors_smc": {
        **INNER,
        "mcmc_parameters": STEP_SIZE,
        "partial_logposterior_factory": lambda mask: lambda x: logp(x) + mask[0] * likelihood(x),
    },
    "inner_kernel_tuning": {
        **TUNED,
        "smc_algorithm": bj.adaptive_tempered_smc,
        "mcmc_parameter_update_fn": lambda *_: STEP_SIZE,
    },
    "pretuning": {
        **TUNED,
        "smc_algorithm": bj.adaptive_tempered_smc,
        "pretune_fn": lambda *_: STEP_SIZE,
    },
}
APPROXIMATIONS = {
    **dict.fromkeys(["meanfield_vi", "fullrank_vi"], (logp, optax.adam(0.1))),
    **dict.fromkeys(["pathfinder", "multipathfinder"], (likelihood,)),
    "schrodinger_follmer": (logp, STEPS, 10),
}
ADAPTATIONS = {
    "chees_adaptation": ((logp, 8), (CLOUD[:8], 0.1, SGD), 8),
    "meads_adaptation": ((logp, 8), (CLOUD[:8],), 8),
    **dict.fromkeys(
        [
            "window_adaptation",
            "window_adaptation_low_rank",
            "staged_adaptation",
            "pathfinder_adaptation",
        ],
        ((bj.nuts, logp), (ONES,), 1),
    ),
}
REFUSED = {
    "csgld": ((logp, gradient), "importance weights"),
    "orbital_hmc": ((logp, 0.1, ONES, 4), "several weighted draws"),
    **dict.fromkeys(["nss", "nsswig"], ((logp, likelihood, 2), "nested sampling")),
}
NO_ALGORITHMS = {
    *("mclmc_find_L_and_step_size", "adjusted_mclmc_find_L_and_step_size", "mclmc_lrd_warmup"),
    *("ess", "ess_bulk", "ess_tail", "pareto_khat", "rhat", "progress_bar"),
    *("generate_top_level_api_from", "normal_random_walk"),
    *("irmh_as_top_level_api", "rmh_as_top_level_api"),
}
EXPORTS = {
    name: value
    for name, value in vars(bj).items()
    if callable(value) and not name.startswith("_") and not inspect.isclass(value)
    if value.__module__.startswith("blackjax")
}

pytestmark = pytest.mark.skipif(
    Version(bj.__version__) < Version("1.7"), reason="it exports other things"
)


def cases(table, *usual):
    return [pytest.param(name, marks=costly if name in usual else thorough) for name in table]


def build(name, table):
    given = table[name]
    return EXPORTS[name](**given) if isinstance(given, dict) else EXPORTS[name](*given)


def scan(step, state, inputs=None):
    """The states and infos of each step."""
    each = lambda state, given: ((result := step(*given, state))[0], result)
    inputs = jnp.arange(STEPS) if inputs is None else inputs
    return jax.lax.scan(each, state, (jax.random.split(KEY, len(inputs)), inputs))[1]


def assert_close(actual, expected):
    """XLA may round a small loop differently once it has a callback."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        if not jnp.issubdtype(jnp.result_type(a), jax.dtypes.prng_key):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def test_every_export_is_in_one_of_the_tables_here_and_is_refused_until_it_is_called():
    tables = CHAINS, POPULATIONS, APPROXIMATIONS, ADAPTATIONS, REFUSED, NO_ALGORITHMS, ["svgd"]

    assert sorted(EXPORTS) == sorted(name for table in tables for name in table)
    for export in EXPORTS.values():
        with pytest.raises(TypeError, match=r"call it first.*mc\.watch"):
            monitor(export)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misjudged_is_refused_at_once(name):
    arguments, words = REFUSED[name]

    with pytest.raises(TypeError, match=rf"{words}.*mc\.snapshot"):
        monitor(EXPORTS[name](*arguments))


def test_it_is_refused_by_its_state_if_its_step_is_wrapped():
    csgld = bj.csgld(logp, gradient)
    wrapped = monitor(bj.SamplingAlgorithm(csgld.init, lambda *given: csgld.step(*given)))

    with pytest.raises(TypeError, match="contour SGLD"):
        wrapped.init(X)


@pytest.mark.parametrize("name", cases(CHAINS, "sgld", "mclmc"))
def test_a_chain_s_draws_are_its_positions(record, name):
    def fit(algorithm):
        step = lambda key, _, state: algorithm.step(key, state)
        if name.startswith("sg"):
            step = lambda key, _, state: (algorithm.step(key, state, None, 0.01), None)
        return scan(step, algorithm.init(X, rng_key=KEY))

    run = record(fit, monitor(build(name, CHAINS)))

    states, infos = run.result
    assert_close(states, fit(build(name, CHAINS))[0])
    assert_same_bits(run["posterior"].value, getattr(states, "position", states))
    statistics = run["sample_stats"].leaves
    assert {each.shape for each in statistics.values()} == {(STEPS,)}
    if name.startswith("sg"):
        assert_same_bits(statistics["step_size"], np.full(STEPS, 0.01, np.float32))
    if name == "mclmc":
        assert_same_bits(statistics["energy_change"], infos.energy_change)
        assert_same_bits(statistics["nonans"], infos.nonans)
        assert not statistics["diverging"].any()


@pytest.mark.parametrize("position", [(1.0, 2.0), (1.0, 2.0, 3.0), {"a": 1.0, "b": 2.0}])
def test_a_position_that_looks_like_a_state_and_an_info_is_stored_whole(record, position):
    sgld = monitor(bj.sgld(gradient))

    run = record(sgld.step, KEY, jax.tree.map(jnp.float32, position), None, 0.01)

    assert_same_bits(np.ravel([*run["posterior"].leaves.values()]), jax.tree.leaves(run.result))


def temper(name, algorithm, particles=CLOUD, schedule=(0.1, 0.3, 0.5, 0.7, 1.0)):
    def step(key, temperature, state):
        if name == "partial_posteriors_smc":
            return algorithm.step(key, state, temperature[None])
        fixed = name in ("tempered_smc", "persistent_sampling_smc")
        return algorithm.step(key, state, *[temperature] * fixed)

    state = algorithm.init(particles, *[1] * (name == "partial_posteriors_smc"))
    return scan(step, state, jnp.array(schedule))


@pytest.mark.parametrize("name", cases(POPULATIONS, "tempered_smc"))
def test_smc_shows_its_course_and_its_last_particles_are_the_posterior(record, server, name):
    algorithm = monitor(build(name, POPULATIONS))

    run = record(lambda: [temper(name, algorithm) for _ in range(2)][-1])

    states, infos = run.result
    states = getattr(states, "sampler_state", states)
    last = jax.tree.map(lambda x: x[-1], states)
    tree, data = mc.open_run(run.folder), mc.to_arviz(run.folder)
    smc = {key: each.values[0] for key, each in tree["smc"].data_vars.items()}
    assert_same_bits(tree["posterior"]["value"].values[0], last.particles)
    mean = np.average(last.particles, 0, getattr(last, "weights", None))
    assert data.posterior["value"].values[0].mean(0) == pytest.approx(mean, abs=0.02)
    assert (mc.findings(run.folder), len(smc["ess"])) == ([], STEPS)
    if hasattr(last, "weights"):
        assert_same_bits(tree["sample_stats"]["particle_weight"].values[0], last.weights)
        assert_close(smc["ess"], 1 / (states.weights**2).sum(1))
        assert_same_bits(smc["log_evidence_increment"], infos.log_likelihood_increment)
    if name == "partial_posteriors_smc":
        return
    assert smc["temperature"][-1] == pytest.approx(1)
    assert smc["log_evidence"][-1] == pytest.approx(-np.log(5) - 0.8, abs=0.3)
    if hasattr(last, "weights"):
        assert_close(smc["log_evidence"], infos.log_likelihood_increment.cumsum())
    api = f"{server.url}/api/runs/{run.id}"
    table = httpx.get(f"{api}/draws/table", params={"folder": "posterior"}).json()
    assert [each["mean"] for each in table["estimates"]] == pytest.approx(mean, abs=0.02)
    assert table["estimates"][0]["ess_bulk"] is None
    pair = {"folder": "posterior", "leaf": 0, "other_leaf": 0, "other_element": 1}
    assert httpx.get(f"{api}/draws/plots", params=pair, timeout=60).json()["draws"] == PARTICLES
    assert httpx.get(f"{api}/health?present=true", timeout=60).json()["verdict"] == "ok"


@thorough
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, lambda f: jax.jit(mc.buffered(f))])
@pytest.mark.parametrize(("transform", "every"), [(jax.vmap, 2), (jax.pmap, 1)])
@pytest.mark.filterwarnings("ignore:The jitted function")
def test_populations_side_by_side_are_chains_however_large(record, transform, every, outer):
    algorithm = monitor(build("tempered_smc", POPULATIONS), every=every)
    fit = outer(transform(lambda cloud: temper("tempered_smc", algorithm, cloud)))

    run = record(fit, jax.random.normal(KEY, (2, 5000, 2)))

    (states, infos), tree = run.result, mc.open_run(run.folder)
    assert len(run["posterior"].step) == 2 * 5000 * (STEPS if every == 1 else 1)
    assert_same_bits(tree["posterior"]["value"].values, states.particles[:, -1])
    assert_close(tree["smc"]["log_evidence"].values, infos.log_likelihood_increment.cumsum(1))


@thorough
def test_an_mclmc_step_that_was_not_finite_is_found(record):
    mclmc = monitor(bj.mclmc(lambda x: jnp.sum(jnp.log(1 - x**2)), 1.0, 5.0))

    run = record(lambda: scan(lambda key, _, x: mclmc.step(key, x), mclmc.init(0.1 * ONES, KEY)))

    assert not run.result[1].nonans.all()
    assert "divergences" in [each.kind for each in mc.findings(run.folder)]


@costly
def test_a_collapse_is_found_and_a_schedule_that_stops_short_is_not_called_well(record, caplog):
    algorithm = monitor(build("tempered_smc", POPULATIONS))
    step = jax.jit(algorithm.step)

    collapsed = record(step, KEY, bj.tempered_smc.init(20 * CLOUD), 1.0)
    short = record(step, KEY, bj.tempered_smc.init(CLOUD), 0.25)

    assert [(each.kind, each.step) for each in mc.findings(collapsed.folder)] == [
        ("particle_ess", 0)
    ]
    assert mc.findings(short.folder) == []
    assert "temperature of smc is 0.25" in caplog.text


@thorough
def test_svgd_records_its_particles_and_no_chain(record):
    svgd = monitor(bj.svgd(jax.grad(logp), SGD), every=2)

    run = record(lambda: scan(lambda *given: (svgd.step(given[-1]), None), svgd.init(CLOUD[:9])))

    assert run.names == ["particles"]
    assert_same_bits(run["particles"].value, run.result[0].particles[::2])


@pytest.mark.parametrize("name", cases(APPROXIMATIONS, "meanfield_vi"))
def test_an_approximation_keeps_sample_and_records_its_loss_and_draws(record, name):
    def fit(algorithm):
        if "pathfinder" in name:
            state = algorithm.init(KEY, X if name == "pathfinder" else CLOUD[:2])[0]
            return state, None, algorithm.sample(KEY, state, 7)
        states, infos = scan(lambda key, _, state: algorithm.step(key, state), algorithm.init(ONES))
        return states, infos, algorithm.sample(KEY, jax.tree.map(lambda x: x[-1], states), 7)

    run = record(fit, monitor(build(name, APPROXIMATIONS)))

    states, infos, draws = run.result
    assert_close(draws, fit(build(name, APPROXIMATIONS))[2])
    assert_same_bits(run["posterior"].value, jax.tree.leaves(draws)[0])
    assert mc.findings(run.folder) == []
    last = states if "pathfinder" in name else jax.tree.map(lambda x: x[-1], states)
    monitor(build(name, APPROXIMATIONS)).sample(KEY, last, 7)
    assert active.opened() == ()
    if name.endswith("_vi"):
        assert_same_bits(run["loss"].leaves["negative_elbo"], infos.elbo)
        assert_same_bits(run["params"].leaves["mu"], states.mu)
        assert len(run["params"].leaves) == 2
    elif name == "pathfinder":
        assert_same_bits(run["elbo"].value[0], states.elbo)


@pytest.mark.parametrize("name", cases(ADAPTATIONS, "chees_adaptation"))
def test_an_adaptation_records_each_of_its_chains(record, name):
    arguments, start, chains = ADAPTATIONS[name]
    warm_up = lambda **fn: EXPORTS[name](*arguments, **fn).run(KEY, *start, 25)[1]

    run = record(lambda: warm_up(adaptation_info_fn=adaptation_info()))

    if chains == 1:
        assert jax.tree.structure(run.result) == jax.tree.structure(jax.eval_shape(warm_up))
    tree, positions = mc.open_run(run.folder), run.result.state.position.reshape(25, chains, 2)
    assert_same_bits(tree["warmup_posterior"]["value"].values, positions.swapaxes(0, 1))
    assert {each.shape for each in tree["warmup_sample_stats"].values()} == {(chains, 25)}
