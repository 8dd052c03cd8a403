"""Tempered SMC on a target with two modes: its temperature, ESS and evidence, and its particles."""

import blackjax
import jax
from blackjax.smc import extend_params, resampling

import monitor_client as mc
from monitor_client.integrations.blackjax import monitor

smc = monitor(
    blackjax.adaptive_tempered_smc(
        lambda x: -x @ x / 2,
        lambda x: -20 * (x[0] ** 2 - 1) ** 2 - 5 * (x[1] - x[0]) ** 2,
        blackjax.mala.build_kernel(),
        blackjax.mala.init,
        extend_params({"step_size": 0.005}),
        resampling.systematic,
        target_ess=0.8,
        num_mcmc_steps=50,
    )
)

with mc.run("two modes") as run:
    key, step = jax.random.key(0), jax.jit(smc.step)
    state = smc.init(jax.random.normal(key, (2000, 2)))
    while state.tempering_param < 1:
        key, subkey = jax.random.split(key)
        state, _ = step(subkey, state)

print("log evidence:", float(mc.open_run(run.url)["smc"]["log_evidence"][0, -1]))
