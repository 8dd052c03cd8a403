import numpy as np
import pytest
from scipy import signal

from monitor_core.analysis import finish
from monitor_core.health import convergence, mixing
from monitor_core.health.examination import Memo, RunView
from monitor_core.protocol.records import Bar, Description

from harness import memory, runs


def wandering(rho, chains, draws, *shape):
    noise = np.random.default_rng(0).normal(size=(chains, draws + 200, *shape))
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)[:, 200:]


def report(draws, /, total=None, name="posterior", bar="bar", **described):
    """With ``total``, of a running fit."""
    done = draws.shape[1]
    bars = [Bar(name=bar, chain=c, done=done, total=total, rate=None) for c in range(len(draws))]
    run = memory.run(runs.draws({"z": draws}, name), described={name: Description(**described)})
    return memory.report(run, live=total is not None, bars={bar: dict(enumerate(bars))})


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(mixing, "ELEMENTS", 10)


def elsewhere(z):
    z[0] += 1


def wider(z):
    z[0] *= 3


def heavy_and_elsewhere(z):
    z /= np.roll(z, 1)
    z[0] += 2


def slow(z):
    z[:] = wandering(0.95, *z.shape)


def rare_values_together(z):
    z[:] = 1
    z[2, 100:130] = 0


@pytest.mark.parametrize(
    "harm", [elsewhere, wider, heavy_and_elsewhere, slow, rare_values_together]
)
def test_the_screen_finds_the_one_element_that_fails(small_rounds, harm):
    draws = wandering(0, 4, 500, 40, 50)
    harm(draws[:, :, 30, 7])

    found = report(draws)

    assert {each.evidence.element for each in found.findings} == {1507}
    assert found.notes == [
        "posterior: all elements were screened, and the worst 10 judged in full."
    ]


def test_among_many_healthy_elements_some_pass_the_threshold_by_chance():
    found = report(wandering(0.72, 4, 1000, 300))

    assert (found.verdict, found.diagnostics[0].r_hat.value > 1.015) == ("ok", True)
    assert "chance" in found.notes[0]


def test_the_same_r_hat_is_a_finding_where_chance_cannot_explain_it():
    draws = wandering(0, 4, 1000, 300)
    draws[0, :, 5] += 0.35

    (finding, *_) = report(draws).findings

    assert (finding.evidence.element, finding.title[:10]) == (5, "R-hat 1.01")


def test_too_few_effective_draws_throughout_are_no_chance():
    assert "ess" in [each.kind for each in report(wandering(0.85, 4, 1000, 100)).findings]


@pytest.mark.parametrize(
    ("rho", "total", "verdict", "on_course", "words"),
    [
        (0.85, 5000, "not_judged", True, "after 10% of its draws. It is on course"),
        (0.85, 550, "not_judged", False, "expect an ESS of about"),
        (0.999, 50_000, "not_judged", None, "too early"),
        (0.999, 1000, "problems", False, "not on course"),
        (0, 5000, "ok", True, "enough already"),
    ],
)
def test_a_running_fit_is_told_whether_it_is_on_course(rho, total, verdict, on_course, words):
    found = report(wandering(rho, 4, 500), total=total)

    (outlook,) = found.outlooks
    assert (found.verdict, outlook.on_course, words in outlook.text) == (verdict, on_course, True)


def test_chains_that_mix_but_disagree_are_found_however_much_is_to_come():
    draws = wandering(0, 4, 150) + np.array([[9], [0], [0], [0]])

    assert [each.kind for each in report(draws, total=10**6).findings] == ["modes", "r_hat"]


@pytest.mark.parametrize(("bar", "verdict"), [("bar", "problems"), ("warmup", "not_judged")])
def test_a_fit_whose_bar_is_full_is_judged_while_its_run_stays_open(bar, verdict):
    assert report(wandering(0.85, 4, 500), total=500, bar=bar).verdict == verdict


@pytest.mark.parametrize(
    ("rho", "draws", "offsets", "verdict", "words"),
    [
        (0.8, 30, 0, "ok", "nested R-hat and ESS"),
        (0.8, 30, np.arange(256) // 64, "problems", "Nested R-hat of z"),
        (0.5, 30, 5 * (np.arange(256) % 2), "problems", "places of their own"),
        (0.9, 10, 0, "not_judged", "too short"),
    ],
    ids=["healthy", "groups apart", "modes in turn", "too short to tell"],
)
def test_many_short_chains_are_judged_by_nested_r_hat(rho, draws, offsets, verdict, words):
    found = report(wandering(rho, 256, draws) + np.reshape(offsets, (-1, 1)))

    assert (found.verdict, words in found.model_dump_json()) == (verdict, True)


def test_a_position_is_taken_for_draws_unless_it_descends():
    descent = wandering(0, 4, 1, 2) * 0.8 ** np.arange(500)[:, None]
    unmixed = wandering(0.999, 4, 500, 2)

    assert report(descent, name="position").verdict == "not_judged"
    assert report(descent, name="position", draws=False).verdict == "ok"
    assert report(descent, name="position", draws=True).verdict == "problems"
    assert report(unmixed, name="position").verdict == "problems"


def reached(*blocks, ess=400, r_hat=1.01):
    with np.errstate(all="ignore"):
        return finish(convergence.reached(RunView(memory.run(*blocks)), Memo(), ess, r_hat))


def test_the_criterion_is_of_every_element_that_varies(small_rounds):
    tree = {"z": wandering(0, 4, 500, 100), "fixed": np.ones((4, 500))}

    found = reached(runs.draws(tree))

    assert (found.chains, found.draws, found.ess > 1000) == (4, 500, True)
    assert reached(runs.draws(tree), ess=found.ess + 1) is None
    assert reached(runs.draws(tree), r_hat=found.r_hat - 1e-6) is None
    tree["z"][0, 9, 50] = np.nan
    assert reached(runs.draws(tree)) is None


def test_the_criterion_is_of_all_chains_and_of_the_halves_of_a_single_one():
    draws = wandering(0, 2, 2000)
    late = runs.rows(range(5), {"z": np.zeros(5)}, "posterior", chain=2)
    drifting = draws[:1] + np.linspace(0, 1, 2000)

    assert reached(runs.draws({"z": draws}), late) is None
    assert reached(runs.draws({"z": draws[:1]})) is not None
    assert reached(runs.draws({"z": drifting}), ess=1) is None


def in_turn(draws, done, bar, first_bar=0, turns=4):
    """A running fit after ``done`` draws of all its chains, which run one after another."""
    length = draws.shape[1]
    counts = {c: min(done - c * length, length) for c in range(-(-done // length))}
    blocks = [runs.rows(range(n), {"z": draws[c, :n]}, "posterior", c) for c, n in counts.items()]
    bars = {
        c: Bar(name=bar, chain=c, done=n, total=length, rate=None, turns=turns)
        for c, n in counts.items()
        if c >= first_bar
    }
    return memory.run(*blocks), {bar: bars}


@pytest.mark.parametrize("bar", ["sampling", "progress"])
def test_chains_that_wait_for_their_turn_count(bar):
    draws = wandering(0.7, 4, 1000)
    draws[0] = wandering(0.88, 1, 1000)  # by itself, it has too few effective draws

    for done in (500, 820, 1000, 1040, 1600, 2000, 2520, 3000, 3200):
        run, bars = in_turn(draws, done, bar)
        found = memory.report(run, live=True, bars=bars)

        assert found.findings == []
        assert f"(aim: 400), after {done // 40}% of its draws" in found.outlooks[0].text
        assert found.verdict == "not_judged"


@pytest.mark.parametrize("first_bar", [0, 2], ids=["all at once", "resumed"])
def test_chains_in_turn_are_judged_when_the_last_has_ended(first_bar):
    run, bars = in_turn(wandering(0.95, 4, 1000), 4000, "sampling", first_bar)

    assert "ess" in [each.kind for each in memory.report(run, live=True, bars=bars).findings]


def test_a_chain_that_is_still_warming_up_counts():
    warmup = runs.draws({"z": wandering(0, 2, 50)}, "warmup_posterior")
    bars = {"sampling": {0: Bar(name="sampling", chain=0, done=1000, total=1000, rate=None)}}
    run = memory.run(warmup, runs.draws({"z": wandering(0.88, 1, 1000)}))

    found = memory.report(run, live=True, bars=bars)

    assert (found.findings, "after 50% of" in found.outlooks[0].text) == ([], True)


@pytest.mark.parametrize(("done", "chains"), [(1000, None), (3000, None), (4000, 4)])
def test_a_fit_has_not_converged_before_all_its_chains_have_run(done, chains):
    run, bars = in_turn(wandering(0, 4, 1000), done, "sampling")

    found = finish(
        convergence.reached(RunView(run, status="running", bars=bars), Memo(), 100, 1.05)
    )

    assert (found and found.chains) == chains
