"""What a run's page opens with, and what it keeps in its address."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import runs
from harness.charts import Chart, panel
from harness.runs import rows

STEPS = np.arange(0, 100, 10)


def test_a_training_page_starts_with_the_loss(show, page):
    images = np.random.default_rng(0).integers(256, size=(1, 40, 8, 8, 3), dtype="u1")
    skewed = np.tile(np.float32([[-0.1, 0], [0, 2]]), (10, 1, 1))
    grads = {
        f"Transformer/encoderblock_{n}/MlpBlock_0/Dense_0/kernel": skewed * (n + 1)
        for n in range(2)
    }
    energy = {"mean": -4 - STEPS / 75 + 0.5j, "error_of_mean": np.full(10, 0.25)}
    show(
        rows(STEPS, grads, "grads"),
        rows([90], images, "samples"),
        rows(STEPS, energy, "Energy"),
        rows(STEPS, 1000 * STEPS**2, "tokens"),
        rows(STEPS[::3], {"loss": 200.0 - STEPS[::3]}, "val"),
        rows(STEPS, {"loss": 100.0 - STEPS}, "train"),
    )
    loss, mean = Chart(page, "loss"), Chart(page, "mean")

    titles = ["loss", "Energy/mean", "tokens", "Energy/error_of_mean"]
    kernels = [f"…/encoderblock_{n}/MlpBlock_0/Dense_0/kernel" for n in range(2)]
    expect(page.locator("a.title")).to_have_text([*titles, *kernels, "samples"])
    loss.hover(41)
    expect(loss.figure.locator(".legend > *")).to_have_text(["train: 60", "val: 170 at step 30"])
    page.mouse.move(0, 0)
    expect(mean.legend).to_have_text("-5.2 ± 0.25")
    assert mean.range("y") == pytest.approx([-5.45 - 0.085, -3.75 + 0.085])
    mean.figure.get_by_label("Part").select_option("imaginary")
    expect(mean.legend).to_have_text("0.5")
    expect(page.locator(".colour-bar .low")).to_have_text(["-2", "-4"])
    page.get_by_role("button", name="same range").click()
    expect(page.locator(".colour-bar .low")).to_have_text(["-4", "-4"])

    page.get_by_label("Axis").select_option(label="tokens")
    expect(loss.area).to_have_attribute("data-x", "0 8100000")
    assert loss.inked(2_500_000, 50)
    loss.hover(2_400_000)
    expect(loss.note).to_contain_text("step 50 · tokens 2500000")
    loss.drag((800_000,), (5_000_000,))
    expect(loss.area).to_have_attribute("data-x", "900000 4900000")

    grid = panel(page, "samples")
    expect(grid).to_contain_text("images 0 to 35 of 40")
    grid.get_by_role("img").nth(7).click()
    assert Chart(page, "Values").colour(2.5, 5.5) == tuple(images[0, 7, 5, 2])
    sweep = Chart(page, "Elements over time")
    sweep.figure.get_by_text("No rows in this zoom").dblclick()
    expect(sweep.note).to_contain_text("against the step, not tokens")


def test_any_number_of_chains_is_drawn_as_a_mean_with_a_band(show, page):
    step, chain = np.divmod(np.arange(200), 20)
    show(rows(step, step + chain**2 / 10, chain=chain))
    chart = Chart(page, "x")

    page.get_by_role("button", name="Mean").click()

    expect(chart.note).to_contain_text("mean of 20 chains")
    chart.hover(4)
    expect(chart.legend).to_have_text("16.35 [4 to 40.1]")
    assert chart.inked(4, 16.35)
    assert chart.colour(4.5, 33) != chart.colour(4.5, 43)
    page.evaluate("location.hash += '&zoom=50,60'")
    expect(chart.figure).to_contain_text("No rows in this zoom")


def test_the_view_survives_a_link_scrolling_and_back_and_reset_undoes_it(show, page):
    values = np.random.default_rng(0).random((10, 20, 20))
    tensors = {"matrix": values, "vector": values[:, 0]}
    many = {f"leaf{n}": values[:, 0] for n in range(25)}
    show(
        rows(np.tile(STEPS, 2), np.arange(20.0), "loss", np.repeat([0, 1], 10)),
        rows(STEPS, tensors, "a"),
        rows(STEPS, many, "b"),
    )
    page.set_viewport_size({"width": 1280, "height": 800})
    loss, matrix, vector = (Chart(page, name) for name in ("loss", "matrix", "vector"))

    def holds():
        expect(page.get_by_role("figure")).to_have_count(28)
        assert (matrix.range("x"), matrix.range("y")) == ([2, 9], [12, 4])
        assert vector.range("y") == [15, 5]
        assert loss.range("y")[0] > 9

    loss.figure.get_by_title("Show only chain 1").click()
    matrix.drag((2.5, 4.5), (8.5, 11.5))
    vector.drag((45, 5.5), (45, 14.5))
    page.get_by_role("button", name="Show 1 more").click()
    expect(matrix.area).to_have_count(0)
    holds()
    page.get_by_role("link", name="Runs").click()
    page.go_back()
    holds()
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    holds()

    page.get_by_role("button", name="Reset").click()
    expect(page).to_have_url(re.compile("^[^#]*$"))
    expect(matrix.area).to_have_attribute("data-x", "0 20")


def test_the_step_moves_by_rows_and_only_when_the_user_moves_it(server, page):
    matrices = lambda steps: rows(steps, np.ones((len(steps), 2, 2)))
    with runs.writer(server) as writer:
        writer.commit(1, matrices(STEPS))
        page.goto(f"{server.url}/runs/{writer.id}#view=leaf&leaf=x:0&zoom=0,50")
        step, shown = page.get_by_label("Step", exact=True), Chart(page, "Values").reading

        for name in ("Norm", "Elements over time"):
            Chart(page, name).area.dblclick()
            expect(page).to_have_url(re.compile("#view=leaf&leaf=x:0$"))
        step.select_text()
        writer.commit(2, matrices([100]))
        expect(shown).to_have_text("step 100")
        expect(step).to_have_value("90")
        page.keyboard.type("45\n")
        expect(shown).to_have_text("step 40")

        step.press("ArrowUp")
        expect(shown).to_have_text("step 50")
        box = step.bounding_box()
        step.click(position={"x": box["width"] - 15, "y": 8})
        expect(shown).to_have_text("step 60")
        Chart(page, "Norm").click(28)
        expect(step).to_have_value("30")
