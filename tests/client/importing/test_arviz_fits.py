"""ArviZ's files and objects in, and netCDF out, with whichever ArviZ is installed."""

import json

import arviz
import numpy as np
import pytest
import xarray as xr

import monitor_client as mc

from harness import runs
from harness.processes import cli

SCHOOLS = ["Choate", "Deerfield", "St. Paul's"]


def fit(seed, **statistics):
    """With one chain apart, as ArviZ's own type."""
    rng = np.random.default_rng(seed)

    def draws(length):
        theta = rng.normal(size=(4, length, 3)).astype("f4")
        mu = rng.normal(size=(4, length)) + np.array([[0], [0], [0], [0.8]])
        variables = {"mu": (("chain", "draw"), mu), "theta": (("chain", "draw", "school"), theta)}
        return xr.Dataset(variables, {"chain": range(4), "draw": range(length), "school": SCHOOLS})

    statistics |= {"diverging": np.zeros((4, 200), bool), "unused": np.full((4, 200), np.nan)}
    posterior, days = draws(200), np.arange("2020-01-01", "2020-01-03", dtype="datetime64[D]")
    posterior.attrs = {"created_at": "2023-11-14T22:13:20", "tuning_steps": 50}
    posterior.attrs |= {"inference_library": "pymc", "inference_library_version": "5.1"}
    groups = {
        "posterior": posterior,
        "warmup_posterior": draws(50),
        "sample_stats": xr.Dataset({k: (("chain", "draw"), v) for k, v in statistics.items()}),
        "observed_data": xr.Dataset(
            {"y": ("day", [1.5, np.nan]), "place": ("day", ["a", "b"])}, {"day": days}
        ),
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def table(server, run_id):
    route = f"/api/runs/{run_id}/draws/table"
    return server.http.get(route, params={"folder": "posterior"}).json()["estimates"]


@pytest.mark.unsampled
def test_a_fit_keeps_its_labels_and_is_judged_like_any_other(server, tmp_path, caplog):
    (data := fit(0)).to_netcdf(str(path := tmp_path / "schools.nc"), engine="h5netcdf")

    (run_id,) = mc.import_runs(path)

    back, run = mc.to_arviz(server.store / run_id), server.run(run_id)
    for group in ("posterior", "warmup_posterior"):
        for name in ("mu", "theta"):
            xr.testing.assert_identical(back[group][name], data[group][name])
    assert back["sample_stats"]["diverging"].dtype == bool
    observed = mc.open_run(server.store / run_id)["observed_data"]["y"]
    assert observed.sel(day="2020-01-01").item() == 1.5
    assert (run["name"], run["started"]) == ("schools", runs.STARTED)
    assert (run["config"]["tuning_steps"], run["versions"]) == (50, {"pymc": "5.1"})
    assert "1 × observed_data/place (not numbers)" in caplog.text
    found = runs.findings(server, run_id)
    assert "r_hat" in found
    assert "non_finite" not in found
    (chains,) = runs.health(server, run_id)["chain_tables"]
    assert [row["seconds"] for row in chains["rows"]] == [None] * 4
    estimates = table(server, run_id)
    assert [each["name"] for each in estimates] == ["mu", *(f"theta[{x}]" for x in SCHOOLS)]
    assert all(each["ess_bulk"] and each["ess_per_second"] is None for each in estimates)

    assert mc.import_runs(data) == mc.import_runs(tmp_path) == [run_id]
    assert server.run(run_id)["rows"] == run["rows"]
    assert mc.import_runs(fit(1)) != [run_id]


def test_the_times_that_pymc_records_give_an_ess_for_each_second(server):
    starts = np.tile(5_000 + np.arange(200) / 10, (4, 1))
    data = fit(2, perf_counter_start=starts, perf_counter_diff=np.full((4, 200), 0.1))

    mu = table(server, *mc.import_runs(data))[0]

    assert mu["ess_bulk"] / mu["ess_per_second"] == pytest.approx(19.9)


def test_the_result_of_a_scalar_in_any_group_of_draws_is_its_mean(server):
    values = np.random.default_rng(1).normal(size=(2, 50))
    groups = ("posterior", "posterior_predictive", "log_likelihood", "prior")
    draws = xr.Dataset({"y": (("chain", "draw"), values)})

    (run_id,) = mc.import_runs(xr.DataTree.from_dict(dict.fromkeys(groups, draws)))

    results = mc.list_runs().loc[run_id, [f"{group}/y" for group in groups]]
    assert results.tolist() == pytest.approx([values.mean()] * len(groups))


def test_axes_in_any_order_and_thinned_draws_keep_their_meaning(server):
    values = np.random.default_rng(3).normal(size=(2, 5, 3))
    coords = {"draw": 10 * np.arange(5), "chain": [7, 2, 4]}
    data = xr.Dataset({"z": (("k", "draw", "chain"), values)}, coords)

    (run_id,) = mc.import_runs(data)

    stored = mc.open_run(server.store / run_id)["posterior"]["z"]
    assert stored.sel(chain=7, step=30).values.tolist() == values[:, 3, 0].tolist()


def test_a_damaged_or_foreign_file_is_named_and_stores_nothing(server, tmp_path):
    fit(4).to_netcdf(str(whole := tmp_path / "whole.nc"), engine="h5netcdf")
    (tmp_path / "cut.nc").write_bytes(whole.read_bytes()[:20_000])
    (tmp_path / "text.nc").write_text("mu,tau\n")
    xr.Dataset({"rain": ("day", [1.0])}).to_netcdf(tmp_path / "weather.nc", engine="h5netcdf")
    before = set(server.store.glob("imported-*"))

    for name in ("cut", "text", "weather"):
        with pytest.raises(ValueError, match=str(path := tmp_path / f"{name}.nc")):
            mc.import_runs(path)
    assert set(server.store.glob("imported-*")) == before


@pytest.mark.unsampled
def test_an_exported_fit_opens_in_arviz_with_its_config_and_findings(server, tmp_path):
    data, config = fit(5), {"model": {"centred": True, "prior": None}}
    tree = {name: data["posterior"][name].values for name in ("mu", "theta")}
    run_id = runs.store(server, runs.draws(tree), name="größe", config=config)

    done = cli("export", run_id, path := tmp_path / "fit.nc", url=server.url)

    assert done.returncode == 0, done.stderr
    back = arviz.from_netcdf(str(path))
    np.testing.assert_array_equal(back.posterior["theta"], tree["theta"], strict=True)
    for attributes in (back.attrs, back.posterior.attrs):
        assert json.loads(attributes["config"]) == config
        assert attributes["verdict"] == "problems"
        texts = [each["text"] for each in json.loads(attributes["findings"])]
        assert texts == [each.text for each in mc.findings(server.store / run_id)]
    again = server.run(*mc.import_runs(path))
    assert (again["name"], again["config"]) == ("größe", config)


def test_any_run_can_be_saved_as_netcdf(server, tmp_path):
    values = {
        "half": np.ones(2, "f2"),
        "psi": np.array([1j, 2], "c8"),
        "on": np.array([True, False]),
    }
    with mc.run(config={"rate": 0.1, "sizes": [1, None]}, tags=["a"]) as run:
        mc.snapshot("state", values, 0)
        mc.log({"val/loss": 0.5, "sample": "größe"}, 3)
    tree = mc.open_run(run.url)

    tree.to_netcdf(tmp_path / "tree.nc")
    done = cli("export", run.url, tmp_path / "run.nc")

    assert tree.attrs["config"]["rate"] == 0.1
    assert done.returncode == 0, done.stderr
    for name in ("tree.nc", "run.nc"):
        with xr.open_datatree(tmp_path / name, engine="h5netcdf") as back:
            assert json.loads(back.attrs["config"]) == {"rate": 0.1, "sizes": [1, None]}
            assert back["sample"]["value"].item() == "größe"
            for path, value in values.items():
                np.testing.assert_array_equal(back["state"][path][0, 0], value)
