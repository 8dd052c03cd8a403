"""Ways in which a stored run loses files, and what must then hold wherever it lies."""

import numpy as np
import pytest

import monitor_client as mc
from monitor_server.cli import main

from harness import runs, wire

WIDE = 2**15  # so that a chunk has four rows

HARMS = {
    "last chunk": ("x/value/c.1.0", None),
    "earlier chunk": ("x/value/c.0.0", None),
    "index chunk": ("x/wall_time/c.0", None),
    "array": ("x/value/zarr.json", None),
    "cut chunk": ("x/value/c.0.0", lambda data: data[:-100]),
    "empty chunk": ("x/step/c.0", lambda data: b""),
    "cut row": ("large/value/c.0.0", lambda data: data[:-100]),
}
"""Each is a file, and what is left of it."""


def store(server):
    """A run with a NaN, which the server has examined."""
    values = np.random.default_rng(0).normal(size=(6, WIDE))
    values[1, 0] = np.nan
    large = runs.rows([0], np.ones((1, 8 * WIDE), np.int64), "large")
    run_id = runs.store(server, runs.rows(range(6), values), large, runs.rows([0], np.ones(1), "y"))
    assert "non_finite" in runs.findings(server, run_id)
    return run_id


def assert_told(server, run_id, key, place, tmp_path):
    """``place`` is the run's folder, or its address in a bucket."""
    path, folder = f"/api/runs/{run_id}", key.partition("/")[0]
    with runs.writer(server, run=run_id, resumed=True) as writer:
        assert key in writer.welcome.refusal
    assert server.http.patch(path, json={"name": "other"}).status_code == 409
    for run in (server.run(run_id), next(run for run in server.runs() if run["id"] == run_id)):
        assert (run["name"], run["damaged"], key in run["trouble"]) == ("by hand", True, True)
    download = server.http.get(f"{path}/leaf.npy", params={"folder": folder, "leaf": 0})
    if "wall_time" not in key and "zarr.json" not in key:  # the server may have that in memory
        assert (download.status_code, "is damaged" in download.text) == (409, True)
    assert server.http.get(f"{path}/leaf.npy", params={"folder": "y", "leaf": 0}).is_success
    for source in (str(place), f"{server.url}/runs/{run_id}"):
        assert any(key in each.text for each in mc.findings(source))
        assert main(["check", source]) == 1
        assert main(["export", source, str(tmp_path / "rows.npz")]) == 1
        with pytest.raises((FileNotFoundError, ValueError), match="is damaged"):
            mc.open_run(source).load()
        if "wall_time" not in key:
            with pytest.raises((FileNotFoundError, ValueError), match="is damaged"):
                mc.to_arviz(source, posterior=folder).posterior.load()
        assert mc.open_run(source, raw=True)["y"]["value"].values.tolist() == [1]
    assert not (tmp_path / "rows.npz").exists()


def assert_sound(server, run_id):
    assert list(runs.findings(server, run_id)) == ["non_finite"]
    assert not next(run for run in server.runs() if run["id"] == run_id)["damaged"]
    wire.store_run(server, runs.rows([1], np.ones(1), "y"), run=run_id, resumed=True)
