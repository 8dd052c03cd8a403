"""The whole path: a real sampler on real data, a real server, and a real browser."""

import linecache
import re

import numpy as np
import pytest
import xarray
from playwright.sync_api import expect

import monitor_client as mc
from monitor_client import demo

from harness.stored import Stored, assert_same_bits

DRAWS = 400
# The sampler waits for the test at two of its steps, so "before it ends" is no race.
SAMPLER = f"""
    import itertools, types
    from monitor_client import demo
    steps = itertools.count()
    def sleep(_):
        if next(steps) in (100, 250):
            input()
    demo.time = types.SimpleNamespace(sleep=sleep)
    with mc.run("eight schools"):
        draws, stats = demo.sample({DRAWS}, pause=1)
    np.savez("own.npz", **draws._asdict(), **stats)
"""


def test_the_demos_sampler_is_live_in_the_browser_and_exact_on_disk(script, server, page, tmp_path):
    sampler = script(SAMPLER)
    page.goto(f"{server.url}/runs/{sampler.run_id}#view=charts")
    bars = page.locator(".bar")
    mu, theta = (page.get_by_role("figure", name=name, exact=True) for name in ("mu", "theta"))

    pictures = []
    for reached in (r"(99|10\d)", r"(249|25\d)"):
        expect(bars.locator(".fraction")).to_have_text([re.compile(f"^{reached} / 400")] * 4)
        for panel in (mu, theta):
            expect(panel.locator(".note")).to_contain_text(re.compile(rf"step {reached}\b"))
            pictures.append(panel.locator("canvas").evaluate("canvas => canvas.toDataURL()"))
        expect(bars.first).to_contain_text(re.compile(r"it/s.*left"))
        expect(page.locator(".status")).to_have_text("running")
        sampler.proceed()
    assert len(set(pictures)) == 4

    sampler.finish()
    own = dict(np.load(tmp_path / "own.npz"))
    expect(page.locator(".status")).to_have_text("finished")
    expect(bars.locator(".fraction")).to_have_text(["400 / 400"] * 4)
    expect(mu.locator(".rows")).to_have_text("1,600 rows")
    expect(theta.locator(".type")).to_have_text("float32[8]")
    shown = [float(text) for text in mu.locator(".legend .value").all_inner_texts()]
    np.testing.assert_allclose(shown, own["mu"][:, -1], rtol=1e-3)

    stored = Stored(server.store / sampler.run_id)
    tree = xarray.open_datatree(stored.folder, engine="zarr", consolidated=False)
    for name, values in own.items():
        series = "posterior" if name in ("mu", "tau", "theta") else "sample_stats"
        assert_same_bits(stored[series].sorted().leaves[name].reshape(values.shape), values)
        table = tree[series][name].set_index(row=["chain", "step"]).unstack("row")
        assert_same_bits(table.transpose("chain", "step", ...), values)
    # The published posterior has a mean of about 4.4 for mu and 3.6 for tau.
    np.testing.assert_allclose([own["mu"].mean(), own["tau"].mean()], [4.4, 3.6], atol=0.6)


def test_the_demo_command_serves_and_samples(new_server, page):
    server = new_server(command="demo").start()

    page.goto(server.url)
    page.get_by_role("link", name="eight schools, HMC").click()

    expect(page.locator(".bar")).to_have_count(4)
    page.tolerated = ("WebSocket connection", "Failed to load resource")
    server.stop()
    assert "Traceback" not in server.process.stderr


def test_the_demos_optimiser_lowers_its_loss(record):
    stored = record(demo.fit, 300, 0, demo.RATES[-1])

    assert_same_bits(stored["loss"].value, stored.result)
    assert stored.result[-20:].mean() < stored.result[0] - 30


def test_the_demos_network_dies_and_the_page_has_one_finding_that_leads_to_its_layers(server, page):
    with mc.run() as run:
        demo.train(150, demo.TRAINING_RATES[-1])

    # On a busy machine, the loop may also be input-bound.
    (found,) = (each for each in mc.findings(run.url) if each.severity == "problem")
    page.goto(run.url)

    assert "jax.nn.relu(" in linecache.getline(found.file, found.line)
    health = page.get_by_role("region", name="Health")
    expect(health.locator(".finding.problem")).to_have_count(1)
    expect(health.locator(".consequence")).to_contain_text(["It led to"])
    health.get_by_role("link", name="dead units").click()
    expect(page.get_by_role("link", name="Layers")).to_have_attribute("aria-current", "true")


@pytest.mark.thorough
def test_the_demo_shows_a_green_sampler_a_finding_a_traced_nan_and_a_sweep(tmp_path):
    with mc.serve(tmp_path / "runs"):
        demo.main(pause=0)

    runs = mc.list_runs(source=tmp_path / "runs")
    found = {name: mc.findings(tmp_path / "runs" / run) for run, name in runs["name"].items()}
    assert found["eight schools, HMC"] == found["sweep"] == found["network, rate 0.01"] == []
    assert found["eight schools, centred"][0].kind == "divergences"
    (nan,) = found["eight schools, with a NaN"]
    assert "jnp.log(jnp.diag(scale))" in linecache.getline(nan.file, nan.line)
    losses = mc.list_runs("tag=sweep", source=tmp_path / "runs").groupby("config.rate")["loss"]
    assert losses.size().to_dict() == dict.fromkeys(demo.RATES, len(demo.SEEDS))
    assert losses.mean().is_monotonic_decreasing
