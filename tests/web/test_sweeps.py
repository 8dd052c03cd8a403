"""Finding the best run of a sweep, comparing runs, and deleting only what was meant."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import monitor_client as mc

from harness import runs, wire
from harness.charts import Chart, expect_estimate, panel
from harness.processes import Server, until
from harness.runs import rows

RATES, SEEDS = (0.001, 0.01, 0.1), (2**62 + 1, 2**62 + 2, 2**62 + 3)
STEPS = np.arange(10)


def store(server, *blocks, **fields):
    with runs.writer(server, **fields) as writer:
        writer.commit(1, *blocks, ending=wire.FINISHED)
    return writer.id


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Nine runs named train. The last loss is 2 ± 1 for the rate 0.01, and else 6 ± 1 or 9 ± 1."""
    server = Server(tmp_path_factory.mktemp("swept")).start()
    server.ids = [
        store(
            server,
            rows(STEPS, level + offset + 9.0 - STEPS, "loss"),
            name="train",
            config={"optimiser": {"lr": float(np.float32(rate))}, "width": 8, "seed": seed},
        )
        for (rate, level), (offset, seed) in itertools.product(
            zip(RATES, (6, 2, 9), strict=True), enumerate(SEEDS, -1)
        )
    ]
    yield server
    server.kill()
    assert "Traceback" not in server.process.stderr


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


@pytest.mark.parametrize("width", [pytest.param(1280, marks=pytest.mark.thorough), 375])
def test_the_best_setting_of_a_sweep_is_found_through_the_page_alone(swept, page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(swept.url)
    first = page.locator(".runs tbody tr").first

    button(page, "loss").click()
    expect(first.locator(".setting, .result")).to_have_text(["0.01", str(SEEDS[0]), "1"])
    page.get_by_label("Group by").select_option("all but the seed")
    expect(page.locator(".groups tbody .result")).to_have_text(
        ["2 1 to 3", "6 5 to 7", "9 8 to 10"]
    )
    expect(first.locator(".result")).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="Compare all 9 runs").click()

    best = page.locator(".differences tbody .result").first
    expect(best).to_have_text("2 1 to 3")
    expect(best).to_be_in_viewport(ratio=1)
    page.get_by_text("1 setting that all share").click()
    expect(page.locator(".same dl")).to_have_text("width8")
    chart = Chart(page, "loss")
    chart.hover(4)
    expect(chart.figure.locator(".legend button")).to_have_text(
        ["lr=0.01: 7 [6 to 8]", "lr=0.001: 11 [10 to 12]", "lr=0.1: 14 [13 to 15]"]
    )
    assert [chart.inked(4, y) for y in (7, 9)] == [True, False]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_columns_are_chosen_and_a_search_that_makes_no_sense_says_why(swept, page):
    page.goto(swept.url)
    headers, search = page.locator("th.setting, th.result"), page.get_by_label("Search runs")

    button(page, "Columns").click()
    page.get_by_label("loss.max").check()
    page.get_by_role("dialog").get_by_label("seed").uncheck()
    button(page, "Done").click()
    expect(page).to_have_url(re.compile("#(?!.*seed).*column=loss.max"))
    page.reload()
    expect(headers).to_have_text(["optimiser.lr", "loss", "loss.max"])
    button(page, "Show 1 more setting that differs").click()
    expect(headers).to_have_text(["optimiser.lr", "seed", "loss", "loss.max"])

    search.fill("lr=0.001 loss.max>=15")
    expect(page.locator(".runs .name")).to_have_count(2)
    search.fill("los<1")
    expect(page.get_by_text("Did you mean loss?")).to_be_visible()
    search.fill("train lr=0.5")
    expect(page.get_by_text("No run matches lr=0.5.")).to_be_visible()


def test_a_ninth_run_is_drawn_and_a_deleted_one_is_named_and_changes_nothing(swept, page):
    page.goto(f"{swept.url}/#compare=gone&" + "&".join(f"compare={each}" for each in swept.ids))

    expect(Chart(page, "loss").legend).to_have_text([str(n) for n in (5, 6, 7, 1, 2, 3, 8, 9, 10)])
    expect(panel(page, "loss")).to_contain_text(f"lr=0.1 seed={SEEDS[2]}")
    expect(page.get_by_text("Left out, as deleted or not in this store: gone")).to_be_visible()
    expect(page.locator("th.setting")).to_have_text(["optimiser.lr", "seed"])
    page.goto(f"{swept.url}/runs/{swept.ids[1]}")
    expect(page.get_by_role("region", name="Config")).to_contain_text(str(SEEDS[1]))


@pytest.mark.parametrize("grouping", ["", "group=config.lr"])
def test_a_run_that_blows_up_does_not_flatten_or_cover_the_others(server, page, grouping):
    steps = np.arange(1000)
    falling, rising = 2 - steps / 999, np.where(steps < 500, 2 + steps**2, np.nan)
    ids = [
        store(server, rows(steps, loss, "loss"), config={"lr": lr})
        for lr, loss in enumerate([falling, falling + 1, rising])
    ]
    page.goto(f"{server.url}/#{grouping}&" + "&".join(f"compare={each}" for each in ids))
    chart = Chart(page, "loss")

    expect(chart.legend).to_have_text(["1", "2", "NaN"])
    expect(chart.note).to_contain_text("1 line off the top")
    assert chart.range("y") == pytest.approx([0.9, 3.1], abs=0.01)
    assert chart.colour(730, 2.7) == chart.colour(330, 1.2)
    button(page, "fit all").click()
    expect(chart.note).to_contain_text("far above the rest")
    assert chart.range("y")[1] > 200_000


def test_a_band_is_the_mean_of_current_rows_whatever_the_runs_lengths(server):
    noise = np.random.default_rng(0).normal(size=(2, 3000))
    resumed = [rows(range(3000), noise[0] + 99), rows(range(3000), noise[0], fit=1)]
    ids = [store(server, *blocks) for blocks in (resumed, [rows(range(1001), noise[1, :1001])], [])]
    table = np.full((2, 3000), np.nan)
    for line, run_id in zip(table, ids, strict=False):
        found = mc.open_run(server.store / run_id)["x"]["value"].values[0]
        line[: len(found)] = found

    for zoom in ({}, {}, {"start": 990, "end": 1010}):  # the second is from the cache
        query = {"id": ids, "group": "name", "result": "x", **zoom}
        answer = server.http.get("/api/comparison/curves", params=query).json()
        (cells,) = answer["cells"].values()

        assert (answer["lacking"], cells[-1][2]) == (1, zoom.get("end", 2999))
        for _, first, last, mean, low, high, members, _ in cells:
            parts = table[:, int(first) : int(last) + 1]
            means = [np.nanmean(part) for part in parts if np.isfinite(part).any()]
            expected = np.mean(means), min(means), max(means), len(means)
            assert (mean, low, high, members) == pytest.approx(expected)


def test_fits_stand_side_by_side_and_siblings_are_both_drawn(server, page):
    noise = np.random.default_rng(0).normal(size=(4, 200))
    siblings = [rows([0], np.array([n], kind), "norm") for n, kind in [(1, "f4"), (2, "f8")]]
    ids = [
        store(server, runs.draws({"mu": noise + shift}), *extra, config={"centred": bool(extra)})
        for shift, extra in [(np.arange(4)[:, None], siblings), (0, [])]
    ]
    page.goto(f"{server.url}/#compare={ids[0]}&compare={ids[1]}")
    lines = page.get_by_role("table", name="Estimates of mu").locator("tbody tr")

    for line, run_id in zip((lines.first, lines.last), ids, strict=True):
        path = f"/api/runs/{run_id}/draws/table?folder=posterior"
        (told,) = server.http.get(path).json()["estimates"]
        expect(line.locator(".figure").nth(3)).to_have_text(f"{told['r_hat']:.3f}")
        figures = line.locator(".figure")
        expect_estimate(figures.nth(1), told["q5"])
        expect_estimate(figures.nth(2), told["q95"])
        assert float(figures.nth(5).inner_text()) == pytest.approx(told["ess_per_second"], 1e-2)
    expect(lines.locator("th")).to_have_text(["centred=true", "centred=false"])
    assert [line.locator(".fails").count() for line in (lines.first, lines.last)] == [2, 0]
    expect(page.locator(".differences th.result")).to_contain_text(["r_hat", "ess"])
    expect(Chart(page, "norm").legend).to_have_text(["1", "2"])


def test_tags_and_a_note_are_edited_and_a_blank_name_is_refused(server, show, page):
    run_id = show(rows([0], np.ones(1)))
    dialog = page.get_by_role("dialog")

    button(page, "Rename").click()
    dialog.get_by_label("Name").fill("  ")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("cannot be blank")
    page.keyboard.press("Escape")
    button(page, "Add tags or a note").click()
    dialog.get_by_label("Tags").fill(f"<b> {run_id}, old")
    dialog.get_by_label("Note", exact=True).fill("<i>Too slow.")
    button(page, "Save").click()
    page.get_by_role("link", name=f"<b> {run_id}").click()

    expect(page.locator(".runs .remark")).to_have_text(["<i>Too slow."])
    button(page, "Select all").click()
    button(page, "Tag").click()
    dialog.get_by_label("Add tags").fill("new")
    dialog.get_by_label("Remove old").check()
    button(page, "Save").click()
    expect(page.locator(".runs .tag")).to_have_text([f"<b> {run_id}", "new"])


def test_a_dialog_keeps_what_was_changed_elsewhere_while_it_was_open(server, show, page):
    run_id = show(rows([0], np.ones(1)))
    change = lambda **changes: server.http.patch(f"/api/runs/{run_id}", json=changes)
    dialog = page.get_by_role("dialog")
    change(tags=["a, b", "old"])

    button(page, "Edit tags or a note").click()
    expect(dialog.get_by_label("Tags")).to_have_value('"a, b", old')
    change(add_tags=["theirs"], note="Theirs.")
    dialog.get_by_label("Tags").fill('"a, b", "c, d"')
    dialog.get_by_label("Note", exact=True).fill("Mine.")
    button(page, "Save").click()
    expect(dialog.get_by_role("alert")).to_contain_text("changed elsewhere, to “Theirs.”")
    assert server.run(run_id)["note"] == "Theirs."
    button(page, "Save").click()
    server.await_run(run_id, tags=["a, b", "theirs", "c, d"], note="Mine.")

    page.goto(f"{server.url}/#q={run_id}&tick={run_id}")
    button(page, "Tag").click()
    change(add_tags=["later"], remove_tags=["theirs"])
    dialog.get_by_label("Add tags").fill("new")
    dialog.get_by_label("Remove a, b").check()
    button(page, "Save").click()
    expect(page.locator(".runs .tag")).to_have_text(["c, d", "later", "new"])


def test_delete_takes_only_ticked_runs_in_view_stops_when_told_and_is_undone(new_server, page):
    server = new_server().start()
    odd, even = ([store(server, name=name) for _ in range(4)] for name in ("odd", "even"))
    left = lambda: {run["id"] for run in server.runs()}
    dialog, held = page.get_by_role("dialog"), []
    page.tolerated = ("Failed to load resource",)
    page.goto(server.url)

    button(page, "Select all").click()
    page.get_by_label("Search runs").fill("odd")
    expect(page).to_have_url(re.compile("(?=.*tick=).*q=odd"))
    page.reload()
    expect(page.get_by_text("8 ticked; 4 not in this search")).to_be_visible()
    button(page, "Delete").click()
    expect(dialog.locator("code")).to_have_text(sorted(odd, reverse=True))
    page.route("**/bin", lambda route: held.append(route), times=1)
    button(dialog, "Delete").click()
    until(lambda: page.title() and held)
    page.keyboard.press("Escape")
    held[0].continue_()
    expect(page.get_by_text("Moved 1 run to the bin")).to_be_visible()
    assert len(left()) == 7
    button(page, "Undo").click()
    expect(page.locator(".runs .name")).to_have_count(4)

    button(page, "Select all").click()
    expect(page.get_by_text("4 ticked", exact=True)).to_be_visible()
    button(page, "Delete").click()
    missing, running, *others = sorted(odd, reverse=True)
    server.http.delete(f"/api/runs/{missing}")
    with runs.writer(server, run=running, resumed=True):
        button(dialog, "Delete").click()
        expect(dialog.get_by_role("alert")).to_contain_text(f"Run {running} is running")
        assert left() == {running, *even}
    button(dialog, "Cancel").click()
    button(page, "Clear").click()
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(0)

    page.goto(f"{server.url}/runs/{even[0]}")
    button(page, "Delete").click()
    button(dialog, "Delete").click()
    button(page, "Undo").click()
    until(lambda: page.title() and even[0] in left())
    page.get_by_role("link", name="Bin").click()
    page.get_by_role("listitem").filter(has_text=others[0]).get_by_text("Restore").click()
    expect(page.locator(".bin code")).to_have_text(others[1:])
    button(page, "Empty the bin").click()
    button(dialog, "Empty the bin").click()
    expect(page.get_by_text("The bin is empty")).to_be_visible()
    assert left() == {running, others[0], *even}


def test_the_best_rate_of_a_sweep_under_vmap_is_found_live_through_the_page(new_server, page):
    server = new_server().start()
    rates, seeds = np.meshgrid(RATES, range(3), indexing="ij")
    levels = (np.array([[6], [9], [2]]) + seeds - 1).ravel()
    store(server, rows(STEPS, STEPS - 5.0, "return"), name="ppo", config={"lr": 1, "seed": 0})

    def record(steps):
        for step in steps:
            mc.snapshot("return", levels + step - 9.0, step, chain=np.arange(9))
        run.flush()

    with mc.run("ppo", server=server.url, chains={"lr": rates, "seed": seeds}) as run:
        record(STEPS[:5])
        page.goto(run.url)
        labels = Chart(page, "return").figure.locator(".legend button")
        expect(labels).to_have_text(["lr=0.001: 1", "lr=0.01: 4", "lr=0.1: -3"])
        button(page, "Mean").click()
        expect(labels.nth(4)).to_have_text("lr=0.01 seed=1: 4")

        page.goto(server.url)
        first = page.locator(".runs tbody tr").first
        expect(first).to_contain_text("9 lanes best: lr=0.01")
        button(page, "Lanes").click()
        button(page, "return").click()
        expect(first.locator(".setting, .result")).to_have_text(["0.01", "2", "5"])
        page.get_by_label("Group by").select_option("all but the seed")
        page.get_by_label("Search runs").fill("return>1")
        expect(page.locator(".groups .who")).to_have_text(
            ["3 lanes ppo", "1 run ppo", "3 lanes 1 found ppo"]
        )
        page.get_by_role("link", name="Compare all 7 lanes").click()
        expect(labels).to_have_text(["lr=0.01: 4", "lr=1: 4", "lr=0.001: 1"])
        record(STEPS[5:])
        expect(labels).to_have_text(["lr=0.01: 9", "lr=0.001: 6", "lr=1: 4", "lr=0.1: 2"])
    chart = Chart(page, "return")
    chart.hover(4)
    expect(labels.first).to_have_text("lr=0.01: 4 [3 to 5]")

    page.mouse.move(0, 0)
    page.goto(f"{server.url}/#compare={run.id}&compare={run.id}/8")
    expect(Chart(page, "return").legend).to_have_text(["9", "3"])
    chart.hover(4)
    expect(chart.legend).to_have_text(["4", "-2"])


def test_a_comparison_asks_again_after_a_failure(server, page):
    noise = np.random.default_rng(0).normal(size=(4, 50))
    ids = [store(server, runs.draws({"mu": noise})) for _ in range(2)]
    page.tolerated = ("Failed to load resource",)
    page.route("**/draws/table*", lambda route: route.abort(), times=2)

    page.goto(f"{server.url}/#compare={ids[0]}&compare={ids[1]}")

    expect(page.get_by_role("alert").first).to_contain_text("Check that jax-monitor serve is")
    expect(page.get_by_role("table", name="Estimates of mu").get_by_role("img")).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_long_list_keeps_its_headers_its_last_page_and_a_bin_that_tells_runs_apart(
    new_server, page
):
    server = new_server().start()
    loss = lambda n: rows([0], np.array([n + 0.5]), "loss")
    ids = [store(server, loss(n), config={"width": 8, "seed": n}) for n in range(53)]
    page.tolerated = ("Failed to load resource",)
    page.set_viewport_size({"width": 1280, "height": 600})
    page.goto(f"{server.url}/#order=config.seed")

    page.locator(".runs tbody tr").nth(49).scroll_into_view_if_needed()
    button(page, "Next").scroll_into_view_if_needed()
    button(page, "loss").click(trial=True, timeout=5000)
    expect(page.locator(".runs tbody tr").nth(49)).to_be_in_viewport()
    page.goto(f"{server.url}/#q=seed>49&" + "&".join(f"tick={each}" for each in ids[44:]))
    expect(page.get_by_role("link", name="Compare 3 runs")).to_be_visible()

    for undone in (True, False):
        page.goto(f"{server.url}/#order=config.seed&offset=50&tick=" + "&tick=".join(ids[50:]))
        button(page, "Delete").click()
        button(page.get_by_role("dialog"), "Delete").click()
        expect(page.locator(".runs .name")).to_have_count(50)
        if undone:
            server.http.post(f"/api/bin/{ids[51]}/restore")
            button(page, "Undo").click()
            expect(page.locator(".undo")).to_have_count(0)

    page.get_by_role("link", name="Bin").click()
    expect(page.locator(".bin .settings")).to_have_count(3)
    texts = sorted(page.locator(".bin .settings").all_inner_texts())
    assert texts == [f"seed={n} · loss {n}.5" for n in (50, 51, 52)]
    button(page, "Restore").first.dblclick(delay=200)
    expect(page.locator(".bin li")).to_have_count(2)
    assert len(server.http.get("/api/bin").json()) == 2


@pytest.mark.parametrize("view", ["mean=chains", "view=charts"])
def test_lanes_get_their_names_even_if_those_come_after_the_chart(server, page, view):
    with mc.run(server=server.url, chains={"lr": [1, 2]}) as run:
        mc.snapshot("loss", np.array([1.0, 2.0]), 0, chain=np.arange(2))
    held = []

    def hold_roles(socket):
        def forward(message):
            if isinstance(message, str) and (parts := json.loads(message)).get("roles"):
                held.append((socket, {"roles": parts.pop("roles")}))
                message = json.dumps(parts)
            socket.send(message)

        socket.connect_to_server().on_message(forward)

    page.route_web_socket(re.compile("/live"), hold_roles)
    page.goto(f"{run.url}#{view}")
    chart = Chart(page, "loss")
    expect(chart.legend.first).to_contain_text(re.compile(r"\d"))
    until(lambda: page.title() and held and held[-1][1]["roles"]["series"])
    for socket, parts in held:
        socket.send(json.dumps(parts))

    expect(chart.figure.locator(".legend button")).to_have_text(["lr=1: 1", "lr=2: 2"])


def test_a_run_whose_folder_has_a_colon_is_no_lane(new_server, page):
    server = new_server().start()
    made = store(server, rows(STEPS, 9.0 - STEPS, "loss"), name="noon")
    shutil.copytree(server.store / made, server.store / "at 12:30")

    page.goto(f"{server.url}/#q=12:30")
    page.get_by_role("link", name="noon").click()

    expect(page.locator(".heading .id")).to_have_text("at 12:30")


def test_groups_part_names_and_join_what_differs_only_with_the_seed(new_server, page):
    server = new_server().start()
    for name, rate, seed, many, loss in [
        ("adam", 1, 0, 2, 1.0),
        ("adam", 1.0, 1, 2, 3.0),
        ("adam", 1, 0, 16, 4.0),
        ("sgd", 1, 0, 2, 5.0),
    ]:
        config = {"lr": rate, "seed": seed, "n_seeds": many, "log_dir": f"/o/seed{seed}"}
        store(server, rows([0], np.array([loss]), "loss"), name=name, config=config)

    page.goto(f"{server.url}/#group=*&order=loss.last")

    expect(page.locator(".groups .who")).to_have_text(["2 runs adam", "1 run adam", "1 run sgd"])
