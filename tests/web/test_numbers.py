"""Every number that a chart shows is a recorded one, at the step that it names."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import monitor_client as mc

from harness.charts import Chart
from harness.runs import rows

WEIGHT = 0.99
NUMBER = r"-?(?:inf|NaN|\d[\d.]*(?:e[-+]?\d+)?)"
VALUES = rf"({NUMBER})(?: to ({NUMBER}))?"
_READ = """(figure) => {
    const box = figure.getBoundingClientRect();
    const isCut = (element) => [...element.getClientRects()].some(
        ({ left, right }) => left < box.left || right > box.right);
    return [figure.querySelector(".place").textContent,
        [...figure.querySelectorAll(".legend > *")].map((item) => [
            item.querySelector(".value").textContent,
            item.querySelector(".elsewhere")?.textContent,
            item.scrollWidth > item.clientWidth || isCut(item.querySelector(".value")),
        ])];
}"""


def steps_in(text):
    found = [int(each.replace(",", "")) for each in re.findall(r"-?\d[\d,]*", text)]
    return found[0], found[-1]


def is_among(text, values):
    """Whether one of the values reads so, to the digits shown. An integer has them all."""
    if values.dtype.kind == "i":
        return int(text) in values
    digits = max(len(re.sub(r"e.*|\D", "", text).lstrip("0")), 4)
    return np.isclose(float(text), values, 5.01 * 10.0**-digits, 0, equal_nan=True).any()


def smoothed(values):
    averages, total, mass = np.full(len(values), np.nan), 0.0, 0.0
    for at, value in enumerate(values.tolist()):
        if np.isfinite(value):
            total, mass = WEIGHT * total + value, WEIGHT * mass + 1
            averages[at] = total / mass
    return averages


def check(chart, lines, window, pointed):
    """``lines`` has the steps, values and smoothed values of each entry of the legend."""
    place, items = chart.figure.evaluate(_READ)
    assert len(items) == len(lines)
    for (text, elsewhere, is_cut), (steps, values, averages) in zip(items, lines, strict=True):
        inside = (window[0] <= steps) & (steps <= window[1])
        assert not is_cut
        if text == "\N{EN DASH}":
            assert pointed or not inside.any()
            continue
        first, last = steps_in(elsewhere or place)
        assert window[0] <= first <= last <= window[1]
        assert {first, last} <= {
            step for each, *_ in lines for step in each[np.isin(each, [first, last])]
        }
        own = (first <= steps) & (steps <= last)
        low, high, *smooth = re.fullmatch(rf"{VALUES}(?: \({VALUES}\))?", text).groups()
        assert all(is_among(each, values[own]) for each in filter(None, (low, high))), text
        assert all(is_among(each, averages[own]) for each in filter(None, smooth)), text
        if pointed and first == last:
            np.testing.assert_equal(values.dtype.type(low), values[own][0])
        if not pointed:  # the last row, or one in the same column of pixels
            assert steps[inside][-1] - last <= np.ptp(window) / 100


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 14))]
)
def test_whatever_the_zoom_and_the_pointer_a_line_reads_as_open_run_does(server, show, page, seed):
    random = np.random.default_rng(seed)
    every, chains, length = [(10, 1, 140_000), (3, 4, 700), (1, 8, 9000), (7, 2, 40)][seed % 4]
    blocks = []
    for chain in range(chains):
        steps = every * np.arange(length - chain * random.integers(3)) + 5
        small = (2e-4 * random.normal(size=len(steps))).astype("f4")
        small[random.integers(len(steps), size=3)] = np.nan, np.inf, 9
        large = random.integers(-(2**31), 2**31, len(steps), "i4")
        blocks.append(rows(steps, {"small": small, "large": large}, chain=chain))
    run_id = show(*blocks, view=f"smooth={WEIGHT}")
    stored = mc.open_run(server.store / run_id)["x"].to_dataset().load()
    of_chains = [stored.sel(chain=c, step=stored.mask.sel(chain=c)) for c in range(chains)]
    lines = {
        name: [(s.step.values, s[name].values, smoothed(s[name].values)) for s in of_chains]
        for name in ("small", "large")
    }
    end, odd = every * length, int(stored.step[np.isnan(stored.small[0])][0])
    starts = random.integers(end, size=2).tolist()
    windows = [(odd + 1, odd + 95), (starts[0], starts[0] + end // 5), (starts[1], starts[1] + 200)]

    for window in [(0, end + 5), *windows]:
        page.evaluate(f"location.hash = 'smooth={WEIGHT}&zoom={window[0]},{window[1]}'")
        charts = {name: Chart(page, name) for name in lines}
        for chart in charts.values():
            expect(chart.area).to_have_attribute("data-x", f"{window[0]} {window[1]}")
            expect(chart.area).to_have_attribute("aria-busy", "false")
        box = charts["small"].area.bounding_box()
        for share in [None, 0.001, 0.999, *random.random(3)]:
            page.mouse.move(*((box["x"] + share * box["width"], box["y"] + 9) if share else (0, 0)))
            expect(page.locator(".pointed")).to_have_count(2 if share else 0)
            for name, chart in charts.items():
                check(chart, lines[name], window, pointed=bool(share))


def test_a_reduced_heatmap_names_and_follows_the_element_whose_value_it_shows(show, page):
    values = np.random.default_rng(0).random((3, 600, 520), "f4")
    values[:, 304, 302] = -50, -51, -52
    show(rows(range(3), values), view="view=leaf&leaf=x:0")
    chart, sweep = Chart(page, "Values"), Chart(page, "Elements over time")

    for each, point in [(chart, (301.5, 304.5)), (chart, (17, 555)), (sweep, (1.5, 99_999))]:
        each.hover(*point)
        step, row, column, value = re.findall(NUMBER, each.reading.inner_text())
        assert values[int(step), int(row), int(column)] == np.float32(value)
    chart.click(301.5, 304.5)
    expect(Chart(page, "Element").legend).to_have_text("-52")
    expect(Chart(page, "Range").note.locator(".rows")).to_have_text("3 rows")
    page.get_by_label("Each cell shows").select_option("mean")
    chart.hover(301.5, 304.5)
    mean = values[2, 303:306, 300:303].mean()
    expect(chart.reading).to_have_text(f"step 2 · mean of [303:306, 300:303] = {mean:.4g}")
