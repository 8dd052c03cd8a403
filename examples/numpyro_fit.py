"""NumPyro's NUTS and SVI on the eight-schools data (Rubin 1981), and the draws in ArviZ."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import monitor_client as mc
from monitor_client.integrations.numpyro import monitor

effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("effect", dist.Normal(theta, errors), obs=effects)


svi = SVI(schools, AutoNormal(schools), numpyro.optim.Adam(0.02), Trace_ELBO())
options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
mcmc = MCMC(NUTS(schools), num_warmup=500, num_samples=1_000, **options)

with mc.run("eight schools") as run:
    monitor(svi, every=10, name="svi").run(jax.random.key(0), 1_000, progress_bar=False)
    monitor(mcmc).run(jax.random.key(1))

draws = mc.to_arviz(run.url, dims={"theta": ["school"]}, coords={"school": list("ABCDEFGH")})
print(az.summary(draws, var_names=["mu", "tau", "theta"]))
