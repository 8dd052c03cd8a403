"""Text, tables, pictures and videos on a run's page, and side by side in a comparison."""

import io
import json

import numpy as np
import PIL.Image
from playwright.sync_api import expect

from monitor_core.protocol.media import data_url

from harness import runs
from harness.charts import Chart, panel
from harness.processes import until
from harness.runs import media, rows

MARKUP = '<img src=x onerror="alert(1)"> **bold**\n  second line'
CORNER = "canvas => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[0]"


def test_text_stays_text_follows_the_run_and_has_a_slider_over_its_steps(server, page):
    with runs.writer(server) as writer:
        writer.commit(1, media([0, 500, 1000], ["first", MARKUP, "third"], "text", "sample"))
        page.goto(f"{server.url}/runs/{writer.id}")
        card = panel(page, "sample")
        text, slider = card.locator("pre"), card.get_by_label("Step slider")
        expect(text).to_have_text("third")
        writer.commit(2, media([1500], ["fourth"], "text", "sample"))
        expect(text).to_have_text("fourth")

        slider.fill("700")
        expect(card.locator(".note")).to_have_text("step 500")
        assert (text.text_content(), text.locator("*").count()) == (MARKUP, 0)
        page.reload()
        expect(card.locator(".note")).to_have_text("step 500")
        slider.press("ArrowRight")
        expect(text).to_have_text("third")
        card.get_by_label("Earlier step").click()
        expect(card.locator(".note")).to_have_text("step 500")


def test_a_table_sorts_over_all_its_pages(show, page):
    data = [[f"row {n}", (7 * n) % 45] for n in range(45)] + [[MARKUP, None], ["big", 2**62 + 1]]
    show(media([0], [json.dumps({"columns": ["name", "n"], "data": data})], "table"))
    card = panel(page, "x")
    names, numbers = (card.locator(f"td:nth-child({at})") for at in (1, 2))

    card.get_by_role("button", name="n", exact=True).click()
    expect(numbers).to_have_text([str(n) for n in range(20)])
    for _ in range(2):
        card.get_by_role("button", name="Next").click()
    expect(numbers).to_have_text([*map(str, range(40, 45)), str(2**62 + 1), "–"])  # noqa: RUF001
    assert names.last.text_content() == MARKUP
    card.get_by_role("button", name="n", exact=True).click()
    expect(names.first).to_have_text("big")
    expect(card).to_contain_text("1 to 20 of 47")


def test_a_figure_is_enlarged_and_a_stretched_picture_says_so(show, page):
    PIL.Image.new("RGB", (640, 480)).save(file := io.BytesIO(), "PNG")
    dim = np.full((1, 8, 8, 3), 0.2)
    show(
        media([0], [data_url(file.getvalue())], "image", "figure"),
        media([0], np.float32([[[2, 5]]]), "image", "said"),
        rows([0], {"dim": dim, "wide": 40 * dim - np.arange(3)}, "guessed"),
    )

    expect(panel(page, "said")).to_contain_text("black is 2, white is 5")
    expect(Chart(page, "wide").note).to_contain_text("black is 6, white is 8")
    assert Chart(page, "dim").colour(4.5, 4.5) == (51, 51, 51)
    small = panel(page, "figure").get_by_title("Enlarge")
    small.click()
    large = page.get_by_role("dialog").get_by_alt_text("figure")
    expect(large).to_have_js_property("naturalWidth", 640)
    assert large.bounding_box()["width"] > 2 * small.bounding_box()["width"]
    page.keyboard.press("Escape")
    expect(large).to_have_count(0)


def test_videos_of_any_length_share_a_panel_and_play(show, page):
    clip = lambda frames: np.arange(frames, dtype="u1").reshape(1, -1, 1, 1).repeat(4, 3)
    show(media([0], clip(3), "video", fps=20), media([10], clip(9), "video", fps=20))
    card = panel(page, "x")

    expect(page.get_by_role("figure")).to_have_count(1)
    expect(card.locator(".frame")).to_contain_text("of 9")
    until(lambda: card.locator("canvas").evaluate(CORNER) > 0)
    card.get_by_label("Frame").fill("6")
    expect(card.get_by_role("button", name="Play")).to_be_visible()
    assert card.locator("canvas").evaluate(CORNER) == 6
    card.get_by_label("Earlier step").click()
    expect(card.locator(".frame")).to_have_text("frame 3 of 3")


def test_compared_runs_stand_side_by_side_under_one_slider(server, page):
    picture = media([0], np.zeros((1, 4, 4)), "image", "picture")
    ids = [
        runs.store(server, media(steps, [f"{n} {s}" for s in steps], "text"), picture, name=n)
        for n, steps in {"a": [0, 10, 20], "b": [0, 15]}.items()
    ]
    page.goto(f"{server.url}/#{'&'.join(f'compare={each}' for each in ids)}&order=name")
    texts = panel(page, "x").locator("pre")

    expect(texts).to_have_text(["a 20", "b 15"])
    assert len({each.bounding_box()["y"] for each in texts.all()}) == 1
    for expected in (["a 10", "b 15"], ["a 10", "b 0"]):
        panel(page, "x").get_by_label("Earlier step").click()
        expect(texts).to_have_text(expected)
    expect(page.get_by_role("figure")).to_have_count(2)
    expect(panel(page, "picture").locator("canvas")).to_have_count(2)
