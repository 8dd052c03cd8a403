"""The bars of a refit, from the loop to the server's answer and the terminal."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import pytest
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel

import monitor_client as mc
from monitor_client.integrations.numpyro import monitor

Count = namedtuple("Count", "x")


class Counting(MCMCKernel):
    """NumPyro compiles for each sequential chain, and its own kernels take seconds."""

    sample_field = "x"

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return Count(jnp.zeros(rng_key.shape))

    def sample(self, state, model_args, model_kwargs):
        return Count(state.x + 1)


def bars(server, run):
    run.flush()
    found = server.run(run.id)["bars"]
    assert all(bar["chain_count"] == len(bar["chains"]) for bar in found)
    return {bar["name"]: [(each["chain"], each["done"]) for each in bar["chains"]] for bar in found}


@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel"])
def test_a_refit_with_fewer_chains_has_fewer_bars(server, method):
    with mc.run("refit") as run:
        for chains in (4, 2, 1):
            options = {"num_chains": chains, "chain_method": method, "progress_bar": False}
            monitor(MCMC(Counting(), num_warmup=3, num_samples=5, **options)).run(jax.random.key(0))

            assert bars(server, run) == {
                "warmup": [(chain, 3) for chain in range(chains)],
                "sampling": [(chain, 5) for chain in range(chains)],
            }
            total = 5 * chains if method == "sequential" else 5
            assert server.run(run.id)["progress"]["sampling"] == {"done": total, "total": total}


def test_a_loop_of_the_users_that_is_run_again_with_fewer_chains_has_fewer_bars(server, capsys):
    with mc.run("again") as run:
        for chains in (4, 2):
            capsys.readouterr()
            for chain in range(chains):
                for step in range(5):
                    mc.progress(step, 5, chain=chain)
            assert bars(server, run) == {"progress": [(chain, 5) for chain in range(chains)]}

    terminal = capsys.readouterr().err
    assert "slowest of 2 chains" in terminal
    assert "slowest of 4 chains" not in terminal
    assert server.run(run.id)["bars"][0]["chains"][0].keys() == {"chain", "done", "total", "rate"}


def test_a_users_chains_in_turn_share_a_bar_that_ends_at_their_rows_and_is_resumed(server):
    @jax.jit
    def sample(chain, start, stop):
        def step(i, _):
            mc.snapshot("x", i, i, chain=chain)
            mc.progress(i, 2000, chain=chain, chains=4)

        jax.lax.fori_loop(start, stop, step, None)

    with mc.run("first") as run:
        sample(0, 0, 103)
    assert server.run(run.id)["progress"] == {"progress": {"done": 103, "total": 8000}}

    with mc.run(resume=run.id):
        sample(2, 1900, 2000)
        sample(3, 0, 7)
    assert server.run(run.id)["progress"] == {"progress": {"done": 6007, "total": 8000}}


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"chains": 4}, "as chain="),
        ({"chain": [0, 1], "chains": 2}, "side by side"),
        ({"chain": 4, "chains": 4}, "from chain=0"),
        ({"chain": 0, "chains": 0}, "number of chains"),
    ],
)
def test_a_wrong_number_of_chains_names_its_fix(options, fix):
    with pytest.raises(ValueError, match=fix):
        mc.progress(0, 5, **options)
