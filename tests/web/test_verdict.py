"""The verdict on the page and in the list, what a user can say to it, and its links."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from monitor_core.protocol.records import Bar

from harness import runs
from harness.charts import panel

PHONE = {"width": 390, "height": 700}


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def health(page):
    return page.get_by_role("region", name="Health")


def listed(page, server, run_id):
    page.goto(f"{server.url}/#q={run_id}")
    return page.locator(".findings")


def test_a_sampler_under_another_name_is_not_judged_until_the_page_says_what_it_is(
    server, page, show
):
    values = noise(4, 700)
    values[0, :200] += 50
    run_id = show(runs.draws({"mu": values}, "state"), view="view=sampler")
    expect(health(page)).to_contain_text("Not judged.")
    expect(page.locator(".well")).to_have_count(0)

    page.get_by_label("Judge as draws").click()
    expect(health(page).get_by_role("link", name=re.compile("^R-hat"))).to_be_visible()
    page.get_by_label("Warm-up ends at step").fill("200")
    page.keyboard.press("Enter")

    expect(health(page)).to_contain_text(re.compile("^No problems found. Judged: .*state"))
    expect(page.locator(".basis")).to_contain_text("4 chains × 500 draws")
    assert server.run(run_id)["described"] == {"state": {"draws": True, "warmup": 200}}
    expect(listed(page, server, run_id)).to_contain_text(re.compile("^ok.*state"))

    page.goto(f"{server.url}/runs/{run_id}#view=sampler&warmup=700")
    expect(health(page)).to_contain_text(re.compile("Not judged.*This address cuts"))
    page.get_by_role("button", name="Store this cut").click()
    expect(health(page)).not_to_contain_text("This address")
    expect(listed(page, server, run_id)).to_contain_text("not judged")


def test_a_finding_is_muted_for_the_list_too_and_unmuted(server, page, show):
    run_id = show(
        runs.rows(range(50), np.linspace(2, 1, 50), "loss"),
        runs.rows([0, 1], np.array([1, np.nan])),
    )

    health(page).get_by_role("button", name="Mute non_finite").click()

    expect(health(page)).to_contain_text(re.compile("^No other problems found.*Muted: non_finite"))
    expect(listed(page, server, run_id)).to_contain_text(re.compile("^ok.*1 muted"))
    page.go_back()
    health(page).get_by_role("button", name="Unmute non_finite").click()
    expect(health(page).get_by_role("link", name="not finite")).to_be_visible()


@pytest.mark.thorough
def test_a_running_sampler_says_whether_it_is_on_course_and_is_not_red(server, page):
    bar = Bar(name="sampling", chain=0, done=60, total=6000, rate=None)
    with runs.writer(server) as writer:
        writer.commit(1, runs.draws({"mu": noise(4, 60)}), bars=[bar], time=4e9)
        (outlook,) = runs.health(server, writer.id)["outlooks"]

        page.goto(f"{server.url}/runs/{writer.id}")

        expect(page.locator(".outlook")).to_have_text(outlook["text"])
        expect(page.locator(".finding, .problems")).to_have_count(0)


def test_a_link_leads_to_its_row_of_a_large_table_which_sorts_and_searches_them_all(server, page):
    values = noise(4, 60, 620).astype(np.float32)
    values[0, :, 510] += 9
    run_id = runs.store(server, runs.draws({"z": values}))
    page.set_viewport_size(PHONE)
    evidence = page.get_by_role("row").filter(has_text="z[510]").locator(".evidence")

    listed(page, server, run_id).get_by_role("link", name=re.compile("^R-hat")).click()

    expect(evidence).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".pager")).to_contain_text("501 to 620 of 620")
    page.get_by_role("button", name="Previous").click()
    expect(page.locator(".pager")).to_contain_text("1 to 500")
    page.get_by_role("button", name="R-hat", exact=True).click()
    expect(page.get_by_role("rowheader").first).to_have_text("z[510]")
    page.get_by_label("Search leaves").fill("z[61")
    expect(page.get_by_role("rowheader")).to_have_count(11)


@pytest.mark.parametrize(
    ("link", "figure"),
    [
        ("not finite", "Element"),
        pytest.param("3 divergences", "Pair plot", marks=pytest.mark.thorough),
    ],
)
def test_a_link_shows_its_panel_on_a_phone_each_time(page, show, link, figure):
    weights, diverging = np.ones((9, 3, 3)), np.zeros((2, 500), bool)
    weights[5:, 1, 2], diverging[0, 7:10] = np.nan, True
    page.set_viewport_size(PHONE)
    show(
        runs.rows(range(9), weights, "weights"),
        runs.draws({"a": noise(2, 500, 2)}),
        runs.draws({"diverging": diverging}, "sample_stats"),
    )

    expect(page.get_by_role("button", name="Rename")).to_be_visible()  # it moves the links
    for _ in range(2):
        health(page).get_by_role("link", name=link).click()

        expect(panel(page, figure)).to_have_class(re.compile("evidence"))
        expect(panel(page, figure)).to_be_in_viewport(ratio=0.9)
        page.mouse.wheel(0, -9999)
        expect(panel(page, figure)).not_to_be_in_viewport()


def test_the_pair_plot_says_why_it_rings_fewer_divergences_than_are_counted(page, show):
    def chain(number, length):
        flags = np.arange(length) < 2
        return (
            runs.rows(range(0, length, 3), {"a": noise(length, 2)[::3]}, "posterior", number),
            runs.rows(range(length), {"diverging": flags}, "sample_stats", number),
        )

    show(*chain(0, 200), *chain(1, 5), view="view=sampler")

    expect(page.locator(".basis")).to_contain_text("4 divergences")
    expect(panel(page, "Pair plot")).to_contain_text(
        "4 divergent: 2 ringed, 2 at steps whose draws"
    )
