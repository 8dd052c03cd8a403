"""The tutorial's sampler: NumPyro's NUTS on the eight-schools data (Rubin 1981)."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam

import monitor_client as mc
from monitor_client.integrations.numpyro import monitor

effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}


def schools():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("effect", dist.Normal(theta, errors), obs=effects)


mcmc = MCMC(NUTS(schools), num_warmup=500, num_samples=1_000, **options)
with mc.run("eight schools, centred"):
    monitor(mcmc).run(jax.random.key(0))

mended = numpyro.handlers.reparam(schools, {"theta": LocScaleReparam(centered=0)})
mcmc = MCMC(NUTS(mended, target_accept_prob=0.99), num_warmup=500, num_samples=1_000, **options)
with mc.run("eight schools, non-centred") as run:
    monitor(mcmc).run(jax.random.key(0))

print(mc.findings(run.url))  # an empty list
print(f"mu is {mc.to_arviz(run.url).posterior['mu'].mean().item():.1f}")
