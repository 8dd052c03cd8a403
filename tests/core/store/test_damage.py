"""A run that has lost files says so, and is neither filled with zeros nor written to."""

import json
import shutil

import numpy as np
import pytest

import monitor_client as mc
from monitor_server.cli import main

from harness import damage, runs, wire
from harness.processes import until
from harness.stored import Stored


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("harm", damage.HARMS)
def test_damage_is_told_everywhere_and_nothing_is_written_until_it_is_mended(
    server, tmp_path, harm
):
    run_id, (key, cut) = damage.store(server), damage.HARMS[harm]
    file = server.store / run_id / key
    whole = file.read_bytes()

    with wire.open_socket(server, f"api/runs/{run_id}/live") as viewer:  # this keeps it open
        viewer.recv(60)
        file.write_bytes(cut(whole)) if cut else file.unlink()
        before = contents(server.store / run_id)

        damage.assert_told(server, run_id, key, server.store / run_id, tmp_path)

        assert contents(server.store / run_id) == before
        file.write_bytes(whole)
        damage.assert_sound(server, run_id)


def test_a_resumed_run_s_rows_wait_in_the_spool_until_it_is_mended(server, spool, caplog):
    run_id = runs.store(server, runs.rows([0, 1], np.ones(2)))
    chunk = server.store / run_id / "x/value/c.0"
    away = chunk.rename(spool.with_name("chunk"))

    with mc.run(resume=run_id):
        mc.snapshot("x", np.float64(2), 2)

    assert "x/value/c.0 is missing" in caplog.text
    assert not chunk.exists()
    away.rename(chunk)
    assert main(["sync"]) == 0
    assert Stored(server.store / run_id)["x"].value.tolist() == [1, 1, 2]


@pytest.mark.parametrize("rows", [wire.numbers([2], [3]), wire.numbers([2], [0.5])])
def test_a_chunk_that_goes_while_a_run_is_written_is_not_made_anew(server, tmp_path, rows):
    with wire.Wire(server) as writer:
        writer.commit(1, wire.numbers([0, 1], [1, 2]))
        chunk = server.store / writer.id / "x/value/c.0"
        away = chunk.rename(tmp_path / "chunk")

        writer.send(2, rows, ending=wire.FINISHED)

        assert "c.0 is missing" in writer.receipt(lambda receipt: receipt.trouble).trouble
        away.rename(chunk)
        writer.receipt(lambda receipt: receipt.acked == 2)
    assert Stored(server.store / writer.id)["x"].value[:2].tolist() == [1, 2]


def test_the_list_finds_damage_in_runs_that_nobody_opens_and_they_can_be_deleted(
    server, new_server, capsys, caplog
):
    sound, other = runs.store(server, runs.rows([0], np.ones(1))), new_server()
    for status in ("finished", "running"):
        copy = shutil.copytree(server.store / sound, other.store / status)
        shutil.rmtree(copy / "x/chain")
        record = json.loads((copy / "zarr.json").read_text())
        record["attributes"]["status"] = status
        (copy / "zarr.json").write_text(json.dumps(record))
    before = contents(other.store)
    other.start()

    listed = until(lambda: all(run["damaged"] for run in other.runs()) and other.runs())

    assert {run["id"]: run["status"] for run in listed} == {
        "finished": "finished",
        "running": "lost",
    }
    for where in (["--server", other.url], ["--store", str(other.store)]):
        assert main(["runs", *where]) == 0
        assert capsys.readouterr().out.count("damaged") == 2
    for source in (other.url, other.store):
        caplog.clear()
        mc.list_runs(source=source)
        assert "x/chain/zarr.json is missing" in caplog.text
    assert contents(other.store).items() >= before.items()
    assert other.http.post("/api/runs/running/bin").status_code == 204
    assert other.http.delete("/api/runs/finished").status_code == 204
