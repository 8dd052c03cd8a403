"""The report as its reader meets it: a file, in a browser with no network."""

import csv

import numpy as np
import pytest
from playwright.sync_api import expect

import monitor_client as mc

from harness import runs
from harness.charts import Chart, download, panel
from harness.processes import cli
from harness.runs import draws, rows

HOSTILE = "</script><img src=x onerror=alert(1)> $x$ größe"


def read(page, path, view=""):
    """Any request but for the file itself fails the test, by its error in the console."""
    page.context.set_offline(True)
    page.goto(f"{path.as_uri()}#{view}")
    expect(page.get_by_role("region", name="Health")).to_have_attribute("aria-busy", "false")


def saved(server, run_id, folder):
    answer = server.http.get(f"/api/runs/{run_id}/report.html", timeout=120)
    (path := folder / "report.html").write_bytes(answer.raise_for_status().content)
    return path


def expect_all_drawn(page, count):
    expect(figures := page.get_by_role("figure")).to_have_count(count)
    for figure in figures.all():
        figure.scroll_into_view_if_needed()
        expect(figure.locator("canvas, img, pre, table").first).to_be_visible()


def test_the_button_saves_the_settings_the_verdict_and_every_kind_of_chart(show, page, tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(30)
    loss = np.where(steps < 20, 1 / (1 + steps), np.nan)
    tensors = {
        "bias": rng.normal(size=(30, 5)),
        "kernel": rng.normal(size=(30, 3, 9, 4)),
        "psi": rng.normal(size=(30, 4)) * 1j,
        "image": rng.integers(0, 256, (30, 8, 8, 3), "u1"),
        "images": rng.integers(0, 256, (30, 5, 3, 8, 8), "u1"),
    }
    counts = {"histogram": np.ones((30, 8)), "min": np.zeros(30), "max": np.ones(30)}
    blocks = rows(steps, loss, "loss"), rows(steps, tensors, "t"), rows(steps, counts, "h")
    show(*blocks, name=HOSTILE, config={"rate": 0.125, "note": HOSTILE})
    with page.expect_download() as file:
        page.get_by_role("link", name="Report").click()
    file.value.save_as(path := tmp_path / file.value.suggested_filename)

    read(page, path)

    expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
    expect(page.get_by_role("region", name="Config")).to_contain_text(["0.125"])
    expect(page.get_by_role("region", name="Config")).to_contain_text(HOSTILE)
    expect(page.get_by_role("region", name="Health")).to_contain_text("step 20")
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
    expect_all_drawn(page, 9)
    chart = Chart(page, "loss")
    chart.hover(3)
    expect(chart.legend).to_have_text("0.25")
    with open(download(page, "loss", "CSV")) as file:
        assert [float(row["mean"]) for row in csv.DictReader(file)][:20] == loss[:20].tolist()
    page.get_by_label("Axis").select_option("time")
    assert chart.range("x") == pytest.approx([0, 2.9])

    read(page, path, "smooth=0.5")
    expect(panel(page, "loss")).to_contain_text("not in the report")


def test_a_fit_opens_at_the_table_that_the_server_shows(server, page, tmp_path):
    rng = np.random.default_rng(1)
    tree = {"mu": rng.normal(size=(4, 200)).cumsum(1), "z": rng.normal(size=(4, 200, 40))}
    run_id = runs.store(server, draws(tree))
    done = cli("export", server.store / run_id, path := tmp_path / "fit.html")
    assert done.returncode == 0, done.stderr
    table = page.get_by_role("table", name="Estimates")

    def shown(address):
        page.goto("about:blank")
        page.goto(address)
        expect(table).to_have_attribute("aria-busy", "false")
        return table.inner_text()

    for view in ("view=sampler&order=-r_hat", "view=sampler&order=-name&q=z[1"):
        assert shown(f"{path.as_uri()}#{view}") == shown(f"{server.url}/runs/{run_id}#{view}")
    page.goto(f"{server.url}/runs/{run_id}#view=sampler")
    pairs = download(page, "Pair plot", "CSV").read_text()

    read(page, path)
    expect(table.get_by_role("row")).to_have_count(42)
    expect(page.get_by_role("region", name="Health")).to_contain_text("R-hat")
    expect_all_drawn(page, 5)
    assert download(page, "Pair plot", "CSV").read_text() == pairs


@pytest.mark.parametrize(
    ("steps", "scalars", "width"),
    [
        (1_000, 300, 200),
        pytest.param(10_000_000, 1, 0, marks=pytest.mark.thorough),
        pytest.param(20_000, 500, 0, marks=pytest.mark.thorough),
    ],
)
def test_a_large_run_stays_under_5_mb_and_keeps_its_spike(
    server, page, tmp_path, steps, scalars, width
):
    rng = np.random.default_rng(2)
    tree = {f"m{at}": rng.random(steps, "f4") for at in range(scalars)}
    tree[last := f"m{scalars - 1}"][spike := steps // 3] = 9
    tree |= {f"v{at}": rng.random((steps, width), "f4") for at in range(10 * bool(width))}
    block = rows(np.arange(steps), tree)
    length = max(steps * 8_000_000 // block.nbytes, 1)
    run_id = runs.store(server, *(block[at : at + length] for at in range(0, steps, length)))

    path = saved(server, run_id, tmp_path)

    assert path.stat().st_size < 5_000_000
    read(page, path, f"q={last}")
    assert Chart(page, last).inked(spike, 8.9)
    if width:
        read(page, path, "q=v9")
        expect_all_drawn(page, 1)


def test_text_has_its_latest_steps_and_a_model_its_layers(server, page, tmp_path):
    steps = 10 * np.arange(30)
    texts = runs.media(steps, [f"<i>said {step}" for step in steps], "text", "s")
    weights = {f"dense{at}/kernel": np.full((30, 2, 2), at + 1.0) for at in range(3)}
    path = saved(server, runs.store(server, texts, rows(steps, weights, "params")), tmp_path)

    read(page, path)
    expect(sample := panel(page, "s")).to_contain_text("<i>said 290")
    sample.get_by_role("slider").fill("255")
    expect(sample).to_contain_text("<i>said 250")
    expect(sample.get_by_role("slider")).to_have_attribute("min", "100")

    page.get_by_role("link", name="Layers", exact=True).first.click()
    name = page.get_by_role("figure").first.get_attribute("aria-label")
    assert "dense2" in download(page, name, "CSV").read_text()


def test_a_sweep_opens_on_its_groups(server, page, tmp_path):
    with mc.run(chains={"lr": [0.1, 0.1, 0.2, 0.2], "seed": [0, 1, 0, 1]}) as run:
        for step in range(5):
            mc.snapshot("loss", np.array([1.0, 3, 5, 7]) / (1 + step), step, chain=np.arange(4))

    read(page, saved(server, run.id, tmp_path))

    expect(Chart(page, "loss").legend).to_contain_text(["0.4", "1.2"])
