"""NumPyro's NUTS on a logistic regression of about 1 ms a draw, with every draw recorded."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from benchmarks.method import interleaved, line, monitored, seconds
from monitor_client.integrations.numpyro import monitor

CASES, FEATURES, WARMUP, DRAWS, REPEATS = 10_000, 20, 500, 5_000, 3


def regression(x, y):
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros(FEATURES), 1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def measure(server):
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(keys[0], (CASES, FEATURES))
    y = jax.random.bernoulli(keys[1], jax.nn.sigmoid(x @ jax.random.normal(keys[2], (FEATURES,))))

    def sampler(bar, wrap=lambda mcmc: mcmc):
        mcmc = MCMC(NUTS(regression), num_warmup=WARMUP, num_samples=DRAWS)
        mcmc.progress_bar = bar  # its constructor turns the bar off under CI
        mcmc.warmup(keys[3], x, y)
        wrap(mcmc)
        return lambda: (mcmc.run(keys[3], x, y), mcmc.get_samples())

    bare, with_bar = sampler(False), sampler(True)
    ours, both = sampler(False, monitor), sampler(True, monitor)
    took = interleaved(
        {
            "bare": lambda: seconds(bare),
            "bar": lambda: seconds(with_bar),
            "ours": lambda: monitored(server, 2 * DRAWS, ours),
            "both": lambda: monitored(server, 2 * DRAWS, both),
        },
        REPEATS,
    )
    # With no bar, NumPyro compiles its loop on every call, and that is part of these times.
    each = took.median("bar") / DRAWS * 1e3
    yield line("NumPyro's NUTS, no bar", f"{took.median('bare'):.1f} s; {each:.2f} ms a draw")
    ratio = took.ratio("ours")
    yield line("`monitor`, every draw", f"{ratio:.2f}× no bar", "≤ 1.2×", ratio <= 1.2)
    yield line("NumPyro's own bar, unmonitored", f"{took.ratio('bar'):.2f}× no bar")
    yield line("`monitor` and NumPyro's own bar", f"{took.ratio('both'):.2f}× no bar")
