import time

import numpy as np
import pytest

from monitor_client.protocol.records import Bar

from harness import runs, wire
from harness.processes import until


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def sampler(posterior, energy=None, name=""):
    shape = posterior.shape[:2]
    statistics = {
        "diverging": np.zeros(shape, bool),
        "energy": noise(*shape) if energy is None else energy,
    }
    return runs.draws({"a": posterior}, f"{name}posterior"), runs.draws(
        statistics, f"{name}sample_stats"
    )


def test_the_first_value_that_is_not_finite_is_found_by_its_step(server):
    weights = np.zeros((2, 50, 3, 4))
    weights[0, 40:], weights[1, 31, 2, 1] = np.nan, -np.inf
    chains = [
        runs.rows(range(50), {"n": np.arange(50), "w": weights[c]}, "params", c) for c in (0, 1)
    ]
    loss = runs.rows(range(50), np.where(np.arange(50) > 35, np.nan, 1), "loss")

    (finding,) = runs.health(server, runs.store(server, loss, *chains))["findings"]

    assert finding["text"].startswith("w[2,1] in params is -inf at step 31 of chain 1.")
    evidence = {"folder": "params", "leaf": 1, "element": 9, "chain": 1, "step": 31, "until": None}
    assert finding["evidence"] == evidence


def test_a_finding_appears_while_the_run_goes_on_and_goes_when_its_rows_are_replaced(server):
    with runs.writer(server) as writer:
        writer.commit(1, runs.rows(range(9), np.ones(9)), time=time.time())
        assert runs.findings(server, writer.id) == {}

        writer.commit(2, runs.rows([9], np.array([np.nan])))
        until(lambda: "non_finite" in runs.findings(server, writer.id))

        writer.commit(3, runs.rows(range(5, 20), np.ones(15), fit=1), ending=wire.FINISHED)
        assert runs.findings(server, writer.id) == {}


def test_a_reduced_leaf_is_judged_by_its_count(server):
    run_id = runs.store(server, runs.rows(range(3), {"w/nonfinite": np.int32([0, 0, 7])}, "grads"))

    assert runs.findings(server, run_id)["non_finite"]["evidence"]["step"] == 2


@pytest.mark.parametrize(("growth", "kinds"), [(1.1, ["blow_up"]), (0.9, [])])
def test_a_loss_that_soars_is_noticed_while_it_is_finite(server, growth, kinds):
    run_id = runs.store(server, runs.rows(range(200), growth ** np.arange(200), "train/loss"))

    assert list(runs.findings(server, run_id)) == kinds


def test_a_stuck_chain_is_found_with_its_stretch(server):
    draws = noise(4, 1000, 2)
    draws[2, 300:450] = draws[2, 300]

    stuck = runs.findings(server, runs.store(server, *sampler(draws, name="fit/")))["stuck"]

    assert stuck["text"] == "Chain 2 of fit/posterior did not move from step 300 to 449."


def test_an_energy_that_drifts_has_a_low_bfmi(server):
    energy = noise(4, 500)
    energy[3] = energy[3].cumsum()

    found = runs.findings(server, runs.store(server, *sampler(noise(4, 500), energy)))

    expected = np.mean(np.diff(energy[3]) ** 2) / energy[3].var(ddof=1)
    assert list(found) == ["bfmi"]
    assert f"chain 3 of posterior is {expected:.2f}" in found["bfmi"]["text"]


def test_the_users_cut_leaves_an_unmarked_warm_up_out(server):
    draws = noise(4, 1000)
    draws[0, :300] += 9
    run_id = runs.store(server, *sampler(draws))

    assert list(runs.findings(server, run_id)) == ["r_hat", "ess"]
    assert runs.findings(server, run_id, warmup=300) == {}


def test_few_draws_are_no_fault_until_the_run_has_ended(server):
    with runs.writer(server) as writer:
        writer.commit(1, *sampler(noise(4, 40)), time=time.time())
        early = runs.health(server, writer.id)
        writer.commit(2, ending=wire.FINISHED)

    assert (early["findings"], "when the run ends" in early["notes"][0]) == ([], True)
    assert "ess" in runs.findings(server, writer.id)


@pytest.mark.parametrize(
    ("quiet", "gap", "done", "stalled"),
    [(300, 1, 5, True), (5, 1, 5, False), (300, 100, 5, False), (300, 1, 9, False)],
    ids=["stalled", "just heard of", "always slow", "done"],
)
def test_a_run_has_stalled_when_its_rows_are_long_overdue(server, quiet, gap, done, stalled):
    with runs.writer(server) as writer:
        bar = Bar(name="progress", chain=0, done=done, total=9, rate=None)
        block = runs.rows(range(5), np.ones(5), seconds=gap * np.arange(5))
        writer.commit(1, block, time=time.time() - quiet, bars=[bar])

        assert ("stalled" in runs.findings(server, writer.id)) == stalled
        writer.commit(2, ending=wire.FINISHED)


def test_a_run_that_cannot_be_read_is_not_called_healthy(server):
    run_id = runs.store(server, runs.rows([0], np.ones(1)))
    (server.store / run_id / "x/value/c.0").write_bytes(b"junk")

    assert list(runs.findings(server, run_id)) == ["unreadable"]
