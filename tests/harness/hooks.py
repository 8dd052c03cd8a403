"""A webhook on this machine, for ``serve --notify``."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.processes import until


class Hook:
    """Answers with ``status``. ``taken`` has the bodies that got 200, and ``refused`` the rest."""

    def __init__(self):
        self.status, self.taken, self.refused = 200, [], []
        self.retry_after = None
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                body |= {"at": time.time(), "login": self.headers["Authorization"]}
                status = hook.status
                (hook.taken if status == 200 else hook.refused).append(body)
                self.send_response(status)
                self.send_header("Location", "/")
                if hook.retry_after:
                    self.send_header("Retry-After", hook.retry_after)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}/hook"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def kinds(self, run_id):
        return [body["kind"] for body in self.taken if body["run"] == run_id]

    def expect(self, run_id, kind, count=1):
        until(lambda: self.kinds(run_id).count(kind) >= count)
        return next(b for b in reversed(self.taken) if (b["run"], b["kind"]) == (run_id, kind))
