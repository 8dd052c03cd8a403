"""PyMC turns on 64 bits for its whole process, so each case is a script."""

from importlib.util import find_spec

import pytest

from harness.cases import costly, thorough
from harness.processes import ROOT

pytestmark = pytest.mark.skipif(not find_spec("pymc"), reason="PyMC is not installed")

PRELUDE = """
import os
os.environ["PYTENSOR_FLAGS"] = "cxx=,mode=FAST_COMPILE"  # only the starting points need it
import pandas as pd, pymc as pm, pytest
from monitor_client.integrations.pymc import sample

coords = {"county": ["Aitkin", "Anoka"], "day": pd.date_range("2020-01-01", periods=3)}
with pm.Model(coords=coords) as model:
    tau = pm.HalfNormal("tau")
    z = pm.Normal("z", dims="county")
    effect = pm.Deterministic("effect", tau * z + pm.Data("x", 0.5), dims="county")
    pm.Normal("y", effect, observed=np.ones((3, 2)), dims=("day", "county"))
"""
SAME_AS_PYMC = """
shared = dict(tune=20, model=model, progressbar=False, compute_convergence_checks=False, **options)
with mc.run() as run:
    ours = sample(15, random_seed=seed(), **shared)
theirs = pm.sample(15, nuts_sampler="numpyro", random_seed=seed(), **shared)

groups = lambda data: sorted(getattr(data, "children", data))
assert type(ours) is type(theirs) and groups(ours) == groups(theirs)
for group in groups(theirs):
    assert ours[group].equals(theirs[group]), group
    assert ours[group].attrs.keys() == theirs[group].attrs.keys()
assert jax.local_device_count() >= ours.posterior.sizes["chain"]  # a run does not start JAX
stored = mc.to_arviz(run.url)
assert stored.posterior.equals(ours.posterior)
for group in {"log_likelihood", "observed_data", "constant_data"} & set(groups(ours)):
    for name, values in ours[group].items():
        np.testing.assert_array_equal(stored[group][name].squeeze(), values.squeeze())
assert set(mc.open_run(run.url)["inverse_mass_matrix"].data_vars) == {"tau_log__", "z"}
assert stored.warmup_posterior["z"].sel(county="Anoka").shape == (ours.posterior.sizes["chain"], 20)
for name in ("diverging", "energy", "n_steps", "step_size", "acceptance_rate"):
    assert stored.sample_stats[name].equals(ours.sample_stats[name])
"""
REFUSALS = """
with pm.Model() as discrete:
    pm.Poisson("k", 3)
for options, words in [
    ({"model": discrete}, "'k' is discrete"),
    ({"nuts_sampler": "nutpie"}, "only NumPyro's NUTS"),
    ({"max_tree_depth": 3}, "pass nuts="),
    ({"var_names": ["w"]}, "Choose from"),
    ({"draws": 0}, "draws is 0"),
    ({"cores": 1.5}, "cores is 1.5"),
    ({"target_accept": 95}, "between 0 and 1"),
    ({"every": 0}, r"sample\\(\\): every is 0"),
]:
    with pytest.raises((TypeError, ValueError), match=words):
        sample(**{"model": model, **options})
"""


@pytest.mark.parametrize(
    "choices",
    [
        "seed, options = lambda: 3, dict(chains=1, idata_kwargs={'log_likelihood': True})",
        pytest.param("seed, options = lambda: 3, dict(chains=4, cores=2)", marks=thorough),
        pytest.param("seed, options = lambda: 3, dict(cores=3)", marks=thorough),
        pytest.param("seed, options = lambda: 3, {}", marks=thorough),
        pytest.param(
            "seed, options = lambda: np.random.default_rng(1), dict(chains=2, target_accept=0.9, "
            "var_names=['z'], initvals={'tau': 2.0}, "
            "nuts_sampler_kwargs={'chain_method': 'vectorized', 'jitter': False, "
            "'postprocessing_vectorize': 'scan'})",
            marks=thorough,
        ),
    ],
    ids=["one chain", "parallel", "cores", "default", "options"],
)
@costly
def test_it_returns_and_stores_what_pymc_itself_draws(script, choices):
    script(PRELUDE + choices + SAME_AS_PYMC + REFUSALS).finish()


@thorough
def test_a_fit_that_has_converged_returns_its_draws_so_far(script):
    code = """
with mc.run(stop_on=[mc.Converged()]) as run, model:
    trace = sample(3_000_000, tune=100, chains=2, chain_method="vectorized", quiet=True)
draws = trace.posterior.sizes["draw"]
assert 100 < draws == mc.to_arviz(run.url).posterior.sizes["draw"] < 3_000_000
"""
    script(PRELUDE + code).finish()


@thorough
def test_the_example_and_the_docstring_run(script):
    doctest = """
import doctest
assert doctest.testmod(mc.integrations.pymc) == (0, 4)
"""
    process = script((ROOT / "examples" / "pymc_fit.py").read_text() + doctest).finish()

    returned, stored = (float(line.split()[-1]) for line in process.stdout.splitlines())
    assert stored == pytest.approx(returned, abs=1e-9) == pytest.approx(6.2, abs=0.5)
