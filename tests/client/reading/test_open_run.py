import shutil
import tracemalloc
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

import monitor_client as mc
from monitor_client import connection

from harness import runs, wire
from harness.stored import assert_same_bits

VALUES = np.arange(5 * 3 * 4, dtype=np.float32).reshape(5, 3, 4)


@pytest.fixture(scope="module")
def ragged(server):
    """Chain 0 has steps 0 to 20, out of order, and chain 7 lacks the last."""
    tree = {"a/w": VALUES, "n": np.arange(5, dtype=np.uint8) + 1, "mask": np.ones(5, bool)}
    return wire.store_run(server, wire.block([20, 0, 0, 10, 10], tree, "x/y", [0, 0, 7, 7, 0]))


@pytest.mark.parametrize("where", ["folder", "url"])
def test_rows_are_laid_out_by_chain_and_step_with_a_mask(server, ragged, where):
    source = server.store / ragged if where == "folder" else f"{server.url}/runs/{ragged}?tab=x"

    tree = mc.open_run(source)

    data = tree["x.y"]
    assert (list(tree.children), tree.attrs["status"], data.attrs["name"]) == (
        ["x.y"],
        "finished",
        "x/y",
    )
    assert (data["chain"].values.tolist(), data["step"].values.tolist()) == ([0, 7], [0, 10, 20])
    assert data["mask_"].values.tolist() == [[True] * 3, [True, True, False]]
    assert_same_bits(data["n"].values, np.array([[2, 5, 1], [3, 4, 0]], np.uint8))
    assert data["a.w"].dims == ("chain", "step", "a.w_dim_0", "a.w_dim_1")
    assert data["wall_time"].values[0].tolist() == [0, 10, 20]


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1, 2],
        np.s_[0, -1, 1, 2],
        np.s_[:, ::-1, 1:, ::2],
        np.s_[:, [2, 0, 0], :, 3],
        np.s_[0, :, [2, 0]],
        np.s_[:, :0],
    ],
)
def test_a_part_is_read_as_numpy_would_pick_it(server, ragged, key):
    whole = np.concatenate([VALUES, np.full((1, 3, 4), np.nan, np.float32)])[[[1, 4, 0], [2, 3, 5]]]
    lazy = mc.open_run(server.store / ragged)["x.y"]["a.w"]

    assert_same_bits(lazy[key].values, lazy.copy(data=whole)[key].values)


def test_raw_gives_every_row_as_stored(server, ragged):
    data = mc.open_run(server.store / ragged, raw=True)["x.y"]

    assert data["step"].values.tolist() == [20, 0, 0, 10, 10]
    assert_same_bits(data["a.w"].values, VALUES)


def test_values_are_read_only_when_used_and_a_lost_chunk_is_an_error(server, ragged, tmp_path):
    folder = shutil.copytree(server.store / ragged, tmp_path / "run")
    (folder / "x.y" / "a.w" / "c.0.0.0").unlink()

    tree = mc.open_run(folder)

    assert "a.w" in repr(tree)
    with pytest.raises(FileNotFoundError):
        tree["x.y"]["a.w"].load()


def test_a_live_run_reads_up_to_its_commit_record(server):
    wide = {f"leaf{n}": np.ones(3) for n in range(40)}  # its arrays are longer than its rows
    with wire.Wire(server) as writer:
        writer.send(1, wire.block([0, 1, 2], wide))
        writer.receipt(lambda receipt: receipt.acked)
        tree = mc.open_run(f"{server.url}/runs/{writer.id}")
        writer.commit(2, wire.block([3, 4, 5], wide))

        assert (tree.attrs["status"], tree["x"]["leaf7"].values.tolist()) == ("running", [[1] * 3])


@pytest.mark.usefixtures("server")
def test_a_resumed_run_and_a_widened_dtype_read_back():
    with mc.run() as run:
        for step in range(5):
            mc.snapshot("x", jnp.bfloat16(step), step)
    with mc.run(resume=run.id):
        mc.snapshot("x", jnp.bfloat16(-1), 2)

    values = mc.open_run(run)["x"]["value"]

    assert (values.values.tolist(), values.attrs["dtype"]) == ([[0, 1, -1]], "bfloat16")
    assert values["attempt"].values.tolist() == [[0, 0, 1]]


def test_an_earlier_fit_of_another_shape_is_marked_and_keeps_its_rows(server):
    fits = (runs.rows(range(3), np.ones((3, size)), fit=size) for size in (1, 2))

    tree = mc.open_run(server.store / runs.store(server, *fits))

    assert [dict(node.attrs) for node in tree.children.values()] == [
        {"name": "x", "superseded": 1},
        {"name": "x"},
    ]
    assert tree["x"]["value"].shape == (1, 3, 1)


def test_a_wrong_source_says_what_to_pass(server, ragged, tmp_path):
    for source, advice in [
        (server.store, "is a store. Pass one of its runs"),
        (tmp_path / "none", "There is no run at"),
        (server.store / ragged / "x.y", "not a run"),
        (server.url, "ends in /runs/<id>"),
        (f"{server.url}/runs/none", "no run with the id none"),
        ("http://127.0.0.1:1/runs/x", "no server answers"),
    ]:
        with pytest.raises((OSError, ValueError), match=advice):
            mc.open_run(source)


def test_the_route_serves_nothing_outside_the_run(server, ragged):
    for key in ("..%2F.lock", "%2Fetc%2Fhostname", "x.y", "%00"):
        assert server.http.get(f"/api/runs/{ragged}/zarr/{key}").status_code == 404


def test_a_missing_extra_is_named_when_it_is_needed_and_no_sooner(script):
    client = script("""
        import sys
        sys.modules["xarray"] = None
        from monitor_client import *
        print("imported")
        open_run("runs/x")
    """).finish(1)

    assert "imported" in client.stdout
    assert 'pip install "jax-monitor[xarray]"' in client.stderr


def test_chains_with_steps_of_their_own_cost_memory_only_for_what_is_read(server):
    steps = np.arange(500 * 50)
    block = wire.block(steps, steps + 0.5, chain=steps // 50)
    folder = server.store / wire.store_run(server, block)
    mc.open_run(folder)  # its imports

    tracemalloc.start()
    series = mc.open_run(folder)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 500 * len(steps)  # not even a byte for each cell
    corner = series.isel(chain=[-1, -2], step=slice(-51, -49))
    assert corner["mask"].values.tolist() == [[False, True], [True, False]]
    np.testing.assert_array_equal(corner["value"], [[np.nan, 24_950.5], [24_949.5, np.nan]])
    assert series["mask"].sel(chain=3).sum() == 50
    assert series["mask"][-1, -1].item() is True
    assert series["value"][-1, -1].item() == 24_999.5


@pytest.mark.parametrize(
    ("chains", "steps"),
    [
        ([3, 3, 3, 3], [0, 5, 6, 9]),
        ([0, 2, 0, 2, 0, 2], [1, 1, 4, 4, 5, 5]),
        ([2, 0, 2, 0], [1, 1, 4, 4]),
        ([0, 2, 0, 1], [1, 1, 4, 4]),
        ([0, 2, 0, 2], [1, 1, 4, 5]),
        ([0, 2, 0, 2], [4, 4, 1, 1]),
        ([0, 2, 0, 2, 0, 2], [1, 1, 4, 4, 4, 4]),
        ([0, 0, 0, 1, 1, 1], [1, 2, 3, 1, 2, 3]),
        ([0, 0, 0, 1, 1, 1], [1, 2, 3, 1, 2, 4]),
        ([0, 0, 1, 1, 0, 0], [1, 2, 1, 2, 1, 2]),
    ],
)
def test_rows_in_rounds_and_rows_that_are_nearly_so_land_in_their_cells(server, chains, steps):
    values = np.arange(2.0 * len(steps)).reshape(-1, 2)
    folder = server.store / wire.store_run(server, wire.block(steps, values, chain=chains))
    whole = np.full((len(set(chains)), len(set(steps)), 2), np.nan)
    for chain, step, value in zip(chains, steps, values, strict=True):
        whole[sorted(set(chains)).index(chain), sorted(set(steps)).index(step)] = value

    for key in np.s_[:, (slice(None), slice(1, 3), 1), -1, (0, ..., 0), (slice(None), 1), :0, 1:]:
        lazy = mc.open_run(folder)["x"]["value"]
        assert_same_bits(lazy[key].values, whole[key])
    assert (lazy["mask"].values == ~np.isnan(whole[..., 0])).all()


def test_many_names_are_read_by_address_in_a_few_requests_that_share_connections(
    server, monkeypatch
):
    large = np.random.default_rng(0).random((2, 20_000))
    small = (wire.block([0, 1], np.array([n, -n]), f"name {n}") for n in range(20))
    run_id = wire.store_run(server, *small, wire.block([0, 1], large, "large"))
    calls = Counter()
    for name in ("request", "credentials"):
        monkeypatch.setattr(connection, name, counted(calls, getattr(connection, name)))

    tree = mc.open_run(f"{server.url}/runs/{run_id}").load()

    assert [tree[f"name_{n}"]["value"].values.tolist() for n in (7, 19)] == [[[7, -7]], [[19, -19]]]
    assert_same_bits(tree["large"]["value"].values[0], large)
    assert calls["credentials"] < calls["request"] == 3


def counted(calls, function):
    def call(*arguments, **options):
        calls[function.__name__] += 1
        return function(*arguments, **options)

    return call
