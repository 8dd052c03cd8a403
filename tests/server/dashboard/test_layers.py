import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import monitor_client as mc
from monitor_client.integrations.optax import monitor

PARAMS = {
    "block10": {"kernel": {"value": jnp.full((2, 3), 2.0)}},
    "block9": {"kernel": {"value": jnp.full((3, 3), -4.0)}},
    "a_head": {"kernel": {"value": jnp.zeros((3, 4))}},
    "embed": {"table": {"value": jnp.ones((5, 2))}},
}


def layers_of(server, run, **asked):
    path = f"/api/runs/{run.id}/layers"
    found = server.http.get(path, params={"folder": "params", **asked}).json()
    return found, {each["name"]: each for each in found["statistics"]}


@pytest.mark.parametrize("reduce", [False, True])
def test_the_trees_of_an_optimiser_are_layers_whether_whole_or_summarised(server, reduce):
    optimiser = monitor(optax.sgd(0.5), every=2, reduce=reduce)
    grads = jax.tree.map(lambda x: jnp.full_like(x, 3.0), PARAMS)
    with mc.run() as run:
        state = optimiser.init(PARAMS)
        for _ in range(5):
            _, state = optimiser.update(grads, state, PARAMS)

    found, statistics = layers_of(server, run)

    assert [(row["name"], row["size"]) for row in found["rows"]] == [
        *[("embed/table", 10), ("block9/kernel", 9), ("block10/kernel", 6), ("a_head/kernel", 12)]
    ]
    assert found["rows"][0]["shape"] == (None if reduce else [5, 2])
    expected = {
        "weight_rms": [1, 4, 2, 0],
        "grad_rms": [3] * 4,
        "update_ratio": [1.5, 0.375, 0.75, 1],
    }
    assert list(statistics) == list(expected)
    for name, values in expected.items():
        assert statistics[name]["steps"] == [0, 2, 4]
        np.testing.assert_allclose(statistics[name]["values"], [values] * 3, rtol=1e-6)


def test_a_long_run_gives_evenly_spaced_steps_and_its_last_and_a_zoom_gives_all(server):
    with mc.run() as run:
        for step in range(1100):
            mc.snapshot("params", {"a": np.full(2, step / 1), "b": np.full(2, np.nan)}, step)
        mc.snapshot("loss", 1.0, 0)

    whole, thinned = layers_of(server, run)
    part, zoomed = layers_of(server, run, start=7, end=9)

    assert (whole["thinned"], part["thinned"]) == (True, False)
    assert thinned["weight_rms"]["steps"] == [*range(0, 1100, 4), 1099]
    assert zoomed["weight_rms"]["values"] == [[pytest.approx(n), None] for n in (7, 8, 9)]
    refused = server.http.get(f"/api/runs/{run.id}/layers?folder=loss")
    assert (refused.status_code, "mc.probe" in refused.text) == (404, True)
