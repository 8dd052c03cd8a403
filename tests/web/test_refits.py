"""A run that holds several fits, or a fit that was cut short, shows the same draws everywhere."""

import re

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpyro import distributions
from numpyro.infer import MCMC, NUTS
from playwright.sync_api import expect

import monitor_client as mc
from monitor_client.integrations import numpyro as monitored_numpyro
from monitor_client.integrations import optax as monitored_optax

from harness import runs
from harness.charts import Chart, expect_estimate


def two_modes():
    modes = distributions.Normal(jnp.array([-1.0, 1.0]), 0.05)
    even = distributions.Categorical(jnp.full(2, 0.5))
    numpyro.sample("a", distributions.MixtureSameFamily(even, modes))


def one_mode():
    numpyro.sample("b", distributions.Normal().expand([2]))


def fit(model, chains, **options):
    settings = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": False}
    mcmc = monitored_numpyro.monitor(MCMC(NUTS(model), num_warmup=50, num_samples=200, **settings))
    mcmc.run(jax.random.key(0), **options)
    return mcmc


@pytest.mark.thorough
def test_after_models_a_b_and_a_everything_is_of_the_last_fit(server, page):
    with mc.run("refits") as run:
        fit(two_modes, 4)
        fit(one_mode, 4)
        last = fit(two_modes, 2, init_params={"a": jnp.array([-1.0, 1.0])})
    draws = np.float64(last.get_samples(True)["a"])

    page.goto(f"{run.url}#view=sampler")

    np.testing.assert_array_equal(mc.to_arviz(run).posterior["a"], draws)
    expect(page.get_by_role("region", name="Health")).to_contain_text(
        f"R-hat of a in posterior is {arviz.rhat(draws):.3f}"
    )
    expect(page.get_by_role("rowheader")).to_have_text(["chain 0", "chain 1", "a"])
    expect(page.locator(".basis")).to_contain_text("2 chains × 200 draws · warm-up left out")
    expect(Chart(page, "Trace of a").legend).to_have_text([f"{x:.4g}" for x in draws[:, -1]])
    expect(page.locator(".bar").filter(has_text="sampling")).to_have_count(2)
    menu = page.get_by_label("Series", exact=True)
    expect(menu.locator("option").filter(has_text=re.compile("^posterior"))).to_have_text(
        ["posterior", "posterior (earlier fit)"]
    )

    menu.select_option(label="posterior (earlier fit)")
    expect(page.get_by_role("rowheader")).to_have_text(
        ["b[0]", "b[1]"]
    )  # not the last fit's chains
    expect(page.locator(".basis")).to_have_text("4 chains × 200 draws · warm-up left out")


def test_a_nan_is_forgotten_after_a_fresh_fit_of_another_shape(server, page, caplog):
    def train(size, gradient):
        optimiser, params = monitored_optax.monitor(optax.sgd(0.1), every=1), jnp.ones(size)
        state = optimiser.init(params)
        for scale in (1.0, gradient, gradient):
            _, state = optimiser.update(scale * params, state, params)

    with mc.run("training") as run:
        train(2, np.nan)
        run.flush()
        page.goto(run.url)
        health = page.get_by_role("region", name="Health")
        expect(health).to_contain_text("is NaN at step 1")
        train(3, 1.0)

    expect(health).to_contain_text("Checked only: NaNs and infinities.")  # it records no loss
    expect(health.get_by_role("link")).to_have_count(0)
    assert "new shape" not in caplog.text
    names = ["grads", "params", "updates"]
    expect(page.locator(".series h2")).to_have_text(names + [f"{n} (earlier fit)" for n in names])


def test_a_fit_stopped_in_its_third_chain_offers_both_sets_of_draws(server, page, show):
    values = np.random.default_rng(0).normal(size=(3, 3000))
    lengths = enumerate([3000, 3000, 297])
    blocks = (runs.rows(range(n), {"a": values[c, :n]}, "posterior", c) for c, n in lengths)
    folder = server.store / show(*blocks, view="view=sampler")
    mean, basis = page.get_by_role("cell").first, page.locator(".basis")

    with pytest.warns(UserWarning, match=r"3 chains × 297 draws.*2 chains × 3,000.*\[0, 1\]"):
        default = mc.to_arviz(folder).posterior["a"]
    longest = mc.to_arviz(folder, chains=[0, 1]).posterior["a"]

    expect(basis).to_contain_text("2 chains × 3,000 draws")
    expect_estimate(mean, float(longest.mean()))
    expect(page.locator(".ragged span")).to_have_text(
        "1 short chain is left out. to_arviz(…) takes 3 chains × 297 draws. "
        "to_arviz(…, chains=[0, 1]) takes 2 chains × 3,000 draws."
    )
    page.get_by_role("button", name="Use 3 chains × 297 draws").click()
    expect(basis).to_contain_text("3 chains × 297 draws")
    expect_estimate(mean, float(default.mean()))
    expect(Chart(page, "Pair plot").note).to_contain_text("891 draws")
    page.get_by_role("button", name="Use 2 chains × 3,000 draws").click()
    expect(basis).to_contain_text("2 chains × 3,000 draws")


def test_a_chart_counts_only_current_rows_and_says_when_it_reads_another(page, show):
    first = runs.rows(range(10), np.array([*range(8), np.nan, 9]))
    show(first, runs.rows([4, 5], np.array([40.0, 50.0]), fit=1))
    chart = Chart(page, "x")

    expect(chart.note).to_have_text("step 5 · 6 rows · earlier attempts dashed")
    for step, reading in [(2, "2"), (4, "40"), (7, "7, replaced")]:
        chart.hover(step)
        expect(chart.legend).to_have_text(reading)
