"""The checks of a training, on curves whose truth is known. ``benchmarks/cases`` has real ones."""

from unittest.mock import patch

import numpy as np
import pytest

from monitor_core.health import window
from monitor_core.protocol.records import EVERY_SERIES, Description, Layer

from harness import memory, runs

STEPS = np.arange(1000)
FALL = 0.2 + 2.1 * np.exp(-STEPS / 80)


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(STEPS))


def curve(name, values, every=1, first=0, **options):
    steps = np.arange(0, len(values), every)
    return runs.rows(first + steps, np.asarray(values, float)[steps], name, **options)


def spoilt(values, at, by):
    values = values.copy()
    values[at] = by
    return values


def report(*blocks, described=None, **fields):
    return memory.report(memory.run(*blocks, described=described), **fields)


def kinds(*blocks, **fields):
    return [each.kind for each in report(*blocks, **fields).findings]


LOSS = FALL * np.exp(noise() / 10)
FLAT = 1.7 + noise() / 10
EXPLODED = spoilt(2.4 + noise() / 20, slice(1, 9), 700 / np.arange(1, 9))


def test_green_says_what_improved_in_the_users_name_and_numbers():
    found = report(curve("train/loss", LOSS), curve("val/loss", FALL + 0.03, 20))

    assert (found.verdict, found.well) == ("ok", ["val/loss fell from 2.33 to 0.23."])


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("loss", FLAT, "loss stayed near 1.7"),
        ("loss", np.full(50, 1e308), "loss stayed near"),
        ("loss", EXPLODED, "It leapt to 700 at step 1. Lower the learning rate"),
        ("loss", EXPLODED[1:], "guessing among 10"),
        ("xent", np.log(7) + 0.3 * np.exp(-STEPS / 10) + noise() / 100, "guessing among 7"),
        ("ppl", 10 + 4 * np.exp(-STEPS / 10) + noise() / 100, "guessing among 10"),
        ("mse", 40 - STEPS / 3000, "Raise the learning rate"),
        ("elbo", noise() - 300, "elbo stayed near -300"),
        ("accuracy", 0.1 + noise() / 50, "accuracy stayed near 0.09"),
        ("return", 200 * np.exp(-(((STEPS - 400) / 150) ** 2)) + 20 + noise(), "and fell back"),
    ],
)
def test_an_aim_that_ends_no_better_is_not_learning(name, values, words):
    (found,) = report(curve(name, values)).findings

    assert (found.kind, found.severity) == ("not_learning", "problem")
    assert words in f"{found.text} {found.advice}"


def test_an_explosion_before_the_first_validation_is_not_its_start():
    assert kinds(curve("loss", EXPLODED), curve("val_loss", EXPLODED[1:], 20)) == ["not_learning"]


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_not_taken_for_learning_nor_learning_for_noise(seed):
    tails = np.exp(noise(seed))

    assert report(curve("loss", tails)).verdict != "ok"
    assert report(curve("loss", FALL * tails)).verdict == "ok"


@pytest.mark.parametrize(
    ("blocks", "fields"),
    [
        ([curve("loss", FLAT)], {"live": True}),
        ([curve("loss", FLAT)], {"status": "stopped"}),
        ([curve("loss", FLAT[:5])], {}),
        ([curve("loss", FLAT, first=5000)], {}),
        ([curve("loss", FLAT), curve("accuracy", 0.97 + noise() / 200)], {}),
        ([curve("d_loss", FLAT), curve("g_loss", FALL[::-1])], {}),
    ],
    ids=["early", "stopped", "a trial", "from a checkpoint", "trained before", "a GAN"],
)
def test_a_flat_loss_that_may_be_well_is_not_judged(blocks, fields):
    assert report(*blocks, **fields).verdict == "not_judged"


def test_a_running_loss_is_found_once_it_has_been_flat_for_long():
    assert kinds(curve("loss", np.tile(FLAT, 3)), live=True) == ["not_learning"]


def test_a_resumed_run_that_is_flat_keeps_its_gain():
    later = curve("loss", 0.5 + noise() / 1000, first=1000, fit=1)

    assert report(curve("loss", FALL), later).verdict == "ok"


@pytest.mark.parametrize("name", ["loss", "td_loss"])
def test_a_loss_may_rise_while_the_return_does(name):
    rising = (0.002 + 0.3 * np.exp(-STEPS / 10) + 5 * (STEPS / 1000) ** 2) * np.exp(noise() / 3)
    returns = 20 + STEPS / 2 + 10 * noise(1)

    assert report(curve(name, rising), curve("return", returns)).verdict == "ok"
    assert kinds(curve(name, rising), curve("return", 20 + noise()), live=True) == []


def test_a_goal_decides_whatever_the_loss_does():
    blocks = curve("loss", LOSS), curve("gap", FALL)

    assert report(*blocks, described={"gap": Description(goal="min")}).well[0].startswith("gap")
    assert kinds(*blocks, described={"gap": Description(goal="max")}) == ["not_learning"]


def test_a_loss_may_come_back_up_while_a_held_out_goal_improves():
    blocks = curve("loss", FALL + STEPS / 400), curve("eval/length", 20 + STEPS / 5, 10)

    assert report(*blocks, described={"eval/length": Description(goal="max")}).verdict == "ok"


def test_green_does_not_count_from_an_early_explosion():
    values = spoilt(FALL, slice(1, 5), 700)

    (said,) = report(curve("loss", values), curve("val_loss", values[1:], 20)).well

    assert said == "loss fell from 2.3 to 0.2."


def test_a_score_that_the_loss_leaves_behind_is_not_learning():
    (found,) = report(curve("loss", LOSS), curve("val/acc", 0.1 + noise() / 100, 20)).findings

    assert found.text.startswith("val/acc stayed near 0.09")


def test_the_lanes_that_did_not_learn_are_named_by_their_settings():
    lanes = [curve("return", 23 + noise(c) / 9 + STEPS * (c == 1), chain=c) for c in range(3)]
    described = {EVERY_SERIES: Description(chains={"lr": (1.0, 0.1, 0.01)})}

    (found,) = report(*lanes, described=described).findings

    assert found.text == "lr=1.0: return stayed near 23. lr=0.01: return stayed near 23."


def test_an_optimiser_is_told_to_name_its_aim_and_not_its_draws():
    (reason,) = report(curve("f", FALL)).unjudged

    assert "describe('f', goal=" in reason
    assert "draws" not in reason


@pytest.mark.parametrize("with_training", [True, False])
def test_overfitting_is_a_warning_at_the_best_step(with_training):
    held_out = curve("val/loss", FALL + 0.8 + (STEPS - 300).clip(0) / 250, 10)

    found = report(held_out, *[curve("train/loss", LOSS)] * with_training)

    assert (found.verdict, [each.kind for each in found.findings]) == ("warnings", ["overfit"])
    assert 270 <= found.findings[0].evidence.step <= 330


def test_a_held_out_loss_that_creeps_or_rises_with_the_training_loss_has_not_overfitted():
    restarts = FALL + 0.7 * (STEPS > 850)

    assert kinds(curve("loss", LOSS), curve("val_loss", FALL + 0.1 + STEPS / 9000, 10)) == []
    assert kinds(curve("loss", restarts), curve("val_loss", restarts + 0.1, 10)) == []


@pytest.mark.parametrize("rows", [[600], [600, 601, 602]])
@pytest.mark.parametrize("read_rows", [300, 601, window.READ_ROWS])
def test_a_spike_is_found_by_its_first_step_however_long_the_run(rows, read_rows):
    with patch.object(window, "READ_ROWS", read_rows):
        (found,) = report(curve("loss", spoilt(LOSS, rows, 9))).findings

    assert (found.kind, found.severity, found.evidence.step) == ("spike", "warning", 600)


@pytest.mark.parametrize("at", [200, 500, 700])
def test_a_slow_recovery_from_a_spike_takes_nothing_from_the_gain(at):
    quick = (0.05 + 2.3 * np.exp(-STEPS / 20)) * np.exp(noise() / 3)
    setback = np.interp(STEPS, [at - 1, at, at + 3, at + 80, at + 200], [0, 400, 2.5, 2, 0])

    assert kinds(curve("loss", quick + setback)) == ["spike"]


def test_a_modest_rise_is_a_spike_only_if_it_is_the_only_one():
    low = LOSS - 0.15
    bump = lambda at: np.interp(STEPS, [at, at + 5, at + 40], [0, 1, 0])

    assert kinds(curve("loss", low + bump(700))) == ["spike"]
    assert kinds(curve("loss", low + bump(700) + bump(350) / 2)) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_running_mean_of_returns_has_not_learnt_by_leaving_its_first_episode(seed):
    episodes = np.random.default_rng(seed).gamma(4, 5.5, 600)
    means = [episodes[max(n - 99, 0) : n + 1].mean() for n in range(600)]

    assert report(curve("mean_return", means)).verdict != "ok"


def test_neither_a_smaller_last_batch_nor_a_warm_restart_is_a_spike():
    last_batches = spoilt(spoilt(LOSS, slice(49, None, 50), 0.001), 599, 9)
    restarts = LOSS + 0.8 * np.exp(-(STEPS % 250) / 30) * (STEPS >= 250)

    assert kinds(curve("loss", last_batches)) == kinds(curve("loss", restarts)) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_loss_with_heavy_tails_or_a_slow_drift_never_blows_up(seed):
    for values in (np.exp(2 * noise(seed)), 3 + STEPS / 1000 + noise(seed) / 100):
        for count in (8, 12, 20, 40, 100, 400):
            assert "blow_up" not in kinds(curve("loss", values[:count]), live=True)


WELL = {"grad_rms": 0.01, "update_ratio": 1e-3, "update_lost": 0.1, "output_rms": 1, "dead": 0.2}


def probed(loss, since=0, dtype="float32", examples=64, muted=frozenset(), **statistics):
    """Four layers, which have ``statistics`` from a step on."""
    steps, own = STEPS[::100], {"dtype": dtype, "examples": examples, "file": "/a/train.py"}
    layers = [
        Layer(name=f"w{k}", kind="dense", shape=(8, 10), line=30 + k, depth=k, last=k == 3, **own)
        for k in range(4)
    ]
    tree = {
        name: np.where(steps[:, None] >= since, statistics.get(name, usual), np.full(4, usual))
        for name, usual in WELL.items()
    }
    blocks = runs.rows(steps, tree, "layers"), curve("loss", loss)
    return report(*blocks, described={"layers": Description(layers=layers)}, muted=muted).findings


def test_a_dead_layer_is_one_finding_with_its_line_its_cause_and_its_consequences():
    dead = {"since": 100, "dead": [0.2, 1, 0.2, 0], "grad_rms": [0, 0, 0, 0.01]}

    (found,) = probed(EXPLODED, **dead)

    assert found.text.startswith("w1 (train.py:31) has been dead since step 100")
    assert found.text.endswith("loss leapt to 700 at step 1.")
    assert (found.file, found.line, found.evidence.element) == ("/a/train.py", 31, 1)
    assert [each.kind for each in found.consequences] == ["not_learning"]
    assert probed(EXPLODED, muted={found.scope}, **dead) == found.consequences


FADING = [1e-9, 1e-7, 1e-4, 1e-2]


@pytest.mark.parametrize(
    ("loss", "statistics", "expected"),
    [
        (LOSS, {"dead": [0.2, 0.9, 0.2, 0]}, ("dead_units", "warning")),
        (LOSS, {"dead": [0.2, 0.9, 0.2, 0], "examples": 2}, None),
        (LOSS, {"dead": [0.6, 0.6, 0.6, 1]}, None),
        (FLAT, {"grad_rms": FADING}, ("vanishing_gradients", "problem")),
        (LOSS, {"grad_rms": FADING, "update_ratio": FADING}, ("vanishing_gradients", "problem")),
        (LOSS, {"grad_rms": [1e-5, 1e-4, 1e-3, 1e-2]}, None),
        (LOSS, {"grad_rms": FADING, "update_ratio": [0, 0, 1e-3, 1e-3], "update_lost": 0}, None),
        (FLAT, {"update_lost": 0.9, "dtype": "bfloat16"}, ("lost_updates", "problem")),
        (FLAT, {"update_lost": 0.9}, ("not_learning", "problem")),
        (LOSS, {"update_lost": 1, "dtype": "bfloat16", "since": 500}, None),
    ],
    ids=[
        *("most are dead", "a tiny batch", "sparse", "no gradient", "only the last layers learn"),
        *("Adam makes up for it", "frozen", "rounded away", "a rate too low", "a decayed rate"),
    ],
)
def test_a_fault_of_the_layers_is_told_from_what_is_meant(loss, statistics, expected):
    found = [(each.kind, each.severity) for each in probed(loss, **statistics)]

    assert found == [expected] * bool(expected)
