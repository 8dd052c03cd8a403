import re

import numpy as np
import pytest
from playwright.sync_api import expect

import monitor_client as mc

from harness.charts import Chart

COUNTIES = ["Aitkin", "<b>Anoka</b>", "Becker"]


@pytest.mark.usefixtures("server")
def test_labels_reach_an_open_page_as_text(page):
    z = np.random.default_rng(0).normal(size=(20, 2, 3))
    with mc.run() as run:
        for step, draw in enumerate(z):
            mc.snapshot("posterior", {"z": draw, "mu": draw[:, 0]}, step, chain=np.arange(2))
        page.goto(f"{run.url}#view=sampler")
        expect(page.get_by_role("rowheader")).to_have_text(["mu", "z[0]", "z[1]", "z[2]"])

        mc.describe("posterior", dims={"z": ["county"]}, coords={"county": COUNTIES})

        expect(page.get_by_role("rowheader")).to_have_text(["mu", *(f"z[{c}]" for c in COUNTIES)])
    page.get_by_role("button", name="z[Becker]").click()
    last = [f"{each:.4g}" for each in z[-1, :, 2]]
    expect(Chart(page, "Trace of z[Becker]").legend).to_have_text(last)

    page.goto(f"{run.url}#view=charts&q=anoka")
    expect(page.locator("a.title")).to_have_text([re.compile("z$")])
    sweep = Chart(page, "z")
    sweep.hover(5.5, 1.5)
    expect(sweep.reading).to_contain_text("[<b>Anoka</b>] = ")
