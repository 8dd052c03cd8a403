"""What ``trace_nans`` costs while all is well, on the MLP of ``training``."""

import jax
import jax.numpy as jnp
from jax import lax

import monitor_client as mc
from benchmarks.method import interleaved, line, monitored, seconds
from benchmarks.training import first_arguments, model, read, update

STEPS, REPEATS = 200, 15


def step(state, i, x, y):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((model(p, x) - y) ** 2))(read(state))
    return update(i, grads, state), loss


def in_a_scan(step):
    return jax.jit(
        lambda state, *data: lax.scan(lambda s, i: step(s, i, *data), state, jnp.arange(STEPS))
    )


def from_python(step):
    def loop(state, *data):
        state = jax.tree.map(jnp.copy, state)  # the step may donate it
        for i in range(STEPS):
            state, loss = step(state, i, *data)
        return state, loss

    return loop


def measure(server):
    arguments, compiled = first_arguments(), jax.jit(step)
    loops = {
        "in a `scan`": (in_a_scan(step), in_a_scan(mc.trace_nans(step))),
        "inside `jit`, from Python": map(from_python, (compiled, jax.jit(mc.trace_nans(step)))),
        "inside `jit`, with the state donated": (
            from_python(jax.jit(each, donate_argnums=0)) for each in (step, mc.trace_nans(step))
        ),
        "around `jit`, from Python": map(from_python, (compiled, mc.trace_nans(compiled))),
    }
    for place, (bare, wrapped) in loops.items():
        contenders = {
            "bare": lambda bare=bare: seconds(bare, *arguments),
            "wrapped": lambda wrapped=wrapped: monitored(server, 0, wrapped, *arguments),
        }
        took = interleaved(contenders, REPEATS)
        ratio, each = took.ratio("wrapped"), took.median("bare") / STEPS * 1e3
        yield line(
            f"`trace_nans` {place}",
            f"{took.spread('wrapped')}, on {each:.1f} ms a step",
            "≤ 1.05×",
            ratio <= 1.05,
        )
