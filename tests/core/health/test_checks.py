from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor_core.health import nan_scan, window
from monitor_core.health.examination import Memo
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import Bar

from harness import histories, memory, runs
from harness.memory import Table, findings


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def sampler(posterior, energy=None, name=""):
    shape = posterior.shape[:2]
    statistics = {
        "diverging": np.zeros(shape, bool),
        "energy": noise(*shape) if energy is None else energy,
    }
    draws = runs.draws({"a": posterior}, f"{name}posterior")
    return draws, runs.draws(statistics, f"{name}sample_stats")


def loss(begins, ends, steps=range(100), fit=0, chain=0):
    return runs.rows(steps, np.geomspace(begins, ends, len(steps)), "train/loss", chain, fit)


def test_the_first_value_that_is_not_finite_is_found_by_its_step():
    weights = np.zeros((2, 50, 3, 4))
    weights[0, 40:], weights[1, 31, 2, 1] = np.nan, -np.inf
    chains = [
        runs.rows(range(50), {"n": np.arange(50), "w": weights[c]}, "params", c) for c in (0, 1)
    ]
    later = runs.rows(range(50), np.where(np.arange(50) > 35, np.nan, 1), "loss")

    (finding,) = findings(later, *chains).values()

    assert finding.text == "w[2,1] in params is -inf at step 31 of chain 1. loss (step 36) follows."
    evidence = {"folder": "params", "leaf": 1, "element": 9, "chain": 1, "step": 31, "until": None}
    assert dict(finding.evidence) == evidence


@settings(max_examples=200)
@given(histories.histories(), st.sets(st.integers(0, 60), min_size=1), st.integers(1, 20))
def test_as_a_run_grows_the_first_current_nan_is_found_with_a_memo(rows, odd, pace):
    values = lambda form, number: {str(form): np.where(np.isin(number, list(odd)), np.nan, 1)}
    memo, counts = Memo(), [*range(pace, len(rows), pace), len(rows)]
    # A value that a chain opens with has not turned.
    for count in counts:
        for series in memory.run(*histories.blocks(rows[:count], values)).values():
            opened = series.rows.take(WALL_TIME, series.tracks.start_row) - runs.STARTED
            odd -= set(opened.tolist())

    for count in counts:
        run, memo = memory.run(*histories.blocks(rows[:count], values)), Memo(memo.dump())
        with patch.object(nan_scan, "BATCH_ROWS", 14):
            found = [each.evidence.step for each in memory.report(run, memo).findings]

        current = (
            own.values() for own, old in histories.expected(rows[:count]).values() if not old
        )
        assert found == sorted(row.step for own in current for row in own if row.number in odd)[:1]


def test_each_row_is_read_once_and_none_after_its_chain_has_blown_up():
    table, memo = Table(range(1000), 0, 0, np.where(np.arange(1000) < 250, 1, np.nan)), Memo()

    for count in range(100, 1001, 100):
        report = memory.report(memory.current({"x": table.rows(count)}), memo, live=True)

    assert (report.findings[0].evidence.step, table.values_read) == (250, 301)  # and the first


def test_a_nan_is_found_before_its_row_is_committed():
    table, memo = Table(range(9), 0, 0, np.where(np.arange(9) < 8, 1, np.nan)), Memo()

    found = memory.report(memory.current({"x": table.rows(fresh=3)}), memo, live=True).findings
    table.arrays[-1][8] = 1  # the server was killed, and another writer's rows took their place

    assert found[0].evidence.step == 8
    assert memory.report(memory.current({"x": table.rows()}), memo).findings == []


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("name", "values", "step"),
    [
        ("best_loss", [INF, INF, 3, 2, 1, 1], None),
        ("best_loss", [INF, INF, 3, NAN, NAN, NAN], 3),
        ("best_loss", [INF, INF, NAN, NAN, NAN, NAN], 2),
        ("best_loss", [INF, 3, 3, 3, INF, 3], 4),
        ("unused", [NAN] * 6, None),
        ("val_loss", [NAN] * 6, None),
        ("train_loss", [NAN] * 6, 0),
        ("train_loss", [NAN, 3, 2, 1, 1, 1], None),
        ("mask", [[0, -INF]] * 6, None),
        ("mask", [[0, -INF]] * 4 + [[NAN, -INF]] * 2, 4),
    ],
)
@pytest.mark.parametrize("batch", [2, 100])
def test_a_value_that_a_chain_opens_with_has_not_turned(name, values, step, batch):
    tree = {name: np.array(values, float), "other": np.ones(6)}

    with patch.object(nan_scan, "BATCH_ROWS", batch):
        found = findings(runs.rows(range(6), tree)).values()

    assert [each.evidence.step for each in found] == [step] * (step is not None)


def test_a_leaf_that_turns_comes_before_one_that_was_never_finite():
    tree = {"a": np.full(6, NAN), "loss": np.array([3, 2, 1, 1, NAN, NAN])}

    assert findings(runs.rows(range(6), tree))["non_finite"].leaf == "loss"


def test_a_gradient_that_begins_as_nan_is_blamed_before_the_loss_that_follows():
    blocks = (
        runs.rows([0], np.array([[NAN, 1]]), "grads"),
        runs.rows([0, 1], np.array([1, NAN]), "loss"),
    )

    assert findings(*blocks, live=True)["non_finite"].series == "grads"


def test_a_resumed_run_that_begins_with_a_nan_has_turned():
    before = runs.rows(range(5), {"w": np.ones(5), "best": np.array([INF, 2, 1, 1, 1])})
    after = runs.rows(range(5, 7), {"w": np.array([NAN, 1]), "best": np.full(2, INF)}, fit=1)

    found = findings(before, after)["non_finite"]

    assert (found.leaf, found.evidence.step) == ("w", 5)


def test_one_chain_that_was_never_finite_is_no_placeholder():
    values = noise(3, 9)
    values[1] = NAN

    assert findings(runs.draws({"w": values}, "params"))["non_finite"].evidence.chain == 1


def test_a_nan_goes_with_a_fresh_fit_of_another_shape():
    old, new = np.full((9, 2), np.nan), np.ones((5, 3))

    assert list(findings(runs.rows(range(9), old))) == ["non_finite"]
    assert findings(runs.rows(range(9), old), runs.rows(range(5), new, fit=1)) == {}


@pytest.mark.parametrize(
    ("spoilt", "order"),
    [
        ({"grads": 4, "inputs": 1, "act": 4}, ["inputs", "act", "grads"]),
        ({"grads": 4, "params": 1, "updates": 4}, ["params", "grads", "updates"]),
        ({"grads": 2, "params": 2}, ["grads", "params"]),
    ],
    ids=["in the inputs", "in one parameter", "recorded after the update"],
)
def test_series_that_turn_together_are_named_as_the_data_flows(spoilt, order):
    values = lambda count: np.array([np.ones(4), np.where(np.arange(4) < count, NAN, 1)])
    blocks = [runs.rows(range(2), values(count), name) for name, count in spoilt.items()]

    found = findings(*blocks, runs.rows(range(2), np.ones(2), "rate"))["non_finite"]

    assert [found.series, *(link.evidence.folder for link in found.links)] == order
    assert f"{order[-1]} turn" in found.text
    assert found.text.endswith("at the same step. rate stayed finite.")


def test_a_reduced_leaf_is_judged_by_its_count():
    figures = {"w/max": np.array([1, 1, NAN]), "w/nonfinite": np.int32([0, 0, 7])}

    found = findings(runs.rows(range(3), figures, "grads"))

    assert found["non_finite"].text == "7 values of w in grads are not finite at step 2 of chain 0."


@pytest.mark.parametrize(
    ("blocks", "soars"),
    [
        ([loss(1, 1e8)], True),
        ([loss(1, 1e-5)], False),
        ([loss(0.1, 0.01), loss(5000, 500, fit=1)], False),
        ([loss(0.1, 0.01), loss(5000, 500, range(100, 200), fit=1)], False),
        ([loss(5000, 0.1), loss(0.1, 1000, range(100, 200), fit=1)], True),
        ([loss(5000, 0.1), loss(0.1, 1000, fit=1)], True),
        ([loss(1, 1e9), loss(1e8, 1e9, range(90, 200), fit=1)], True),
        ([loss(1, 1e9), loss(1, 0.1, range(90, 200), fit=1)], False),
        ([loss(1, 1e9), loss(5000, 4000, range(5, 200), fit=1)], False),
        ([loss(0.1, 0.01), loss(5000, 500)], False),
        ([loss(0.1, 0.01), loss(5000, 500, chain=1)], False),
        ([loss(1, 1e8), loss(1, 0.1, chain=1)], True),
    ],
    ids=[
        *("rises", "falls", "refitted at another scale", "resumed at another scale"),
        *("rises after a resume", "rises in a refit", "stays high after a resume"),
        *("recovers", "rolled back", "run again", "chains in turn", "one chain of two"),
    ],
)
@pytest.mark.parametrize("read_rows", [7, 65_536])
def test_a_loss_is_held_against_the_beginning_of_its_own_attempt(blocks, soars, read_rows):
    with patch.object(window, "READ_ROWS", read_rows):
        assert list(findings(*blocks)) == ["blow_up"] * soars


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, True) for name in ("train_loss", "loss/train", "val/loss", "TrainLoss", "nll")),
        *((name, False) for name in ("loss_scale", "glossary", "loss/grad_norm", "accuracy")),
    ],
)
def test_a_loss_is_known_by_its_name(name, counts):
    assert ("blow_up" in findings(runs.rows(range(99), np.geomspace(1, 5e11, 99), name))) == counts


@pytest.mark.parametrize(
    ("start", "best", "end", "verdict"),
    [
        (2.3, 0.002, 900, "problems"),
        (2.3, 0.002, 2.3, "problems"),
        (1000, -50, 900, "problems"),
        (2.3, 1e-12, 1e-7, "ok"),
        (2.3, 0.3, 0.6, "ok"),
    ],
)
@pytest.mark.parametrize("read_rows", [200, 65_536])
def test_a_loss_that_loses_its_progress_is_found(start, best, end, verdict, read_rows):
    values = np.concatenate([best + (start - best) * 0.8 ** np.arange(700), np.full(300, end)])
    block = runs.rows(range(1000), values * (1 + noise(1000) / 50), "loss")

    with patch.object(window, "READ_ROWS", read_rows):
        assert memory.report(memory.run(block)).verdict == verdict


STEPS = np.arange(2000)
FALL, LATE = 12 * np.exp(-STEPS / 100), (STEPS - 1000).clip(0)
HEALTHY = {
    "gives back a little": FALL + LATE / 4000 + noise(2000) / 200,
    "has no noise": FALL + LATE / 4000,
    "noisy": FALL + 2 * noise(2000),
    "heavy-tailed": FALL + np.exp(1.5 * noise(2000)),
    "cyclic": FALL + 1.5 * (1 - np.cos(STEPS / 100)) + noise(2000) / 100,
    "a running mean": np.convolve(noise(2099), np.ones(100), "valid"),
    "held for an epoch": np.repeat(noise(40), 50),
    "rounded": np.round(noise(2000) / 3 - STEPS / 300),
}
BLOWN_UP = {
    "explodes": FALL + np.exp(LATE.clip(0, 300) / 20) + noise(2000) / 20,
    "back at its start": FALL + 12 * (LATE > 0) + noise(2000) / 4,
    "climbs": FALL + LATE / 10 + noise(2000) / 10,
    "never fell": noise(2000) + 50 * (LATE > 0),
    "chaotic": FALL + (LATE > 0) * 100 * np.exp(2 * noise(2000)),
}
UNITS = [(1, -2), (1, 0), (1, 5000), (1e-6, 0), (1e6, -1e9)]


def blows_up(values, resumed_at=None, name="loss", **beside):
    """In any units, which must agree."""
    found = set()
    for scale, offset in UNITS:
        tree = {path: scale * own + offset for path, own in {name: values, **beside}.items()}
        parts = np.split(np.arange(len(values)), [resumed_at] if resumed_at else [])
        blocks = [
            runs.rows(steps, {path: own[steps] for path, own in tree.items()}, fit=fit)
            for fit, steps in enumerate(parts)
        ]
        found.add("blow_up" in findings(*blocks, live=True))
    (verdict,) = found
    return verdict


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loss_is_never_a_blow_up_wherever_its_zero_lies(name):
    assert not any(blows_up(HEALTHY[name][:count]) for count in (10, 40, 300, 1200, 2000))
    assert not blows_up(HEALTHY[name], resumed_at=900)


@pytest.mark.parametrize("name", BLOWN_UP)
def test_a_blow_up_is_found_soon_wherever_the_zero_lies(name):
    values = BLOWN_UP[name]

    assert [blows_up(values[:count]) for count in (1000, 1120, 2000)] == [False, True, True]
    assert blows_up(values, resumed_at=900)


def test_a_loss_that_blew_up_in_its_first_steps_stays_found():
    assert blows_up(noise(2000) / 100 + (STEPS > 20) * 1000 * np.exp(noise(2000)))


@pytest.mark.parametrize(
    ("name", "values", "found"),
    [
        ("val_loss", FALL / 20 + LATE / 100 + noise(2000) / 100, False),
        ("val_loss", np.where(STEPS < 100, 0, 500 + np.repeat(FALL[::100], 100)), False),
        ("val_loss", FALL + LATE + noise(2000) / 100, True),
        ("entropy_loss", LATE / 1000 + noise(2000) / 1e7, False),
        ("kl_loss", np.exp(LATE / 20), True),
    ],
    ids=["overfits", "has a placeholder", "soars", "a term moves at last", "a term explodes"],
)
def test_another_loss_is_held_against_the_progress_of_the_training_loss(name, values, found):
    assert blows_up(values, name=name, train_loss=HEALTHY["noisy"]) == found


def test_figures_far_from_zero_have_the_digits_that_tell_them_apart():
    values = 5000 + FALL + 30 * (LATE > 0)

    text = findings(runs.rows(STEPS, values, "loss"))["blow_up"].text

    assert text == "loss fell from 5012 to 5000, and has risen to 5030 by step 1,999."


def test_neither_a_spike_nor_a_term_that_rises_is_a_blow_up():
    whole, term = np.geomspace(300, 90, 200), np.geomspace(0.001, 20, 200)
    whole[[50, 199]] = 1e9

    run = memory.run(runs.rows(range(200), {"loss": whole, "kl_loss": term}))

    assert [each.kind for each in memory.report(run, live=True).findings] == ["spike"]


def test_a_loss_that_soars_is_told_with_its_figures():
    values = np.repeat([2.0, 3.0, 7e4], [50, 50, 100])
    blocks = (
        runs.rows(range(200), values, "loss", 1),
        runs.rows(range(300), np.geomspace(2, 1, 300), "loss"),
    )

    text = findings(*blocks)["blow_up"].text

    assert text == "chain 1: loss has risen from 2 to 7e+04 by step 199."


def test_a_stuck_chain_is_found_with_its_stretch():
    draws = noise(4, 1000, 2)
    draws[2, 300:450] = draws[2, 300]

    stuck = findings(*sampler(draws, name="fit/"))["stuck"]

    assert stuck.text == "Chain 2 of fit/posterior did not move from step 300 to 449."


def test_an_energy_that_drifts_has_a_low_bfmi():
    energy = noise(4, 500)
    energy[3] = energy[3].cumsum()

    found = findings(*sampler(noise(4, 500), energy))

    expected = np.mean(np.diff(energy[3]) ** 2) / energy[3].var(ddof=1)
    assert list(found) == ["bfmi"]
    assert f"chain 3 of posterior is {expected:.2f}" in found["bfmi"].text


@pytest.mark.parametrize(
    ("statistics", "depth"),
    [
        ({"n_steps": 1023}, 10),
        ({"tree_depth": 10}, 10),
        ({"n_steps": 7}, None),
        ({"n_steps": 7, "max_tree_depth": 3}, 3),
        ({"n_steps": 1023, "max_tree_depth": 12}, None),
    ],
)
def test_trees_that_are_cut_off_are_found(statistics, depth):
    tree = {name: np.full((4, 500), value) for name, value in statistics.items()}
    next(iter(tree.values()))[:, 100:] = 3

    found = findings(runs.draws({"a": noise(4, 500)}), runs.draws(tree, "sample_stats")).values()

    text = f"400 of 2,000 transitions of posterior reached the greatest tree depth, {depth}."
    assert [each.text for each in found] == [text] * bool(depth)


def test_the_users_cut_leaves_an_unmarked_warm_up_out():
    draws = noise(4, 1000)
    draws[0, :300] += 9

    assert list(findings(*sampler(draws))) == ["r_hat", "ess"]
    assert findings(*sampler(draws), warmup=300) == {}


def test_few_draws_are_no_fault_until_the_run_has_ended():
    run, memo = memory.run(*sampler(noise(4, 40))), Memo()

    early, late = memory.report(run, memo, live=True), memory.report(run, memo)

    assert (early.verdict, early.outlooks[0].on_course) == ("not_judged", None)
    assert "ess" in [finding.kind for finding in late.findings]


def test_a_chain_that_is_left_out_is_owned_up_to():
    short = runs.rows(range(9), {"a": noise(9)}, "posterior", chain=2)

    report = memory.report(memory.run(runs.draws({"a": noise(2, 1000)}), short))

    assert report.notes == ["posterior: R-hat and ESS are of the longest 2 of its 3 chains."]


@pytest.mark.parametrize(
    ("quiet", "gap", "done", "stalled"),
    [(300, 1, 5, True), (5, 1, 5, False), (300, 100, 5, False), (300, 1, 9, False)],
    ids=["stalled", "just heard of", "always slow", "done"],
)
def test_a_run_has_stalled_when_its_rows_are_long_overdue(quiet, gap, done, stalled):
    bar = Bar(name="progress", chain=0, done=done, total=9, rate=None)
    block = runs.rows(range(5), np.ones(5), seconds=gap * np.arange(5))

    found = findings(block, live=True, quiet_seconds=quiet, bars={"progress": {0: bar}})

    assert ("stalled" in found) == stalled
