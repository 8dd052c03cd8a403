"""One pass through the main pages in Firefox. The other tests use Chromium."""

import numpy as np
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from harness import runs
from harness.browser import firefox
from harness.processes import until
from harness.runs import rows

_TEXT = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent).join()"
_COLOURED = """const canvas = arguments[0], { width, height } = canvas;
    const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
    return data.filter((red, at) => at % 4 === 0 && Math.abs(red - data[at + 2]) > 60).length"""


def test_the_main_pages_work_in_firefox(server, tmp_path):
    steps, noise = np.arange(0, 200, 10), np.random.default_rng(0).normal(size=(2, 50, 3))
    training = [rows(steps, steps / 4, "loss"), rows(steps, np.ones((20, 2, 8, 8, 3), "u1"), "img")]
    first, second = (
        runs.store(server, *training, runs.draws({"mu": noise}), name="vixen", config={"n": n})
        for n in range(2)
    )

    with firefox(tmp_path) as browser:
        find = lambda selector: until(lambda: browser.find_elements(By.CSS_SELECTOR, selector))[0]

        def shows(selector, text):
            until(lambda: text in browser.execute_script(_TEXT, selector))

        browser.get(f"{server.url}/#q=vixen")
        find(f'a[href="runs/{first}"]').click()
        find('.tabs a[href*="charts"]').click()
        loss = 'figure[aria-label="loss"]'
        shows(f"{loss} .legend", "47.5")
        assert browser.execute_script(_COLOURED, find(f"{loss} canvas")) > 100
        area = find(f"{loss} .area")
        ActionChains(browser).drag_and_drop_by_offset(area, 200, 0).perform()
        until(lambda: area.get_attribute("data-x").startswith("9"))
        ActionChains(browser).double_click(area).perform()
        until(lambda: area.get_attribute("data-x") == "0 190")

        find(".images a").click()
        find('[aria-label="Step"]').send_keys(Keys.ARROW_DOWN)
        shows('figure[aria-label="Values"] .note', "step 180")
        field = find('[aria-label="Step"]')
        ActionChains(browser).move_to_element_with_offset(
            field, field.rect["width"] / 2 - 15, -4
        ).click().perform()
        shows('figure[aria-label="Values"] .note', "step 190")
        browser.find_element(By.LINK_TEXT, "Sampler").click()
        shows(".sampler table", "mu[2]")
        shows(".diagnostics .note", "100 rows")

        browser.get(f"{server.url}/#compare={first}&compare={second}")
        shows(".legend", "47.5")
        browser.get(f"{server.url}/docs")
        shows(".opblock", "/api/runs")
        assert browser.errors == []
