"""The eight schools in PyMC. The page, findings and to_arviz call each school by its name."""

import numpy as np
import pymc as pm

import monitor_client as mc
from monitor_client.integrations.pymc import sample

SCHOOLS = [
    "Choate",
    "Deerfield",
    "Andover",
    "Exeter",
    "Hotchkiss",
    "Lawrence",
    "St Paul's",
    "Hermon",
]
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

with pm.Model(coords={"school": SCHOOLS}), mc.run("eight schools") as run:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", dims="school"), dims="school")
    pm.Normal("y", theta, ERRORS, observed=EFFECTS, dims="school")
    trace = sample(1000, tune=500, chains=4, target_accept=0.95, random_seed=0)  # as pm.sample

print("returned:", float(trace.posterior["theta"].sel(school="Choate").mean()))
print("stored:", float(mc.to_arviz(run.url).posterior["theta"].sel(school="Choate").mean()))
