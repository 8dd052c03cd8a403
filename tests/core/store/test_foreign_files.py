"""Recording never removes or overwrites what it did not write."""

import shutil

import pytest
import zarr

from harness import wire
from harness.processes import cli
from harness.stored import Stored
from harness.wire import Wire, block


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.mark.parametrize("early", [False, True], ids=["in a run", "before the run exists"])
@pytest.mark.parametrize("path", ["x/checkpoint.npz", "x", "x/step/0", "x/zarr.json"])
def test_a_series_makes_way_for_a_users_files(server, path, early):
    hello = wire.hello()
    file = server.store / hello.run / path
    if early:
        save(file)
    with Wire(server, hello) as writer:
        save(file)
        writer.commit(1, block([0, 1]), ending=wire.FINISHED)

    assert file.read_text() == "mine"
    assert zarr.open_array(server.store / hello.run / "x_2" / "step")[:].tolist() == [0, 1]


def test_files_that_appear_just_before_a_commit_are_kept_too(new_server):
    unhurried = "from monitor_server.runs import committer; committer._COMMIT_SECONDS = 600"
    server = new_server(prelude=unhurried).start()
    with Wire(server) as writer:
        writer.commit(1)
        writer.send(2, block([0]))
        server.await_run(writer.id, rows=1)
        beside, in_the_way = (save(server.store / writer.id / "x" / n) for n in ("a.npz", "value"))

        writer.send(3, ending=wire.FINISHED)
        assert "Move it" in writer.receipt(lambda receipt: receipt.trouble).trouble
        moved = in_the_way.rename(server.store / writer.id / "moved")
        writer.receipt(lambda receipt: receipt.acked == 3)

    assert (beside.read_text(), moved.read_text()) == ("mine", "mine")
    assert zarr.open_array(server.store / writer.id / "x" / "step")[:].tolist() == [0]


def test_the_end_of_a_run_clears_only_what_a_crash_left(server):
    with Wire(server) as writer:
        writer.commit(1, block([0]))
        folder = server.store / writer.id
        for name in ("x_backup", "x_2", "x_3"):
            shutil.copytree(folder / "x", folder / name)
        save(folder / "x_3" / "notes.txt")
        (folder / "checkpoints").mkdir()
        writer.commit(2, ending=wire.FINISHED)

    names = lambda path: sorted(each.name for each in path.iterdir())
    assert names(folder) == ["checkpoints", "x", "x_3", "x_backup", "zarr.json"]
    assert (names(folder / "x_3"), names(folder / "x_backup")) == (
        ["notes.txt"],
        names(folder / "x"),
    )


def test_a_run_that_has_lost_its_record_is_not_begun_afresh(server):
    run_id = wire.store_run(server, block([0]))
    (server.store / run_id / "zarr.json").unlink()

    with Wire(server, wire.hello(run_id, resumed=True)) as writer:
        assert "Restore it" in writer.welcome.refusal


def test_rm_leaves_other_zarr_data_alone(server, tmp_path):
    for store in (server.store, tmp_path):
        zarr.open_group(store / "dataset", mode="w").attrs["format"] = "theirs"

    answer, done = (
        server.http.delete("/api/runs/dataset"),
        cli("rm", "dataset", "--store", tmp_path),
    )

    assert (answer.status_code, done.returncode) == (409, 1)
    for store, said in ((server.store, answer.text), (tmp_path, done.stderr)):
        assert "did not write" in said
        assert Stored(store / "dataset").attrs == {"format": "theirs"}
    shutil.rmtree(server.store / "dataset")
