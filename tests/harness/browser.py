import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def system_chromium():
    """None leaves Playwright to use its own build."""
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=system_chromium(), args=QUIET)
        yield browser
        browser.close()


@contextmanager
def firefox(folder):
    """Driven by Selenium, as Playwright needs its own build. It keeps its scripts' ``errors``."""
    from selenium import webdriver

    from harness.services import program

    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program("firefox"), True
    for argument in ("--headless", "--width=1280", "--height=1400"):
        options.add_argument(argument)
    options.set_preference("network.dns.disabled", True)  # it would call its maker
    options.set_preference("dom.ipc.processPrelaunch.enabled", False)
    environment = {**os.environ, "HOME": str(folder), "TMPDIR": str(folder)}
    service = webdriver.FirefoxService(program("geckodriver"), env=environment)
    with webdriver.Firefox(options, service) as browser:
        browser.errors = []
        browser.script.add_javascript_error_handler(lambda entry: browser.errors.append(entry.text))
        yield browser
