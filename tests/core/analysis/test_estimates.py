import numpy as np
import pytest
from scipy import signal

from monitor_core.analysis import estimates
from monitor_core.analysis.estimates import Estimator


@pytest.mark.parametrize("shape", [(4, 1000), (2, 4), (3, 5), (2, 7), (1, 50), (3, 101)])
@pytest.mark.parametrize("rho", [-0.8, 0, 0.9, 1])
def test_the_estimates_are_arviz_s(shape, rho):
    draws = signal.lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=(4, *shape)))
    draws[1], draws[2], draws[3, 0, 1:] = draws[1].round(), draws[2] > draws[2].mean(), 1
    estimator, arviz = Estimator(draws), estimates.arviz()

    with np.errstate(all="ignore"):
        found = [estimator.r_hat(), estimator.ess_bulk(), estimator.ess_tail(), estimator.mcse()]
        expected = [
            [
                arviz.rhat(each) if len(each) > 1 else np.nan,
                arviz.ess(each, method="bulk"),
                arviz.ess(each, method="tail", prob=(0.05, 0.95)),
                arviz.mcse(each, method="mean"),
            ]
            for each in draws
        ]

    np.testing.assert_allclose(np.transpose(found), np.array(expected, float), rtol=1e-8)


def test_many_chains_get_arviz_s_nested_r_hat():
    draws = np.random.default_rng(0).normal(size=(128, 10)) + np.arange(128)[:, None] // 32

    expected = estimates.arviz().rhat_nested(draws, np.arange(128) // 8)

    np.testing.assert_allclose(Estimator(draws[None]).r_hat(), expected)
