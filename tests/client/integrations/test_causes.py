"""What the integrations record so that a finding can name its cause."""

import linecache
from importlib.util import find_spec

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import monitor_client as mc
from monitor_client.integrations import blackjax as monitored_blackjax
from monitor_client.integrations.numpyro import monitor

from harness.cases import thorough

KEY = jax.random.key(0)


def funnel():
    tau = numpyro.sample("tau", dist.LogNormal(0, 2))
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal()), tau).expand([4]))
    numpyro.deterministic("fixed", jnp.ones(2))


def fit(model, every=1, chains=1, draws=5, **options):
    lengths = {"num_warmup": 150, "num_samples": draws, "num_chains": chains}
    mcmc = MCMC(NUTS(model, **options), **lengths, chain_method="vectorized", progress_bar=False)
    monitor(mcmc, every=every).run(KEY)
    return mcmc


def test_a_thinned_funnel_keeps_its_divergent_draws_and_its_mass_and_ends_with_a_summary(
    server, capsys, monkeypatch
):
    monkeypatch.setattr("monitor_core.protocol.limits.LAST_FINDINGS_SECONDS", 600)
    with mc.run() as run:
        mcmc = fit(funnel, 5, 2, 1000, dense_mass=[("theta", "mu")])

    tree, diverging = mc.open_run(run.url), mcmc.get_extra_fields(True)["diverging"]
    kept = tree["divergent_draws"]
    np.testing.assert_array_equal(
        kept["theta"].values[kept["mask"].values], mcmc.get_samples(True)["theta"][diverging]
    )
    assert tree["posterior"]["step"].values.tolist() == list(range(0, 1000, 5))
    matrices, mass = mcmc.last_state.adapt_state.inverse_mass_matrix, tree["inverse_mass_matrix"]
    dense = np.diagonal(matrices["theta", "mu"], axis1=1, axis2=2)
    np.testing.assert_array_equal(mass["theta"][:, -1], dense[:, :4])
    np.testing.assert_array_equal(mass["tau"][:, -1], matrices[("tau",)][:, 0])
    found = {each.kind: each for each in mc.findings(run.url)}
    assert "frozen" not in found
    assert found["divergences"].leaf in ("tau", None)  # with some JAXes there are only ten
    assert found["divergences"].advice.startswith("Non-centre theta:")
    (_, summary) = capsys.readouterr().err.split("summary of posterior: 2 chains of 200 draws, ")
    assert summary.startswith(f"{diverging.sum():,} divergences, highest R-hat")
    assert f"divergences: {diverging.sum():,} of 2,000 transitions" in summary


def test_blackjax_keeps_its_divergent_draws_and_its_mass(record):
    density = lambda p: -jnp.sum(p["x"] ** 4)
    options = {"num_integration_steps": 3}

    def run():
        info = monitored_blackjax.adaptation_info()
        warmup = blackjax.window_adaptation(
            blackjax.hmc, density, adaptation_info_fn=info, **options
        )
        (state, tuned), _ = warmup.run(KEY, {"x": jnp.ones(2)}, 200)
        hmc = monitored_blackjax.monitor(
            blackjax.hmc(density, **tuned | {"step_size": 1.5}), every=7
        )

        def step(state, key):
            state, info = hmc.step(key, state)
            return state, (state.position["x"], info.is_divergent)

        return tuned, *jax.lax.scan(step, state, jax.random.split(KEY, 100))[1]

    stored = record(run)

    (tuned, draws, diverging), tree = stored.result, mc.open_run(stored.folder)
    assert 0 < diverging.sum() < 100
    np.testing.assert_array_equal(tree["divergent_draws"]["x"][0], draws[diverging])
    np.testing.assert_array_equal(
        tree["inverse_mass_matrix"]["x"][0, -1], tuned["inverse_mass_matrix"]
    )


@thorough
def test_a_hopeless_fit_is_stopped_in_its_warm_up(server):
    def ridge():
        terms = numpyro.sample("terms", dist.Normal(0, 10).expand([5]))
        numpyro.sample("total", dist.Normal(terms.sum(), 0.003), obs=1.0)

    mcmc = MCMC(NUTS(ridge), num_warmup=10**7, num_samples=1, progress_bar=False)
    with pytest.raises(mc.Stopped), mc.run(stop_on=["tree_depth"]) as run:
        monitor(mcmc).run(KEY)

    (finding,) = mc.findings(run.url)
    assert (finding.leaf, "collinear" in finding.text) == ("terms", True)
    assert "the whole fit takes about" in finding.text


def root_of_a_negative():
    scale = jnp.sqrt(numpyro.sample("a", dist.Normal()) - 5)
    numpyro.sample("y", dist.Normal(0, scale), obs=1.0)


def data_outside_the_support():
    rate = numpyro.sample("a", dist.HalfNormal())
    numpyro.sample("y", dist.Gamma(2, rate), obs=jnp.array([1.0, -1.0]))


def infinite_gradient():
    size = jnp.sqrt(0 * numpyro.sample("a", dist.Normal()))
    numpyro.factor("y", size)


@pytest.mark.filterwarnings("ignore:.*Out-of-support")
@pytest.mark.parametrize(
    ("model", "chains", "site", "code"),
    [
        (root_of_a_negative, 1, "y", "jnp.sqrt"),
        pytest.param(root_of_a_negative, 2, "y", "jnp.sqrt", marks=thorough),
        pytest.param(data_outside_the_support, 1, "y", "dist.Gamma", marks=thorough),
        pytest.param(infinite_gradient, 1, "a", "jnp.sqrt", marks=thorough),
    ],
)
def test_a_start_that_is_not_valid_gives_its_site_and_line(server, model, chains, site, code):
    with mc.run() as run:
        with pytest.raises((RuntimeError, ValueError)):
            fit(model, chains=chains)
        run.flush()
        (finding,) = mc.findings(run.url)
        for step, x in enumerate(np.random.default_rng(0).normal(size=500)):
            mc.snapshot("posterior", x, step)

    assert (finding.kind, finding.leaf) == ("non_finite", site)
    assert code in linecache.getline(finding.file, finding.line)
    assert mc.findings(run.url) == []  # a later fit has started


def test_svi_that_ends_too_soon_has_not_converged(server):
    model = lambda: numpyro.sample(
        "y", dist.Normal(numpyro.sample("mu", dist.Normal()), 0.1), obs=20.0
    )
    with mc.run() as run:
        svi = SVI(model, autoguide.AutoDelta(model), optax.adam(1e-3), Trace_ELBO())
        monitor(svi).run(KEY, 200, progress_bar=False)

    (finding,) = mc.findings(run.url)
    assert (finding.kind, finding.severity) == ("not_converged", "warning")
    assert "mu_auto_loc" in finding.text


PYMC = """
import linecache, os
os.environ["PYTENSOR_FLAGS"] = "cxx=,mode=FAST_COMPILE"
import pymc as pm, pytest
from monitor_client.integrations.pymc import sample

def root(a):
    scale = pm.math.sqrt(a - 50)
    pm.Normal("y", 0, scale, observed=1.0)

def support(a):
    pm.Gamma("y", 2, pm.math.exp(a), observed=[1.0, -1.0])

for likelihood, code in ((root, "math.sqrt"), (support, "pm.Gamma")):
    with pytest.raises(pm.exceptions.SamplingError), mc.run() as run, pm.Model():
        likelihood(pm.Normal("a"))
        sample(5, tune=5, chains=1, quiet=True)
    (finding,) = mc.findings(run.url)
    assert finding.leaf == "y" and code in linecache.getline(finding.file, finding.line), finding
"""


@pytest.mark.skipif(not find_spec("pymc"), reason="PyMC is not installed")
def test_so_does_one_of_pymc(script):
    script(PYMC).finish()
