import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import zarr

import monitor_client as mc

from harness import wire
from harness.stored import Stored
from harness.wire import Wire, block

FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"


def test_after_a_restart_every_run_is_as_it_was(new_server):
    server = new_server().start()
    with mc.run("first", config={"a": 1}, server=server.url) as run:
        mc.snapshot("x", {"w": [1.0, 2.0]}, 0)
        mc.progress(102, 103)
    wire.store_run(server, block([0]))
    before = server.runs(), server.run(run.id)

    server.stop()
    server.start()

    assert (server.runs(), server.run(run.id)) == before
    assert [each["name"] for each in before[0]] == ["by hand", "first"]


def test_two_thousand_runs_and_fifty_writers_fit_in_256_files(new_server):
    server = new_server(prelude=FEW_FILES).start()
    original = server.store / wire.store_run(server, block([0]))
    server.stop()
    for n in range(1999):
        (server.store / f"copy-{n}").mkdir()
        shutil.copy(original / "zarr.json", server.store / f"copy-{n}")
        (server.store / f"copy-{n}" / "x").symlink_to(original / "x")
    server.start()

    ids, offset = [], 0
    while offset is not None:
        page = server.http.get("/api/runs", params={"offset": offset}).json()
        ids, offset = ids + [run["id"] for run in page["runs"]], page["next"]
    assert len(set(ids)) == len(ids) == 2000
    assert all(server.run(run_id)["rows"] == 1 for run_id in ids[::4])

    def write(writer):
        for number in (1, 2):
            writer.commit(number, block([number]))

    with ExitStack() as stack, ThreadPoolExecutor(50) as pool:
        writers = [stack.enter_context(Wire(server)) for _ in range(50)]
        list(pool.map(write, writers))
    assert all(Stored(server.store / each.id)["x"].step.tolist() == [1, 2] for each in writers)
    assert "open files" not in server.process.stderr


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("zarr.json", '{"attri', "Restore it"),
        ("zarr.json", "[]", "Restore it"),
        ("zarr.json", '{"attributes": {"format": 1, "name": 3}}', "Restore it"),
        ("zarr.json", '{"attributes": {"format": 3}}', "Upgrade"),
        ("x/zarr.json", "", "Restore it"),
    ],
)
def test_a_damaged_run_says_so_hides_no_other_and_is_left_untouched(server, file, content, message):
    sound = wire.store_run(server, block([0]))
    damaged = shutil.copytree(server.store / sound, server.store.parent / f"{sound}-damaged")
    (damaged / file).write_text(content)
    damaged = damaged.rename(server.store / damaged.name)

    assert message in server.run(damaged.name)["trouble"]
    assert {sound, damaged.name} <= {run["id"] for run in server.runs()}
    with Wire(server, wire.hello(damaged.name, resumed=True)) as writer:
        assert message in writer.welcome.refusal
    assert (damaged / file).read_text() == content


def test_folders_that_are_renamed_or_deleted_are_noticed(server):
    run_id = wire.store_run(server, block([0]))
    (server.store / run_id).rename(server.store / "My best run")

    assert server.run("My best run")["rows"] == 1
    assert server.http.get(f"/api/runs/{run_id}").status_code == 404
    shutil.rmtree(server.store / "My best run")
    assert "My best run" not in {run["id"] for run in server.runs()}


def test_attributes_that_a_user_adds_survive_a_resume(server):
    run_id = wire.store_run(server, block([0]))
    path = server.store / run_id / "zarr.json"
    document = json.loads(path.read_text())
    document["attributes"]["note"] = "keep"
    shutil.copytree(path.parent, server.store.parent / "noted")
    (server.store.parent / "noted" / "zarr.json").write_text(json.dumps(document))
    (server.store.parent / "noted").rename(server.store / "noted")

    wire.store_run(server, block([1]), run="noted", resumed=True)

    assert Stored(server.store / "noted").attrs["note"] == "keep"


def test_a_run_that_is_copied_over_an_open_one_keeps_its_rows(server):
    original = wire.store_run(server, block(range(100)))
    copy = shutil.copytree(server.store / original, server.store / f"{original}-copy")
    wire.store_run(server, block(range(100, 300)), run=original, resumed=True)
    listed = lambda: next(run for run in server.runs() if run["id"] == copy.name)

    with wire.open_socket(server, f"api/runs/{copy.name}/live") as viewer:
        viewer.recv(60)
        assert listed()["rows"] == 100
        shutil.copytree(server.store / original, copy, dirs_exist_ok=True)
        assert listed()["rows"] == 300
        server.http.patch(f"/api/runs/{copy.name}", json={"name": "best"}).raise_for_status()
    wire.store_run(server, block([300]), run=copy.name, resumed=True)

    assert Stored(copy)["x"].step.tolist() == list(range(301))


def test_attributes_that_a_user_adds_to_an_open_run_are_kept(server):
    with Wire(server) as writer, wire.open_socket(server, f"api/runs/{writer.id}/live"):
        attributes = lambda: zarr.open_group(server.store / writer.id).attrs
        writer.commit(1, block([0]))
        attributes()["while live"] = 1
        writer.commit(2, block([1]), ending=wire.FINISHED)
        attributes()["afterwards"] = 2
        server.http.patch(f"/api/runs/{writer.id}", json={"name": "best"}).raise_for_status()

    assert [attributes()[key] for key in ("while live", "afterwards", "name")] == [1, 2, "best"]


def test_a_live_run_does_not_write_over_a_copy_that_has_moved_past_it(new_server):
    server = new_server().start()
    with Wire(server) as writer:
        writer.commit(1, block([0]))
        further = shutil.copytree(server.store / writer.id, server.store / "further")
        wire.store_run(server, block([1, 2]), run="further", resumed=True)
        shutil.copytree(further, server.store / writer.id, dirs_exist_ok=True)

        writer.send(2, block([7]), flush=True)

        assert "was replaced" in writer.receipt(lambda receipt: receipt.trouble).trouble
    assert Stored(server.store / writer.id)["x"].step.tolist() == [0, 1, 2]


def test_a_live_run_whose_folder_is_removed_does_not_end_as_finished(new_server, tmp_path):
    server = new_server().start()
    with Wire(server) as writer:
        writer.commit(1, block([0]))
        away = (server.store / writer.id).rename(tmp_path / "away")
        writer.send(2, block([1]), ending=wire.FINISHED)
        writer.receipt(lambda receipt: receipt.trouble)

        (listed,) = server.runs()
        assert (listed["status"], "moved or deleted" in listed["trouble"]) == ("lost", True)
        away.rename(server.store / writer.id)
        server.await_run(writer.id, status="finished", rows=2)


@pytest.mark.parametrize("run_id", ["%2e%2e", "..%2Fruns", "%00", "x" * 5000, ".lock"])
def test_an_id_is_never_a_path(server, run_id):
    assert server.http.get(f"/api/runs/{run_id}").status_code == 404
