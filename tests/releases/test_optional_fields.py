"""The optional fields that f0a3eda added come through from its runs, and from its spools."""

import json
import re
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import monitor_client as mc
from monitor_server.cli import main

from harness import runs
from harness.processes import Server
from harness.stored import Stored, assert_same_bits
from releases import trees


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Today's server on a copy of the store, to which the spool has been sent."""
    folder = tmp_path_factory.mktemp("annotated")
    with zipfile.ZipFile(trees.FIXTURES / "f0a3eda.zip") as archive:
        archive.extractall(folder)
    ids = json.loads((folder / "annotated/ids.json").read_text())
    slip = folder / "annotated/runs/.bin" / ids["stored"]["binned"] / "slip"
    slip.write_text(json.dumps(json.loads(slip.read_text()) | {"expires": 1e12}))
    server = Server(folder, store=folder / "annotated/runs").start()
    try:
        assert main(["sync", str(folder / "annotated/spool"), "--server", server.url]) == 0
        yield SimpleNamespace(server=server, ids=ids)
    finally:
        server.kill()
    assert "Traceback" not in server.process.stderr


@pytest.fixture(params=["stored", "spooled"])
def ids(old, request):
    return old.ids[request.param]


def sources(old, run_id):
    return old.server.store / run_id, f"{old.server.url}/runs/{run_id}"


def test_every_row_is_reachable(old, ids):
    for run_id in (ids[name] for name in ids.keys() - {"binned"}):
        plain = Stored(old.server.store / run_id).group
        tree = mc.open_run(sources(old, run_id)[1], raw=True)

        assert not old.server.run(run_id)["trouble"]
        assert set(tree.children) == set(plain.group_keys())
        for folder, group in plain.groups():
            for name, array in group.arrays():
                assert_same_bits(tree[folder][name].values, array[:])
    tree = mc.open_run(old.server.store / ids["repeated"], raw=True)
    assert tree["layers"]["value"].values.tolist() == [0, 1, 2, 10, 11, 12]
    assert tree["again"]["value"].values.tolist() == [0, 1, 2, 3, 100, 101]


def test_tags_notes_settings_and_results(old, ids):
    detail = old.server.run(ids["labelled"])

    assert (detail["note"], detail["git"]["dirty"]) == ("Größer.", False)
    assert re.fullmatch("[0-9a-f]{40}", detail["git"]["commit"])
    for source in (old.server.store, old.server.url):
        run = mc.list_runs("tag=best", source=source).loc[ids["labelled"]]
        columns = ["tags", "config.rate", "config.added", "loss", "loss.max"]
        assert run[columns].tolist() == [["best", "a, b"], 0.5, 1, 1, 4]


def test_labels_and_the_warm_up(old, ids):
    for source in sources(old, ids["labelled"]):
        assert mc.open_run(source)["theta"]["value"].sel(chain=0, step=3, site="b") == -3
        assert mc.to_arviz(source, posterior="theta").posterior["draw"].values.tolist() == [2, 3]


def test_the_last_fit_with_its_model_s_dimensions(old, ids):
    for source in sources(old, ids["fitted"]):
        mu, tree = mc.to_arviz(source).posterior["mu"], mc.open_run(source, raw=True)

        assert mu.dims == ("chain", "draw", "school")
        assert_same_bits(mu.values, tree["returned"]["value"].values[0])
        assert tree["posterior"].sizes["row"] == 2 * (5 + 3)


def test_the_cause_of_a_nan(old, ids):
    for source in sources(old, ids["traced"]):
        assert ("train.py", 2) in [(each.file, each.line) for each in mc.findings(source)]


def test_why_a_run_stopped_and_what_was_muted(old):
    run_id = old.ids["stored"]["halted"]
    detail = old.server.run(run_id)

    assert (detail["status"], "NaN" in detail["stop_reason"]) == ("stopped", True)
    assert "non_finite" not in runs.findings(old.server, run_id)


def test_a_run_in_the_bin_is_restored(old):
    run_id = old.ids["stored"]["binned"]
    assert [run["name"] for run in old.server.http.get("/api/bin").json()] == ["binned"]

    old.server.http.post(f"/api/bin/{run_id}/restore").raise_for_status()

    tree = mc.open_run(old.server.store / run_id)
    assert (tree.attrs["tags"], tree["loss"]["value"].values.tolist()) == (["old"], [[7]])


def test_python_integers_still_widen_when_the_run_is_resumed(old, ids):
    with mc.run(resume=ids["numbers"], server=old.server.url):
        mc.snapshot("count", 4.5, 4)

    tree = mc.open_run(old.server.store / ids["numbers"])
    assert_same_bits(tree["count"]["value"].values, np.array([[0, 1, 2, 3, 4.5]]))
    assert_same_bits(tree["widened"]["value"].values, np.array([[0, 1, 2.5, 3.5]]))
