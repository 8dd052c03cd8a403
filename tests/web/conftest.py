import pytest
from playwright.sync_api import expect

from harness import runs
from harness.browser import chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails its test on any error in the console but those that start with ``page.tolerated``."""
    page = browser.new_page(viewport={"width": 1280, "height": 1400}, ignore_https_errors=True)
    page.tolerated, errors = (), []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    yield page
    page.close()
    assert [error for error in errors if not error.startswith(page.tolerated)] == []


@pytest.fixture
def show(server, page):
    """Stores these blocks as a run, and opens its page at ``view``."""

    def open_page(*blocks, view="", **fields):
        run_id = runs.store(server, *blocks, **fields)
        page.goto(f"{server.url}/runs/{run_id}#{view}")
        return run_id

    return open_page
