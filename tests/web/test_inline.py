import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

import monitor_client as mc

TOKEN = "s3cr3t+token"


@contextmanager
def notebook(shown):
    """Gives the port of a page that shows this HTML as a notebook would."""

    class Notebook(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(shown.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Notebook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def expect_run(frame):
    expect(frame.get_by_role("heading", name="inline")).to_be_visible()
    expect(frame.locator("canvas").first).to_be_visible()


@pytest.mark.usefixtures("server")
def test_a_notebook_on_this_machine_can_show_a_run_in_a_frame(page):
    with mc.run("inline") as run:
        mc.snapshot("loss", 0.5, 0)
        shown = run._repr_html_()

    with notebook(shown) as port:
        page.goto(f"http://localhost:{port}")
        expect_run(page.frame_locator("iframe"))


def test_the_token_is_entered_once_in_a_frame_and_is_of_no_use_to_the_notebook(
    page, new_server, monkeypatch
):
    server = new_server(token=TOKEN).start()
    monkeypatch.setenv("JAX_MONITOR_TOKEN", TOKEN)
    with mc.run("inline", server=server.url) as run:
        mc.snapshot("loss", 0.5, 0)
        shown = run._repr_html_()
    page.tolerated = ("Failed to load resource", "Blocked autofocusing")
    frame = page.frame_locator("iframe")

    with notebook(shown) as port:
        page.goto(f"http://localhost:{port}")
        frame.locator("#token").fill(TOKEN)
        frame.get_by_role("button", name="Open").click()
        expect_run(frame)
        page.reload()
        expect_run(frame)

        with page.expect_response("**/api/runs") as answer:
            page.evaluate("url => { frames[0].location = url }", f"{server.url}/api/runs")
        assert "-framed=" in answer.value.request.all_headers()["cookie"]
        assert answer.value.status == 401
        assert page.goto(run.url).status == 401  # nor does the cookie hold outside the frame

    assert "s3cr3t" not in shown + run._repr_html_()


def test_a_closed_run_shows_a_summary_that_needs_no_server_and_no_script(page, tmp_path):
    name = "<b>fit</b> für $5"
    with mc.serve(tmp_path / "store"), mc.run(name, config={"rate": 0.125}) as run:
        for step, loss in enumerate([3.0, 2.0, 1.0, float("nan")]):
            mc.log({"loss": loss, "accuracy": step / 4}, step)
            mc.snapshot("posterior", {"mu": float(step)}, step)

    page.context.set_offline(True)
    page.set_content(run._repr_html_())

    for text in (name, "finished", "Problems.", "NaN", "0.75 at step 3", "0.125", "mean 1.5"):
        expect(page.locator("body")).to_contain_text(text)
    assert page.locator("script, iframe, svg").count() == 0
    assert (
        page.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == [240] * 3
    )


def test_a_closed_run_whose_rows_wait_in_the_spool_says_so(nowhere, capsys):
    with mc.run(config={"rate": 0.125}) as run:
        mc.snapshot("loss", 0.5, 0)
    capsys.readouterr()

    assert "no server answers" in run._repr_html_()
    assert "0.125" in run._repr_html_()
