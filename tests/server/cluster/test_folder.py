"""Jobs that record into a folder, and a viewer that has only that folder in common with them."""

import json
import signal
import textwrap

import pytest

import monitor_client as mc

from harness import feeds, jobs, wire
from harness.hooks import Hook
from harness.nodes import Node
from harness.processes import ROOT, cli, free_port, until
from harness.stored import Stored

ENTER = (
    "import os; from harness.nodes import Node; "
    "Node('compute', skew=-7200, locks='ENOLCK').enter(os.environ['JAX_MONITOR_STORE'])"
)
NODE = f"""
import itertools, sys, time
from monitor_client import job_server
job_server._IGNORE_SIGNALS += "; " + {ENTER!r}
{ENTER}
"""
LOOP = """
with mc.run("train", id=sys.argv[1], stop_on=sys.argv[2:]):
    for step in itertools.count():
        mc.snapshot("loss", float("nan") if os.path.exists("spoil") else 1 / (step + 1), step)
        if mc.should_stop():
            break
        time.sleep(0.05)
print("steps", step + 1)
"""


@pytest.fixture
def store(tmp_path):
    return tmp_path / "scratch"


@pytest.fixture
def job(script, store):
    """Its JAX_MONITOR_URL names a server too, which must not get the rows."""
    return lambda code, *arguments, **settings: script(
        NODE + textwrap.dedent(code), *arguments, store=store, **settings
    )


def test_a_job_needs_only_the_folder_and_its_notices_wait_for_a_viewer(
    job, store, spool, tmp_path, new_server
):
    process = job(LOOP, "7", "non_finite")
    until(
        lambda: (
            (store / "7" / "loss").exists() and mc.list_runs(source=store).get("loss") is not None
        )
    )
    shown = cli("show", "7", store=store).stdout
    assert "\nrunning" in shown
    assert "stalled" not in shown  # by this clock, its last row is hours old
    assert "in use" in cli("sync", spool=spool).stderr

    (tmp_path / "spoil").touch()

    steps = int(process.finish().expect(r"steps (\d+)")[1])
    assert "found non_finite" in process.stderr
    assert "warning" not in process.stderr
    assert Stored(store / "7")["loss"].step.tolist() == list(range(steps))
    assert Stored(store / "7").attrs["status"] == "stopped"
    assert not [*spool.iterdir(), *store.glob(".leases/*"), *store.glob(".servers/*")]
    with Hook() as hook:
        new_server("--notify", hook.url, store=store).start()
        hook.expect("7", "non_finite")
        until(lambda: not list(store.glob(".notes/mail/*")))
        assert hook.kinds("7") == ["non_finite"]


def test_a_viewer_follows_changes_and_stops_a_job_that_does_not_notice_its_death(
    job, store, new_server
):
    viewer = new_server(store=store).start()
    process = job(LOOP, "8")
    rows = until(lambda: sum(run["rows"] for run in viewer.runs()))
    viewer.await_run("8", status="running", stoppable=True)
    with wire.open_socket(viewer, "api/runs/8/live") as page:
        subject = {"kind": "lines", "folder": "loss", "leaf": 0, "chains": [0]}
        page.send(json.dumps({"panels": [{"id": 0, "subject": subject}]}))
        assert list(feeds.updates(page, rows + 40))
        viewer.kill()
    viewer.start()
    until(lambda: viewer.runs()[0]["rows"] > rows)
    assert "another process is recording" in job(LOOP, "8").finish(1).stderr

    changed = viewer.http.patch("/api/runs/8", json={"name": "best", "add_tags": ["good"]})
    assert changed.json()["name"] == "best"
    assert viewer.http.delete("/api/runs/8").status_code == 409
    viewer.http.post("/api/runs/8/stop").raise_for_status()

    steps = int(process.finish().expect(r"steps (\d+)")[1])
    assert "warning" not in process.stderr
    viewer.await_run("8", status="stopped", name="best", tags=["good"], rows=steps)
    until(lambda: viewer.runs()[0]["status"] == "stopped")


def test_a_killed_job_is_lost_and_told_of_and_its_requeue_shows_on_the_open_page(
    job, store, new_server
):
    quick = "from monitor_core.protocol import limits; limits.DISCONNECTED_SECONDS = 1"
    with Hook() as hook:
        viewer = new_server("--notify", hook.url, store=store, prelude=quick).start()
        process = job(LOOP, "9")
        until(lambda: viewer.run("9").get("rows"))
        process.kill()  # its server goes with it
        hook.expect("9", "lost")
        with wire.open_socket(viewer, "api/runs/9/live") as page:
            until(lambda: '"lost"' in str(page.recv(60)))
            process = job(LOOP, "9")
            until(lambda: '"stoppable":true' in str(page.recv(60)))

    assert cli("stop", "9", store=store).returncode == 0
    process.finish()
    viewer.await_run("9", status="stopped", attempts=2)


@pytest.mark.thorough
def test_a_hundred_jobs_share_a_folder(forks, tmp_path, new_server):
    shared = tmp_path / "shared"
    viewer = new_server(store=shared / "runs").start()
    array = [
        forks.Process(target=jobs.record_in_an_array, args=(tmp_path, shared, Node(f"n{n}"), n))
        for n in range(100)
    ]
    try:
        for process in array:
            process.start()
        count = lambda status: sum(r["status"] == status and r["rows"] > 0 for r in viewer.runs())
        until(lambda: count("running") == len(array), 150, pause=1)
        (tmp_path / "finish").touch()
        until(lambda: not any(process.is_alive() for process in array), 100, pause=1)
    finally:
        for process in array:
            process.kill()

    until(lambda: count("finished") == len(array))
    for n in range(len(array)):
        stored, steps = (
            Stored(viewer.store / f"array_{n}")["x"],
            (tmp_path / f"steps{n}").read_text(),
        )
        assert (stored.step.tolist(), set(stored.value)) == (list(range(int(steps))), {n})


def test_a_server_that_cannot_start_says_why_and_the_next_run_tries_again(script, store):
    code = """
        import os
        store = os.environ["JAX_MONITOR_STORE"]
        os.mkdir(store), open(obstacle := f"{store}/.leases", "w")
        for attempt in range(2):
            with mc.run() as run:
                mc.snapshot("x", 1.5, 0)
            attempt or os.remove(obstacle)
        print(run.id)
    """
    process = script(code, store=store).finish()

    assert f"does not answer: the store {store} cannot be written" in process.stderr
    assert Stored(store / process.stdout.strip())["x"].value.tolist() == [1.5]


def test_the_processes_of_a_multi_host_job_share_a_run(script, store):
    code = """
        import sys
        address, me = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        for options in ({}, {"id": "named"}):
            with mc.run(**options) as run:
                print(run.id)
                for step in range(100):
                    mc.snapshot("x", me, step, chain=me)
    """
    port = free_port()
    processes = [script(code, port, me, store=store) for me in range(2)]

    (ids,) = {tuple(each.finish().stdout.split()[-2:]) for each in processes}

    for stored in (Stored(store / run_id) for run_id in ids):
        assert sorted(stored["x"].keys) == [(me, step) for me in range(2) for step in range(100)]
        assert (stored.attrs["status"], set(stored["x"].attempt)) == ("finished", {0})
    assert json.loads(cli("runs", "--json", store=store).stdout)[1]["id"] == ids[0]


def test_the_manual_s_job_goes_on_from_its_checkpoint_after_a_requeue(script, store, tmp_path):
    page = (ROOT / "docs" / "clusters.md").read_text()
    code = page.partition("```python\n")[2].partition("```")[0]
    ending = "step == 1_500 and (saved.wait_until_finished(), os.kill(os.getpid(), 15), input())"
    start = lambda code: script(code, tmp_path / "checkpoints", store=store, SLURM_JOB_ID=4711)

    start(code.replace("mc.should_stop()", ending)).finish(-signal.SIGTERM)
    start(code).finish()

    stored = Stored(store / "4711")["loss"]
    assert stored.step[stored.attempt == 1].tolist() == list(range(1_000, 3_000))
    assert mc.open_run(store / "4711")["loss"]["step"].values.tolist() == list(range(3_000))
