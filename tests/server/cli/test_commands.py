import csv
import json
import shutil

import numpy as np
import pytest

from monitor_core.protocol.records import Description
from monitor_server.cli import main

from harness import wire
from harness.stored import assert_same_bits

MATRICES = np.array([[[0.1, np.nan]], [[-0.0, 1e-40]]], np.float32)
FORMULA = '=cmd|"/c calc", é'


@pytest.fixture(scope="module")
def stored(server):
    first = wire.block([0, 5], {"w": MATRICES, "@step": np.array([2**62 + 1, -1])}, FORMULA)
    return wire.store_run(server, first, wire.block([3], name="loss", chain=2), name="a\x1b[2Jb")


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return call


def test_runs_lists_through_the_server_or_from_the_store(command, server, stored):
    for flags in ([], ["--store", server.store]):
        (line,) = (line for line in command("runs", *flags).splitlines() if stored in line)
        assert line.split()[1::3] == ["finished", "3"]
        assert line.endswith("  a\\x1b[2Jb")
        assert stored in [run["id"] for run in json.loads(command("runs", "--json", *flags))]


def test_runs_lists_a_run_as_lost_if_no_server_writes_it(command, server, tmp_path):
    status = lambda store: command("runs", f"id={writer.id}", "--store", store).split()[6]
    with wire.Wire(server) as writer:
        writer.commit(1, wire.block([0]))
        shutil.copytree(server.store / writer.id, tmp_path / writer.id)

        assert (status(server.store), status(tmp_path)) == ("running", "lost")


def test_npz_holds_every_column_bit_for_bit(command, stored, tmp_path):
    command("export", stored, tmp_path / "out.npz")

    with np.load(tmp_path / "out.npz") as arrays:
        (key,) = (key for key in arrays if key.endswith("/w"))
        assert_same_bits(arrays[key], MATRICES)
        assert (arrays["loss/step"], arrays["loss/chain"], arrays["loss/value"]) == (3, 2, 1.5)


def test_csv_keeps_values_exact_and_text_as_text(command, server, stored, tmp_path):
    command("export", server.store / stored, tmp_path / "out.csv")

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["series"] for row in rows] == [f"'{FORMULA}", f"'{FORMULA}", "loss"]
    assert [row["'@step"] for row in rows] == [str(2**62 + 1), "-1", ""]
    values = [[[row["w[0,0]"], row["w[0,1]"]]] for row in rows[:2]]
    assert_same_bits(np.array(values, np.float32), MATRICES)
    assert (rows[2]["chain"], rows[2]["step"], rows[2]["value"]) == ("2", "3", "1.5")


def test_csv_holds_nothing_that_steers_a_terminal(command, server, tmp_path):
    block = wire.block([0], {"w\x9b": np.ones((1, 2))}, "a\x1b[2J\n")
    labels = Description(dims={"w\x9b": ("k",)}, coords={"k": ("\x1b]0;x\a", "é")})
    with wire.Wire(server) as writer:
        writer.commit(1, block, described={block.series.name: labels}, ending=wire.FINISHED)

    command("export", writer.id, tmp_path / "out.csv")

    head, row = (tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()
    assert head.endswith(r"w\x9b[\x1b]0;x\x07],w\x9b[é]")
    assert row.startswith(r"a\x1b[2J\n,")


def test_export_takes_chosen_series_and_refuses_what_it_cannot_do(
    command, server, stored, tmp_path
):
    wide = wire.store_run(server, wire.block([0], np.zeros((1, 20_000))))
    folder = tmp_path / "out"
    folder.mkdir()

    assert "wrote 1 rows" in command("export", stored, folder / "a.csv", "--series", "loss")
    assert "Choose from" in command("export", stored, folder / "b.csv", "--series", "x", status=1)
    assert ".npz or .csv" in command("export", stored, folder / "c.txt", status=1)
    assert "Export to .npz" in command("export", wide, folder / "d.csv", status=1)
    assert "no run with the id" in command("export", "none", folder / "e.csv", status=1)
    assert [path.name for path in folder.iterdir()] == ["a.csv"]


def test_rm_deletes_an_ended_run_and_no_other(command, server):
    ended = wire.store_run(server, wire.block([0]))
    with wire.Wire(server) as writer:
        assert "Stop it" in command("rm", writer.id, status=1)
        assert "Stop it" in command("rm", writer.id, "--store", server.store, status=1)
    assert "no run with the id" in command("rm", "..", status=1)

    command("rm", ended)

    assert not (server.store / ended).exists()
    assert server.http.get(f"/api/runs/{ended}").status_code == 404


def test_rm_works_on_a_store_without_a_server(command, server, stored, tmp_path):
    shutil.copytree(server.store / stored, tmp_path / "store" / stored)

    assert "no run with the id" in command("rm", "..", "--store", tmp_path / "store", status=1)
    command("rm", stored, "--store", tmp_path / "store")

    assert not list((tmp_path / "store").glob("**/zarr.json"))


def test_rm_takes_addresses_and_folders(command, server, stored, tmp_path, nowhere, monkeypatch):
    pasted, named = (wire.store_run(server, wire.block([0])) for _ in range(2))
    copy = shutil.copytree(server.store / stored, tmp_path / "store" / stored)
    monkeypatch.setenv("JAX_MONITOR_URL", nowhere)

    command("rm", f"{server.url}/runs/{pasted}#tab=sampler", f"{copy}/")
    command("rm", server.store / named, "--server", server.url)
    command("rm", server.store / (beside := wire.store_run(server, wire.block([0]))))
    assert beside not in {run["id"] for run in server.runs()}

    assert [path.exists() for path in (server.store / pasted, server.store / named, copy)] == [
        0
    ] * 3
    assert (server.store / stored).exists()


@pytest.mark.parametrize("form", ["{id}", "{url}/runs/{id}#log=x:0", "{store}/{id}"])
def test_stop_takes_an_id_an_address_or_a_folder(command, server, form):
    with wire.Wire(server) as writer:
        writer.commit(1, wire.block([0]))
        writer.beat("stop")
        server.await_run(writer.id, stoppable=True)

        said = command("stop", form.format(id=writer.id, url=server.url, store=server.store))

        assert f"asked run {writer.id} to stop" in said
        server.await_run(writer.id, stopping=True)


def test_sync_names_the_variable_of_a_spool_that_is_not_there(command, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_SPOOL", str(tmp_path / "misspelt"))

    assert "Set JAX_MONITOR_SPOOL" in command("sync", status=1)


def test_a_new_name_is_stored(server):
    run_id = wire.store_run(server, wire.block([0]))

    assert server.http.patch(f"/api/runs/{run_id}", json={"name": ""}).status_code == 422
    server.http.patch(f"/api/runs/{run_id}", json={"name": "<b>best</b>"}).raise_for_status()

    attributes = json.loads((server.store / run_id / "zarr.json").read_text())["attributes"]
    assert (attributes["name"], attributes["status"]) == ("<b>best</b>", "finished")


@pytest.mark.parametrize("body", [b'{"name": "a\\ud800"}', b'{"name": NaN}', b"\xff"])
def test_a_name_that_is_not_text_is_refused(server, stored, body):
    headers = {"Content-Type": "application/json"}

    answer = server.http.patch(f"/api/runs/{stored}", content=body, headers=headers)

    assert answer.status_code in (400, 422)
    assert answer.json()["detail"]


@pytest.mark.parametrize("key", ["k" * 300, "loss/" + "é" * 200, "a/" * 3_000 + "b"], ids=len)
def test_a_key_too_long_for_a_file_is_not_found(server, stored, key):
    assert server.http.get(f"/api/runs/{stored}/zarr/{key}").status_code == 404
