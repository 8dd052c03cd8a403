import itertools

import arviz as az
import matplotlib
import numpy as np
import pytest

import monitor_client as mc

from harness import wire
from harness.processes import until

DRAWS = np.random.default_rng(0).normal(size=(3, 40, 2))


def rows(name, lengths, tree=lambda x: {"theta": x, "a/b": x[:, 0]}, every=1):
    return [
        wire.block(range(0, n, every), tree(DRAWS[chain, :n:every]), name, chain)
        for chain, n in enumerate(lengths)
    ]


def statistics(name, lengths):
    return rows(name, lengths, lambda x: {"diverging": x[:, 0] > 1})


@pytest.fixture
def convert(server):
    return lambda blocks, **options: mc.to_arviz(
        server.store / wire.store_run(server, *blocks), **options
    )


def test_thinned_draws_are_aligned_with_their_statistics_and_labelled(convert):
    blocks = rows("fit/posterior", [40] * 3, every=2) + statistics("fit/sample_stats", [40] * 3)
    labels = {"coords": {"school": ["A", "B"]}, "dims": {"theta": ["school"]}}

    data = convert(
        blocks + rows("fit/warmup_posterior", [5] * 3),
        posterior="fit/posterior",
        warmup=10,
        **labels,
    )

    np.testing.assert_array_equal(data.posterior["theta"], DRAWS[:, 10::2])
    np.testing.assert_array_equal(data.sample_stats["diverging"], DRAWS[:, 10::2, 0] > 1)
    assert data.warmup_posterior["theta"].shape == (3, 5, 2)
    assert set(az.summary(data).index) == {"theta[A]", "theta[B]", "a.b"}


def test_a_run_that_was_killed_halfway_feeds_summary_and_plot_trace(script, server):
    client = script("""
        def step(i, key):
            key, noise = jax.random.split(key)
            draw = jax.random.normal(noise, (2,))
            where = {"chain": jnp.arange(2), "when": jnp.array([True, i < 50])}
            mc.snapshot("posterior", {"mu": draw}, i, **where)
            mc.snapshot("sample_stats", {"diverging": draw > 2}, i, **where)
            return key
        jax.lax.fori_loop(0, 10**9, step, jax.random.key(0))
    """)
    url = f"{server.url}/runs/{client.run_id}"
    stored = lambda: server.http.get(f"/api/runs/{client.run_id}/zarr/zarr.json")
    until(lambda: stored().is_success and len(mc.open_run(url).children) == 2)
    until(lambda: mc.open_run(url)["sample_stats"].sizes["step"] > 50)
    client.kill()

    with pytest.warns(UserWarning, match="chain 1 has 50 draws"):
        data = mc.to_arviz(url)

    assert data.posterior["mu"].shape == data.sample_stats["diverging"].shape == (2, 50)
    assert np.isfinite(az.summary(data)["r_hat"].astype(float)).all()
    matplotlib.use("agg")
    assert az.plot_trace(data) is not None
    assert mc.to_arviz(url, chains=[0]).posterior.sizes["draw"] > 50


def test_ragged_chains_are_told_of_with_the_way_to_the_dashboards_draws(convert):
    blocks = rows("posterior", [40, 40, 3])
    said = r"share: 3 chains × 3 draws\. The dashboard .* 2 chains × 40 draws\. .*chains=\[0, 1\]"

    with pytest.warns(UserWarning, match=said):
        assert convert(blocks).posterior["theta"].shape == (3, 3, 2)
    assert convert(blocks, chains=[0, 1]).posterior["theta"].shape == (2, 40, 2)


def test_statistics_that_cannot_be_aligned_are_left_out_with_a_warning(convert):
    with pytest.warns(UserWarning, match="sample_stats is left out"):
        data = convert(rows("posterior", [40] * 2) + statistics("sample_stats", [40]))

    assert data.posterior.sizes["draw"] == 40
    assert not hasattr(data, "sample_stats")


@pytest.mark.usefixtures("server")
def test_of_two_models_the_later_fit_is_taken():
    with mc.run() as run:
        mc.snapshot("posterior", {"old": 1.0}, 0)
    with mc.run(resume=run.id):
        mc.snapshot("posterior", {"draw": 2.0}, 0)

    assert list(mc.to_arviz(run).posterior.data_vars) == ["draw_"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"posterior": "draws"}, r"Pass one of these as posterior: \['posterior'\]"),
        ({"warmup": 40}, "Lower warmup"),
        ({"chains": [5]}, r"Choose from \[0, 1\]"),
        ({"dims": {"mu": ["k"]}}, "The variables are"),
        ({"dims": {"theta": ["k"]}, "coords": {"k": list("abcd")}}, "4 labels for 'k'"),
    ],
)
def test_mistakes_name_their_fix(convert, options, advice):
    with pytest.raises(ValueError, match=advice):
        convert(rows("posterior", [40] * 2), **options)


def test_a_leaf_may_have_the_name_of_another_s_dimension(convert):
    data = convert(rows("posterior", [40] * 3, lambda x: {"x": x, "x_dim_0": x[:, 1]}))

    np.testing.assert_array_equal(data.posterior["x"], DRAWS)
    np.testing.assert_array_equal(data.posterior["x_dim_0"], DRAWS[..., 1])


def test_particles_are_resampled_by_their_weights_with_their_statistics(convert):
    particles = np.random.default_rng(0).normal(size=(2, 2000))
    weights = np.exp([[1], [0]] * particles)  # the first chain's mean moves to 1
    weights /= weights.sum(1, keepdims=True)
    blocks = [
        wire.block(range(2000), tree, name, chain)
        for chain, (x, w) in enumerate(zip(particles, weights, strict=True))
        for name, tree in {
            "posterior": {"x": x, "pair": np.stack([x, -x], 1)},
            "sample_stats": {"particle_weight": w, "lp": 2 * x},
        }.items()
    ]

    data, again = convert(blocks), convert(blocks)

    x, weighted = data.posterior["x"], data.sample_stats["particle_weight"]
    assert x.mean("draw").values == pytest.approx((particles * weights).sum(1), abs=0.02)
    assert x.weighted(weighted).mean().item() == pytest.approx(x.mean().item())
    assert x.values[1].tolist() == particles[1].tolist()
    assert (data.sample_stats["lp"] == 2 * x).all()
    assert (data.posterior["pair"][..., 1] == -x).all()
    assert x.equals(again.posterior["x"])


def test_the_other_groups_that_arviz_knows_come_too_so_that_loo_works(server):
    rng = np.random.default_rng(0)
    y, mu, chains = rng.normal(size=5), rng.normal(size=(300, 2)) / 3, np.arange(2)
    likelihood = -((y - mu[..., np.newaxis]) ** 2) / 2
    with mc.run() as run:
        mc.snapshot("observed_data", {"y": y}, 0)
        mc.describe("posterior", warmup=100)
        mc.describe("log_likelihood", dims={"y": ["case"]}, coords={"case": list("abcde")})
        for step in range(300):
            mc.snapshot("posterior", {"mu": mu[step]}, step, chain=chains)
            mc.snapshot("log_likelihood", {"y": likelihood[step]}, step, chain=chains)
            mc.snapshot(
                "posterior_predictive", {"y": likelihood[step]}, step, chain=chains, every=10
            )
            mc.snapshot("prior", {"mu": mu[step, 0]}, step, when=step < 7)

    data = mc.to_arviz(run.url)

    assert (
        data.log_likelihood["y"].sel(case="b").values.tolist() == likelihood[100:, :, 1].T.tolist()
    )
    assert data.warmup_log_likelihood["y"].shape == (2, 100, 5)
    assert data.posterior_predictive["draw"].values.tolist() == list(range(100, 300, 10))
    assert (data.prior["mu"].shape, data.observed_data["y"].values.tolist()) == ((1, 7), y.tolist())
    assert az.loo(data, pointwise=True).pareto_k.shape == (5,)


def test_a_log_likelihood_of_an_earlier_fit_is_left_out(server):
    with mc.run() as run:
        for names in (["posterior", "log_likelihood"], ["posterior"]):
            for step, name in itertools.product(range(5), names):
                mc.snapshot(name, {"x": step / 2}, step)
            run.flush()

    assert not hasattr(mc.to_arviz(run.url), "log_likelihood")
