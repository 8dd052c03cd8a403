import numpy as np
from playwright.sync_api import expect

from harness import runs


def test_a_run_that_lacks_a_chunk_says_so_on_its_page_and_in_the_list(server, page):
    blocks = (runs.rows(range(40), 1 / np.arange(1, 41), name) for name in ("loss", "sound"))
    run_id = runs.store(server, *blocks)
    (server.store / run_id / "loss/value/c.0").unlink()

    page.goto(f"{server.url}/runs/{run_id}")
    expect(page.get_by_text("loss/value/c.0 is missing")).to_be_visible()
    expect(page.get_by_text("Its arrays cannot be read").first).to_be_visible()
    page.goto(f"{server.url}/#q=id={run_id}")
    expect(page.locator(f"tr:has(a[href*='{run_id}'])")).to_contain_text("damaged")
