"""The ways out of JAX that differ on an accelerator, timed on whichever device JAX has.

Each loop is sized to take a fraction of a second, so that any device is done within two minutes.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from jax import lax
from numpyro.infer import HMC, MCMC

import monitor_client as mc
from benchmarks.method import interleaved, line, monitored, seconds

REPEATS, EVERY = 5, 100
ON_CPU = jax.default_backend() == "cpu"
SCAN_STEPS, STEPS, DRAWS = 20_000, 1_000, 2_000
LARGE_WIDTH, LARGE_STEPS = 512 if ON_CPU else 8192, 100
ADAM = optax.adam(1e-3)


def measure(server):
    devices = jax.local_devices()
    yield line("device", f"{len(devices)} × {devices[0].device_kind}, JAX {jax.__version__}")
    for part in (scans, steps, small_model, large_model, sampling, stopping):
        yield from part(server)


def compared(server, work, bare, **ours):
    """Each of ``ours`` is a function, and the rows that it must store."""
    timed = {path: partial(monitored, server, rows, fn) for path, (fn, rows) in ours.items()}
    took = interleaved({"bare": partial(seconds, bare), **timed}, REPEATS)
    for path in ours:
        yield line(f"{work}, {path}", f"{took.spread(path)}; bare {took.median('bare'):.2f} s")


def moved(watch, x, i):
    return watch("x", jnp.sin(x) + 0.1, i, every=EVERY)


def unwatched(_, x, *__, **___):
    return x


def repeated(step, count, state):
    for i in range(count):
        state = step(state, i)
    return state


def scans(server):
    def loop(watch, wrap=lambda f: f):
        step = lambda x, i: (moved(watch, x, i), None)
        scan = lambda x: lax.scan(step, x, jnp.arange(SCAN_STEPS))[0]
        return partial(jax.jit(wrap(scan)), jnp.ones(1_000))

    rows = SCAN_STEPS // EVERY
    paths = {"plain": (loop(mc.snapshot), rows), "buffered": (loop(mc.snapshot, mc.buffered), rows)}
    yield from compared(server, "a `scan`, a 4 KB row every 100", loop(unwatched), **paths)


def steps(server):
    def loop(watch, wrap=lambda f: f):
        return partial(repeated, wrap(jax.jit(partial(moved, watch))), STEPS, jnp.ones(8_192))

    rows = STEPS // EVERY
    paths = {"plain": (loop(mc.snapshot), rows), "buffered": (loop(mc.snapshot, mc.buffered), rows)}
    yield from compared(server, "a jitted step, a 32 KiB row every 100", loop(unwatched), **paths)


def training(params, count, optimizer, inside=lambda f: f, outside=lambda f: f):
    def step(state, _):
        params, moments = state
        grads = jax.grad(lambda params: sum(jnp.sum(jnp.tanh(x) ** 2) for x in params))(params)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    jitted = outside(jax.jit(inside(step), donate_argnums=0))
    return lambda: repeated(jitted, count, (list(map(jnp.copy, params)), optimizer.init(params)))


def optax_paths(params, count):
    optimizer, rows = mc.integrations.optax.monitor(ADAM, every=EVERY), 3 * count // EVERY
    return {
        "plain": (training(params, count, optimizer), rows),
        "buffered": (training(params, count, optimizer, outside=mc.buffered), rows),
    }


def small_model(server):
    params = [jnp.ones((64, 64))] * 4
    bare = training(params, STEPS, ADAM)
    yield from compared(server, "Optax's `monitor`, 64 KiB", bare, **optax_paths(params, STEPS))


def large_model(server):
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "x"), jax.P("x"))
    rows = LARGE_WIDTH - LARGE_WIDTH % jax.local_device_count()
    params = [jax.random.normal(jax.random.key(0), (rows, LARGE_WIDTH))] * 4
    params = jax.device_put(params, everywhere)
    paths = optax_paths(params, LARGE_STEPS)
    paths = {f"`monitor`, {path}": each for path, each in paths.items()}
    paths["`trace_nans`"] = training(params, LARGE_STEPS, ADAM, inside=mc.trace_nans), 0
    work = f"Adam on {sum(x.nbytes for x in params) >> 20:,} MiB over all devices"
    yield from compared(server, work, training(params, LARGE_STEPS, ADAM), **paths)


def sampling(server):
    def fit(wrap):
        model = lambda: numpyro.sample("x", numpyro.distributions.Normal(jnp.zeros(100)))
        kernel = HMC(model, num_steps=5, trajectory_length=None, adapt_step_size=False)
        mcmc = MCMC(kernel, num_warmup=0, num_samples=DRAWS, progress_bar=False)
        mcmc.warmup(jax.random.key(0))
        wrap(mcmc)
        return lambda: (mcmc.run(jax.random.key(1)), mcmc.get_samples())

    ours = fit(mc.integrations.numpyro.monitor), 2 * DRAWS
    yield from compared(server, "NumPyro's HMC", fit(lambda _: None), monitored=ours)


def stopping(_):
    slow = jax.jit(lambda x: jnp.tanh(x @ x @ x))
    x, asked, left = slow(jnp.ones((LARGE_WIDTH, LARGE_WIDTH))), [], []
    with mc.run("benchmark"):
        for _ in range(REPEATS + 1):
            x, began = slow(x), time.perf_counter()
            assert not mc.should_stop()
            asked.append(time.perf_counter() - began)
            left.append(seconds(lambda x: x, x))
    measured = f"{np.median(asked) * 1e6:.0f} µs, behind a step of {np.median(left) * 1e3:.0f} ms"
    yield line("`should_stop()` from Python", measured)
