"""The checks that name a sampler's fault, on draws made with NumPy."""

import numpy as np
import pytest
from scipy import signal

from monitor_core.analysis import finish, tally
from monitor_core.health import convergence, outcome, summary
from monitor_core.health.examination import Memo, RunView
from monitor_core.protocol.records import EVERY_SERIES, Bar, Description, Model, Scope

from harness import memory, runs

SHAPE = 4, 1000


@pytest.fixture
def normal():
    luck = np.random.default_rng(0)
    return lambda *shape, size=SHAPE: luck.normal(size=(*size, *shape))


def slowly(noise, rho):
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)


def run_of(posterior, statistics=None, stage="", more=(), **described):
    blocks = [runs.draws(posterior, f"{stage}posterior"), *more]
    blocks += [runs.draws(statistics, f"{stage}sample_stats")] if statistics else []
    return memory.run(*blocks, described={"posterior": Description(**described)})


def judged(*trees, muted=(), live=False, bars=None, **options):
    return memory.report(run_of(*trees, **options), live=live, muted=set(muted), bars=bars or {})


def found(*trees, **options):
    return {each.kind: each for each in judged(*trees, **options).findings}


# Identical chains


@pytest.mark.parametrize("own_noise", [0, 0.3])
def test_a_chain_that_shares_its_random_numbers_is_a_copy(normal, own_noise):
    b = normal(2)
    b[3] = b[1] + own_noise * normal(2)[0]

    copy = found({"a": normal(), "b": b})["identical_chains"]

    assert (copy.evidence.chain, copy.leaf) == (3, "b")
    assert "chain 1 in b" in copy.text


def test_chains_that_swing_or_drift_or_rest_alike_are_no_copies(normal):
    rare = np.zeros(SHAPE)
    rare[:, 900] = 1
    tree = {
        "swings": slowly(normal(), -0.99),
        "drifts": normal() / 9 + np.arange(1000),
        "rare": rare,
    }

    assert "identical_chains" not in found(tree)


# Frozen parameters


def test_an_element_that_never_moves_is_frozen_and_not_counted(normal):
    z = normal(700)
    z[..., 650] = 2.0

    report = judged({"z": z})

    assert [(each.kind, each.evidence.element) for each in report.findings] == [("frozen", 650)]
    assert "R-hat and ESS of posterior (699 elements)" in report.judged


def test_constants_of_a_matrix_or_of_a_deterministic_site_are_no_fault(normal):
    x = normal(3, 9).astype("f4")
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    correlation = x @ x.swapaxes(-1, -2)
    tree = {"r": correlation, "factor": np.linalg.cholesky(correlation), "c": np.ones(SHAPE)}
    tree["loadings"] = np.tril(normal(4, 2))

    assert judged(tree, implied=Model(derived=("c",))).verdict == "ok"
    assert found(tree)["frozen"].leaf == "c"


def test_a_discrete_leaf_that_never_changes_is_only_a_warning(normal):
    tree = {"x": normal(), "k": np.full(SHAPE, 3)}
    indicators = {"on": np.stack([normal() > 0, normal() > 9], axis=-1).astype(float)}

    assert (judged(tree).verdict, found(tree)["frozen"].leaf) == ("warnings", "k")
    assert judged(indicators).verdict == "ok"
    assert judged(tree, ignore=("k",)).verdict == "ok"


# Modes, muting and ignoring


@pytest.mark.parametrize(("lower", "words"), [(0, "densities agree"), (5, "chain 2 is lower by 5")])
def test_chains_in_other_modes_are_named_and_their_densities_compared(normal, lower, words):
    odd = np.array([[0], [0], [1], [0]])

    every = found({"a": normal(), "x": normal() + 8 * odd}, {"lp": normal() - lower * odd})

    assert (every["modes"].evidence.chain, every["modes"].leaf) == (2, "x")
    assert words in every["modes"].text
    assert all("cannot help" in each.advice for each in every.values())


def test_random_walks_that_are_apart_are_no_modes(normal):
    assert list(found({"x": normal().cumsum(axis=1) + 500 * np.arange(4)[:, None]})) == [
        "r_hat",
        "ess",
    ]


def test_ignored_leaves_are_left_out_of_the_verdict_and_of_convergence(normal):
    spoilt = normal()
    spoilt[0, 500] = np.nan
    tree = {"x": normal(), "mix/mu": normal() + 9 * np.arange(4)[:, None], "mix/w": spoilt}
    reached = lambda **said: finish(
        convergence.reached(RunView(run_of(tree, **said)), Memo(), 400, 1.01)
    )

    report = judged(tree, ignore=("mix", "typo"))

    assert (report.verdict, report.diagnostics[0].r_hat.name) == ("ok", "x")
    assert any("has no leaf 'typo'" in note for note in report.notes)
    with np.errstate(all="ignore"):
        assert (bool(reached(ignore=("mix",))), reached()) == (True, None)


@pytest.mark.parametrize("size", [2, 600])
def test_the_others_that_fail_are_named_and_muting_one_shows_the_next(normal, size):
    tree = {"mu": slowly(normal(size), 0.999), "sigma": slowly(normal(501), 0.97)[..., : size + 1]}

    first = found(tree)["ess"]
    second = found(tree, muted=[first.scope])["ess"]

    assert (first.leaf, second.leaf, "; sigma[" in first.text) == ("mu", "sigma", True)
    assert "ess" not in found(tree, muted=[first.scope, second.scope])
    assert "ess" not in found(tree, muted=[Scope(kind="ess", series="posterior")])


def test_draws_that_are_not_to_be_judged_are_not_green(normal):
    report = judged({"x": normal() + np.arange(4)[:, None]}, draws=False)

    assert (report.verdict, "not judged as draws" in report.unjudged[0]) == ("not_judged", True)


# Divergences


def funnel(normal):
    scale = np.exp(normal())
    tree = {"a": normal(), "b": normal(5) * scale[..., None], "scale": scale, "z": normal(600)}
    return tree, scale < 0.2


@pytest.mark.parametrize(
    ("implied", "advice"),
    [(Model(parents={"b": ("scale",), "z": ("a",)}), "Non-centre b:"), (None, "funnel in b.")],
)
def test_divergences_name_the_scale_and_what_depends_on_it(normal, implied, advice):
    tree, diverging = funnel(normal)

    finding = found(tree, {"diverging": diverging}, implied=implied)["divergences"]

    limit = np.quantile(tree["scale"], 0.2)
    assert finding.text.endswith(f"100% have scale below {limit:.2g}, its lowest fifth.")
    assert (finding.leaf, finding.partner.leaf, advice in finding.advice) == ("scale", 1, True)


def test_they_are_found_at_the_top_of_the_last_element_of_many(normal):
    z = normal(900)

    finding = found({"z": z}, {"diverging": z[..., -1] > 2})["divergences"]

    assert (finding.evidence.element, "its highest fifth" in finding.text) == (899, True)
    assert "centre" not in finding.advice


@pytest.mark.parametrize(("above", "words"), [(1.5, "gather nowhere"), (3.2, "Too few")])
def test_divergences_at_random_name_no_parameter(normal, above, words):
    finding = found(funnel(normal)[0], {"diverging": normal() > above})["divergences"]

    assert (finding.leaf, finding.partner, words in finding.text) == (None, None, True)


# Energy


@pytest.mark.parametrize(
    ("kept", "sign", "kinds"), [(0.9, 1, []), (0, 1, ["bfmi"]), (0, -1, ["bfmi"])]
)
def test_a_momentum_that_persists_has_no_bfmi(normal, kept, sign, kinds):
    potential, kinetic = 5 * slowly(normal(), 0.98), slowly(normal(), kept)

    assert (
        list(found({"x": normal()}, {"energy": potential + kinetic, "lp": -sign * potential}))
        == kinds
    )


# The warm-up


def warming_up(normal, done, tree, total=1000, **statistics):
    cut = lambda own: {
        name: np.broadcast_to(x, (*SHAPE, *np.shape(x)[2:]))[:, :done] for name, x in own.items()
    }
    bars = {"warmup": {0: Bar(name="warmup", chain=0, done=done, total=total, rate=None)}}
    options = {"stage": "warmup_", "live": True, "bars": bars, "implied": Model(iterations=2000)}
    return found(cut({"other": normal(), **tree}), cut(statistics), **options)


def test_full_trees_are_judged_after_a_fair_chance_with_the_cause_and_the_time(normal):
    walk = normal().cumsum(axis=1)
    ridge = {"a": walk, "b": normal() / 1000 - walk}

    finding = warming_up(normal, 300, ridge, n_steps=1023)["tree_depth"]

    assert "a and b are almost collinear" in finding.text
    assert finding.text.endswith("the whole fit takes about 5 minutes.")  # 3,000 tenths of a second
    assert warming_up(normal, 299, ridge, n_steps=1023) == {}
    assert warming_up(normal, 300, ridge, total=400, n_steps=1023) == {}
    assert "tree_depth" in warming_up(normal, 200, ridge, total=200, n_steps=1023)


def test_scales_far_apart_are_named_once_adaptation_has_stopped_helping(normal):
    helped = (normal() * np.where(np.arange(1000) < 250, 1, 100)).cumsum(axis=1)

    assert warming_up(normal, 350, {"wide": helped}, n_steps=1023) == {}
    assert (
        "other varies by"
        in warming_up(normal, 900, {"wide": 9 * helped}, n_steps=1023)["tree_depth"].text
    )


def test_a_chain_far_slower_than_the_rest_is_found(normal):
    finding = warming_up(normal, 400, {}, n_steps=np.array([[7], [7], [255], [7]]))["stuck"]

    assert "chain 2 takes 255 gradients an iteration, and the others 7" in finding.text


@pytest.mark.parametrize(("rho", "kinds"), [(0.999, ["stuck"]), (0, [])])
def test_a_step_size_that_collapses_counts_only_if_the_chains_crawl(normal, rho, kinds):
    sizes = np.where(np.arange(1000) < 9, 1, 1e-6)

    assert (
        list(warming_up(normal, 400, {"x": slowly(normal(), rho)}, n_steps=5, step_size=sizes))
        == kinds
    )


def test_a_warm_up_is_forgiven_once_the_draws_are_well(normal):
    warmup = [
        runs.draws(t, f"warmup_{n}")
        for n, t in [
            ("posterior", {"x": normal()}),
            ("sample_stats", {"n_steps": np.full(SHAPE, 1023)}),
        ]
    ]

    assert judged({"x": normal()}, {"n_steps": np.full(SHAPE, 7)}, more=warmup).verdict == "ok"


def test_a_warm_up_among_the_draws_is_judged_too(normal):
    assert "tree_depth" in found(
        {"x": normal()}, {"n_steps": np.full(SHAPE, 1023)}, warmup=5000, live=True
    )


# Variational fits


@pytest.mark.parametrize(
    ("name", "sign", "variational", "pace", "verdict"),
    [
        ("loss", 1, True, 2000, "warnings"),
        ("elbo", -1, None, 2000, "warnings"),
        ("loss", 1, True, 50, "ok"),
        ("loss", 1, None, 2000, "ok"),
    ],
)
def test_a_variational_loss_that_still_falls_is_a_warning(
    normal, name, sign, variational, pace, verdict
):
    left = np.exp(-np.arange(1000) / pace)
    params = runs.rows(range(1000), {"settled": normal()[0], "mu": 20 - 20 * left}, "params")
    loss = runs.rows(range(1000), sign * (500 * left + normal()[0]), name)
    run = memory.run(
        loss, params, described={name: Description(implied=Model(variational=variational))}
    )

    report = memory.report(run)

    assert report.verdict == verdict
    assert all(each.text.endswith("Still on the move: mu.") for each in report.findings)
    assert memory.report(run, live=True).findings == []


@pytest.mark.parametrize(("slope", "kinds"), [(0.001, ["not_converged"]), (0, [])])
def test_a_parameter_that_goes_straight_on_shows_what_noise_hides(normal, slope, kinds):
    steps, wandering = np.arange(1000), normal(400)[0].cumsum(axis=0)
    loss = runs.rows(steps, 10 * normal()[0] + 500 * 0.9**steps, "elbo_loss")
    params = runs.rows(steps, {"mu": slope * steps, "z": wandering}, "params")

    assert list(memory.findings(loss, params)) == kinds


@pytest.mark.parametrize(("last", "kinds"), [(1.22, ["r_hat"]), (1.03, [])])
def test_an_estimate_is_held_to_its_own_r_hat_at_the_end(normal, last, kinds):
    tree = {
        "mean": 9 * 0.8 ** np.arange(200) + normal()[0, :200] / 99,
        "error_of_mean": np.ones(200),
    }
    tree["R_hat"] = np.repeat([1.3, last], 100)

    assert list(memory.findings(runs.rows(range(200), tree, "Energy"))) == kinds


# Odd draws


@pytest.mark.parametrize("seed", range(60))
def test_no_check_fails_on_odd_draws(seed):
    luck = np.random.default_rng(seed)
    size = luck.choice([1, 2, 3, 64], p=[0.3, 0.3, 0.3, 0.1]), luck.choice([1, 4, 7, 120, 330])

    def odd(*shape, dtype=None):
        x = luck.normal(size=(*size, *shape))
        spoilt = np.where(luck.random(x.shape) < 0.05, luck.choice([np.nan, np.inf, 0]), x)
        kinds = [
            x,
            x.cumsum(axis=1),
            0 * x,
            x[:1] + 0 * x,
            x[:, :1] + 0 * x,
            x + 20 * x[:, :1],
            spoilt,
        ]
        with np.errstate(all="ignore"):
            return kinds[luck.integers(len(kinds))].astype(
                dtype or luck.choice(["f2", "f4", "f8", "i4", "?"])
            )

    shapes = [(), (1,), (3,), (2, 2), (1, 1)]
    tree = {f"x{n}": odd(*shapes[luck.integers(len(shapes))]) for n in range(luck.integers(1, 4))}
    statistics = {name: odd(dtype="f4") for name in ("energy", "lp", "step_size")}
    statistics |= {"diverging": odd(dtype="f4") > 1, "n_steps": 1023 * (odd(dtype="f4") >= 0)}
    late = runs.rows(
        range(2), {k: np.resize(x[0], (2, *x.shape[2:])) for k, x in tree.items()}, "posterior", 99
    )
    options = {
        "stage": luck.choice(["", "warmup_"]),
        "live": bool(luck.integers(2)),
        "more": [late] * luck.integers(2),
        "warmup": luck.choice([None, None, 5, 320]),
        "ignore": ("x0",) * luck.integers(2),
        "implied": Model(derived=("x1",) * luck.integers(2), parents={"x2": ("x0",)}),
    }

    assert "unreadable" not in found(tree, statistics, **options)


# Sweeps, and ArviZ's other groups

PRIORS = {"prior": (0,) * 4 + (5,) * 4, "seed": (0, 1, 2, 3) * 2}
CENTRES = np.array(PRIORS["prior"])[:, np.newaxis]


def sweep(mu, statistics=None, chains=PRIORS):
    blocks = [runs.draws({"mu": mu})]
    blocks += [runs.draws(statistics, "sample_stats")] if statistics else []
    return memory.run(*blocks, described={EVERY_SERIES: Description(chains=chains)})


def converged(run):
    return finish(convergence.reached(RunView(run), Memo(), 400, 1.01))


def test_groups_with_posteriors_of_their_own_are_well_and_may_share_seeds(normal):
    run = sweep(np.tile(normal(), (2, 1)) + CENTRES)

    report = memory.report(run)

    assert report.verdict == "ok"
    figures = outcome.of(report).figures
    assert figures["r_hat"] < 1.01
    assert 3000 < figures["ess"] < 5000
    assert converged(run)[:2] == (8, 1000)
    (closing,) = summary.summaries(report, summary.ended(report, run))
    assert "(mu with prior=0). No finding." in closing.lines[0]


def test_a_fault_of_one_group_names_it_and_its_lanes(normal):
    mu, diverging = normal(size=(8, 1000)) + CENTRES, np.zeros((8, 1000), bool)
    mu[7] += 9
    mu[1] = mu[0]
    diverging[[2, 5, 6], 40] = True
    run = sweep(mu, {"diverging": diverging})

    by_kind = {each.kind: each for each in memory.report(run).findings}

    assert by_kind["modes"].text.startswith("prior=5: ")
    assert "prior=5 seed=2 near 5; prior=5 seed=3 near 14." in by_kind["modes"].text
    assert by_kind["r_hat"].evidence.chain == 4
    assert "prior=0 seed=1 has the same draws as prior=0 seed=0" in by_kind["identical_chains"].text
    assert by_kind["divergences"].text.startswith("prior=0: 1 of 4,000 transitions")
    assert by_kind["divergences"].text.endswith("also found with prior=5 (2 divergences).")
    assert converged(run) is None


def test_a_running_sweep_waits_for_the_groups_that_have_not_begun(normal):
    run = sweep(normal())

    assert memory.report(run, live=True).verdict == "not_judged"
    assert finish(convergence.reached(RunView(run, "running"), Memo(), 400, 1.01)) is None
    assert memory.report(run).verdict == "ok"


def test_of_hundreds_of_groups_only_the_first_are_judged_and_it_says_so(normal):
    run = sweep(normal(size=(300, 600)), chains={"prior": tuple(range(300))})

    report = memory.report(run)

    assert report.diagnostics[0].chains == 64
    assert any("first 64 of the 300 groups" in reason for reason in report.unjudged)
    assert converged(run) is None


@pytest.mark.parametrize("name", ["predictions", "log_likelihood", "prior", "observed_data"])
def test_another_group_of_a_fit_holds_no_metric_and_no_aim(normal, name):
    other = runs.draws({"loss": 5 + normal()}, name)
    run = run_of({"mu": normal()}, more=[other])

    assert (memory.report(run).verdict, tally.aim(run)) == ("ok", None)
    assert tally.aim(memory.run(other)) == f"{name}/loss"


def test_a_mode_is_never_near_minus_zero(normal):
    mu = normal() + np.array([[0], [0], [0], [9]])
    mu[:3] -= np.median(mu[:3], axis=1, keepdims=True) + 0.001

    assert "near 0;" in found({"mu": mu})["modes"].text
