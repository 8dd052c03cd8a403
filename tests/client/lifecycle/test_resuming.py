"""``run(id=)``, with a server and in a folder."""

import shutil

import pytest

import monitor_client as mc
from monitor_client import job_server

from harness.processes import cli, until
from harness.stored import Stored

LOOP = """
import itertools, os, sys, time
with mc.run(id=sys.argv[1]):
    for step in itertools.count():
        mc.snapshot("x", 1.0, step)
        print("step", step)
        if os.path.exists("finish"):
            break
        time.sleep(0.05)
"""


@pytest.fixture(params=["server", "store"])
def store(request, server, tmp_path, monkeypatch):
    if request.param == "server":
        yield server.store
        return
    monkeypatch.setenv("JAX_MONITOR_STORE", str(tmp_path / "store"))
    yield tmp_path / "store"
    job_server._servers.pop(str(tmp_path / "store")).close()


def record(run_id, value, name=None, **options):
    with mc.run(name, id=run_id, **options) as run:
        mc.snapshot("x", value, 0)
    return run


def test_an_id_makes_a_run_then_resumes_it_and_may_be_used_again_after_a_deletion(store):
    assert record("4711_2", 1.0, "first").id == "4711_2"
    record("4711_2", 2.0).update(tags=["late"])

    stored = Stored(store / "4711_2")
    assert (stored["x"].attempt.tolist(), stored["x"].value.tolist()) == ([0, 1], [1, 2])
    assert [stored.attrs[key] for key in ("name", "status", "tags")] == [
        "first",
        "finished",
        ["late"],
    ]

    assert cli("rm", store / "4711_2").returncode == 0
    run = record("4711_2", 3.0)
    assert Stored(store / "4711_2")["x"].value.tolist() == [3]
    assert mc.open_run(run).attrs["name"] not in ("first", "4711_2")
    assert "4711_2" in mc.list_runs().index


@pytest.mark.parametrize("given", ["", "../up", "a/b", ".bin", "Run", "a" * 65, "a\n", "\0", 7])
def test_an_id_that_cannot_name_a_folder_is_refused_with_one_that_can(given, tmp_path):
    with pytest.raises(ValueError, match=r"cannot name a run's folder .* such as '[a-z0-9-]+'"):
        mc.run(id=given, store=tmp_path / "store")

    assert not (tmp_path / "store").exists()


def test_arguments_that_clash_or_cannot_work_are_refused(tmp_path, server):
    (tmp_path / "file").touch()
    for arguments, error, text in [
        ({"id": "a", "resume": "a"}, ValueError, "Keep id"),
        ({"store": tmp_path, "server": server.url}, ValueError, "Keep one"),
        ({"store": "s3://bucket/runs"}, ValueError, "serve --store"),
        ({"store": 3}, TypeError, "must be a folder"),
        ({"store": tmp_path / "file"}, OSError, "a folder that you can write to"),
        ({"store": tmp_path, "resume": "absent"}, ValueError, "has no run with the id"),
    ]:
        with pytest.raises(error, match=text):
            mc.run(**arguments)
    with mc.run(id="twice"), pytest.raises(ValueError, match="Close it first"):
        mc.run(id="twice")


def test_a_later_job_shuts_out_a_live_one_whose_rows_are_kept_apart(
    script, server, tmp_path, spool
):
    earlier = script(LOOP, "shut-out")
    until(lambda: server.run("shut-out").get("rows"))

    with mc.run(id="shut-out"):
        mc.snapshot("x", 2.0, 0)
        earlier.expect("a later job with the same id has taken over")
    (tmp_path / "finish").touch()
    steps = int(earlier.finish().stdout.split()[-1]) + 1

    assert Stored(server.store / "shut-out")["x"].attempt.tolist().count(0) < steps
    assert cli("sync", spool=spool).returncode == 0
    assert Stored(server.store / "shut-out")["x"].attempt.tolist().count(0) == steps
    assert mc.open_run(server.store / "shut-out")["x"]["value"].values.tolist() == [[2.0]]


def test_the_late_spool_of_a_job_that_never_reached_the_store_hides_nothing(
    server, nowhere, spool, tmp_path, capsys
):
    record("late", 1.0, server=nowhere)
    assert "is saved" in capsys.readouterr().err
    shutil.move(spool, tmp_path / "node")
    record("late", 2.0)

    said = cli("sync", tmp_path / "node", url=server.url).stderr

    (aside,) = server.store.glob("late-*")
    assert aside.name in said
    assert [Stored(run)["x"].value.tolist() for run in (aside, server.store / "late")] == [[1], [2]]


@pytest.mark.parametrize("store", ["store"], indirect=True)
def test_in_a_folder_no_clock_decides_whether_a_spool_is_late(store, script, spool):
    code = """
        import os, time
        from monitor_client.recording.sender import Sender
        real, Sender.start = time.time, lambda _: None
        time.time = lambda: real() + 3600
        mc.run(id="late"), mc.snapshot("x", np.ones(10_000), 0), input()
    """
    ahead = script(code, store=store, spool=spool / "node")
    until(lambda: any(path.stat().st_size > 40_000 for path in spool.glob("node/*/*.frames")))
    ahead.kill()
    record("late", 2.0, store=store)

    assert cli("sync", spool / "node").returncode == 0

    (aside,) = store.glob("late-*")
    assert (Stored(aside)["x"].value.shape, Stored(aside).attrs["status"]) == ((1, 10_000), "lost")
    assert Stored(store / "late")["x"].value.tolist() == [2]
