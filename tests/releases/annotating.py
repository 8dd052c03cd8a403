"""A user's programs that fill in the optional fields which f0a3eda added to runs and spools.

They stay as they are, since test_optional_fields.py says what they stored.
"""

import linecache
import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np

import monitor_client as mc

_STEP = "def step(x):\n    return jnp.log(x)\n"


def labelled():
    with mc.run("labelled", config={"rate": 0.5}, tags=["first"]) as run:
        mc.describe("theta", draws=True, warmup=2, dims={"": ["site"]}, coords={"site": ["a", "b"]})
        for step in range(4):
            mc.snapshot("theta", np.float32([step, -step]), step)
            mc.snapshot("loss", 4 - step, step)
        run.update(config={"added": 1}, tags=["best", "a, b"], note="Größer.")
    return run


def numbers():
    with mc.run("numbers") as run:
        for step in range(4):
            mc.snapshot("count", step, step)
            mc.snapshot("widened", step if step < 2 else step + 0.5, step)
            run.flush()  # so that the integers are stored as such first
    return run


def repeated():
    """Several rows at a step, and a loop that starts over. Nothing marks either."""

    def layer(step, value):
        mc.snapshot("layers", 10 * step + value, step)
        return step, None

    with mc.run("repeated") as run:
        for step in range(2):
            jax.block_until_ready(jax.lax.scan(layer, step, jnp.arange(3.0)))
        for offset, steps in ((0, 4), (100, 2)):
            for step in range(steps):
                mc.snapshot("again", np.float32(offset + step), step)
    return run


def traced():
    scope = {"jnp": jnp}  # a cause names its file, and the fixtures are published
    linecache.cache["train.py"] = len(_STEP), None, _STEP.splitlines(keepends=True), "train.py"
    exec(compile(_STEP, "train.py", "exec"), scope)
    with mc.run("traced") as run:
        mc.snapshot("loss", jax.jit(mc.trace_nans(scope["step"]))(jnp.float32(-1)), 0)
    return run


def fitted():
    import numpyro
    from numpyro.infer import MCMC, NUTS

    from monitor_client.integrations.numpyro import monitor

    def model():
        with numpyro.plate("school", 2):
            numpyro.sample("mu", numpyro.distributions.Normal())

    with mc.run("fitted") as run:
        for draws in (5, 3):
            mcmc = MCMC(
                NUTS(model),
                num_warmup=2,
                num_samples=draws,
                num_chains=2,
                chain_method="sequential",
                progress_bar=False,
            )
            monitor(mcmc).run(jax.random.key(0))
        mc.snapshot("returned", mcmc.get_samples(group_by_chain=True)["mu"], 0)
    return run


def halted():
    with mc.run("halted", stop_on=["non_finite"]) as run:
        for step in range(300):
            if mc.should_stop():
                break
            mc.snapshot("loss", np.float32("nan" if step else 1), step)
            run.flush()
    return run


def binned():
    with mc.run("binned", tags=["old"]) as run:
        mc.snapshot("loss", np.float32(7), 0)
    return run


def main():
    platform.node, sys.orig_argv = lambda: "node", ["python", "train.py"]
    for name in sys.argv[1:]:
        print("recorded", name, globals()[name]().id)
