"""What the Sampler tab shows first, and how it draws what is not a smooth parameter."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy import signal

import monitor_client as mc
from monitor_server.cli import main

from harness import runs
from harness.charts import Chart, panel

NOISE = np.random.default_rng(0).normal(size=(3, 2, 1000))


def cells(page, table, row):
    found = page.get_by_role("table", name=table).locator("tbody tr").filter(has_text=row)
    return found.get_by_role("cell")


def test_a_sampler_opens_on_a_parameter_with_the_digits_that_its_error_leaves(page, show):
    show(runs.draws({"flag": NOISE[0] > 0.6, "period": 365.2422 + NOISE[1] / 1000}))

    expect(panel(page, "Trace of period")).to_be_visible()
    texts = cells(page, "Estimates", "period").all_inner_texts()
    quantiles = np.quantile(365.2422 + NOISE[1] / 1000, [0.05, 0.5, 0.95])
    assert texts[2:5] == [f"{each:.6f}" for each in quantiles]
    page.get_by_role("button", name="flag").click()
    rate = f"True in {100 * (NOISE[0] > 0.6).mean():.3g}%"
    expect(panel(page, "Rate of flag")).to_contain_text(rate)
    page.get_by_role("link", name="Charts").click()
    page.reload()
    expect(panel(page, "period")).to_be_visible()


def test_whole_numbers_are_bars_and_their_ranks_are_flat(server, page, show):
    run_id = show(runs.draws({"k": (NOISE[0] > 0).astype("i4") + 3}))

    chart = Chart(page, "Frequencies of k")
    assert [chart.inked(x, 0.2) for x in (2.8, 3.5, 4.2)] == [True, False, True]
    asked = {"folder": "posterior", "leaf": 0, "other_leaf": 0}
    plots = server.http.get(f"/api/runs/{run_id}/draws/plots", params=asked).json()
    assert all(25 < count < 75 for chain in plots["chains"] for count in chain["ranks"])


def test_a_low_e_bfmi_leads_to_the_energy_plot_and_statistics_have_no_warm_up(server, page, show):
    energy = signal.lfilter([1], [1, -0.97], NOISE[2], axis=1)
    blocks = runs.draws({"mu": NOISE[0]}), runs.draws({"energy": energy}, "sample_stats")
    run_id = show(*blocks, view="view=charts")

    page.get_by_role("link", name="E-BFMI").click()

    lowest = min(np.square(np.diff(own)).mean() / own.var(ddof=1) for own in energy)
    expect(panel(page, "Energy")).to_contain_text(f"E-BFMI is {lowest:.2f}")
    expect(panel(page, "Energy")).to_be_in_viewport()
    field = page.get_by_label("Warm-up ends at step")
    field.fill("-5")
    field.press("Enter")
    assert not field.evaluate("input => input.validity.valid")
    refused = server.http.post(
        f"/api/runs/{run_id}/describe", json={"series": "posterior", "warmup": -5}
    )
    assert (refused.status_code, server.run(run_id)["described"]) == (422, {})
    page.get_by_label("Series").select_option("sample_stats")
    expect(field).to_have_count(0)


def test_the_chains_are_tabled_during_the_warm_up_whose_start_sets_no_scale(
    server, page, show, capsys
):
    def chain(number, stage, steps, gradients):
        statistics = {
            "n_steps": np.full(steps, gradients),
            "step_size": np.linspace(1, 0.25 / (number + 1), steps),
            "diverging": np.arange(steps) < 2 + number,
        }
        mu, seconds = (
            NOISE[0, number, :steps] + 500.0 * (np.arange(steps) < 3),
            np.arange(steps) / 50,
        )
        return [
            runs.rows(range(steps), tree, stage + name, number, seconds=seconds)
            for name, tree in [("posterior", {"mu": mu}), ("sample_stats", statistics)]
        ]

    blocks = *chain(0, "warmup_", 200, 99), *chain(1, "warmup_", 100, 31), *chain(0, "", 50, 7)
    run_id = show(*blocks, view="view=sampler&series=warmup_posterior")

    expect(cells(page, "Chains", "chain 0")).to_have_text(["50", "0.25", "7", "20 ms", "2"])
    expect(cells(page, "Chains", "chain 1 · warm-up")).to_have_text(
        ["100", "0.125", "31", "20 ms", "3"]
    )
    chart = Chart(page, "Trace of mu")
    assert chart.range("y") == pytest.approx([-4, 3], abs=1)
    page.get_by_role("button", name="fit all").click()
    assert chart.range("y")[1] > 500
    assert main(["show", str(server.store / run_id)]) == 0
    assert "chain 1 (warm-up) 100 0.125 31.0 20.000 3" in " ".join(capsys.readouterr().out.split())


def test_a_sweep_is_shown_group_by_group_with_the_names_of_its_lanes(server, page, tmp_path):
    noise = np.random.default_rng(0).normal(size=(50, 4)) + np.array([10, 50, 10, 50])
    lanes = {"prior": ["wide", "narrow"] * 2, "seed": [0, 0, 1, 1]}
    with mc.run(server=server.url, chains=lanes) as run:
        for step, mu in enumerate(noise):
            mc.snapshot("posterior", {"mu": mu}, step, chain=np.arange(4))
    saved = tmp_path / "report.html"
    saved.write_bytes(server.http.get(f"/api/runs/{run.id}/report.html").content)

    def expect_group(prior, own):
        expect(page.locator(".sampler .controls")).to_contain_text(f"Group prior={prior}")
        legend = panel(page, "Density of mu").locator(".legend .quiet")
        expect(legend).to_have_text([f"prior={prior} seed=0", f"prior={prior} seed=1"])
        expect(Chart(page, "Trace of mu").legend).to_have_count(2)
        mean = float(cells(page, "Estimates", "mu").first.inner_text())
        assert mean == pytest.approx(own.mean(), abs=0.1)

    page.goto(run.url)
    expect_group("wide", noise[:, ::2])
    page.get_by_role("slider", name="Chain").fill("3")
    expect(page.locator(".sampler .basis")).to_contain_text("2 chains")
    expect(cells(page, "Estimates", "mu").first).to_have_text(re.compile(r"^(49|50)\."))
    expect_group("narrow", noise[:, 1::2])

    page.goto(f"{server.url}/#compare={run.id}")
    lines = page.get_by_role("table", name="Estimates of mu").locator("tbody tr")
    expect(lines).to_have_text([re.compile(r"wide(9|10)\."), re.compile(r"narrow(49|50)\.")])

    page.goto(saved.as_uri())
    expect_group("wide", noise[:, ::2])
