import numpy as np
import pytest

from monitor_core.analysis import finish
from monitor_core.analysis.estimates import Estimator
from monitor_core.health.convergence import reached
from monitor_core.health.examination import Memo, RunView
from monitor_core.protocol.messages import Converged
from monitor_server.diagnostics.passes import ConvergenceCheck

from harness import memory, runs

DRAWS = np.random.default_rng(0).normal(size=(4, 900))


def checks(*moments, criterion=None):
    """The draws with which a referee calls it converged, after each of these sets of blocks."""
    check, said = ConvergenceCheck(), []
    for blocks in moments:
        view = RunView(memory.run(*blocks), status="running")
        list(check.check(criterion or Converged(), None, view, Memo(), None))
        said.append(check.convergence and check.convergence.draws)
    return said


def good(count, chains=4, **options):
    return runs.draws({"a": DRAWS[:chains, :count]}, **options)


def test_it_must_hold_twice_in_a_row_with_new_draws_between():
    apart = runs.draws({"a": DRAWS[:, :600] + np.arange(4)[:, None]})
    moments = [good(500)], [good(500)], [apart], [good(700)], [good(800)], [good(800)]

    assert checks(*moments) == [None, None, None, None, 800, 800]


def test_a_new_fit_begins_the_count_again():
    assert checks([good(500)], [good(600)], [good(600), good(700, fit=1)]) == [None, 600, None]


def test_chains_that_are_still_warming_up_are_awaited():
    warmup = good(9, name="warmup_posterior")

    assert checks([warmup, good(800, 3)], [warmup, good(900, 3)]) == [None, None]


def test_an_element_with_a_nan_stands_in_its_way_and_a_constant_one_does_not():
    def beside(other):
        return ([runs.draws({"a": DRAWS[:, :n], "b": other[:, :n]})] for n in (800, 900))

    spoilt = DRAWS.copy()
    spoilt[2, 5] = np.nan

    assert checks(*beside(np.ones_like(DRAWS))) == [None, 900]
    assert checks(*beside(spoilt)) == [None, None]


def test_a_single_chain_must_agree_with_itself():
    def alone(chain):
        return ([runs.draws({"a": chain[np.newaxis, :n]})] for n in (3_500, 3_600))

    steady = DRAWS.ravel()
    widening = steady * np.where(np.arange(3_600) < 1_750, 1, 1.5)

    assert checks(*alone(steady)) == [None, 3_600]
    assert checks(*alone(widening), criterion=Converged(ess=10)) == [None, None]


def test_of_a_large_model_it_gives_the_worst_of_every_element():
    draws = np.random.default_rng(0).normal(size=(4, 300, 1_200))
    view = RunView(memory.run(runs.draws({"a": draws})), status="running")
    every = Estimator(np.moveaxis(draws, 2, 0))

    found = finish(reached(view, Memo(), 100, 1.1))

    assert found.r_hat == pytest.approx(every.r_hat().max())
    assert found.ess == pytest.approx(min(every.ess_bulk().min(), every.ess_tail().min()))
