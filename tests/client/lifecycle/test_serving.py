import os
import re
import signal

import httpx
import pytest
from jupyter_client.manager import start_new_kernel

import monitor_client as mc

from harness.processes import environment, until
from harness.stored import Stored


def is_gone(url):
    try:
        httpx.get(f"{url}/api/health", trust_env=False)
    except httpx.TransportError:
        return True
    return False


def test_a_block_gets_the_runs_and_then_gives_them_back(tmp_path, server):
    with mc.serve(tmp_path / "store") as own:
        with mc.serve(str(tmp_path / "store")) as again:
            mc.snapshot("x", 1.5, 0)
        assert again is own
        assert not is_gone(own.url)
        # On Windows, a thread that waited on stdin would hang a later import of SciPy.
        assert os.readlink(f"/proc/{own._process.pid}/fd/0") == os.devnull

    (folder,) = (file.parent for file in (tmp_path / "store").glob("*/zarr.json"))
    assert (Stored(folder)["x"].value.tolist(), Stored(folder).attrs["status"]) == (
        [1.5],
        "finished",
    )
    assert is_gone(own.url)
    assert os.environ["JAX_MONITOR_URL"] == server.url


@pytest.mark.parametrize("ending", ["finished", "stopped"])
def test_a_lone_script_leaves_its_files_and_no_server(script, tmp_path, spool, ending):
    client = script("""
        print("at", mc.serve().url)
        mc.snapshot("x", 1.5, 0)
        print("recorded")
        input()
    """)
    client.expect("recorded")

    client.proceed() if ending == "finished" else client.signal(signal.SIGINT)
    client.popen.wait(60)

    stored = Stored(tmp_path / "runs" / client.run_id)
    assert (stored["x"].value.tolist(), stored.attrs["status"]) == ([1.5], ending)
    assert not list(spool.iterdir())
    until(lambda: is_gone(client.expect(r"^at (\S+)")[1]))


def test_it_shares_a_store_with_another_server(server):
    with mc.serve(server.store) as own, mc.run() as run:
        assert run.url.startswith(own.url)
        mc.snapshot("x", 1.5, 0)
        server.await_run(run.id, status="running", rows=1)

    server.await_run(run.id, status="finished", rows=1)


def test_disabled_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_DISABLED", "1")

    with mc.serve(tmp_path / "store") as server:
        assert (server.url, (tmp_path / "store").exists()) == ("", False)


@pytest.fixture
def cell(tmp_path, spool):
    """Runs code in a real Jupyter kernel, and returns the forms of its result."""
    manager, client = start_new_kernel(cwd=str(tmp_path), env=environment(spool=spool))

    def run(code):
        shown = {}
        take = lambda message: shown.update(message["content"].get("data", {}))
        reply = client.execute_interactive(code, output_hook=take, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return shown

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_shows_its_run_and_its_cells_can_be_run_again(cell):
    first = "import monitor_client as mc; mc.serve(); run = mc.run('fit'); mc.snapshot('x', 1); run"
    stopped = """
import httpx
while not mc.should_stop():
    httpx.post(run.url.replace("/runs/", "/api/runs/") + "/stop", trust_env=False)
"""

    urls = [re.search('<iframe src="(.*?)"', cell(first)["text/html"])[1] for _ in range(2)]
    cell(stopped)

    runs = [httpx.get(url.replace("/runs/", "/api/runs/"), trust_env=False).json() for url in urls]
    assert [(run["status"], run["rows"]) for run in runs] == [("finished", 1), ("stopped", 1)]
    assert cell("bool(mc.should_stop())")["text/plain"] == "False"
