"""A user's programs, written against the first release. known.py says what each one stores.

They stay as they are: if one has to change to keep working, a promise has been broken.
"""

import platform
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import monitor_client as mc

from releases import known


def dtypes():
    with mc.run("dtypes", config=known.CONFIG) as run:
        for step in range(3):
            plain = {name: values[step] for name, values in known.EXTREMES.items()}
            others = [jnp.bfloat16(step + 0.5), jax.random.key(step), np.zeros((0, 2), np.float32)]
            mc.snapshot("model/état", {"plain": plain, "others": others}, 10 * step)
    return run


def chains():
    def sample(chain):
        def step(_, i):
            mu = jnp.float32(100 * chain + i)
            mc.snapshot("posterior", {"mu": mu, "z": jnp.stack([mu, -mu])}, i)
            mc.snapshot("sample_stats", {"diverging": (chain == 1) & (i == 5)}, i)
            mc.progress(i, 8, name="sampling", chain=chain)
            return None, None

        jax.lax.scan(step, None, jnp.arange(8))

    with mc.run("chains") as run:
        jax.jit(jax.vmap(sample))(jnp.arange(3))
    return run


def resumed():
    with mc.run("resumed", config={"rate": 0.5}) as run:
        _losses(range(10), chain=0)
        _losses(range(10), chain=1)
    with mc.run(resume=run.id):
        _losses(range(3, 6), chain=0, offset=1000)
        _losses(range(7, 10), chain=1, offset=1000)
    return run


def refit():
    from numpyro.infer import MCMC
    from numpyro.infer.mcmc import MCMCKernel

    from monitor_client.integrations.numpyro import monitor

    class State(NamedTuple):
        z: dict

    class Count(MCMCKernel):
        """Each draw is one more than the last, so the draws are known beforehand."""

        sample_field = "z"

        def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
            return State(init_params)

        def sample(self, state, model_args, model_kwargs):
            return State({"mu": state.z["mu"] + 1})

    options = {"num_warmup": 2, "num_chains": 2, "chain_method": "vectorized"}
    with mc.run("refit") as run:
        for start, draws in known.FITS:
            mcmc = monitor(MCMC(Count(), num_samples=draws, progress_bar=False, **options))
            mcmc.run(jax.random.key(0), init_params={"mu": jnp.array(start)})
    return run


def stopped():
    with mc.run("stopped") as run:
        _losses(range(5))
        mc.progress(4, 100, every=1)
        print("listening in", run.id)
        jax.lax.while_loop(lambda _: ~mc.should_stop(), lambda i: i + 1, 0).block_until_ready()
    return run


def killed():
    with mc.run("killed") as run:
        _losses(range(5))
        run.flush()
        print("halfway through", run.id)
        input()  # the server is killed in its next commit
        _losses(range(5, 10))
    return run


def unsent():
    with mc.run("unsent", config=known.CONFIG) as run:
        _losses(range(2))
        run.flush()  # so that the spool has several frames
        _losses(range(2, 5))
        mc.progress(4, 5)
    return run


def _losses(steps, chain=0, offset=0):
    for step in steps:
        mc.snapshot("loss", np.float32(offset + 100 * chain + step), step, chain=chain)


def main():
    """Runs the programs that the command line names, and prints the id of each one's run."""
    # A run records these, and the fixtures are published.
    platform.node, sys.orig_argv = lambda: "node", ["python", "train.py"]
    for name in sys.argv[1:]:
        print("recorded", name, globals()[name]().id)
