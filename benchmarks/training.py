"""Adam on an MLP, at about 5 ms a step. Every loop returns its losses, the bare one too."""

import time

import jax
import jax.numpy as jnp
from jax import lax
from jax.example_libraries import optimizers, stax
from jax.experimental import io_callback

import monitor_client as mc
from benchmarks.method import interleaved, line, monitored, seconds

STEPS, BATCH, WIDTH = 500, 256, 384
REPEATS, LONG_REPEATS = 9, 15

init, model = stax.serial(*[stax.Dense(WIDTH), stax.Tanh] * 4, stax.Dense(10))
start, update, read = optimizers.adam(1e-3)


def training(watch):
    def step(state, i, x, y):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((model(p, x) - y) ** 2))(read(state))
        state = update(i, grads, state)
        watch(i, loss, read(state), grads)
        return state, loss

    return lambda state, *data: lax.scan(lambda s, i: step(s, i, *data), state, jnp.arange(STEPS))


def nothing(*_):
    pass


def usual(i, loss, params, grads):
    mc.snapshot("loss", loss, i)
    mc.snapshot("params", params, i, every=100)


def twenty(i, loss, params, grads):
    for n, leaf in enumerate(jax.tree.leaves((params, grads))):
        mc.snapshot(f"leaf {n}", leaf, i, every=100)
    assert n == 19


def twenty_by_hand(i, loss, params, grads):
    for leaf in jax.tree.leaves((params, grads)):
        lax.cond(i % 100 == 0, lambda x: io_callback(nothing, None, x), nothing, leaf)


def measure(server):
    yield from running(server)
    yield from compile_time(server)


def first_arguments():
    keys = jax.random.split(jax.random.key(0), 3)
    x, y = jax.random.normal(keys[0], (BATCH, WIDTH)), jax.random.normal(keys[1], (BATCH, 10))
    return start(init(keys[2], x.shape)[1]), x, y


def running(server):
    arguments = first_arguments()
    bare, plain = jax.jit(training(nothing)), jax.jit(training(usual))
    buffered, rows = jax.jit(mc.buffered(training(usual))), STEPS + STEPS // 100
    took = interleaved(
        {
            "bare": lambda: seconds(bare, *arguments),
            "again": lambda: seconds(bare, *arguments),
            "plain": lambda: monitored(server, rows, plain, *arguments),
            "`buffered`": lambda: monitored(server, rows, buffered, *arguments),
        },
        LONG_REPEATS,
    )
    yield line("Adam on an MLP, bare", f"{took.median('bare') / STEPS * 1e3:.1f} ms a step")
    yield line("the same again, which shows the noise", took.spread("again"))
    for path in ("plain", "`buffered`"):
        ratio = took.ratio(path)
        work = f"loss each step, parameters every 100, {path}"
        yield line(work, took.spread(path), "≤ 1.05×", ratio <= 1.05)


def compile_time(_):
    arguments = first_arguments()

    def compiling(watch, wrap=lambda f: f):
        jax.clear_caches()
        begun = time.perf_counter()
        jax.jit(wrap(training(watch))).lower(*arguments).compile()
        return time.perf_counter() - begun

    took = interleaved(
        {
            "bare": lambda: compiling(nothing),
            "by hand": lambda: compiling(twenty_by_hand),
            "plain": lambda: compiling(twenty),
            "`buffered`": lambda: compiling(twenty, mc.buffered),
        },
        REPEATS,
    )
    for path, most in [("plain", 0.25), ("`buffered`", 0.6)]:
        added = took.ratio(path) - 1
        measured = f"{added:+.0%} on {took.median('bare'):.2f} s"
        yield line(f"compile time, 20 snapshots, {path}", measured, f"≤ {most:.0%}", added <= most)
    added = took.ratio("by hand") - 1
    yield line("compile time, 20 `cond` + `io_callback` by hand", f"{added:+.0%}")
