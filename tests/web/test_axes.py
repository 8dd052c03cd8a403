"""Epochs as the axis, a zoom with no end, and the joint chart of several splits."""

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import runs
from harness.charts import Chart
from harness.runs import rows

STEPS, ENDS = np.arange(3000), np.array([1000, 2000, 3000])


@pytest.mark.parametrize(
    "epoch", [rows(STEPS, STEPS // 1000, "epoch"), rows(ENDS, np.arange(3), "epoch")]
)
def test_every_row_is_spread_over_its_epoch(show, page, epoch):
    train, val = rows(STEPS, STEPS / 1000, "train/loss"), rows(ENDS, 3.0 - ENDS // 1000, "val/loss")
    show(train, val, epoch, view="against=epoch")
    loss = Chart(page, "loss")

    assert loss.range("x") == [0, 3]
    assert all(loss.inked(x, x) for x in (0.25, 1.25, 2.75))
    assert [loss.inked(x, 3 - x) for x in (0.5, 1, 2, 2.99)] == [False, True, True, True]


def test_a_zoom_with_no_end_reaches_to_the_newest_row(server, page):
    with runs.writer(server) as writer:
        writer.commit(1, rows(STEPS, None), rows(STEPS, np.ones((3000, 2)), "vector"))
        page.goto(f"{server.url}/runs/{writer.id}")
        line, heatmap = Chart(page, "x"), Chart(page, "vector")

        page.get_by_label("Zoom from").fill("2900")
        page.keyboard.press("Enter")

        expect(line.area).to_have_attribute("data-x", "2900 2999")
        expect(heatmap.area).to_have_attribute("data-x", "2900 3000")
        expect(page.get_by_label("Zoom to")).to_have_value("")
        line.hover(2950)
        expect(line.legend).to_have_text("1475")
        writer.commit(2, rows([3100], None))
        expect(line.area).to_have_attribute("data-x", "2900 3100")


def test_the_joint_chart_has_its_own_page_and_one_legend_entry_for_each_chain(show, page):
    step, chain = np.divmod(np.arange(80), 8)
    show(
        *(rows(step, chain + n, f"{s}/loss", chain) for s, n in {"train": 0.0, "val": 0.5}.items())
    )
    loss = Chart(page, "loss")

    loss.figure.get_by_role("link").click()

    expect(page.locator(".leaf h2")).to_have_text(["train/loss", "val/loss"])
    expect(loss.legend).to_have_text([f"{c} / {c}.5" for c in range(8)])
    expect(loss.note).to_contain_text("train solid / val dotted")
    loss.figure.get_by_title("Show only chain 3").click()
    expect(loss.area).to_have_attribute("data-y", "2.975 3.525")
