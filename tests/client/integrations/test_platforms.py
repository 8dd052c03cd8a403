"""Each integration lowers for CUDA and TPU, to callbacks that these platforms have."""

import blackjax
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import HMC, MCMC, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import monitor_client as mc
from monitor_client.integrations._monitor import Monitor

from harness.platforms import PLATFORMS, callbacks_on

pytestmark = pytest.mark.parametrize("platform", PLATFORMS)


def model():
    numpyro.sample("x", dist.Normal())


def mcmc(key):
    fit = MCMC(HMC(model), num_warmup=2, num_samples=2, progress_bar=False)
    mc.integrations.numpyro.monitor(fit).run(key)


def svi(key):
    fit = SVI(model, AutoDelta(model), numpyro.optim.SGD(0.1), Trace_ELBO())
    mc.integrations.numpyro.monitor(fit).run(key, 2, progress_bar=False)


def mala(key):
    sampler = mc.integrations.blackjax.monitor(blackjax.mala(lambda x: -x @ x, 0.1))
    sampler.step(key, sampler.init(jnp.ones(2)))


def sgd(_):
    optimizer, params = mc.integrations.optax.monitor(optax.sgd(0.1), reduce=True), jnp.ones(2)
    optimizer.update(params, optimizer.init(params), params)


@pytest.mark.parametrize(("fit", "callbacks"), [(mcmc, 2), (svi, 2), (mala, 3), (sgd, 1)])
def test_a_fit_has_few_callbacks(platform, fit, callbacks):
    """A loop has two, for its blocks and its end. Any other series or question has one."""
    assert callbacks_on(platform, fit, jax.random.key(0)) == callbacks


def test_a_loop_that_can_be_stopped_sends_its_tape_in_one_callback(platform, server):
    with mc.run(), Monitor.of(1, None).running((), has_bar=False) as monitor:
        step = lambda buffer, i: monitor.iteration(
            buffer, lambda: monitor.record("x", i, i), i == 9
        )

        assert callbacks_on(platform, step, monitor.new_buffer(), 0) == 1
