"""What NumPyro's integration adds to single fits: a fit in batches, and labels from plates."""

import pickle
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import HMC, MCMC, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.mcmc import MCMCKernel

import monitor_client as mc
from monitor_client.integrations.numpyro import monitor
from monitor_client.lifecycle import active

from harness.cases import costly, thorough
from harness.stored import assert_same_bits

KEY = jax.random.key(0)
State = namedtuple("State", "i u rng_key")


class Walk(MCMCKernel):
    """Counts its iterations as NumPyro's kernels do, and is quick to compile."""

    sample_field = "u"

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return State(jnp.zeros(rng_key.shape, int), jnp.zeros(rng_key.shape), rng_key)

    def sample(self, state, model_args, model_kwargs):
        def move(i, u, key):
            key, noise = jax.random.split(key)
            return State(i + 1, u / 2 + jax.random.normal(noise), key)

        return (jax.vmap(move) if state.rng_key.ndim else move)(*state)


def model():
    with numpyro.plate("county", 3, dim=-2), numpyro.plate("floor", 2):
        z = numpyro.sample("z", dist.Normal())
        numpyro.deterministic("pair", jnp.stack([z] * 4, -1))
    with numpyro.plate("state", 3):
        numpyro.sample("three", dist.Normal(jnp.ones(3)).to_event(1))
        numpyro.deterministic("ambiguous", jnp.ones((3, 3)))
    numpyro.sample("free", dist.Normal(jnp.zeros(3)))


def make(kernel=None, extend=True, **options):
    options = {"num_warmup": 7, "num_samples": 40, "progress_bar": False, **options}
    return monitor(MCMC(kernel or Walk(), **options), extend=extend)


def batch(mcmc, state=None):
    """The draws of the next one."""
    mcmc.post_warmup_state = state = mcmc.last_state if state is None else state
    mcmc.run(KEY if state is None else state.rng_key)
    return mcmc.get_samples(group_by_chain=True)


def assert_one_fit(source, batches):
    draws = mc.to_arviz(source).posterior["value"]
    assert_same_bits(draws.values, np.concatenate(batches, axis=1))
    assert draws["draw"].values.tolist() == list(range(draws.shape[1]))


@pytest.mark.parametrize(
    "options",
    [
        {"num_chains": 2, "chain_method": "vectorized", "thinning": 3},
        pytest.param({}, marks=thorough),
        pytest.param({"num_chains": 2, "chain_method": "sequential"}, marks=thorough),
        pytest.param({"num_chains": 2, "chain_method": "parallel"}, marks=thorough),
        pytest.param({"num_chains": 2, "chain_method": jax.vmap}, marks=thorough),
    ],
)
@costly
def test_batches_are_one_fit_with_one_bar(record, caplog, options):
    mcmc = make(**options)

    run = record(lambda: [batch(mcmc) for _ in range(3)])

    assert_one_fit(run.folder, run.result)
    assert set(run["posterior"].attempt) == {0}
    assert mc.to_arviz(run.folder).warmup_posterior.sizes["draw"] == 7 // mcmc.thinning
    bar = run.attrs["bars"]["sampling"]["0"]
    assert bar["done"] == bar["total"] == 2 * (40 - 40 % mcmc.thinning) + 40
    assert not caplog.text


@costly
def test_a_resumed_run_goes_on_from_its_checkpoint_and_no_batch_counts_twice(server):
    with mc.run() as run:
        mcmc = make()
        batches = [batch(mcmc), batch(mcmc)]
        checkpoint = pickle.dumps(mcmc.last_state)
        batch(mcmc)  # lost to pre-emption

    with mc.run(resume=run.id):
        mcmc = make(num_samples=25)
        batch(mcmc, pickle.loads(checkpoint))
        batches += [batch(mcmc, pickle.loads(checkpoint)), batch(mcmc)]

    assert_one_fit(run.url, batches)


@thorough
def test_nuts_goes_on_in_a_new_process(script, server):
    code = """
    import pathlib, pickle, numpyro, numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS
    from monitor_client.integrations.numpyro import monitor

    def model():
        with numpyro.plate("county", 3):
            numpyro.sample("z", dist.Normal())

    saved = pathlib.Path("checkpoint")
    run_id, state, draws = pickle.loads(saved.read_bytes()) if saved.exists() else (None, None, [])
    mcmc = monitor(MCMC(NUTS(model), num_warmup=20, num_samples=40), extend=True)
    with mc.run(resume=run_id) as run:
        mcmc.post_warmup_state = state
        mcmc.run(state.rng_key if run_id else jax.random.key(0))
    draws += mcmc.get_samples()["z"].tolist()
    saved.write_bytes(pickle.dumps((run.id, mcmc.last_state, draws)))
    assert mc.to_arviz(run.url).posterior["z"].values.tolist() == [draws]
    """
    run_id = script(code).finish().run_id

    assert script(code).finish().run_id == run_id
    stored = mc.to_arviz(server.store / run_id).posterior
    assert (stored["draw"].values.tolist(), stored["z"].dims[-1]) == (list(range(80)), "county")


@costly
def test_a_checkpoint_that_is_resumed_without_its_warm_up_s_length_gets_a_warning(record, caplog):
    checkpoint = State(jnp.array(47), jnp.zeros(()), KEY)

    record(batch, make(num_warmup=0), checkpoint)

    assert "takes all 47 iterations" in caplog.text


@costly
def test_without_extend_one_hint_says_how_and_a_separate_warm_up_gets_none(record, caplog):
    mcmc = make(extend=False)
    record(lambda: (mcmc.warmup(KEY), mcmc.run(KEY)))
    assert not caplog.text

    run = record(lambda: [batch(mcmc) for _ in range(2)])

    assert_one_fit(run.folder, run.result[-1:])
    assert caplog.text.count("extend=True") == 1


@thorough
def test_a_fresh_fit_replaces_all_batches_and_jit_extends_too(record):
    mcmc = make()

    def fits():
        batch(mcmc), batch(mcmc)
        mcmc.warmup(KEY)
        first = batch(mcmc)
        return [first, jax.jit(lambda state: batch(mcmc, state))(mcmc.last_state)]

    run = record(fits)

    assert_one_fit(run.folder, run.result)


@costly
def test_plates_name_the_axes_and_what_the_user_says_wins(record):
    mcmc = make(HMC(model, num_steps=1, trajectory_length=None), num_warmup=0, num_samples=4)

    def fit():
        mc.describe("posterior", dims={"z": [None, "level"]}, coords={"county": ["a", "b", "c"]})
        batch(mcmc)

    data = mc.to_arviz(record(fit).folder).posterior

    assert {name: each.dims[2:] for name, each in data.data_vars.items()} == {
        "z": ("county", "level"),
        "pair": ("county", "floor", "pair_dim_2"),
        "three": ("state", "three_dim_1"),
        "ambiguous": ("ambiguous_dim_0", "ambiguous_dim_1"),
        "free": ("free_dim_0",),
    }
    assert_same_bits(data["z"].sel(county="b")[0], mcmc.get_samples()["z"][:, 1])
    assert "floor" in mc.open_run(record(batch, mcmc).folder)["posterior"].dims


@thorough
def test_plates_name_the_axes_of_a_guide_s_parameters(record):
    svi = monitor(SVI(model, AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO()))

    state = svi.init(KEY)
    assert active.opened() == ()

    run = record(lambda: svi.run(KEY, 2, progress_bar=False, init_state=state))

    assert mc.open_run(run.folder)["params"]["z_auto_loc"].dims[2:] == ("county", "floor")
    with pytest.raises(TypeError, match="extend is for an MCMC"):
        monitor(svi, extend=True)
