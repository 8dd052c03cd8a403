"""``probe`` at its default ``every``, around the steps of an MLP and of a small transformer."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen
from jax import lax

import monitor_client as mc
from benchmarks import training
from benchmarks.method import interleaved, line, monitored, seconds
from monitor_client.nans.invocation import Invocation
from monitor_client.probing.program import Programs

STEPS, REPEATS = 300, 15
VOCABULARY, WIDTH, BLOCKS, BATCH, LENGTH = 256, 64, 2, 8, 64
ADAM = optax.adam(1e-3)


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x, mask = linen.Embed(VOCABULARY, WIDTH)(tokens), linen.make_causal_mask(tokens)
        for _ in range(BLOCKS):
            x += linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x), mask=mask)
            hidden = linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x)))
            x += linen.Dense(WIDTH)(hidden)
        return linen.Dense(VOCABULARY)(x)


def mlp():
    state, x, y = training.first_arguments()
    return lambda p, x, y: jnp.mean((training.model(p, x) - y) ** 2), training.read(state), x, y


def transformer():
    tokens = jax.random.randint(jax.random.key(0), (BATCH, LENGTH + 1), 0, VOCABULARY)
    x, y, model = tokens[:, :-1], tokens[:, 1:], Transformer()
    entropy = optax.softmax_cross_entropy_with_integer_labels
    params = jax.jit(model.init)(jax.random.key(1), x)
    return lambda p, x, y: entropy(model.apply(p, x), y).mean(), params, x, y


def adam(loss, state, x, y):
    params, moments = state
    updates, moments = ADAM.update(jax.grad(loss)(params, x, y), moments)
    return optax.apply_updates(params, updates), moments


def from_python(step, state, x, y):
    for _ in range(STEPS):
        state = step(state, x, y)
    return state


def in_a_scan(step):
    body = lambda x, y, state, _: (step(state, x, y), None)
    return jax.jit(lambda state, x, y: lax.scan(partial(body, x, y), state, length=STEPS)[0])


def measure(server):
    for name, make in [("the MLP", mlp), ("a two-block transformer", transformer)]:
        loss, params, *batch = make()
        step, arguments = jax.jit(partial(adam, loss)), ((params, ADAM.init(params)), *batch)
        for way, loop in [("from Python", partial(partial, from_python)), ("in a scan", in_a_scan)]:
            bare, probed = loop(step), loop(mc.probe(step))
            contenders = {
                "bare": partial(seconds, bare, *arguments),
                "probed": partial(monitored, server, STEPS // 100, probed, *arguments),
            }
            took = interleaved(contenders, REPEATS)
            work = f"`probe` on {name}, {took.median('bare') / STEPS * 1e3:.1f} ms a step, {way}"
            yield line(work, took.spread("probed"), "≤ 1.03×", took.ratio("probed") <= 1.03)
        yield line(f"`probe` on {name}: memory beyond its arguments", memory(step, arguments))


def memory(step, arguments):
    call = Invocation(step, (), arguments, {})
    program = jax.jit(Programs(()).of(call).jax_monitor_probe).lower(call.leaves)
    needs = (each.compile().memory_analysis() for each in (program, step.lower(*arguments)))
    own, bare = ((each.temp_size_in_bytes + each.output_size_in_bytes) / 2**20 for each in needs)
    return f"{own:.1f} MiB, and the step's own {bare:.1f} MiB"
