import re

import numpy as np
import pytest
from playwright.sync_api import expect

import monitor_client as mc

from harness import runs, wire
from harness.charts import Chart, panel
from harness.services import paused
from harness.wire import Wire, block

OFFLINE = ("WebSocket connection", "Failed to load resource")


def test_with_no_runs_the_lines_to_paste_make_the_first(new_server, script, page):
    page.goto(new_server().start().url)

    script(page.locator(".first-run pre").inner_text()).finish()

    expect(page.locator(".runs tbody tr")).to_contain_text(
        re.compile(r"^first runfinished[\d.]+ not judged.*10,000 / 10,000.*1,000$")
    )


def test_a_page_opened_mid_run_has_each_row_once_across_a_restart(new_server, page):
    server, page.tolerated = new_server().start(), OFFLINE
    rows = panel(page, "x").locator(".rows")

    def record(steps):
        for step in steps:
            mc.snapshot("x", step, step)

    with mc.run(server=server.url) as run:
        record(range(900))
        run.flush()
        page.goto(run.url)
        record(range(900, 1500))
        expect(rows).to_have_text("1,500 rows")
        server.kill()
        expect(page.get_by_role("status")).to_contain_text("does not answer")
        record(range(1500, 3000))
        server.start()
        expect(rows).to_have_text("3,000 rows")

    expect(page.get_by_role("status")).to_have_count(0)
    expect(panel(page, "x").locator(".legend")).to_have_text("2999")


def test_each_leaf_gets_the_view_for_its_shape_with_its_values(server, page):
    steps = np.arange(4)
    tree = {
        "scalar": np.array([1, np.nan, 3, 4.5]),
        "vector": 10 * steps[:, None] + np.arange(2),
        "matrix": 100.0 * steps[:, None, None] + np.arange(6).reshape(2, 3),
        "complex": np.full(4, 3 + 4j),
        "empty": np.zeros((4, 0), bool),
    }
    other_chain = block(
        steps, {path: 0 * leaf if path != "empty" else leaf for path, leaf in tree.items()}, chain=5
    )
    page.goto(f"{server.url}/runs/{wire.store_run(server, block(steps, tree), other_chain)}")

    types = ["float64[]", "complex128[]", "int64[2]", "float64[2,3]", "bool[0]"]
    expect(page.locator(".type")).to_have_text(types)
    expect(panel(page, "scalar").locator(".legend .value")).to_have_text(["4.5", "0"])
    expect(panel(page, "scalar")).to_contain_text("2 not finite")
    expect(panel(page, "complex").locator(".legend .value")).to_have_text(["3", "0"])
    expect(panel(page, "empty")).to_contain_text("no elements")
    for name, reading in [("vector", "step 0 · [1] = 1"), ("matrix", "step 3 · [1, 0] = 303")]:
        Chart(page, name).hover(0.5, 1.5)
        expect(Chart(page, name).reading).to_have_text(reading)
    page.get_by_label("Chain", exact=True).press("ArrowRight")
    expect(panel(page, "matrix").locator(".high")).to_have_text("0")


def test_users_text_stays_text(server, page):
    text = "<img src=x onerror=alert(1)>"
    with pytest.raises(ValueError, match="img"), mc.run(text, config={text: text}) as run:
        raise ValueError(mc.progress(0, name=text) or (mc.snapshot(text, {text: 1}) and text))

    page.goto(run.url)

    expect(panel(page, text)).to_be_visible()
    for place in ("h1", ".bar", ".tree", ".details", ".notice"):
        expect(page.locator(place)).to_contain_text(text)
    page.goto(f"{run.url}#view=sampler")
    expect(page.get_by_role("rowheader")).to_have_text(text)
    page.goto(server.url)
    expect(page.get_by_role("link", name=text)).to_be_visible()
    assert page.locator("img").count() == 0


def test_a_run_that_is_not_here_yet_appears_and_shows_its_dropped_rows(server, page):
    hello = wire.hello()
    page.goto(f"{server.url}/runs/{hello.run}")
    expect(page.get_by_role("status")).to_contain_text("jax-monitor sync")

    with Wire(server, hello) as writer:
        writer.commit(1, block([0]), produced=1201)

        expect(page.get_by_role("alert")).to_contain_text("1,200 rows dropped")


def test_a_hung_server_is_noticed_and_said_to_be_wherever_the_page_is_scrolled(new_server, page):
    server, page.tolerated = new_server().start(), OFFLINE
    page.clock.install()
    with runs.writer(server) as writer:
        writer.commit(1, block([0], {f"leaf{n}": np.ones(1) for n in range(24)}))
        page.goto(f"{server.url}/runs/{writer.id}")
        panel(page, "leaf23").scroll_into_view_if_needed()
        expect(Chart(page, "leaf23").legend).to_have_text("1")

        with paused(server.process.popen):
            page.clock.run_for(9000)
            expect(page.get_by_role("status")).to_be_in_viewport()
            expect(page.locator(".status")).to_have_text("unknown")
        expect(page.locator(".status")).to_have_text("running")
        writer.commit(2, ending=wire.FINISHED)

    server.http.delete(f"/api/runs/{writer.id}").raise_for_status()
    expect(page.get_by_role("status")).to_contain_text("was deleted")

    page.goto(server.url)
    expect(page.locator(".first-run")).to_be_visible()
    with paused(server.process.popen):
        expect(page.get_by_role("status")).to_contain_text("does not answer", timeout=30_000)


def test_a_page_says_that_its_token_was_refused(new_server, page):
    first, page.tolerated = new_server(token="before").start(), OFFLINE
    with mc.run(server=f"{first.url}/?token=before") as run:
        mc.snapshot("x", 1.5, 0)
    page.goto(f"{run.url}?token=before")
    expect(panel(page, "x")).to_be_visible()
    second = new_server(token="after", store=first.store)
    second.port, second.http = first.port, first.http

    first.kill()
    second.start()

    expect(page.get_by_role("alert")).to_contain_text("refused this browser's token")
