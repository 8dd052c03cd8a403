import pickle
import threading
import time
from collections import namedtuple
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpyro.infer import AIES, HMC, MCMC, NUTS, SA, SVI, DiscreteHMCGibbs, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.mcmc import MCMCKernel

import monitor_client as mc
from monitor_client.integrations.numpyro import monitor

from harness.cases import combinations, costly, thorough
from harness.stored import Stored, assert_same_bits

KEY = jax.random.key(0)
Y = np.array([0.3, -1.2, 2.0], np.float32)


def model(y):
    scale = numpyro.sample("scale", dist.HalfNormal(2.0))
    loc = numpyro.sample("loc", dist.Normal(jnp.zeros(3), 1.0))
    numpyro.deterministic("shifted", 0.37 * scale * loc + 1)
    numpyro.sample("y", dist.Normal(loc, scale), obs=y)


def mixture(y):
    which = numpyro.sample("which", dist.Bernoulli(0.5))
    numpyro.sample("y", dist.Normal(numpyro.sample("loc", dist.Normal()) + which), obs=y)


WalkState = namedtuple("WalkState", "u rng_key")


class Walk(MCMCKernel):
    """A user's own kernel: no counter, no statistics, and quick to compile."""

    sample_field = "u"

    def __init__(self, size=2):
        self.size = size

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return WalkState(jnp.zeros((*rng_key.shape, self.size)), rng_key)

    def sample(self, state, model_args, model_kwargs):
        def move(u, key):
            key, noise = jax.random.split(key)
            return WalkState(0.9 * u + jax.random.normal(noise, u.shape), key)

        return (jax.vmap(move) if state.rng_key.ndim else move)(*state)


def make(kernel, bar=False, **options):
    mcmc = MCMC(kernel, **{"num_warmup": 11, "num_samples": 17, **options}, progress_bar=False)
    mcmc.progress_bar = bar  # its constructor turns the bar off under CI
    return mcmc


def assert_stored(run, name, expected, every=1, rounded=()):
    data = mc.open_run(run.folder)[name]
    expected = expected if isinstance(expected, dict) else {"value": expected}
    chains, draws = next(iter(expected.values())).shape[:2]
    assert data["chain"].values.tolist() == list(range(chains))
    assert data["step"].values.tolist() == list(range(0, draws, every))
    assert set(data.data_vars) == set(expected)
    assert data["mask"].all()
    for site, values in expected.items():
        if site in rounded:
            np.testing.assert_allclose(data[site].values, values[:, ::every], atol=5e-7)
        else:
            assert_same_bits(data[site].values, values[:, ::every])


def assert_same_samples(mcmc, plain):
    jax.tree.map(assert_same_bits, mcmc.get_samples(), plain.get_samples())
    assert type(mcmc.last_state) is type(plain.last_state)


@pytest.mark.parametrize(
    "method",
    ["parallel", *(pytest.param(each, marks=thorough) for each in ("sequential", "vectorized"))],
)
def test_nuts_is_unchanged_and_its_draws_and_statistics_are_stored(record, server, method):
    fields = ("energy", "potential_energy", "adapt_state.step_size", "num_steps", "accept_prob")
    plain, mcmc = (make(NUTS(model), num_chains=2, chain_method=method) for _ in range(2))
    plain.run(KEY, Y, extra_fields=fields)

    run = record(lambda: monitor(mcmc).run(KEY, Y, extra_fields=fields))

    assert_same_samples(mcmc, plain)
    assert_stored(run, "posterior", plain.get_samples(group_by_chain=True))
    extra = plain.get_extra_fields(group_by_chain=True)
    statistics = {
        "diverging": extra["diverging"],
        "energy": extra["energy"],
        "lp": -extra["potential_energy"],
        "step_size": extra["adapt_state.step_size"],
        "n_steps": extra["num_steps"],
        "acceptance_rate": extra["accept_prob"],
    }
    assert_stored(run, "sample_stats", statistics)
    assert len(run["warmup_posterior"].step) == len(run["warmup_sample_stats"].step) == 22
    bars = {bar["name"]: bar["chains"] for bar in server.run(run.id)["bars"]}
    done = {name: [(c["chain"], c["done"], c["total"]) for c in bar] for name, bar in bars.items()}
    assert done == {"warmup": [(0, 11, 11), (1, 11, 11)], "sampling": [(0, 17, 17), (1, 17, 17)]}


@pytest.mark.parametrize(
    ("kernel", "options", "statistics"),
    [
        (lambda: HMC(model, num_steps=3, trajectory_length=None), {"bar": True}, 6),
        pytest.param(lambda: SA(model), {}, 3, marks=thorough),
        (lambda: DiscreteHMCGibbs(HMC(mixture)), {}, 6),
        pytest.param(
            lambda: AIES(model), {"num_chains": 8, "chain_method": "vectorized"}, 1, marks=thorough
        ),
    ],
    ids=["HMC", "SA", "Gibbs", "AIES"],
)
@thorough
def test_other_kernels_record_what_they_have(record, kernel, options, statistics):
    plain, mcmc = make(kernel(), **options), make(kernel(), **options)
    plain.run(KEY, Y)

    run = record(lambda: monitor(mcmc).run(KEY, Y))

    assert_same_samples(mcmc, plain)
    # XLA may fuse the multiply-add of a deterministic site in only one of our code and NumPyro's.
    rounded = ["shifted"] if isinstance(plain.sampler, AIES) else []
    assert_stored(run, "posterior", plain.get_samples(group_by_chain=True), rounded=rounded)
    assert len(run["sample_stats"].leaves) == statistics


USUAL_FITS = [("sequential", True), ("vectorized", False)]


@pytest.mark.parametrize(
    ("method", "bar"),
    [
        pytest.param(method, bar, marks=() if (method, bar) in USUAL_FITS else thorough)
        for method in ("single", "sequential", "parallel", "vectorized", jax.vmap)
        for bar in (True, False)
    ],
)
@costly
def test_thinned_warmup_then_run_match_get_samples(record, server, method, bar):
    if method == "parallel" and jax.__version_info__ == (0, 8, 0):
        pytest.skip("this JAX's pmap often refuses another's result, also without monitor")
    options = {} if method == "single" else {"num_chains": 3, "chain_method": method}
    bar = bar and method is not jax.vmap
    plain, mcmc = (make(Walk(), bar, thinning=3, **options) for _ in range(2))

    def fit(mcmc):
        mcmc.warmup(KEY, collect_warmup=True)
        early = mcmc.get_samples(group_by_chain=True)
        assert type(mcmc.post_warmup_state) is WalkState
        mcmc.run(jax.random.key(1))
        return early

    early, run = fit(plain), record(fit, monitor(mcmc, every=2))

    assert_same_samples(mcmc, plain)
    assert_stored(run, "warmup_posterior", early, every=2)
    assert_stored(run, "posterior", plain.get_samples(group_by_chain=True), every=2)
    assert set(run["posterior"].attempt) == {0}
    assert {bar["chain_count"] for bar in server.run(run.id)["bars"]} == {mcmc.num_chains}


@costly
def test_every_thins_the_draws_and_sites_picks_them_under_a_name(record, capsys):
    mcmc = monitor(make(SA(model)), every=5, sites=["shifted"], name="fit")

    run = record(mcmc.run, KEY, Y)

    assert_stored(run, "fit.posterior", {"shifted": mcmc.get_samples(True)["shifted"]}, every=5)
    assert run["fit/sample_stats"].step.tolist() == list(range(17))
    mcmc.print_summary()
    assert "scale" in capsys.readouterr().out


@thorough
def test_it_works_in_64_bits_and_with_old_keys(record):
    with jax.enable_x64():
        mcmc = monitor(make(SA(model)))
        run = record(lambda: mcmc.run(jax.random.PRNGKey(0), Y, extra_fields=["~z.loc"]))

    assert run["posterior"].leaves["scale"].dtype == np.float64
    assert_stored(run, "posterior", mcmc.get_samples(group_by_chain=True))


def test_draws_too_large_for_the_buffer_are_stored_too(record):
    mcmc = monitor(make(Walk(40_000)))

    assert_stored(record(mcmc.run, KEY), "posterior", mcmc.get_samples(group_by_chain=True))


@costly
def test_fits_never_mix(record):
    first = monitor(make(Walk(), num_samples=30, num_chains=2, chain_method="sequential"))
    second = monitor(make(Walk(), num_chains=4, chain_method="parallel"))
    last = make(Walk())
    last.run(KEY)  # compiled before it is monitored

    def fits():
        for mcmc in (first, first, second, monitor(last)):
            mcmc.run(KEY)

    run = record(fits)

    assert np.bincount(run["posterior"].attempt).tolist() == [60, 60, 68, 17]
    assert_stored(run, "posterior", last.get_samples(group_by_chain=True))


def test_a_second_run_compiles_nothing(record):
    kernel, traces = Walk(), []
    sample = kernel.sample
    kernel.sample = lambda *arguments: traces.append(1) or sample(*arguments)
    mcmc = monitor(make(kernel))
    record(mcmc.run, KEY)
    traces.clear()

    assert len(record(mcmc.run, KEY)["posterior"].step) == 17
    assert not traces


def test_a_fit_under_jit_and_vmap_has_a_chain_for_each_lane(record):
    def fit(key):
        mcmc = monitor(make(Walk()))
        mcmc.run(key)
        return mcmc.get_samples()

    run = record(jax.jit(jax.vmap(fit)), jax.random.split(KEY, 2))

    assert_stored(run, "posterior", run.result)


def test_a_pickle_is_of_the_plain_object(record):
    mcmc = monitor(make(Walk()))
    record(mcmc.run, KEY)

    data = pickle.dumps(mcmc)

    assert b"monitor_client" not in data
    assert_same_samples(pickle.loads(data), mcmc)


@pytest.mark.parametrize("bar", [False, pytest.param(True, marks=thorough)])
@costly
def test_svi_is_unchanged_and_stores_its_losses_and_parameters(record, server, bar):
    plain, svi = (
        SVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO()) for _ in "ab"
    )
    expected = plain.run(KEY, 21, Y, progress_bar=bar)
    monitor(svi, every=10)

    run = record(lambda: [svi.run(KEY, 21, Y, progress_bar=bar) for _ in range(1 + bar)][-1])

    assert_same_bits(run.result.losses, expected.losses)
    assert_stored(run, "loss", expected.losses[np.newaxis])
    assert run["params"].step.tolist() == [0, 10, 20] * (1 + bar)
    assert set(run["loss"].attempt) == set(range(1 + bar))
    for name, value in expected.params.items():
        assert_same_bits(run["params"].leaves[name][-1], value)
    assert server.run(run.id)["progress"] == {"svi": {"done": 21, "total": 21}}


def stop_when_possible(server, run):
    def stop():
        server.await_run(run.id, stoppable=True)
        server.http.post(f"/api/runs/{run.id}/stop")

    threading.Thread(target=stop, daemon=True).start()


@pytest.mark.parametrize(
    ("method", "bar"),
    [("sequential", True), ("parallel", False), ("vectorized", True), (jax.vmap, False)],
)
@costly
def test_a_stopped_fit_raises_and_keeps_its_draws(server, caplog, method, bar):
    options = {"num_chains": 2, "chain_method": method, "num_warmup": 0}
    mcmc = monitor(make(Walk(), bar, num_samples=5_000_000, **options))

    with pytest.raises(mc.Stopped), mc.run() as run:  # noqa: PT012
        stop_when_possible(server, run)
        mcmc.run(KEY)

    jax.effects_barrier()
    assert server.run(run.id)["status"] == "stopped"
    assert not [entry for entry in caplog.records if entry.exc_info]
    draws = mc.open_run(run.url)["posterior"].sel(chain=0)
    count = int(draws["mask"].sum())
    plain = make(Walk(), num_samples=count, **options)
    plain.run(KEY)
    np.testing.assert_allclose(draws["value"][:count], plain.get_samples(True)[0], atol=1e-5)
    ahead = server.run(run.id)["bars"][0]["chains"][0]["done"] - count
    assert ahead in ((0, 1) if method is jax.vmap else (0,))  # its callbacks are in no order


def test_the_bar_of_a_stopped_thinned_fit_ends_at_its_draws_and_counts_every_chain(server):
    options = {"num_warmup": 0, "num_samples": 5_000_000, "thinning": 5}
    mcmc = monitor(make(Walk(), num_chains=3, chain_method="sequential", **options))

    with pytest.raises(mc.Stopped), mc.run() as run:  # noqa: PT012
        stop_when_possible(server, run)
        mcmc.run(KEY)

    found = server.run(run.id)
    bar = found["progress"]["sampling"]
    draws = [each["rows"] for each in found["series"] if each["folder"] == "posterior"]
    assert (bar["done"] // 5, bar["total"]) == (sum(draws), 15e6)


@pytest.mark.parametrize("bar", [False, pytest.param(True, marks=thorough)])
@costly
def test_a_stopped_svi_closes_a_run_that_no_block_will(server, bar):
    svi = monitor(SVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO()), every=999)
    stop_when_possible(server, run := mc.run())

    with pytest.raises(mc.Stopped, match=run.id):
        svi.run(KEY, 2_000_000, Y, progress_bar=bar)

    assert server.run(run.id)["status"] == "stopped"


def regression(x):
    numpyro.sample("x", dist.Normal(numpyro.sample("loc", dist.Normal())), obs=x)


def long_mcmc(bar):
    kernel = HMC(regression, num_steps=2, trajectory_length=None, adapt_step_size=False)
    return partial(monitor(make(kernel, bar, num_samples=500_000)).run, KEY)


def long_svi(bar):
    svi = SVI(regression, AutoNormal(regression), numpyro.optim.Adam(0.05), Trace_ELBO())
    return partial(monitor(svi).run, KEY, 500_000, progress_bar=bar)


@pytest.mark.parametrize(("fit", "bar"), combinations([long_mcmc, long_svi], [False, True]))
@costly
def test_a_fit_of_sharded_data_stops_on_every_device(server, caplog, fit, bar):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    x = jax.device_put(jnp.arange(8.0), NamedSharding(mesh, PartitionSpec("data")))
    stop_when_possible(server, run := mc.run())

    with pytest.raises(mc.Stopped), run:
        fit(bar)(x)

    jax.effects_barrier()
    state = server.run(run.id)
    assert state["status"] == "stopped"
    assert 0 < state["rows"] < 500_000
    assert not [entry for entry in caplog.records if entry.exc_info]  # no callback has raised


def test_a_run_stops_listening_when_its_fit_ends(server):
    with mc.run() as run:
        monitor(make(Walk())).run(KEY)
        run.flush()
        server.await_run(run.id, stoppable=False, status="running")


@costly
def test_mistakes_name_their_fix(record):
    with pytest.raises(TypeError, match=r"not NUTS. Write monitor\(MCMC"):
        monitor(NUTS(model))
    with pytest.raises(ValueError, match="every is 0"):
        monitor(make(Walk()), every=0)
    with pytest.raises(ValueError, match=r"'sigma'.*\['loc', 'scale', 'shifted'\]"):
        record(monitor(make(SA(model)), sites="sigma").run, KEY, Y)


def test_disabled_leaves_the_object_alone(monkeypatch):
    monkeypatch.setenv("JAX_MONITOR_DISABLED", "1")

    assert type(monitor(make(Walk()))) is MCMC


@costly
def test_a_vectorized_fit_can_be_run_again(record):
    plain, again = (make(HMC(model), num_chains=2, chain_method="vectorized") for _ in range(2))
    plain.run(KEY, Y)

    def cell_twice():
        for _ in range(2):
            monitor(again).run(KEY, Y)

    assert_stored(record(cell_twice), "posterior", plain.get_samples(group_by_chain=True))


class SlowWalk(Walk):
    """It leaves the server time to judge it."""

    def sample(self, state, model_args, model_kwargs):
        io_callback(lambda: time.sleep(0.001), None)
        return super().sample(state, model_args, model_kwargs)


@pytest.mark.parametrize(
    ("method", "chains", "thinning"),
    [
        ("parallel", 2, 3),
        pytest.param("vectorized", 3, 1, marks=thorough),
        pytest.param("parallel", 1, 2, marks=thorough),
    ],
)
def test_a_fit_that_has_converged_returns_its_draws_so_far_and_the_next_is_judged_afresh(
    server, method, chains, thinning
):
    options = {"num_chains": chains, "chain_method": method, "thinning": thinning}
    longest, odd = 100_000, 100_000 % thinning
    mcmc = monitor(make(SlowWalk(), bar=True, num_samples=longest, **options))
    with mc.run(stop_on=[mc.Converged(ess=50, r_hat=1.1)]) as run:
        for key in jax.random.split(KEY):
            mcmc.run(key, extra_fields=["u.real"])
            draws = mcmc.get_samples(group_by_chain=True)
            assert 50 < draws.shape[1] == mcmc.num_samples // thinning < longest // thinning

    plain = make(Walk(), num_samples=mcmc.num_samples + odd, **options)
    plain.run(key, extra_fields=["u.real"])
    for got in (MCMC.get_samples, MCMC.get_extra_fields, attrgetter("last_state")):
        assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), got(mcmc), got(plain)))
    assert_stored(Stored(server.store / run.id), "posterior", draws)
    state = server.run(run.id)
    assert (state["status"], state["error"]) == ("finished", None)
    assert state["stop_reason"].startswith(f"Converged: with {chains} chain")
    assert state["progress"]["sampling"] == dict.fromkeys(["done", "total"], mcmc.num_samples + odd)


def test_sequential_chains_run_in_full_and_say_once_that_they_cannot_stop_early(server, caplog):
    mcmc = monitor(make(Walk(), num_chains=2, chain_method="sequential"))
    with mc.run(stop_on=[mc.Converged()]):
        mcmc.run(KEY)
        mcmc.run(KEY)

    assert len(mcmc.get_samples()) == 34
    assert (caplog.text.count("stop_on"), caplog.text.count("chains are sequential")) == (1, 1)


def test_a_fit_is_stopped_on_a_finding(server):
    class Overflowing(SlowWalk):
        def sample(self, state, *arguments):
            return super().sample(state._replace(u=state.u * 100), *arguments)

    mcmc = monitor(make(Overflowing(), num_samples=100_000))
    with pytest.raises(mc.Stopped, match="on non_finite"), mc.run(stop_on=["non_finite"]) as run:
        mcmc.run(KEY)

    assert server.run(run.id)["status"] == "stopped"
    assert server.run(run.id)["stop_reason"].startswith("Stopped on non_finite: ")
