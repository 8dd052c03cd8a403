"""When a library moves something that it never promised, the test that fails here names it.

Then change that library's ``monitor_client/integrations/_<library>_internals.py``.
"""

import pkgutil
from importlib.util import find_spec

import blackjax as bj
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from packaging.version import Version

from monitor_client.integrations import _blackjax_internals as of_blackjax
from monitor_client.integrations import _numpyro_internals as of_numpyro

pytestmark = pytest.mark.unsampled

KEY = jax.random.key(0)
BLACKJAX_FIELDS = {
    "mcmc.hmc:HMCState": "position logdensity",
    "mcmc.nuts:NUTSInfo": "is_divergent energy num_integration_steps acceptance_rate",
    "mcmc.mclmc:MCLMCInfo": "energy_change kinetic_change nonans",
    "mcmc.laplace_hmc:LaplaceHMCInfo": "lbfgs_converged",
    "mcmc.periodic_orbital:PeriodicOrbitalState": of_blackjax.ORBITAL_HMC.field,
    "mcmc.coupled_hmc:CoupledHMCState": of_blackjax.COUPLED_HMC.field,
    "ns.adaptive:AdaptiveNSState": of_blackjax.NESTED_SAMPLING.field,
    "sgmcmc.csgld:ContourSGLDState": of_blackjax.CONTOUR_SGLD.field,
    "smc.base:SMCInfo": "log_likelihood_increment update_info",
    "smc.tempered:TemperedSMCState": "particles weights tempering_param",
    "smc.persistent_sampling:PersistentSMCState": "persistent_particles",
    "smc.partial_posteriors_path:PartialPosteriorsSMCState": "data_mask",
    "smc.inner_kernel_tuning:StateWithParameterOverride": "sampler_state",
    "adaptation.low_rank_adaptation:LowRankAdaptationState": "step_size draws_buffer grads_buffer",
    "vi.svgd:SVGDState": "kernel_parameters",
    "vi.multipathfinder:MultipathfinderState": "path_states",
}
NUMPYRO_FIELDS = {
    "hmc:HMCState": "i diverging energy potential_energy adapt_state num_steps accept_prob",
    "hmc_util:HMCAdaptState": "step_size",
    "hmc_gibbs:HMCGibbsState": "hmc_state",
    "ensemble:EnsembleSamplerState": "inner_state",
}

# PyMC and NetKet turn on 64 bits for their whole process, so each is checked in a script.
PYMC = """
import inspect, pkgutil
from monitor_client.integrations import _pymc_internals  # an ImportError names what has moved

for name, first in {
    "sampling.jax:get_jaxified_logp": "model negative_logp",
    "sampling.jax:get_jaxified_graph": "inputs outputs",
    "sampling.jax:_get_batched_jittered_initial_points":
        "model chains initvals random_seed logp_fn jitter",
    "sampling.jax:_postprocess_samples":
        "jax_fn raw_mcmc_samples postprocessing_backend postprocessing_vectorize",
    "sampling.jax:_get_log_likelihood": "model samples backend postprocessing_vectorize",
    "util:_get_seeds_per_chain": "random_state chains",
    "util:get_default_varnames": "var_iterator include_transformed",
}.items():
    now = " ".join(inspect.signature(pkgutil.resolve_name(f"pymc.{name}")).parameters)
    assert now.startswith(first), f"pymc.{name} took {first}, and now takes {now}"
"""
NETKET = """
import inspect, netket as nk
from monitor_client.integrations._netket_internals import LOGGER_ORDER

run = inspect.getsource(nk.driver.VMC.run)
assert "self._target_step = self.step_count + n_iter" in run, "a driver's _target_step moved"
assert 'hasattr(sys, "ps1")' in run, "a driver's run no longer swallows Ctrl-C by sys.ps1"
order = nk.logging.TensorBoardLog.callback_order.fget(None)
assert order == LOGGER_ORDER, f"the callback_order of NetKet's loggers is now {order}"
"""


def lacking(fields, package):
    return [
        f"{package}.{state}.{field}"
        for state, names in fields.items()
        for field in names.split()
        if not hasattr(pkgutil.resolve_name(f"{package}.{state}"), field)
    ]


def model():
    with numpyro.plate("county", 3):
        numpyro.sample("x", dist.Normal())


@pytest.mark.skipif(Version(bj.__version__) < Version("1.7"), reason="it has fewer algorithms")
def test_blackjax_s_states_have_the_fields_that_tell_them_apart():
    assert lacking(BLACKJAX_FIELDS, "blackjax") == []


def test_blackjax_s_steps_close_over_their_parameters_and_their_kernel():
    nuts = bj.nuts(jnp.sum, 0.25, jnp.ones(2), max_num_doublings=3)
    orbital = bj.orbital_hmc(jnp.sum, 0.1, jnp.ones(2), 4)

    found = of_blackjax.StepParameters(nuts.step).of((), {})

    assert found == {"step_size": 0.25, "max_num_doublings": 3}, "nuts().step's closure changed"
    assert of_blackjax.ORBITAL_HMC.has_step(orbital.step), "orbital_hmc().step's kernel moved"
    assert of_blackjax.is_factory(bj.nuts), "blackjax.nuts.differentiable moved"


def test_numpyro_s_states_have_the_fields_that_we_record():
    assert lacking(NUMPYRO_FIELDS, "numpyro.infer") == []


def test_numpyro_keeps_the_depth_limit_in_its_kernel():
    nuts = infer.NUTS(model, max_tree_depth=(3, 5))

    assert of_numpyro.depth_limit(nuts) == 5, "NUTS._max_tree_depth moved"
    assert of_numpyro.depth_limit(infer.HMCECS(nuts)) == 5, "HMCECS.inner_kernel moved"


def test_numpyro_s_mcmc_keeps_its_draws_and_its_compiled_code_where_we_change_them():
    kernel = infer.SA(potential_fn=lambda x: x * x)
    mcmc = infer.MCMC(kernel, num_warmup=0, num_samples=5, progress_bar=False)
    mcmc.run(KEY, init_params=jnp.float32(0))
    assert len(mcmc.get_samples()) == 5
    assert (bool(mcmc._cache), bool(kernel._sample_fn)) == (True, True)

    of_numpyro.keep_first_draws(mcmc, 2)
    of_numpyro.drop_compiled(mcmc)
    of_numpyro.drop_compiled(kernel)

    assert len(mcmc.get_samples()) == 2, "MCMC._states or MCMC._states_flat moved"
    assert not mcmc._cache, "MCMC.__getstate__ keeps the compiled code"
    assert not kernel._sample_fn, "SA.__getstate__ keeps its step"


def test_numpyro_s_messages_name_the_plates():
    with (plates := of_numpyro.Sites()):
        numpyro.handlers.seed(model, 0)()

    assert plates.dims == {"x": ["county"]}, "a site's cond_indep_stack changed"


def test_numpyro_s_optimisers_count_their_steps():
    optimizer = numpyro.optim.SGD(0.1)
    state = infer.svi.SVIState(optimizer.update(1.0, optimizer.init(0.0)), None, KEY)

    assert of_numpyro.svi_step(state) == 1, "SVIState.optim_state no longer begins with the step"


@pytest.mark.skipif(not find_spec("pymc"), reason="PyMC is not installed")
def test_the_steps_of_pymc_s_sample_take_the_arguments_that_we_give_them(script):
    script(PYMC).finish()


@pytest.mark.skipif(not find_spec("netket"), reason="NetKet is not installed")
def test_netket_s_drivers_run_as_our_logger_presumes(script):
    script(NETKET).finish()
