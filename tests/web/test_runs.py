"""Finding, comparing and changing runs, and finding one's way in a large one."""

import json
import re
import secrets

import numpy as np
import pytest
from playwright.sync_api import expect

from monitor_core.protocol.messages import Process

from harness import runs, wire
from harness.charts import Chart, panel
from harness.processes import ROOT, until
from harness.runs import rows

AXE = ROOT / "web/node_modules/axe-core/axe.min.js"


@pytest.fixture(scope="module")
def sweep(server):
    """The word that finds three runs, and their ids."""
    word = secrets.token_hex(6)
    ids = [
        runs.store(
            server,
            rows(range(9), np.full(9, lr), "loss"),
            rows(range(9), np.full((9, 4), lr), "w"),
            name=name,
            config={"sweep": word, "optimiser": {"lr": lr}},
        )
        for name, lr in [("slow", 0.001), ("fast", 0.5), ("middling", 0.02)]
    ]
    return word, ids


def test_runs_are_searched_sorted_and_filtered_and_the_address_keeps_that(server, page, sweep):
    page.goto(server.url)
    names = page.locator(".runs .name")

    page.get_by_label("Search runs").fill(f"{sweep[0]} lr>0.01")
    page.get_by_role("button", name="optimiser.lr").click()
    expect(names).to_have_text(["middling", "fast"])
    page.get_by_role("button", name="optimiser.lr").click()
    expect(page).to_have_url(re.compile("order=-config"))
    page.reload()
    expect(names).to_have_text(["fast", "middling"])
    page.get_by_label("Status", exact=True).select_option("failed")
    expect(page.get_by_text("No run matches")).to_be_visible()


def test_a_reload_keeps_a_change_that_has_not_yet_reached_the_address(server, page, sweep):
    page.goto(server.url)
    search = page.get_by_label("Search runs")

    # The first change is written at once, and the second waits for its turn.
    with page.expect_event("load"):
        search.evaluate("""field => {
            for (field.value of ["slow", "fast"]) field.dispatchEvent(new Event("input"));
            location.reload();
        }""")
    expect(search).to_have_value("fast")
    expect(page).to_have_url(f"{server.url}/#q=fast")

    page.goto(f"{server.url}/docs")
    page.goto(server.url)
    expect(search).to_have_value("")


def test_runs_are_overlaid_with_the_differences_in_their_configs(server, page, sweep):
    page.goto(f"{server.url}/#q={sweep[0]}")
    expect(page.locator(".runs .name")).to_have_count(3)

    for name in ("slow", "fast"):
        page.get_by_label(f"Choose {name}").check()
    page.get_by_role("link", name="Compare 2 runs").click()

    table = ["RunStatusoptimiser.lrloss", "slowfinished0.0010.001", "fastfinished0.50.5"]
    expect(page.get_by_role("row")).to_have_text(table)
    expect(Chart(page, "loss").legend).to_have_text(["0.001", "0.5"])
    expect(Chart(page, "w/norm").legend).to_have_text(["0.002", "1"])
    assert [Chart(page, "loss").inked(4, lr) for lr in (0.001, 0.25, 0.5)] == [True, False, True]
    expect(page.get_by_label("Axis").locator("option")).to_have_text(["step", "time", "loss"])
    page.go_back()
    expect(page.locator(".runs .name")).to_have_count(3)


def test_a_run_is_renamed_and_deleted(server, show, page):
    run_id = show(rows([0], np.ones(1)))
    dialog = page.get_by_role("dialog")

    page.get_by_role("button", name="Rename").click()
    dialog.get_by_label("Name").fill("better")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("better")
    page.goto(f"{server.url}/#q={run_id}")
    expect(page.locator(".runs .name")).to_have_text(["better"])
    page.get_by_label("Choose better").check()
    page.get_by_role("button", name="Delete").click()
    dialog.get_by_role("button", name="Cancel").click()
    assert (server.store / run_id).exists()
    page.get_by_role("button", name="Delete").click()
    dialog.get_by_role("button", name="Delete").click()

    expect(page.locator(".runs .name")).to_have_count(0)
    assert not (server.store / run_id).exists()


def test_stop_is_offered_only_to_a_run_that_listens_and_ends_its_loop(server, script, page):
    loop = script("""
        with mc.run():
            mc.snapshot("x", 0, 0)
            input()
            jax.lax.while_loop(lambda i: ~mc.should_stop(), lambda i: i + 1, 0).block_until_ready()
    """)
    page.goto(f"{server.url}/runs/{loop.run_id}")
    buttons = page.locator(".heading").get_by_role("button")

    expect(buttons).to_have_text(["Rename"])
    loop.proceed()
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("dialog").get_by_role("button", name="Stop").click()

    expect(page.locator(".status")).to_have_text("stopped")
    expect(buttons).to_have_text(["Rename", "Delete"])
    loop.finish()


def test_a_read_only_token_sees_everything_and_is_offered_no_change(new_server, page):
    server = new_server("--read-token", "look", token="touch").start()
    headers = {"Authorization": "Bearer touch"}
    with wire.Wire(server, additional_headers=headers) as writer:
        writer.commit(1, wire.block([3]), wire.block([3], np.array([np.inf]), "loss"))
        writer.commit(2, ending=wire.FINISHED)

    for token, offered in [("touch", ["Rename", "Delete"]), ("look", [])]:
        page.goto("about:blank")  # a login ends the session in which the last page still asks
        with page.expect_response("**/api/access"):
            page.goto(f"{server.url}/runs/{writer.id}?token={token}#log=x:0")
        expect(Chart(page, "x").legend).to_have_text("1.5")
        expect(page.get_by_role("button", name="log", pressed=True)).to_have_count(1)
        expect(page.locator(".heading").get_by_role("button")).to_have_text(offered)
        expect(page.locator(".finding")).to_be_visible()
        expect(page.get_by_role("button", name="Mute")).to_have_count(int(bool(offered)))

    page.goto(f"{server.url}/runs/{writer.id}#view=sampler")
    page.get_by_label("Warm-up ends at step").fill("4")
    page.keyboard.press("Enter")
    expect(page.locator(".sampler")).to_contain_text("No draws here")
    expect(page.get_by_label("Judge as draws")).to_have_count(0)
    assert server.run(writer.id)["described"] == {}


def test_each_process_of_a_run_on_several_hosts_is_shown(server, page):
    job = {"run": secrets.token_hex(8)}
    with runs.writer(server, process=Process(job="job", index=0), **job) as first:
        with runs.writer(server, process=Process(job="job", index=1), **job) as second:
            second.commit(1, rows([0], np.ones(1), chain=1))
        first.commit(1, rows(range(5), np.ones(5), seconds=5 * np.arange(5)))
        page.goto(f"{server.url}/runs/{first.id}")

        processes = page.get_by_role("list", name="Processes").get_by_role("listitem")
        expect(processes).to_have_text(
            [
                "process 0 node · 5 rows",
                re.compile(r"process 1 node · 1 row · \d+ s behind · not connected"),
            ]
        )


def test_leaves_are_searched_and_pinned_and_a_shared_address_shows_the_same(show, page):
    tree = {f"{layer}/{kind}": np.arange(9.0) for layer in "ab" for kind in ("gain", "bias")}
    show(rows(range(9), tree, "params"))
    figures, leaves = (
        page.locator("figcaption .title"),
        page.get_by_role("navigation", name="Leaves"),
    )

    panel(page, "a/gain").get_by_role("button", name="pin").click()
    page.get_by_label("Search leaves").fill("BIAS b/")
    Chart(page, "b/bias").drag((2.5,), (6.5,))
    expect(page).to_have_url(re.compile("zoom=2,7"))
    address = page.url
    page.goto("about:blank")
    page.goto(address)

    expect(figures).to_have_text(["params/a/gain", "params/b/bias"])
    expect(leaves.locator("bdi")).to_have_text(["params", "b", "bias"])
    assert Chart(page, "params/a/gain").range("x") == [2, 7]
    leaves.get_by_role("link").click()
    expect(page.get_by_role("heading", name="params/b/bias")).to_be_visible()


def test_an_address_that_makes_no_sense_still_shows_the_run(show, page):
    nonsense = "zoom=9,x&smooth=7&chain=1e99&step=.5&axes=0,9&index=-1&element=999&pin=y:1"
    show(rows([0], np.ones((1, 2, 2))), view=f"view=leaf&leaf=x:0&{nonsense}")

    expect(Chart(page, "Values").reading).to_have_text("step 0")


def test_only_the_leaves_and_chains_on_screen_are_subscribed_to(server, page):
    asked = []
    page.on(
        "websocket",
        lambda socket: socket.on("framesent", lambda text: asked.append(json.loads(text))),
    )
    subjects = lambda: [panel["subject"] for panel in asked[-1]["panels"]]
    with runs.writer(server) as writer:
        wide = rows([0], {f"leaf{n}": np.full(1, n) for n in range(100)}, "wide")
        writer.send(1, wide, rows(np.zeros(1000), np.arange(1000.0), "lanes", np.arange(1000)))
        page.goto(f"{server.url}/runs/{writer.id}")

        page.get_by_label("Chain", exact=True).fill("999")
        expect(Chart(page, "lanes").legend).to_have_text([str(chain) for chain in range(992, 1000)])
        page.get_by_role("button", name="Show 24 more").click()
        panel(page, "leaf46").scroll_into_view_if_needed()
        expect(Chart(page, "leaf46").legend).to_have_text("46")
        until(lambda: page.title() and min(subject["leaf"] for subject in subjects()) > 20)

    assert max(len(each["panels"]) for each in asked) < 36  # of 48, even while it scrolls


def test_a_chart_is_read_and_zoomed_by_keyboard(show, page):
    show(rows(range(21), np.arange(21) * 2.0))
    chart = Chart(page, "x")

    chart.figure.get_by_role("button", name="pin").focus()
    chart.range("x")
    for key in ("Tab", "Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(chart.legend).to_have_text("24")
    page.keyboard.press("+")
    expect(chart.area).to_have_attribute("data-x", re.compile("^[56] 1[67]$"))
    page.keyboard.press("0")
    expect(chart.area).to_have_attribute("data-x", "0 20")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_no_view_has_a_serious_axe_finding_or_overflows(server, page, sweep, scheme, width):
    noise = np.random.default_rng(0).normal(size=(2, 50, 3, 2, 2))
    draws = runs.draws({"a": noise[..., 0, 0, 0], "b": noise})
    run = f"runs/{runs.store(server, draws, config={'seed': 0})}"
    comparison = "&".join(f"compare={each}" for each in sweep[1])
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 1400})

    for path, sign in [
        (f"{run}#view=charts", ".finding"),
        (f"{run}#view=sampler", ".legend"),
        (f"{run}#view=leaf&leaf=posterior:1", ".player"),
        (f"#q={sweep[0]}", ".findings :is(.finding, .reason)"),
        (f"#q={sweep[0]}&group=*&tick={sweep[1][0]}", ".groups"),
        (f"#{comparison}", ".legend"),
    ]:
        page.goto(f"{server.url}/{path}")
        expect(page.locator(sign).first).to_be_visible()
        page.evaluate(f"window.axe || (() => {{ {AXE.read_text()} }})(), 0")
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]

        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == [], path
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    expect(page.locator("html")).to_have_attribute("data-theme", scheme)
    page.get_by_role("button", name="theme").click()
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", re.compile(f"^(?!{scheme})."))
