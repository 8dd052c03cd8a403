"""Logging in and out as on a shared machine: through a real proxy, with TLS and a sub-path."""

import pytest
from playwright.sync_api import expect

import monitor_client as mc

from harness.charts import Chart
from harness.processes import Server
from harness.services import TlsProxy

SUB_PATH = "/user/a/proxy/1"


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxied")
    flags = ["--read-token", "look", "--allow-host", "127.0.0.1"]
    server = Server(folder / "server", *flags, token="sesame").start()
    try:
        with TlsProxy(folder / "proxy", server, SUB_PATH) as proxy:
            yield proxy
    finally:
        server.kill()


def log_in(page, token):
    page.get_by_label("Enter the token").fill(token)
    page.get_by_role("button", name="Open").click()


def test_a_link_keeps_its_view_through_the_login_and_one_can_sign_out(proxy, page, monkeypatch):
    page.tolerated, asked = ("Failed to load resource",), []
    page.on("request", lambda request: asked.append(request.url))
    monkeypatch.setenv("JAX_MONITOR_TOKEN", "sesame")
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.authority))
    with mc.run("behind", server=f"{proxy.url}/") as run:
        for step in range(9):
            mc.snapshot("x", step / 2, step)

    page.goto(f"{run.url}#zoom=2,5")
    for token in ("wrong", "look"):
        log_in(page, token)
    expect(Chart(page, "x").legend).to_have_text("2.5")
    expect(page.get_by_role("navigation", name="Pages")).to_contain_text("Read-only")
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["secure"], cookie["httpOnly"]) == (SUB_PATH, True, True)

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Enter the token")).to_be_visible()
    assert page.context.cookies() == []
    log_in(page, "sesame")
    expect(page.get_by_role("link", name="behind")).to_be_visible()
    expect(page.get_by_text("Read-only")).to_have_count(0)

    page.get_by_role("link", name="API").click()
    rename = page.locator(".opblock-patch", has=page.locator('[data-path="/api/runs/{run_id}"]'))
    rename.locator(".opblock-summary-control").click()
    expect(rename).to_contain_text("Request body")
    codes = rename.locator("tbody .response-col_status")
    expect(codes).to_contain_text(["200", "401", "403", "404"])
    rename.get_by_role("button", name="Try it out").click()
    rename.get_by_placeholder("run_id").fill(run.id)
    rename.locator("textarea").fill('{"name": "renamed"}')
    rename.get_by_role("button", name="Execute").click()
    expect(rename.locator(".live-responses-table")).to_contain_text('"renamed"')
    assert [url for url in asked if not url.startswith((f"{proxy.url}/", "data:"))] == []
