"""Sweeps under vmap, whose lanes have settings of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import monitor_client as mc

RATES, SEEDS = jnp.meshgrid(jnp.array([0.5, 0.1, 0.3]), jnp.arange(2), indexing="ij")


def train(rate, seed, name="loss"):
    def step(_, i):
        mc.snapshot(name, jnp.where((rate == 0.1) & (seed == 1), jnp.nan, rate + seed + 2 - i), i)
        return None, None

    jax.lax.scan(step, None, jnp.arange(3))


def lanes_of(run, **options):
    return mc.list_runs(f"id={run.id}", by_chain=True, **options).loc[run.id]


def test_nested_lanes_are_named_listed_and_never_pooled(server):
    with mc.run(config={"width": 8}, chains={"lr": RATES, "seed": SEEDS, "net": "mlp"}) as run:
        jax.jit(jax.vmap(jax.vmap(train)))(RATES, SEEDS)
        mc.snapshot("seconds", 7, 0)

    tree, lanes, whole = mc.open_run(run.url), lanes_of(run), mc.list_runs(f"id={run.id}").iloc[0]

    assert tree["loss"]["lr"].values.tolist() == [0.5, 0.5, 0.1, 0.1, 0.3, 0.3]
    assert tree["loss"]["seed"].dims == ("chain",)
    assert "lr" not in tree["seconds"].coords
    assert lanes["loss"].tolist() == pytest.approx([0.5, 1.5, 0.1, np.nan, 0.3, 1.3], nan_ok=True)
    settings = lanes.loc[4, ["config.width", "config.lr", "config.seed", "config.net", "seconds"]]
    assert settings.tolist() == [8, 0.3, 0, "mlp", 7]
    pd.testing.assert_frame_equal(lanes_of(run, source=server.store), lanes)
    assert (whole["best"], whole["config.lr"], whole["loss"]) == ("lr=0.3", 0.3, pytest.approx(0.8))
    found = mc.list_runs(f"id={run.id} seed=0 loss<0.4", by_chain=True)
    assert found.index.tolist() == [(run.id, 2), (run.id, 4)]
    assert "lr=0.1 seed=1" in mc.findings(run.url)[0].text


@pytest.mark.parametrize(("name", "goal"), [("episode_return", None), ("wins", "max")])
def test_the_best_group_is_that_of_the_goal(server, name, goal):
    with mc.run(chains={"lr": RATES.ravel(), "seed": SEEDS.ravel()}) as run:
        jax.vmap(lambda *lane: train(*lane, name))(RATES.ravel(), SEEDS.ravel())
        if goal:
            mc.describe(name, goal=goal)

    assert mc.list_runs(f"id={run.id}").loc[run.id, "best"] == "lr=0.5"


def test_a_run_without_settings_for_its_chains_is_listed_by_chain_too(server):
    with mc.run() as run:
        mc.snapshot("loss", np.array([3.0, 5.0]), 0, chain=np.array([2, 7]))

    assert lanes_of(run)["loss"].to_dict() == {2: 3, 7: 5}


@pytest.mark.parametrize(("count", "said"), [(3, "has chains 0 to 5"), (8, "have only 6")])
def test_a_length_that_does_not_fit_the_rows_gets_a_message(server, caplog, count, said):
    with mc.run(chains={"lr": np.arange(count)}) as run:
        jax.vmap(train)(RATES.ravel(), SEEDS.ravel())

    assert said in caplog.text
    assert mc.open_run(run.url)["loss"].sizes["chain"] == 6
    assert ("lr" in mc.open_run(run.url)["loss"].coords) == (count > 6)


@pytest.mark.parametrize(
    ("chains", "said"),
    [
        (4, "must be a dict"),
        ({"lr": [1, 2, 3], "seed": [0, 1]}, "meshgrid"),
        ({"lr": np.ones((2, 2)), "seed": [0, 1]}, "meshgrid"),
        ({"lr": 0.1}, "for every lane"),
        ({"lr": [0.1, np.nan]}, "finite numbers"),
        ({"key": jax.random.split(jax.random.key(0))}, "pass their seeds"),
        ({"lr": np.zeros(2**16 + 1)}, "65,536"),
    ],
)
def test_settings_that_cannot_be_those_of_lanes_are_refused(chains, said):
    with pytest.raises((TypeError, ValueError), match=said):
        mc.run(chains=chains)
