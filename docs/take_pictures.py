"""Runs the tutorial's scripts, and takes the manual's pictures: ``python -m docs.take_pictures``.

It needs the ``dev`` extra, a built page, and a Chromium as the tests do.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

import monitor_client as mc
from monitor_client import demo
from tests.harness.browser import chromium

FOLDER = Path(__file__).with_name("pictures")
_SCRIPTS = Path(__file__).parents[1] / "examples" / "tutorial"
_WINDOW = {"width": 1360, "height": 1400}
_MARGIN = 8


def record(folder):
    """The scripts run as copies, since a traced NaN shows its file's path."""
    shutil.copytree(_SCRIPTS, folder, dirs_exist_ok=True)
    for script in ("sampler.py", "training.py", "sweep.py"):
        subprocess.run([sys.executable, script], cwd=folder, check=True)
    with mc.run("rate too high"):
        demo.train(steps=400, rate=1.0)


def take(url):
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        page = browser.new_page(viewport=_WINDOW)
        for scene in (sampler, training, layers, nan, results, comparison):
            page.goto(url)
            _save(page, scene(page), FOLDER / f"{scene.__name__}.png")


# Each scene begins at the list of runs, and returns the lowest element of its picture.


def sampler(page):
    page.get_by_role("link", name="eight schools, centred").first.click()
    page.get_by_role("button", name="log x").click()
    expect(page.get_by_text("divergent, ringed")).to_be_visible()
    return page.get_by_role("figure").filter(has_text="divergent, ringed")


def training(page):
    page.get_by_role("link", name="digits", exact=True).last.click()
    return page.get_by_role("figure").nth(1)


def layers(page):
    page.get_by_role("link", name="rate too high").click()
    page.get_by_role("link", name="Layers", exact=True).first.click()
    return page.get_by_role("figure").nth(3)


def nan(page):
    page.get_by_role("link", name="digits, with a blank image").click()
    expect(page.get_by_text("training.py")).to_be_visible()
    return page.locator(".health")


def results(page):
    page.get_by_label("Search runs").fill("tag=rates")
    expect(page.get_by_role("row")).to_have_count(13)
    page.get_by_role("button", name="val/loss", exact=True).click()
    return page.get_by_role("table")


def comparison(page):
    results(page)
    page.get_by_label("Group by").select_option("all but the seed")
    page.get_by_role("link", name="Compare all 12 runs").click()
    return page.get_by_role("figure").first


def _save(page, lowest, path):
    """Once the page has stopped changing."""
    expect(lowest).to_be_visible()
    page.mouse.move(0, 0)
    before, shot = None, b""
    while shot != before:
        page.wait_for_timeout(2_000)
        box = lowest.bounding_box()
        clip = {"x": 0, "y": 0, **_WINDOW, "height": box["y"] + box["height"] + _MARGIN}
        before, shot = shot, page.screenshot(clip=clip)
    picture = Image.open(io.BytesIO(shot)).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, mc.serve(Path(scratch, "runs")) as server:
        record(Path(scratch, "tutorial"))
        take(server.url)
