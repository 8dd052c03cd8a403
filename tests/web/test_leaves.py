"""The views of scalars and tensors, judged by their pixels and by what they say of them."""

import re
from dataclasses import replace

import numpy as np
from playwright.sync_api import expect

from harness import runs
from harness.charts import Chart, panel
from harness.runs import rows
from harness.stored import assert_same_bits

VIRIDIS_ENDS = [(68, 1, 84), (253, 231, 37)]


def enter(page, label, value):
    field = page.get_by_label(label, exact=True)
    field.fill(str(value))
    field.press("Enter")


def test_one_spike_and_the_last_point_show_at_every_zoom(show, page):
    values = np.zeros(600_000, "f4")
    values[333_333], values[-1] = 8, -3
    show(rows(range(len(values)), values))
    chart = Chart(page, "x")

    expect(chart.note).to_contain_text("600,000 rows")
    assert chart.inked(599_999, -3)
    while np.ptp(ends := chart.range("x")) > 30:
        reach = np.ptp(ends) / 30
        assert chart.inked(333_333, 7.9)
        assert not chart.inked(333_333 + reach, 4)
        chart.drag((333_333 - reach,), (333_333 + reach,))
        expect(chart.area).not_to_have_attribute("data-x", f"{ends[0]:.0f} {ends[1]:.0f}")

    chart.hover(333_333)
    expect(chart.legend).to_have_text("8")
    expect(chart.note).to_have_text("step 333,333")
    chart.area.dblclick()
    expect(chart.area).to_have_attribute("data-x", "0 599999")


def test_all_charts_share_the_cursor_and_the_zoom(show, page):
    steps = np.arange(20)
    show(*(rows(steps, {"a": steps + 100 * c, "b": -steps / 4}, chain=c) for c in range(2)))
    a, b = Chart(page, "a"), Chart(page, "b")

    a.hover(7)
    expect(a.legend).to_have_text(["7", "107"])
    expect(b.legend).to_have_text(["-1.75"] * 2)
    enter(page, "Zoom to", 10)
    expect(b.area).to_have_attribute("data-x", "0 10")
    a.figure.get_by_title("Show only chain 1").click()
    expect(a.area).to_have_attribute("data-y", "99.5 110.5")


def test_log_scale_smoothing_and_time_change_what_is_drawn(show, page):
    steps = np.arange(5)
    show(rows(steps, {"growth": 10.0**steps, "jump": 8.0 * (steps > 2)}, seconds=steps**2))
    growth, jump = Chart(page, "growth", log=True), Chart(page, "jump")

    growth.figure.get_by_role("button", name="log").click()
    assert all(growth.inked(step, 10.0**step) for step in steps)
    page.get_by_label("Smoothing").fill("2")
    weights = 0.6 ** steps[::-1]
    average = 8 * weights[3:].sum() / weights.sum()
    expect(jump.legend).to_have_text(f"8 ({average:.4g})")
    assert jump.inked(4, average)
    page.get_by_label("Axis").select_option("time")
    expect(growth.note).to_contain_text("at 16 s")
    assert all(growth.inked(step**2, 10.0**step) for step in steps)


def test_values_that_are_not_finite_are_marked_where_they_occur(show, page):
    values = np.array([0, 0, np.nan, 0, np.inf, 0, -np.inf, 1e308, -1e308])
    show(rows(range(9), values), view="zoom=0,6.5")
    chart = Chart(page, "x")
    low, high = chart.range("y")
    top, bottom = high - (high - low) / 50, low + (high - low) / 50

    assert [step for step in range(7) if chart.inked(step, top)] == [2, 4]
    assert [step for step in range(7) if chart.inked(step, bottom)] == [6]
    assert not chart.inked(2, 0)
    for step, text in [(2, "NaN"), (4, "inf"), (6, "-inf")]:
        chart.hover(step)
        expect(chart.legend).to_have_text(text)
    page.get_by_role("button", name="Reset").click()
    expect(chart.note).to_contain_text("9 rows · 3 not finite")


def test_steps_that_come_again_are_drawn_apart(show, page):
    show(rows(range(5), np.zeros(5)), rows(range(5), np.full(5, 10.0), fit=1))
    chart = Chart(page, "x")

    expect(chart.note).to_contain_text("earlier attempts dashed")
    assert (chart.inked(2, 0), chart.inked(2, 10)) == (True, True)
    assert not any(chart.inked(x / 2, 5) for x in range(9))


def test_a_chart_shows_every_repeat_and_a_picture_the_one_that_is_chosen(show, page):
    steps, values = np.repeat(range(5), 3), np.tile([1.0, 9.0, 4.0], 5)
    blocks = rows(steps, values), rows(steps, values[:, None, None] * np.ones((2, 2)), "w")
    show(*(replace(block, repeats=True) for block in blocks))
    line, picture = Chart(page, "x"), Chart(page, "w")

    expect(line.legend).to_have_text("1 to 9")
    assert (line.inked(2, 1), line.inked(2, 9)) == (True, True)
    expect(page.get_by_label("Repeat")).to_have_value("2")
    page.get_by_label("Repeat").fill("1")
    page.keyboard.press("Enter")
    picture.hover(0.5, 0.5)
    expect(picture.note).to_contain_text("= 9")


def test_a_tensor_can_be_stepped_through_played_and_followed_live(server, page):
    matrices = lambda steps: np.float32(np.array(steps)[:, None, None] + np.eye(2) / 10)
    with runs.writer(server) as writer:
        writer.commit(1, rows([0, 10, 20], matrices([0, 10, 20])))
        page.goto(f"{server.url}/runs/{writer.id}")
        panel(page, "x").get_by_role("link").click()
        values = Chart(page, "Values")

        expect(values.reading).to_have_text("step 20")
        assert [values.colour(x, 0.5) for x in (1.5, 0.5)] == VIRIDIS_ENDS
        page.get_by_label("Step slider").press("ArrowLeft")
        values.hover(1.5, 1.5)
        expect(values.reading).to_have_text("step 10 · [1, 1] = 10.1")
        writer.commit(2, rows([30], matrices([30])))
        expect(page.get_by_label("Step slider")).to_have_attribute("max", "30")
        expect(values.reading).to_contain_text("step 10")
        page.get_by_role("button", name="Play").click()
        expect(values.reading).to_have_text("step 30")
        page.get_by_role("button", name="Follow live").click()
        writer.commit(3, rows([40], matrices([40])))
        expect(values.reading).to_have_text("step 40")


def test_a_tensor_has_its_statistics_its_differences_its_elements_and_its_file(show, page):
    values = np.random.default_rng(0).normal(size=(4, 3, 5)).astype("f4")
    values[1, 0, :2] = np.nan
    show(rows(range(4), values), view="view=leaf&leaf=x:0")
    legends = lambda name: Chart(page, name).legend

    Chart(page, "Values").click(4.5, 2.5)
    expect(legends("Element")).to_have_text(f"{values[3, 2, 4]:.4g}")
    expect(legends("Norm")).to_have_text(f"{np.linalg.norm(values[3]):.4g}")
    expect(legends("Range")).to_have_text([f"{values[3].min():.4g}", f"{values[3].max():.4g}"])
    Chart(page, "Values not finite").hover(1)
    expect(legends("Values not finite")).to_have_text("2")
    sweep, histogram = Chart(page, "Elements over time"), Chart(page, "Histogram over time")
    sweep.hover(2.5, 7.5)
    expect(sweep.reading).to_have_text(f"step 2 · [1, 2] = {values[2, 1, 2]!s}")
    counts, edges = np.histogram(values[2], 64)
    middles = (edges[1:] + edges[:-1]) / 2
    assert histogram.inked(2.5, middles[counts.argmax()])
    assert not histogram.inked(
        2.5, np.convolve(counts, np.ones(7), "same").argmin() * np.diff(edges)[0] + middles[0]
    )

    enter(page, "Minus step", 2)
    difference = Chart(page, "Difference")
    difference.hover(0.5, 1.5)
    change = float(values[3, 1, 0]) - float(values[2, 1, 0])
    expect(difference.reading).to_contain_text(f"step 3 minus step 2 · [1, 0] = {str(change)[:6]}")
    for link, expected in [("this step", values[3]), ("all steps", values)]:
        with page.expect_download() as download:
            page.get_by_role("link", name=link).click()
        assert_same_bits(np.load(download.value.path()), expected)


def test_a_higher_rank_is_sliced_along_any_axes(show, page):
    show(rows([0], np.arange(120).reshape(1, 2, 3, 4, 5)), view="view=leaf&leaf=x:0")
    values = Chart(page, "Values")

    enter(page, "Index on axis 1", 2)
    page.get_by_label("Down", exact=True).select_option("0")
    enter(page, "Index on axis 2", 3)

    expect(values.note).to_contain_text("slice [:, 2, 3, :]")
    values.hover(4.5, 1.5)
    expect(values.reading).to_have_text("step 0 · [1, 2, 3, 4] = 119")


def test_a_large_matrix_is_reduced_and_zooms_to_exact_values(show, page):
    values = np.random.default_rng(0).random((1, 1100, 1024), "f4")
    values[0, 700, 300] = 50
    show(rows([0], values), view="view=leaf&leaf=x:0")
    chart = Chart(page, "Values")

    expect(chart.note).to_contain_text("extreme of each 5 × 4")
    expect(chart.figure.locator(".high")).to_have_text("50")
    chart.drag((290, 690), (330, 760))
    expect(chart.note).not_to_contain_text("extreme")
    chart.hover(310.5, 720.5)
    expect(chart.reading).to_have_text(f"step 0 · [720, 310] = {values[0, 720, 310]!s}")


def test_images_complex_values_and_counts_each_have_their_own_view(show, page):
    image = np.random.default_rng(0).integers(256, size=(1, 8, 10, 3), dtype="u1")
    tree = {
        "last": image,
        "first": np.moveaxis(image, 3, 1) / 255,
        "wave": np.array([[[3 + 4j, -2j], [1, 1]]]),
        "w/min": np.array([0.0]),
        "w/max": np.array([4.0]),
        "w/histogram": np.array([[0, 9, 0, 1]]),
    }
    show(rows([0], tree))

    for name in ("last", "first"):
        assert Chart(page, name).colour(7.5, 2.5) == tuple(image[0, 2, 7])
    counts = Chart(page, "w/histogram")
    counts.hover(0.5, 1.5)
    expect(counts.reading).to_have_text("step 0 · 9 from 1 to 2")
    panel(page, "wave").get_by_role("link").click()
    for part, reading in [("modulus", "= 2$"), ("phase", "= -1.5707963")]:
        chart = Chart(page, f"Values, {part}")
        chart.hover(1.5, 0.5)
        expect(chart.reading).to_have_text(re.compile(reading))
