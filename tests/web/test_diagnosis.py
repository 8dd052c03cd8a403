"""Real NumPyro and Optax runs: is the run healthy, and if not, where did it go wrong?"""

import re

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from arviz_stats.base.array import array_stats
from numpyro import distributions
from numpyro.infer import MCMC, NUTS
from playwright.sync_api import expect

import monitor_client as mc
from monitor_client.demo import EFFECTS, ERRORS
from monitor_client.integrations import numpyro as monitored_numpyro
from monitor_client.integrations import optax as monitored_optax

from harness import runs, wire
from harness.charts import Chart, expect_estimate


def eight_schools(centred):
    mu = numpyro.sample("mu", distributions.Normal(0, 5))
    tau = numpyro.sample("tau", distributions.HalfCauchy(5))
    with numpyro.plate("schools", len(EFFECTS)):
        if centred:
            theta = numpyro.sample("theta", distributions.Normal(mu, tau))
        else:
            theta = mu + tau * numpyro.sample("z", distributions.Normal())
        numpyro.sample("y", distributions.Normal(theta, jnp.array(ERRORS)), obs=jnp.array(EFFECTS))


def sample(centred, acceptance):
    kernel = NUTS(eight_schools, target_accept_prob=acceptance)
    settings = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
    mcmc = monitored_numpyro.monitor(MCMC(kernel, num_warmup=300, num_samples=700, **settings))
    with mc.run("eight schools") as run:
        mcmc.run(jax.random.key(0), centred)
    return run, mcmc


def health(page):
    region = page.get_by_role("region", name="Health")
    expect(region).to_have_attribute("aria-busy", "false")
    return region


def cells(page, name):
    row = page.get_by_role("row").filter(has=page.get_by_role("button", name=name, exact=True))
    return row.get_by_role("cell")


def test_the_centred_eight_schools_are_found_wanting_and_the_evidence_agrees_with_arviz(
    server, page
):
    run, mcmc = sample(centred=True, acceptance=0.8)
    draws = {name: np.float64(each) for name, each in mcmc.get_samples(True).items()}
    diverging = np.asarray(mcmc.get_extra_fields(True)["diverging"])
    data = arviz.convert_to_dataset(draws)
    summary = arviz.summary(data, round_to="none")
    tails = arviz.ess(data, method="tail", prob=(0.05, 0.95))  # ArviZ 1 has others by default
    summary["ess_tail"] = np.concatenate([np.ravel(each) for each in tails.data_vars.values()])

    page.goto(f"{server.url}/#q={run.id}")
    page.get_by_role("link", name=f"{diverging.sum()} divergences").click()

    expect(health(page)).to_contain_text(
        f"R-hat of {summary.r_hat.idxmax()} in posterior is {summary.r_hat.max():.3f}"
    )
    expect(health(page).get_by_role("link", name=re.compile("^ESS"))).to_be_visible()
    expect(page.locator(".basis")).to_contain_text("4 chains × 700 draws · warm-up left out")
    for name, own in summary.iterrows():
        shown = [float(text.replace(",", "")) for text in cells(page, name).all_inner_texts()]
        expected = own[["mean", "sd", "r_hat", "ess_bulk", "ess_tail"]]
        assert shown[0] == pytest.approx(own["mean"], abs=own["mcse_mean"] / 20)
        np.testing.assert_allclose(np.take(shown, [1, 6]), expected[1:3], rtol=1e-3)
        np.testing.assert_allclose(shown[7:9], expected[3:] - 0.5, atol=0.51)  # rounded down
    page.get_by_role("button", name="Bulk ESS").click()
    names = page.get_by_role("table", name="Estimates").get_by_role("rowheader")
    expect(names).to_have_text(list(summary.ess_bulk.sort_values().index))

    page.get_by_role("button", name="tau", exact=True).click()
    page.get_by_label("against", exact=True).select_option(label="mu")
    pairs = Chart(page, "Pair plot")
    expect(pairs.note).to_contain_text(
        re.compile(f"tau across, mu up.* {diverging.sum()} divergent")
    )
    point = draws["tau"][diverging][-1], draws["mu"][diverging][-1]
    pairs.hover(*point)
    expect(pairs.reading).to_have_text(re.compile("^chain .*, divergent$"))
    trace, lags = Chart(page, "Trace of tau"), Chart(page, "Autocorrelation of tau")
    expect(trace.legend).to_have_text([f"{last:.4g}" for last in draws["tau"][:, -1]])
    lags.hover(1)
    at_first_lag = array_stats.autocorr(draws["tau"])[:, 1]
    expect(lags.legend).to_have_text([f"{each:.3g}" for each in at_first_lag])
    grid, density, _ = array_stats.kde(draws["tau"][0])
    assert Chart(page, "Density of tau").inked(grid[100], density[100])
    ranks = Chart(page, "Ranks of tau")
    ranks.hover(97)
    above = draws["tau"] > np.quantile(draws["tau"], 0.95)
    expect(ranks.legend).to_have_text([str(count) for count in above.sum(axis=1)])


@pytest.mark.usefixtures("server")
def test_the_non_centred_eight_schools_are_healthy(page):
    run, _ = sample(centred=False, acceptance=0.99)

    page.goto(run.url)

    expect(health(page)).to_contain_text("No problems found. Judged: ")


@pytest.mark.parametrize("rate", [0.1, 3.0])
@pytest.mark.usefixtures("server")
def test_only_a_learning_rate_that_blows_up_is_reported_and_the_link_leads_to_its_step(page, rate):
    optimiser = monitored_optax.monitor(optax.sgd(rate), every=10)

    def step(carry, i):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda params: jnp.sum(params["w"] ** 2))(params)
        updates, state = optimiser.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), mc.snapshot("loss", loss, i)

    params = {"w": jnp.ones((2, 3))}
    with mc.run("training") as run:
        _, losses = jax.lax.scan(step, (params, optimiser.init(params)), jnp.arange(100))
    page.goto(run.url)

    if rate < 1:
        expect(health(page)).to_contain_text("No problems found. loss fell from 6 to ")
        return
    first = int(np.argmin(np.isfinite(losses)))
    expect(health(page)).to_contain_text(f"loss is inf at step {first} of chain 0.")
    health(page).get_by_role("link", name="not finite").click()
    chart = Chart(page, "loss")
    expect(chart.area.locator(".mark")).to_be_attached()
    assert chart.area.locator(".mark").bounding_box()["x"] == pytest.approx(
        chart.place(first)[0], abs=1
    )
    chart.hover(first)
    expect(chart.legend).to_have_text("inf")


def test_the_table_follows_a_live_series_from_the_users_cut(server, page):
    values = np.random.default_rng(0).normal(size=(2, 300))
    values[:, :50] += 100
    part = lambda start, stop: [
        runs.rows(range(start, stop), values[chain, start:stop], "walk", chain) for chain in (0, 1)
    ]
    with runs.writer(server) as writer:
        writer.commit(1, *part(0, 100))
        page.goto(f"{server.url}/runs/{writer.id}#view=sampler")
        mean = cells(page, "walk").first

        expect_estimate(mean, values[:, :100].mean())
        page.get_by_label("Warm-up ends at step").fill("50")
        page.keyboard.press("Enter")
        expect_estimate(mean, values[:, 50:100].mean())
        writer.send(2, *part(100, 300))
        expect_estimate(mean, values[:, 50:].mean())
        writer.commit(3, ending=wire.FINISHED)
