"""A jitted step that Python calls in a loop: Adam on 12 layers of 32 × 32."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import optax

import monitor_client as mc
from benchmarks import peers
from benchmarks.method import counted_run, interleaved, line, monitored, seconds
from benchmarks.storing import rate_of_peer
from monitor_client.integrations.optax import monitor

LAYERS, WIDTH, BATCH = 12, 32, 32
STEPS = 5_000
CALLS, PEER_CALLS = 500_000, 30_000
REPEATS = 15


def model(params, x):
    for w, b in params:
        x = jnp.tanh(x @ w + b)
    return x


def start(optimizer):
    keys = jax.random.split(jax.random.key(0), LAYERS)
    params = [(jax.random.normal(k, (WIDTH, WIDTH)) / WIDTH**0.5, jnp.zeros(WIDTH)) for k in keys]
    return params, optimizer.init(params)


def stepper(optimizer, every=None):
    def step(state, i, x):
        params, moments = state
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((model(p, x) - x) ** 2))(params)
        updates, moments = optimizer.update(grads, moments, params)
        if every:
            mc.snapshot("loss", loss, i, every=every)
        return (optax.apply_updates(params, updates), moments), loss

    return step


def loop(step, steps, state, x):
    for i in range(steps):
        state, _ = step(state, i, x)
    return state


def measure(server):
    yield from steps(server)
    yield from calls(server)


def steps(server):
    adam, x = optax.adam(1e-3), jax.random.normal(jax.random.key(1), (BATCH, WIDTH))
    wrapped = monitor(adam, every=100)

    def ours(step, steps, rows, optimizer=adam):
        state = start(optimizer)
        return lambda: monitored(server, rows, loop, step, steps, state, x) / steps

    outside = lambda every: mc.buffered(jax.jit(stepper(adam, every)))
    plain = jax.jit(stepper(adam, 100))
    few = STEPS // 100
    works = {
        "`mc.buffered(jax.jit(step))`, the loss every 100": (1.15, outside(100), STEPS, few),
        "the same, the loss every step": (1.15, outside(1), STEPS, STEPS),
        "Optax's `monitor(every=100)`": (
            1.5,
            jax.jit(stepper(wrapped)),
            STEPS,
            3 * few,
            wrapped,
        ),
        "a plain `snapshot`, the loss every 100": (1.5, plain, STEPS, few),
    }
    bare = partial(seconds, loop, jax.jit(stepper(adam)), STEPS, start(adam), x)
    contenders = {work: ours(*given) for work, (_, *given) in works.items()}
    baselines = dict.fromkeys(["bare", "again"], lambda: bare() / STEPS)
    took = interleaved(baselines | contenders, REPEATS)

    yield line("a jitted step from Python, bare", f"{took.median('bare') * 1e3:.2f} ms")
    yield line("the same again, which shows the noise", took.spread("again"))
    for work, (most, *_) in works.items():
        ratio = took.ratio(work)
        yield line(work, took.spread(work), f"≤ {most}×", ratio <= most)


def calls(server):
    """Our calls from Python beside the peers', each until its rows are stored."""
    values = [1 / (1 + step) for step in range(CALLS)]

    def ours(call, rows):
        with counted_run(server, rows) as run:
            began = time.perf_counter()
            for step, value in enumerate(values):
                call(value, step)
            run.flush()
            return (time.perf_counter() - began) / CALLS

    def peer(write):
        return 1 / rate_of_peer(server, write, values[:PEER_CALLS])

    took = interleaved(
        {
            "kept": partial(ours, lambda value, step: mc.snapshot("x", value, step), CALLS),
            "skipped": partial(ours, lambda v, step: mc.snapshot("x", v, step, every=CALLS), 1),
            "progress": partial(ours, lambda _, step: mc.progress(step, CALLS), 0),
            **{name: partial(peer, write) for name, write in peers.SCALARS.items()},
        },
        3,
    )
    micros = {name: took.median(name) * 1e6 for name in took}
    lead = min(took.ratio(name, "kept") for name in peers.SCALARS)
    others = ", ".join(f"{name} {micros[name]:.0f}" for name in peers.SCALARS)
    measured = f"{micros['kept']:.1f} µs, {lead:.1f}× faster than the fastest of {others}"
    yield line("`snapshot` of a number from Python, to Zarr", measured, "≥ 5×", lead >= 5)
    for work, name, most in [("skipped by `every`", "skipped", 3), ("`progress`", "progress", 10)]:
        yield line(
            f"the same, {work}", f"{micros[name]:.1f} µs", f"≤ {most} µs", micros[name] <= most
        )
