import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import monitor_client as mc
from monitor_client.lifecycle import active
from monitor_core.protocol.messages import Convergence, Receipt

from harness.processes import until


def test_a_loop_stops_on_a_listed_finding_but_a_resume_that_replaces_it_does_not(server):
    def step(i):
        mc.snapshot("loss", jnp.sqrt(20.0 - i), i, when=i < 30)
        return i + 1

    with mc.run(stop_on=["blow_up", "non_finite"]) as run:
        jax.lax.while_loop(lambda _: ~mc.should_stop(), step, 0)
    stopped = server.run(run.id)
    with mc.run(resume=run.id, stop_on="non_finite") as again:
        again.flush()
        until(lambda: server.http.get(f"/api/runs/{run.id}/health").json()["findings"])
        again.flush()
        mc.snapshot("loss", jnp.float32(1), 10)
        assert not mc.should_stop()

    assert stopped["status"] == "stopped"
    assert stopped["stop_reason"].startswith("Stopped on non_finite: loss is NaN at step 21")
    assert (server.run(run.id)["status"], server.run(run.id)["stop_reason"]) == ("finished", None)


def test_a_loop_finishes_on_convergence_which_does_not_hold_for_the_next_series(server):
    random = np.random.default_rng(0)

    def draw(name, steps):
        for step in itertools.islice(steps, 20):
            mc.snapshot(name, random.normal(size=4), step, chain=np.arange(4))
        return mc.should_stop()

    with mc.run(stop_on=[mc.Converged(ess=100, r_hat=1.05)]) as run:
        for name in ("a/posterior", "b/posterior"):
            steps = itertools.count()
            assert not draw(name, steps)
            until(lambda: draw(name, steps), pause=0.05)  # noqa: B023

    assert server.run(run.id)["status"] == "finished"
    assert server.run(run.id)["stop_reason"].startswith("Converged: with 4 chains of ")


def test_it_says_once_that_nothing_listens_and_that_there_are_no_draws(server, caplog, monkeypatch):
    monkeypatch.setattr("monitor_core.protocol.limits.LAST_FINDINGS_SECONDS", 600)
    with mc.run(stop_on=["non_finite", mc.Converged()]) as run:
        for step, loss in enumerate([1.0, np.nan]):
            mc.snapshot("loss", loss, step)

    for why in ("nothing has listened", "no series holds a sampler's draws"):
        assert caplog.text.count(why) == 1
    assert server.run(run.id)["status"] == "finished"


def test_the_first_of_several_sequential_chains_is_not_stopped_on_its_own(server, caplog):
    alone = Convergence(series=["posterior"], chains=1, draws=999, ess=999, r_hat=1, until=1e12)

    def stops(chains):
        mc.progress(0, 9, chain=0, chains=chains)
        active.current().backlog.settle()
        conditions.on_receipt(Receipt(alerts=(), convergence=alone))
        return bool(conditions.convergence)

    with mc.run(stop_on=[mc.Converged()]), pytest.MonkeyPatch.context() as patch:
        conditions = active.current().conditions
        patch.setattr(active.current()._sender.state, "_on_receipt", lambda _: None)
        assert [stops(chains) for chains in (1, 4, 4, None)] == [True, False, False, True]

    assert caplog.text.count("chains are sequential") == 1


def test_it_says_once_that_there_is_no_server(server, nowhere, caplog, capsys):
    with mc.run(server=nowhere, stop_on=["non_finite"]) as run:
        assert not mc.should_stop()
        run.flush()
    capsys.readouterr()

    assert caplog.text.count("stop_on cannot end this run while no server") == 1


@pytest.mark.parametrize(
    ("stop_on", "error", "said"),
    [
        (lambda: ["nan"], ValueError, "'nan', which is not a kind .* non_finite, dead_units, "),
        (lambda: [mc.Converged], TypeError, r"not a condition.*mc.Converged\(\)"),
        (lambda: True, TypeError, "must be a list"),
        (lambda: [mc.Converged(), mc.Converged(9)], ValueError, "more than one"),
        (lambda: [mc.Converged(r_hat=0.01)], ValueError, "r_hat must be .* above 1"),
        (lambda: [mc.Converged(ess=np.nan)], ValueError, "ess must be a finite number"),
        (lambda: [mc.Converged(ess="400")], TypeError, "ess must be"),
    ],
)
def test_a_condition_that_could_never_hold_is_refused(stop_on, error, said):
    with pytest.raises(error, match=said):
        mc.run(stop_on=stop_on())
