"""The worst case: a 100-dimensional Langevin step of a few microseconds."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import jax_tqdm
import jaxtap
import numpy as np
from jax import lax
from jax.experimental import io_callback

import monitor_client as mc
from benchmarks.method import interleaved, line, monitored, seconds

CALLBACKS = 5_000  # in one repeat of a loop that calls back, which takes about a second
STEPS = 300_000  # in one repeat of any other
REPEATS = 11


def langevin(steps, watch=lambda x, i: None, decorate=lambda step: step):
    def step(carry, i):
        x, key = carry
        key, for_noise = jax.random.split(key)
        x = x - 0.01 * x + 0.14 * jax.random.normal(for_noise, x.shape)
        watch(x, i)
        return (x, key), None

    return lambda x: lax.scan(decorate(step), (x, jax.random.key(0)), jnp.arange(steps))[0][0]


def snapshot(every, form=lambda x: x):
    return lambda x, i: mc.snapshot("x", form(x), i, every=every)


def by_hand(every, form=lambda x: x):
    def copy(tree):
        jax.tree.map(np.array, tree)

    def watch(x, i):
        lax.cond(
            i % every == 0, lambda tree: io_callback(copy, None, tree), lambda _: None, form(x)
        )

    return watch


def twenty_leaves(x):
    return list(x.reshape(20, 5))


def measure(server):
    x = jnp.zeros(100)

    def theirs(steps, function):
        compiled = jax.jit(function)
        return lambda: seconds(compiled, x) / steps

    def ours(steps, every, form=lambda x: x, wrap=lambda f: f, callback="io"):
        with mock.patch.dict(os.environ, JAX_MONITOR_CALLBACK=callback):
            compiled = jax.jit(wrap(langevin(steps, snapshot(every, form)))).lower(x).compile()
        return lambda: monitored(server, steps // every, compiled, x) / steps

    def tap(every):
        steps, options = (
            CALLBACKS * every,
            {"select": lambda leaves: leaves[0], "sample_every": every},
        )
        return theirs(
            steps, jaxtap.verbose(langevin(steps), on_step=lambda e: np.array(e.value), **options)
        )

    tenth = 10 * CALLBACKS
    bar = jax_tqdm.scan_tqdm(tenth, print_rate=10, tqdm_type="std")
    took = interleaved(
        {
            "bare": theirs(STEPS, langevin(STEPS)),
            "buffered 10": ours(STEPS, 10, wrap=mc.buffered),
            "buffered 1": ours(STEPS, 1, wrap=mc.buffered),
            "buffer 10": ours(STEPS, 10, callback="buffer"),
            "io 10": ours(tenth, 10),
            "hand 10": theirs(tenth, langevin(tenth, by_hand(10))),
            "io tree": ours(tenth, 10, twenty_leaves),
            "hand tree": theirs(CALLBACKS, langevin(CALLBACKS, by_hand(10, twenty_leaves))),
            "tap 10": tap(10),
            "tap 1": tap(1),
            "tqdm 10": theirs(tenth, langevin(tenth, decorate=bar)),
        },
        REPEATS,
    )

    ratio = took.ratio
    yield line("Langevin step, bare", f"{took.median('bare') * 1e6:.1f} µs")
    for every, most, lead in [(10, 1.3, 5), (1, 2, 30)]:
        slowdown, ahead = ratio(f"buffered {every}"), ratio(f"tap {every}", f"buffered {every}")
        work = f"`buffered`, every {every}"
        yield line(work, f"{slowdown:.2f}× bare", f"≤ {most}×", slowdown <= most)
        yield line(work, f"{ahead:.1f}× faster than jax-tap", f"≥ {lead}×", ahead >= lead)
    direct = ratio("buffer 10")
    yield line("plain with `buffer`, every 10", f"{direct:.2f}× bare", "≤ 3.5×", direct <= 3.5)
    peers = f"jax-tap {ratio('tap 10'):.1f}×, jax-tqdm's bar {ratio('tqdm 10'):.1f}×"
    yield line("plain, every 10", f"{ratio('io 10'):.1f}× bare; {peers}")
    for work, kind, most in [("plain, every 10", "10", 1.15), ("the same, 20 leaves", "tree", 0.5)]:
        share = ratio(f"io {kind}", f"hand {kind}")
        yield line(
            work, f"{share:.2f}× `cond` + `io_callback` by hand", f"≤ {most}×", share <= most
        )
