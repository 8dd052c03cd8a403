"""Compares a run with what known.py says of it."""

import numpy as np

import monitor_client as mc

from harness.stored import assert_same_bits
from releases import known


def assert_whole(source, run):
    """Every row is there, bit for bit and in its order."""
    tree = mc.open_run(source, raw=True)
    assert set(tree.children) == set(run.series)
    for folder, series in run.series.items():
        node = tree[folder]
        assert node.attrs["name"] == series.name
        paths = {name: leaf.attrs["path"] for name, leaf in node.data_vars.items()}
        assert paths == {known.array_name(path): path for path in series.leaves}
        for name, values in series.columns.items():
            assert_same_bits(node[name].values, values)
        assert np.all(node["wall_time"].values >= tree.attrs["started"])


def assert_current(source, run):
    """The rows that count are laid out by chain and step, and no others."""
    tree = mc.open_run(source)
    assert set(tree.children) == set(run.series)
    for folder, series in run.series.items():
        node = tree[folder].to_dataset().load()
        assert node["mask"].sum() == len(series.current)
        for (chain, step), row in series.current.items():
            cell = node.sel(chain=chain, step=step)
            assert cell["mask"]
            for name, values in series.columns.items():
                if name not in ("chain", "step"):
                    assert_same_bits(cell[name].values, values[row])


def assert_served(server, run_id, name, run):
    detail = server.run(run_id)
    # A run that nobody writes any more is lost once the server has noticed that.
    assert detail["status"] in (("running", "lost") if run.status == "running" else (run.status,))
    assert (detail["name"], detail["config"], detail["dropped"]) == (name, run.config, 0)
    assert (detail["progress"], detail["trouble"]) == (run.progress, None)
    rows = {folder: len(series.keys) for folder, series in run.series.items()}
    assert {series["folder"]: series["rows"] for series in detail["series"]} == rows
    assert_whole(f"{server.url}/runs/{run_id}", run)
