"""What users stored with a release opens whole, syncs and resumes."""

import csv
import io
import json
import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import monitor_client as mc
from monitor_server.cli import main

from harness.processes import Server
from harness.stored import assert_same_bits
from releases import known, recording, trees
from releases.comparing import assert_current, assert_served, assert_whole

each_run = pytest.mark.parametrize("name", known.STORED)


def unpack(version, folder):
    with zipfile.ZipFile(trees.FIXTURES / f"{version}.zip") as archive:
        archive.extractall(folder)
    ids = json.loads((folder / "ids.json").read_text())
    return SimpleNamespace(ids=ids, store=folder / "runs", spool=folder / "spool")


@pytest.fixture(scope="module")
def old(version, tmp_path_factory):
    """A copy that no server has touched."""
    return unpack(version, tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def showing(version, tmp_path_factory):
    """Today's server on a copy, for the tests that only read."""
    folder = tmp_path_factory.mktemp("showing")
    server = Server(folder, store=unpack(version, folder).store).start()
    yield server
    server.kill()
    assert "Traceback" not in server.process.stderr


@pytest.fixture
def upgraded(version, tmp_path, spool, new_server):
    """Today's server on a copy of the store, with a copy of the spool as this test's own."""
    copy = unpack(version, tmp_path / "copy")
    copy.spool.rename(spool)
    return new_server(store=copy.store).start()


@each_run
def test_a_folder_opens_whole(old, name):
    folder, run = old.store / old.ids[name], known.STORED[name]

    assert_whole(folder, run)
    assert_current(folder, run)
    attributes = mc.open_run(folder).attrs
    assert [attributes[key] for key in ("name", "status", "config", "host", "command")] == [
        *[name, run.status, run.config, "node", ["python", "train.py"]]
    ]


def test_a_widened_leaf_still_says_what_it_was(old):
    node = mc.open_run(old.store / old.ids["dtypes"])["model.état"]

    assert [node[f"others.{n}"].attrs["dtype"] for n in (0, 1)] == ["bfloat16", "key<fry>"]


def test_draws_reach_arviz_with_their_statistics(old):
    data = mc.to_arviz(old.store / old.ids["chains"])

    mu = np.float32(100 * np.arange(3)[:, None] + np.arange(8))
    assert_same_bits(data.posterior["mu"].values, mu)
    assert_same_bits(data.posterior["z"].values, np.stack([mu, -mu], axis=2))
    assert_same_bits(data.sample_stats["diverging"].values, mu == 105)


def test_arviz_gets_the_last_fit_and_its_warm_up(old):
    data = mc.to_arviz(old.store / old.ids["refit"])

    counted = np.float32(np.array(known.FITS[-1][0])[:, None] + np.arange(1, 8)[:, None])
    assert_same_bits(data.warmup_posterior["mu"].values, counted[:, :2])
    assert_same_bits(data.posterior["mu"].values, counted[:, 2:])


@each_run
def test_an_export_has_every_row(old, name, tmp_path):
    for file in ("rows.npz", "rows.csv"):
        assert main(["export", old.ids[name], str(tmp_path / file), "--store", str(old.store)]) == 0

    series = known.STORED[name].series
    with np.load(tmp_path / "rows.npz") as arrays:
        for folder, each in series.items():
            for column, values in each.columns.items():
                assert_same_bits(arrays[f"{folder}/{column}"], values)
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        lines = [
            (line["series"], *(int(line[key]) for key in ("attempt", "chain", "step")))
            for line in csv.DictReader(file)
        ]
    assert sorted(lines) == sorted((s.name, *key) for s in series.values() for key in s.keys)


def test_the_server_lists_and_finds_every_run(old, showing):
    names = {old.ids[name]: name for name in known.STORED}
    found = showing.http.get("/api/search", params={"query": "rate=0.5"}).json()

    assert {run["id"]: run["name"] for run in showing.runs()} == names
    assert [run["name"] for run in found["runs"]] == ["resumed"]


def test_results_are_worked_out_from_the_rows(old, showing):
    frames = [mc.list_runs(source=each) for each in (old.store, showing.url)]

    for name in ("resumed", "killed", "chains"):
        for series in known.STORED[name].series.values():
            for path, values in series.leaves.items():
                if values.ndim > 1:
                    continue
                chains = {chain: [] for chain, _ in series.current}
                for (chain, _), row in sorted(series.current.items()):
                    chains[chain].append(float(values[row]))
                last = np.mean if series.name in ("posterior", "sample_stats") else lambda x: x[-1]
                expected = np.mean([(last(x), min(x), max(x)) for x in chains.values()], 0)
                result = "/".join(filter(None, [series.name, path]))
                for frame in frames:
                    found = frame.loc[old.ids[name], [result, f"{result}.min", f"{result}.max"]]
                    assert list(found) == pytest.approx(expected)


@each_run
def test_the_server_gives_a_run_whole(old, showing, name):
    assert_served(showing, old.ids[name], name, known.STORED[name])


@pytest.mark.parametrize(
    ("name", "folder"), [("chains", "posterior"), ("refit", "posterior_2"), ("killed", "loss")]
)
def test_a_download_has_the_values_of_a_chain(old, showing, name, folder):
    series = known.STORED[name].series[folder]

    query = {"folder": folder, "leaf": 0, "chain": 0}
    answer = showing.http.get(f"/api/runs/{old.ids[name]}/leaf.npy", params=query)

    rows = [row for (chain, _), row in series.current.items() if chain == 0]
    assert_same_bits(np.load(io.BytesIO(answer.content)), next(iter(series.leaves.values()))[rows])


def test_the_server_examines_the_runs_beside_the_release_s_cache(old, showing):
    kinds = {
        name: {each["kind"] for each in recording.health(showing, old.ids[name])["findings"]}
        for name in ("dtypes", "chains", "resumed", "refit", "stopped")
    }

    assert "non_finite" in kinds["dtypes"]
    assert "divergences" in kinds["chains"]
    assert not any("unreadable" in found for found in kinds.values())


def test_the_spool_syncs_and_sending_it_twice_is_harmless(old, upgraded, spool, tmp_path):
    again = shutil.copytree(spool, tmp_path / "again")

    for folder in (spool, again):
        assert main(["sync", str(folder), "--server", upgraded.url]) == 0

        assert list(folder.iterdir()) == []
        for name in known.SPOOLED:
            assert_served(upgraded, old.ids[name], name, known.RUNS[name])


def test_every_run_resumes_after_what_its_spool_holds(old, upgraded):
    for name, run in known.RUNS.items():
        folder, series = list(run.series.items())[-1]
        attempt, chain, step = series.keys[-1]
        last = {path: values[-1] for path, values in series.leaves.items()}
        if name == "dtypes":  # its widened leaves cannot be made again from what is stored
            folder, series = "more", known.Series("more", [], {"": np.zeros(0, np.float32)})
            last = {"": np.float32(1)}

        with mc.run(resume=old.ids[name], server=upgraded.url):
            mc.snapshot(series.name, last.get("", last), step + 1, chain=chain)

        longer = replace(
            series,
            keys=[*series.keys, (attempt + 1, chain, step + 1)],
            leaves={path: np.append(series.leaves[path], [last[path]], 0) for path in last},
        )
        # A new attempt starts without the earlier one's bars.
        resumed = known.Run(run.series | {folder: longer}, "finished", run.config, progress={})
        assert_served(upgraded, old.ids[name], name, resumed)
