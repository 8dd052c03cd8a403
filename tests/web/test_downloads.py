"""Charts as files, read back as a user's other programs would."""

import csv
import re
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from harness.charts import download, panel
from harness.runs import draws, rows

SVG = "{http://www.w3.org/2000/svg}"


def table(page, name):
    with open(download(page, name, "CSV"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_line_chart_gives_every_current_row_and_not_only_those_it_draws(show, page):
    values = np.random.default_rng(0).normal(size=5_000).astype("f4")
    values[17] = np.nan
    name = '=größe, "x"'
    show(rows(range(6_000), np.ones(6_000, "f4"), name), rows(range(5_000), values, name, fit=1))

    found = table(page, name)
    assert {row["line"] for row in found} == {f"'{name}"}
    assert [int(row["step"]) for row in found] == list(range(5_000))
    np.testing.assert_array_equal(np.array([row["value"] for row in found], "f4"), values)
    assert float(found[30]["seconds"]) == 3

    page.goto(page.url.partition("#")[0] + "#zoom=10,12")
    expect(panel(page, name).locator(".area")).to_have_attribute("data-x", "10 12")
    assert [row["step"] for row in table(page, name)] == ["10", "11", "12"]


def test_a_figure_is_vector_and_light_with_its_names_even_from_a_dark_page(show, page):
    page.emulate_media(color_scheme="dark")
    steps, name = np.arange(200), "a<b&c"
    show(*(rows(steps, np.exp(-steps / 50) + chain, name, chain) for chain in range(2)))

    figure = ElementTree.parse(download(page, name, "SVG")).getroot()
    assert {name, "step", "chain 0", "chain 1", "100"} <= {
        t.text for t in figure.iter(f"{SVG}text")
    }
    assert not list(figure.iter(f"{SVG}image"))
    lines = {path.get("stroke"): path.get("d") for path in figure.iter(f"{SVG}path")}
    heights = [float(y) for y in re.findall(r"[ML]\S+ ([\d.]+)", lines["#0072b2"])]
    assert len(heights) == 200
    assert np.corrcoef(heights, np.exp(-steps / 50))[0, 1] < -0.9999

    picture = Image.open(download(page, name, "PNG")).convert("RGB")
    assert picture.width > 1500
    assert picture.getpixel((0, 0)) == (255, 255, 255)
    assert (0xE6, 0x9F, 0) in {colour for _, colour in picture.getcolors(1 << 20)}
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_heatmaps_and_histograms_download_with_their_numbers(show, page):
    values = np.arange(24.0).reshape(4, 2, 3)
    counts = {"histogram": np.array([[1, 3]] * 4), "min": np.zeros(4), "max": np.full(4, 8.0)}
    show(rows(range(4), {"m": values, "v": values[:, 0]}), rows(range(4), counts, "h"))

    matrix = {row["element"]: float(row["value"]) for row in table(page, "m")}
    assert matrix == {f"[{i}, {j}]": value for (i, j), value in np.ndenumerate(values[3])}
    assert [float(row["value"]) for row in table(page, "v")] == values[:, 0].ravel().tolist()
    assert [list(row.values()) for row in table(page, "histogram")[-2:]] == [
        ["3", "0", "4", "1"],
        ["3", "4", "8", "3"],
    ]
    figure = ElementTree.parse(download(page, "m", "SVG")).getroot()
    assert list(figure.iter(f"{SVG}image"))
    assert {"18", "23"} <= {text.text for text in figure.iter(f"{SVG}text")}  # the colour bar


def test_every_plot_of_a_sampler_downloads(show, page):
    mu = np.random.default_rng(0).normal(size=(2, 100))
    show(draws({"mu": mu, "tau": mu**2}), view="view=sampler&leaf=posterior:0&pair=1,0")

    pairs = table(page, "Pair plot")
    assert sorted(float(row["mu"]) for row in pairs) == sorted(mu.ravel())
    assert {float(row["tau"]) for row in pairs} == set((mu**2).ravel())
    for figure in page.get_by_role("figure").filter(has=page.locator("canvas")).all():
        name = figure.get_attribute("aria-label")
        assert len(table(page, name)) > 1
        assert (
            ElementTree.parse(download(page, name, "SVG")).find(f".//{SVG}g[@clip-path]/*")
            is not None
        )
