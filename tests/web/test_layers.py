"""The Layers tab, for a probed step and for an optimiser's trees."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from playwright.sync_api import expect

import monitor_client as mc
from monitor_client.integrations.optax import monitor

from harness.charts import Chart, panel

X = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")


def tabs(page):
    return page.get_by_role("navigation", name="Views").get_by_role("link")


def test_a_dead_layer_s_finding_leads_to_its_row_its_line_and_its_stripe(server, page):
    def loss(params):
        x = X
        for name in ("z_first", "middle"):
            x = jax.nn.relu(x @ params[name]["w"] + params[name]["b"])
        return jnp.mean((x @ params["a_last"]["w"] - X[:, :1]) ** 2)

    def step(params):
        value, grads = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    normal = np.random.default_rng(1).normal
    params = {
        "z_first": {"w": jnp.array(normal(size=(4, 8))), "b": jnp.zeros(8)},
        "middle": {"w": jnp.array(normal(size=(8, 6))), "b": jnp.full(6, -99.0)},
        "a_last": {"w": jnp.array(normal(size=(6, 1)))},
    }
    probed = mc.probe(jax.jit(step), every=10)
    with mc.run() as run:
        for i in range(200):
            params, value = probed(params)
            mc.snapshot("loss", value, i)

    page.goto(run.url)
    expect(tabs(page)).to_have_text(["Charts", "Layers"])
    expect(page.get_by_role("figure")).to_have_count(1)
    page.locator(".health .finding").first.click()

    table = page.get_by_role("table", name="Layers")
    names = [f"params/{name}/w" for name in ("z_first", "middle", "a_last")]
    expect(table.locator("tbody th")).to_have_text(names)
    line = inspect.getsourcelines(loss)[1] + 3
    expect(table.locator(".chosen")).to_contain_text(f"8 × 6densetest_layers.py:{line}")
    chart = Chart(page, "dead")
    chart.hover(55, 1.5)
    expect(chart.reading).to_have_text("step 50 · middle = 1")
    assert chart.colour(100, 1.5) != chart.colour(100, 2.5)


def test_the_trees_of_an_optimiser_are_a_few_heatmaps_and_a_search_still_finds_a_leaf(server, page):
    _, params = nnx.split(nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(n)) for n in range(11))))
    optimiser = monitor(optax.sgd(0.1), every=1)
    with mc.run() as run:
        state = optimiser.init(params)
        for step in range(3):
            _, state = optimiser.update(params, state, params)
            mc.snapshot("loss", 1.0, step)

    page.goto(run.url)
    expect(page.locator(".moved")).to_contain_text("grads, params, updates")
    expect(page.get_by_role("figure")).to_have_count(1)
    page.get_by_label("Search leaves").fill("grads 10/kernel")
    expect(panel(page, "layers/10/kernel")).to_be_visible()
    page.get_by_label("Search leaves").fill("kernel")
    tabs(page).get_by_text("Layers").click()

    expect(page.locator("figure .title")).to_have_text(["grad_rms", "update_ratio", "weight_rms"])
    rows = page.get_by_role("table", name="Layers").locator("tbody tr")
    expect(rows.locator("th")).to_have_text([f"layers/{n}/kernel" for n in range(11)])
    expect(rows.first.locator(".figure").nth(1)).to_have_text("0.1")
    expect(page.locator("body")).not_to_contain_text(re.compile("/value"))
