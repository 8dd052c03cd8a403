"""What a user says of a run: which series are draws, where warm-up ends, and what to mute."""

import csv
import json

import numpy as np
import pytest

import monitor_client as mc
from monitor_core.protocol.records import Description
from monitor_server.cli import main

from harness import runs, wire

VALUES = np.random.default_rng(0).normal(size=(2, 30)) + 100 * (np.arange(30) < 10)


def describe(server, run_id, **fields):
    return server.http.post(f"/api/runs/{run_id}/describe", json={"series": "state", **fields})


@pytest.fixture(scope="module")
def described(server):
    diverging = np.isin(np.tile(np.arange(30), (2, 1)), [3, 20])
    blocks = (
        runs.draws({"a": VALUES}, "state"),
        runs.draws({"diverging": diverging}, "sample_stats"),
    )
    run_id = runs.store(server, *blocks)
    describe(server, run_id, warmup=10).raise_for_status()
    return run_id


def test_the_sampler_tab_takes_the_stored_cut_unless_it_is_given_another(server):
    run_id = runs.store(server, runs.draws({"a": VALUES}, "state"))

    def draws(**query):
        query |= {"folder": "state", "leaf": 0, "other_leaf": 0}
        table, plots = (
            server.http.get(f"/api/runs/{run_id}/draws/{route}", params=query).json()
            for route in ("table", "plots")
        )
        assert plots["draws"] == 2 * table["draws"]
        return table["draws"]

    assert draws() == 30
    describe(server, run_id, warmup=10)
    assert (draws(), draws(warmup=0), draws(warmup=25)) == (20, 30, 5)
    describe(server, run_id)
    assert (draws(), server.run(run_id)["described"]) == (30, {})


def test_a_viewer_is_told_of_a_new_role_though_no_row_has_come(server):
    run_id = runs.store(server, runs.draws({"a": VALUES}, "state"))
    with wire.open_socket(server, f"api/runs/{run_id}/live") as viewer:
        told = (message["roles"] for message in map(json.loads, viewer) if "roles" in message)
        assert next(told)["draws"] is None

        describe(server, run_id, draws=True)

        roles = next(told)
    assert (roles["draws"], roles["series"][0]["role"]) == ("state", "draws")


def test_an_earlier_attempt_that_comes_late_does_not_undo_what_was_said_since(server):
    with runs.writer(server, resumed=True) as resumed:
        resumed.commit(1, described={"state": Description(warmup=7)}, ending=wire.FINISHED)
    with runs.writer(server, run=resumed.id, live=False) as first:
        first.commit(1, described={"state": Description(draws=True, warmup=3)})

    assert server.run(resumed.id)["described"] == {"state": {"draws": True, "warmup": 7}}


def test_to_arviz_takes_described_draws_and_sets_their_warm_up_apart(server, described):
    data = mc.to_arviz(server.store / described)

    np.testing.assert_array_equal(data.posterior["a"], VALUES[:, 10:])
    np.testing.assert_array_equal(data.warmup_posterior["a"], VALUES[:, :10])
    assert data.sample_stats["diverging"].sel(draw=20).all()
    assert data.warmup_sample_stats["diverging"].sel(draw=3).all()
    for warmup in (0, 15):
        asked = mc.to_arviz(server.store / described, warmup=warmup)
        np.testing.assert_array_equal(asked.posterior["a"], VALUES[:, warmup:])


def test_an_export_keeps_the_warm_up_and_marks_its_rows(described, tmp_path):
    for name in ("out.npz", "out.csv"):
        assert main(["export", described, str(tmp_path / name)]) == 0

    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["state/warmup"].tolist() == [True] * 20 + [False] * 40
        assert "sample_stats/warmup" not in arrays
    with (tmp_path / "out.csv").open(newline="") as file:
        marks = [row["warmup"] for row in csv.DictReader(file)]
    assert marks == ["True"] * 20 + ["False"] * 40 + [""] * 60


def test_a_mute_is_stored_once_and_can_be_taken_back(server):
    run_id = runs.store(server, wire.block([0]))
    scope = {"kind": "r_hat", "series": "x", "leaf": None}

    def stored(**fields):
        server.http.post(f"/api/runs/{run_id}/mute", json=scope | fields).raise_for_status()
        record = json.loads((server.store / run_id / "zarr.json").read_text())["attributes"]
        return record["muted_findings"]

    assert [stored(), stored(), stored(series="y", muted=False)] == [[scope]] * 3
    assert stored(muted=False) == []


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"series": "stat"}, 409, "has no series 'stat'"),
        ({"warmup": 1.5}, 422, "valid integer"),
        ({"warmup": 2**63}, 422, "less than"),
    ],
)
def test_a_bad_description_is_refused(server, described, fields, status, words):
    answer = describe(server, described, **fields)

    assert (answer.status_code, words in answer.text) == (status, True)
    assert server.run(described)["described"] == {"state": {"draws": None, "warmup": 10}}
