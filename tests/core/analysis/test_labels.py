import csv

import httpx
import numpy as np
import pandas as pd
import pytest

import monitor_client as mc
from monitor_client.labels import read_coords
from monitor_client.lifecycle import active
from monitor_core.protocol import limits
from monitor_server.cli import main

COUNTIES = ["Le Sueur", "=Anoka", "Aitkin"]
DIMS = {"z": ["county"], "cov": ["county", "county"], "dense/w": [None, "year"]}
COORDS = {"county": COUNTIES, "year": np.array([2021, 2020])}


@pytest.fixture(scope="module")
def fit(server):
    """Its chains disagree about Aitkin."""
    rng = np.random.default_rng(0)
    with mc.run(server=server.url) as run:
        mc.describe("posterior", coords=COORDS)
        for step in range(100):
            z = rng.normal(size=(2, 3)) + np.array([[0, 0, 0], [0, 0, 50]])
            shapes = {"cov": (2, 3, 3), "other": (2, 3)}
            draw = {name: rng.normal(size=shape) for name, shape in shapes.items()}
            draw |= {"z": z, "dense": {"w": rng.normal(size=(2, 1, 2))}}
            mc.snapshot("warmup_posterior", draw, step, when=step < 2, chain=np.arange(2))
            mc.snapshot("posterior", draw, step, chain=np.arange(2))
        mc.describe("posterior", dims=DIMS)
    return run


def test_open_run_has_them_and_keeps_its_own_names_for_the_rest(server, fit):
    for raw in (False, True):
        tree = mc.open_run(server.store / fit.id, raw=raw)
        for data in (tree["posterior"], tree["warmup_posterior"]):
            assert {name: each.dims[2 - raw :] for name, each in data.data_vars.items()} == {
                "z": ("county",),
                "cov": ("county", "county_"),
                "dense.w": ("dense.w_dim_0", "year"),
                "other": ("other_dim_0",),
            }
            assert data["county"].values.tolist() == data["county_"].values.tolist() == COUNTIES
            assert data["z"].sel(county="Aitkin").equals(data["z"][..., 2])
            assert data["dense.w"].sel(year=2020).equals(data["dense.w"][..., 1])


def test_to_arviz_has_them_unless_it_is_given_others(fit):
    data = mc.to_arviz(fit.url)
    other = mc.to_arviz(
        fit.url, dims={"z": ["site"]}, coords={"year": ["a", "b"], "cov_dim_0": [7, 8, 9]}
    ).posterior

    assert (
        data.posterior["z"].dims == data.warmup_posterior["z"].dims == ("chain", "draw", "county")
    )
    assert data.posterior["county"].values.tolist() == COUNTIES
    assert other["site"].values.tolist() == [0, 1, 2]
    assert other["year"].values.tolist() == ["a", "b"]
    assert other["cov"].dims[2:] == ("cov_dim_0", "county")


def test_findings_name_the_element_by_its_label(server, fit):
    for source in (fit.url, server.store / fit.id):
        (finding,) = (each for each in mc.findings(source) if each.kind == "r_hat")
        assert "z[Aitkin] in posterior" in finding.text
        assert (finding.leaf, finding.element) == ("z", 2)


def test_the_table_is_searched_and_sorted_by_them(server, fit):
    def names(**options):
        url = f"{server.url}/api/runs/{fit.id}/draws/table"
        table = httpx.get(url, params={"folder": "posterior", **options}).json()
        return [each["name"] for each in table["estimates"]]

    assert names(query="z[", order="name") == ["z[=Anoka]", "z[Aitkin]", "z[Le Sueur]"]
    assert names(query="sueur,ait") == ["cov[Le Sueur,Aitkin]"]
    assert names(query="2020") == ["dense/w[0,2020]"]


def test_a_csv_has_them_in_its_headings(fit, tmp_path):
    assert main(["export", fit.url, str(tmp_path / "run.csv")]) == 0

    with (tmp_path / "run.csv").open() as file:
        assert {"z[Le Sueur]", "z[=Anoka]", "other[2]"} <= set(next(csv.reader(file)))


def test_they_outlast_what_the_page_says_and_a_later_label_renames_a_finding(server):
    with mc.run() as run:
        mc.describe("x", dims={"x": "county"}, coords={"county": COUNTIES})
        mc.snapshot("x", np.ones(3), 0)
        mc.snapshot("x", np.array([1, 1, np.nan]), 1)
    describing = {"series": "x", "draws": False}
    httpx.post(f"{server.url}/api/runs/{run.id}/describe", json=describing).raise_for_status()
    assert "x[Aitkin] is" in mc.findings(run.url)[0].text

    with mc.run(resume=run.id):
        mc.describe("x", coords={"county": ["a", "b", "c"]})

    assert "x[c] is" in mc.findings(run.url)[0].text


def test_labels_that_do_not_fit_are_left_out_with_a_warning(record, caplog):
    def program():
        dims = {"z": ["county"], "y": ["a"], "mu": ["chain", "b"], "step": ["step"]}
        mc.describe("x", dims=dims, coords={"county": ["one"], "lost": [1], "step": [5, 6]})
        mc.snapshot("x", {"z": np.ones(3), "mu": np.ones(2), "step": np.ones(2)}, 0)

    data = mc.open_run(record(program).folder)["x"]

    assert {each.dims[2] for each in data.data_vars.values()} == {"z_dim_0", "mu_dim_0", "step_"}
    for words in ("no such leaf", "1 labels for 'county'", "dimension 'lost'", "the shape (2,)"):
        assert words in caplog.text


def test_labels_over_the_limit_of_a_run_cost_no_rows(record, caplog, monkeypatch):
    monkeypatch.setattr(limits, "LABEL_BYTES", 150)

    def program():
        for name in "ab":
            mc.describe(name, draws=False, coords={"value_dim_0": COUNTIES})
            mc.snapshot(name, np.ones(3), 0)

    run = record(program)

    assert ["coords" in run.attrs["described"][name] for name in run.names] == [True, False]
    assert "those of 'b' are not stored" in caplog.text


@pytest.mark.parametrize(
    ("labels", "stored"),
    [
        (range(2), (0, 1)),
        (np.float32([0.1, 2]), (0.1, 2.0)),
        ([1, "a", float("nan")], ("1", "a", "nan")),
        ({"b": 1, "a": 2}.keys(), ("b", "a")),
        (pd.date_range("2020-01-31", periods=2), ("2020-01-31", "2020-02-01")),
        (pd.date_range("2020-01-31", periods=2, tz="UTC"), ("2020-01-31", "2020-02-01")),
        (pd.MultiIndex.from_product([["a"], [1, 2]]), ("a 1", "a 2")),
        (pd.Categorical(["x", "y"]), ("x", "y")),
    ],
)
def test_numbers_stay_numbers_and_the_rest_become_text(labels, stored):
    assert read_coords("", {"d": labels}) == {"d": stored}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dims": ["county"]}, "must be a dict"),
        ({"dims": {"z": 3}}, "a name for each of its axes"),
        ({"dims": {0: ["a"]}}, "keys must be strings"),
        ({"coords": {"county": "Aitkin"}}, "a label for each position"),
        ({"coords": {"county": {"a", "b"}}}, "the set"),
        ({"coords": {"county": np.ones((2, 2))}}, "a label for each position"),
        ({"coords": {"county": ["x" * 250] * 20_000}}, "over the limit"),
    ],
)
def test_bad_labels_are_refused_at_once(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mc.describe("x", **arguments)

    assert active.opened() == ()
