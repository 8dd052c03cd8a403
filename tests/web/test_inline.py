import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

import monitor_client as mc


@pytest.mark.usefixtures("server")
def test_a_notebook_on_this_machine_can_show_a_run_in_a_frame(page):
    with mc.run("inline") as run:
        mc.snapshot("loss", 0.5, 0)

    class Notebook(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(run._repr_html_().encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Notebook) as notebook:
        threading.Thread(target=notebook.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://localhost:{notebook.server_port}")
            frame = page.frame_locator("iframe")
            expect(frame.get_by_role("heading", name="inline")).to_be_visible()
            expect(frame.locator("canvas").first).to_be_visible()
        finally:
            notebook.shutdown()
