import arviz
import numpy as np
import pytest
from arviz_stats.base.array import array_stats
from scipy import signal, stats

from harness import runs


def wandering(seed, *shape):
    """Draws with the axes chain and draw, each correlated with the one before."""
    return signal.lfilter([1], [1, -0.7], np.random.default_rng(seed).normal(size=shape), axis=1)


def ask(server, run_id, route, **query):
    response = server.http.get(
        f"/api/runs/{run_id}/draws/{route}", params={"folder": "posterior", **query}
    )
    assert response.status_code == 200, response.text
    return response.json()


def assert_as_arviz(table, tree):
    data = arviz.convert_to_dataset(tree)
    summary = arviz.summary(data, round_to="none").rename(lambda name: name.replace(" ", ""))
    # ArviZ 1 takes other quantiles by default than the paper, Stan and its earlier versions do.
    tails = arviz.ess(data, method="tail", prob=(0.05, 0.95))
    summary["ess_tail"] = np.concatenate([each.values.ravel() for each in tails.values()])
    assert sorted(each["name"] for each in table["estimates"]) == sorted(summary.index)
    names = {"mcse": "mcse_mean", **{n: n for n in ("mean", "sd", "r_hat", "ess_bulk", "ess_tail")}}
    for estimate in table["estimates"]:
        own, theirs = (
            [estimate[n] for n in names],
            summary.loc[estimate["name"], list(names.values())],
        )
        np.testing.assert_allclose(own, theirs, rtol=1e-6, err_msg=estimate["name"])


def test_the_table_equals_arviz_on_the_draws_after_the_cut(server):
    tree = {"w": wandering(0, 4, 400, 2, 3), "scale": np.exp(wandering(1, 4, 400))}
    tree["w"][0] += 0.5
    run_id = runs.store(server, runs.draws(tree))

    table = ask(server, run_id, "table", warmup=100)

    assert_as_arviz(table, {name: each[:, 100:] for name, each in tree.items()})
    scale = table["estimates"][0]
    quantiles = np.quantile(tree["scale"][:, 100:], [0.05, 0.5, 0.95])
    np.testing.assert_allclose([scale["q5"], scale["q50"], scale["q95"]], quantiles)
    np.testing.assert_allclose(scale["ess_per_second"], scale["ess_bulk"] / 29.9)
    assert (table["chains"], table["draws"], table["divergences"]) == (4, 300, None)


def test_only_the_latest_fit_counts_and_a_chain_that_has_barely_begun_is_left_out(server):
    first, second = {"a": wandering(0, 3, 300) + 9}, {"a": wandering(1, 2, 200)}
    late = runs.rows(range(5), {"a": np.zeros(5)}, "posterior", chain=2, fit=1)

    table = ask(
        server, runs.store(server, runs.draws(first), runs.draws(second, fit=1), late), "table"
    )

    assert_as_arviz(table, second)
    assert table["left_out"] == 5


def test_ess_a_second_leaves_out_the_time_between_chains_that_ran_in_turn(server):
    values = wandering(0, 2, 101)
    chains = [
        runs.rows(range(101), values[c], "posterior", c, seconds=1000 * c + np.arange(101) / 10)
        for c in range(2)
    ]

    (estimate,) = ask(server, runs.store(server, *chains), "table")["estimates"]

    np.testing.assert_allclose(estimate["ess_per_second"], estimate["ess_bulk"] / 20)


def test_what_cannot_be_estimated_is_null(server):
    tree = {"fixed": np.ones((2, 9)), "odd": np.full((2, 9), np.inf), "z": np.ones((2, 9), complex)}
    run_id = runs.store(server, runs.draws(tree))

    fixed, odd = ask(server, run_id, "table")["estimates"]

    assert (fixed["mean"], fixed["r_hat"], odd["mean"], odd["ess_bulk"]) == (1, None, None, None)
    assert ask(server, run_id, "plots", leaf=0, other_leaf=1)["chains"] == []
    assert ask(server, run_id, "table", warmup=99)["estimates"] == []
    assert ask(server, run_id, "plots", leaf=0, other_leaf=1, warmup=99)["draws"] == 0


def test_a_large_leaf_is_paged_after_the_small_ones(server):
    tree = {"big": wandering(0, 1, 3, 30, 17), "small": wandering(1, 1, 3)}
    run_id = runs.store(server, runs.draws(tree))

    first, second = (ask(server, run_id, "table", offset=offset) for offset in (0, 500))

    assert (first["estimates"][0]["name"], first["elements"], len(first["estimates"])) == (
        "small",
        511,
        500,
    )
    means = [each["mean"] for page in (first, second) for each in page["estimates"]][1:]
    np.testing.assert_allclose(means, tree["big"].mean(axis=(0, 1)).ravel())


def test_the_table_is_sorted_and_searched_over_all_its_pages(server):
    tree = {"z": wandering(0, 2, 20, 1100), "w2": wandering(1, 2, 20), "w10": wandering(2, 2, 20)}
    tree["z"][0, :, 1050] += 99
    tree["z"][..., 7] = 0
    run_id = runs.store(server, runs.draws(tree))
    names = lambda **query: [e["name"] for e in ask(server, run_id, "table", **query)["estimates"]]

    pages = [ask(server, run_id, "table", order="-r_hat", offset=at) for at in (0, 500, 1000)]
    *r_hats, constant = [each["r_hat"] for page in pages for each in page["estimates"]]
    holding = ask(server, run_id, "table", leaf=0, element=700)

    assert (r_hats, constant, len(r_hats)) == (sorted(r_hats, reverse=True), None, 1101)
    assert names(order="-mean")[0] == "z[1050]"
    assert names(order="name")[:3] == ["w2", "w10", "z[0]"]
    assert names(query="Z 105") == ["z[105]", *(f"z[{at}]" for at in range(1050, 1060))]
    assert (holding["offset"], holding["estimates"][202]["name"]) == (500, "z[700]")


def test_the_plots_show_the_draws_and_mark_the_divergent_ones(server):
    a, b = wandering(0, 2, 200), np.random.default_rng(0).integers(3, size=(2, 200, 2))
    diverging = np.zeros((2, 200), bool)
    diverging[1, 17] = True
    run_id = runs.store(
        server, runs.draws({"a": a, "b": b}), runs.draws({"diverging": diverging}, "sample_stats")
    )

    plots = ask(server, run_id, "plots", leaf=0, other_leaf=1, other_element=1)
    shares = ask(server, run_id, "plots", leaf=1, other_leaf=0)["chains"][0]["density"]

    chain = plots["chains"][1]
    ranks = stats.rankdata(a).reshape(a.shape)[1]
    assert chain["ranks"] == np.bincount((ranks.astype(int) - 1) // 20, minlength=20).tolist()
    lagged = np.correlate(*[a[1] - a[1].mean()] * 2, "full")[199:300]
    np.testing.assert_allclose(chain["autocorrelation"], lagged / lagged[0], atol=1e-9)
    np.testing.assert_allclose(
        chain["density"], np.interp(chain["grid"], *array_stats.kde(a[1])[:2]), atol=0.01
    )
    np.testing.assert_allclose(shares, np.bincount(b[0, :, 0]) / 200)
    assert plots["divergent"] == {"x": [a[1, 17]], "y": [b[1, 17, 1]], "chain": [1], "step": [17]}
    assert plots["pair"]["x"] == a[~diverging].tolist()


def test_draws_that_differ_only_in_their_last_bit_have_a_density(server):
    run_id = runs.store(server, runs.draws({"a": 1 + 2e-16 * (wandering(0, 1, 50) > 0)}))

    (chain,) = ask(server, run_id, "plots", leaf=0, other_leaf=0)["chains"]

    assert max(chain["density"]) > 1 / 3e-16


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({"folder": "../x"}, 404, "no series"),
        ({"leaf": 1}, 404, "no such real element"),
        ({"element": 1}, 404, "no such real element"),
        ({"element": -1}, 422, "greater than or equal"),
    ],
)
def test_a_bad_question_gets_a_clear_answer(server, query, status, words):
    run_id = runs.store(server, runs.draws({"a": np.ones((1, 1))}))
    query = {"folder": "posterior", "leaf": 0, "other_leaf": 0, **query}

    response = server.http.get(f"/api/runs/{run_id}/draws/plots", params=query)

    assert (response.status_code, words in response.text) == (status, True)


@pytest.mark.parametrize("every", [1, 10])
def test_there_is_an_ess_per_gradient_only_if_every_transition_was_counted(server, every):
    steps = every * np.arange(100)
    draws = runs.rows(steps, wandering(0, 1, 100)[0], "posterior")
    counts = runs.rows(steps, {"n_steps": np.full(100, 7)}, "sample_stats")

    (found,) = ask(server, runs.store(server, draws, counts), "table")["estimates"]

    assert found["ess_per_gradient"] == (None if every > 1 else found["ess_bulk"] / 700)
