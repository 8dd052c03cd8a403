"""What a value costs with ``log``, beside ``snapshot``: in the loop, and until it is in Zarr."""

import time

import jax
import jax.numpy as jnp

import monitor_client as mc
from benchmarks.method import Results, counted_run, interleaved, line

KEYS = 10
VALUES, COMPILED_VALUES = 100_000, 20_000
REPEATS = 5


def each_by_itself(values, step):
    for key, value in values.items():
        mc.snapshot(key, value, step)


def as_one_tree(values, step):
    mc.snapshot("metrics", values, step)


def from_python(call, values, steps):
    def loop():
        for step in range(steps):
            call(values, step)

    return loop


def compiled(call, values, steps):
    step = lambda i, _: call({key: value + i for key, value in values.items()}, i)
    return jax.jit(lambda: jax.lax.fori_loop(0, steps, step, None))


def measure(server):
    floats = {f"metric{n}": 0.5 for n in range(KEYS)}
    arrays = jax.tree.map(jnp.float32, floats)
    for work, loop, values, count in [
        ("one number from Python", from_python, {"loss": 0.5}, VALUES),
        (f"{KEYS} numbers from Python", from_python, floats, VALUES),
        (f"{KEYS} JAX scalars from Python", from_python, arrays, COMPILED_VALUES),
        (f"{KEYS} scalars in a compiled loop", compiled, arrays, COMPILED_VALUES),
    ]:
        steps = count // len(values)

        def timed(call, rows, loop=loop, values=values, steps=steps):
            run_loop = loop(call, values, steps)

            def contender():
                with counted_run(server, rows) as run:
                    began = time.perf_counter()
                    run_loop()
                    jax.effects_barrier()
                    in_loop = time.perf_counter() - began
                    run.flush()
                    return in_loop, time.perf_counter() - began

            return contender

        found = interleaved(
            {
                "log": timed(mc.log, count),
                "each": timed(each_by_itself, count),
                "tree": timed(as_one_tree, steps),
            },
            REPEATS,
        )
        took, whole = (
            Results({name: [each[at] for each in found[name]] for name in found}) for at in (0, 1)
        )
        each, tree = took.ratio("log", "each"), took.ratio("log", "tree")
        measured = (
            f"{took.median('log') / count * 1e6:.1f} µs a value: {each:.2f}× a `snapshot` for each "
            f"({whole.ratio('log', 'each'):.2f}× until it is in Zarr), {tree:.2f}× one of the dict"
        )
        yield line(f"`log` of {work}", measured, "≤ 1× a `snapshot` for each", each <= 1)
