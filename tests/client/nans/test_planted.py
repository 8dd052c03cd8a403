"""Planted faults. In each, the line that must be blamed ends in a comment that says what to expect.

A program takes ``wrap``, which is ``trace_nans`` or does nothing. Its data go wrong at step 37.
"""

import inspect
import re
from functools import partial

import blackjax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import monitor_client as mc
from monitor_client.integrations.optax import monitor

from harness.cases import costly, thorough

STEPS, BAD = 40, 37
FAULTS, HARMLESS = [], []
QUICK = ("untaken_branch", "nnx_", "in_a_while_loop", "one_chain", "nan_in_a_batch")


def fault(program):
    FAULTS.append(
        pytest.param(program, marks=() if program.__name__.startswith(QUICK) else thorough)
    )


def harmless(program):
    HARMLESS.append(pytest.param(program, marks=thorough if HARMLESS else ()))


def batches(value=0.0):
    """Of 4 rows. One row of batch 37 has this value throughout."""
    found = np.random.default_rng(0).uniform(1, 2, (STEPS, 4, 3)).astype("float32")
    found[BAD, 2] = value
    return found


def scanned(step, carry, value=0.0):
    return lax.scan(step, carry, (jnp.arange(STEPS), batches(value)))[0]


def forward(wrap, f, value=0.0):
    return scanned(wrap(lambda total, given: (total + f(given[1]).sum(), None)), 0.0, value)


def backward(wrap, loss, value=0.0):
    def step(w, given):
        return w - 1e-3 * jax.grad(lambda w: loss(given[1] * w).sum())(w), None

    return scanned(wrap(step), jnp.ones(3), value)


# Plain JAX.


@fault
def log_of_zero(wrap):
    return forward(wrap, lambda x: jnp.log(x))  # forward; log(0) at element [2,0]; above 0


@fault
def root_of_a_negative_number(wrap):
    def loss(x):
        root = jnp.sqrt(x)  # forward; sqrt(-; 0 or more
        return root**2

    return backward(wrap, loss, -1)


@fault
def zero_over_zero(wrap):
    def normalise(x):
        total = x.sum(-1, keepdims=True)
        return x / total  # forward; div(0, 0); divides by 0

    return forward(wrap, normalise)


@fault
def exp_overflows(wrap):
    def softmax(x):
        weights = jnp.exp(x)  # forward; exp(100); Subtract the maximum
        return weights / weights.sum()

    return forward(wrap, softmax, 100)


@fault
def half_precision_overflows(wrap):
    def energy(x):
        half = x.astype(jnp.float16)
        gram = half @ half.T  # forward; element [2,2]; half precision
        return gram.astype(jnp.float32)

    return forward(wrap, energy, 300)


@fault
def a_cast_overflows(wrap):
    return forward(wrap, lambda x: x.astype("float16"), 1e5)  # 1e+05 as float16; half precision


@fault
def cholesky_fails(wrap):
    def log_determinant(x):
        factor = jnp.linalg.cholesky(jnp.diag(x[:, 0]))  # least eigenvalue is -1; jitter
        return jnp.log(jnp.diag(factor))

    return forward(wrap, log_determinant, -1)


@fault
def norm_of_zero(wrap):
    return backward(wrap, lambda h: jnp.linalg.norm(h, axis=-1))  # backward; of sqrt; epsilon


@fault
def power_of_zero(wrap):
    return backward(wrap, lambda h: h**0.5)  # backward; derivative of pow; epsilon


@fault
def arccos_of_one(wrap):
    return backward(wrap, lambda h: jnp.arccos(1 - h / 4))  # backward; derivative of acos; Clip


@fault
def untaken_branch_in_the_backward_pass(wrap):
    def loss(h):
        logs = jnp.log(h)  # backward; derivative of log; jnp.where(ok, f(jnp.where(ok
        return jnp.where(h > 0, logs, 0)

    return backward(wrap, loss)


@fault
def a_branch_that_is_nan_already(wrap):
    def loss(h):
        roots = jnp.sqrt(h)  # forward; A where hid it; jnp.where(ok, f(jnp.where(ok
        return jnp.where(h > 0, roots, 0)

    return backward(wrap, loss, -1)


@fault
def beside_a_harmless_nan_and_a_mask(wrap):
    def attend(x):
        harmless = jnp.where(x > 9, jnp.log(-x), 0)
        scores = jnp.sqrt(x - 0.5) + harmless  # forward; sqrt(-0.5) at element [2,1]
        return jax.nn.softmax(jnp.where(jnp.arange(3) > 0, scores, -jnp.inf))

    return forward(wrap, attend)


@fault
def a_row_that_is_masked_whole(wrap):
    def attend(x):
        scores = jnp.where(x > 0, x, -jnp.inf)
        return jax.nn.softmax(scores)  # sub(-inf, -inf); large finite number

    return forward(wrap, attend)


@fault
def a_nan_in_the_code(wrap):
    return forward(wrap, lambda x: jnp.where(x == 0, jnp.nan, x))  # A constant that is NaN


@fault
def nan_in_a_batch(wrap):
    return forward(wrap, lambda x: x @ jnp.ones(3), np.nan)  # input given/1[2,0] was already NaN


@fault
def in_nested_jit_and_cond(wrap):
    @jax.jit
    def inner(x):
        return 1 / x  # div(1, 0)

    return forward(wrap, jax.jit(lambda x: lax.cond(x.min() < 1, inner, jnp.sin, x)))


@fault
def in_an_inner_scan(wrap):
    def cell(state, row):
        size = jnp.sqrt((row**2).sum())  # backward; in iteration 2 of a loop
        return jnp.tanh(state + size), state

    return backward(wrap, lambda h: lax.scan(cell, 0.0, h)[1])


@fault
def in_a_while_loop_under_vmap(wrap):
    def body(state):
        count, x = state
        return count + 1, jnp.log(x) + 2  # log(0) at element [2,0], in iteration 0

    solve = lambda row, rounds: lax.while_loop(lambda s: s[0] < rounds, body, (0, row))[1]
    return forward(wrap, lambda x: jax.vmap(solve)(x, jnp.array([1, 5, 3, 2])))


@fault
def in_a_checkpoint(wrap):
    @jax.checkpoint
    def block(h):
        return jnp.sqrt(jnp.sin(h) ** 2)  # backward; derivative of sqrt

    return backward(wrap, block)


@fault
def in_a_custom_jvp(wrap):
    f = jax.custom_jvp(lambda x: jnp.abs(x))

    @f.defjvp
    def rule(primals, tangents):
        slope = primals[0] / jnp.abs(primals[0])  # div(0, 0)
        return f(*primals), slope * tangents[0]

    return backward(wrap, f)


@fault
def in_a_custom_vjp(wrap):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, gradient: (gradient / x,))
    return backward(wrap, lambda h: f(h))  # backward; div(1, 0)


@fault
def one_chain_of_many(wrap):
    def chain(shift):
        return forward(wrap, lambda x: jnp.log(x + shift))  # of chain 2; log(0)

    return jax.jit(jax.vmap(chain))(jnp.array([1.0, 2.0, 0.0, 3.0]))


@fault
def one_device_of_many(wrap):
    def step(total, given):
        logs = jnp.log(given[1] + total[1])  # of chain 2; log(0)
        return (total[0] + lax.pmean(logs.sum(), "devices"), total[1]), None

    run = jax.pmap(lambda shift: scanned(wrap(step), (0 * shift, shift)), "devices")
    return run(jnp.array([1.0, 2.0, 0.0, 3.0]))


# Libraries.


@fault
def padded_row_with_optax(wrap):
    optimiser = monitor(optax.adam(1e-3), every=100)

    def loss(w, x):
        h = x @ w
        return jnp.sqrt((h**2).sum(-1)).mean()  # backward; div(0.5, 0) at element [2]; epsilon

    @jax.jit
    @wrap
    def step(w, state, x):
        value, grads = jax.value_and_grad(loss)(w, x)
        updates, state = optimiser.update(grads, state, w)
        return optax.apply_updates(w, updates), state, value

    state = optimiser.init(w := jnp.ones((3, 5)))
    for x in batches():
        w, state, _ = step(w, state, x)
    return w


@fault
def around_jit_with_donation(wrap):
    def loss(w, x):
        return jnp.linalg.norm(x * w, axis=-1).sum()  # backward; derivative of sqrt

    step = wrap(jax.jit(lambda w, x: w - 1e-3 * jax.grad(loss)(w, x), donate_argnums=0))
    w = jnp.ones(3)
    for x in batches():
        w = step(w, x)
    return w


class Network(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(3, 8, use_bias=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


def trained_with_nnx(decorate, loss):
    @decorate
    def step(model, optimiser, x):
        value, grads = nnx.value_and_grad(lambda m: loss(m.dropout(m.layer(x))))(model)
        optimiser.update(model, grads)
        return value

    model = Network(nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    for x in batches():
        step(model, optimiser, x)
    return nnx.state(model, nnx.Param)


@fault
def nnx_inside_jit(wrap):
    loss = lambda h: jnp.linalg.norm(h, axis=-1).sum()  # backward; step's model/layer/kernel
    return trained_with_nnx(lambda step: nnx.jit(wrap(step)), loss)


@fault
def around_nnx_jit(wrap):
    loss = lambda h: jnp.log(jnp.abs(h).sum(-1)).sum()  # forward; log(0)
    return trained_with_nnx(lambda step: wrap(nnx.jit(step)), loss)


@fault
def equinox_model(wrap):
    class Unit(eqx.Module):
        network: eqx.nn.MLP

        def __call__(self, x):
            h = self.network(x)
            return h / jnp.linalg.norm(h)  # forward; div(0, 0)

    @eqx.filter_jit
    @wrap
    def step(model, x, i):
        value, grads = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(x)[:, 0].sum())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -1e-3 * g, grads)), value

    unbiased = {"use_bias": False, "use_final_bias": False}
    model = Unit(eqx.nn.MLP(3, 2, 8, 1, jnp.tanh, key=jax.random.key(0), **unbiased))
    for i, x in enumerate(batches()):
        model, _ = step(model, x, jnp.int32(i))
    return jax.tree.leaves(eqx.filter(model, eqx.is_array))


@fault
def blackjax_log_density(wrap):
    def step(position, given):
        def density(x):
            scale = given[1].min()
            return -jnp.sum((x / scale) ** 2)  # forward; div(

        sampler = blackjax.hmc(density, 0.1, jnp.ones(2), 3)
        state, _ = sampler.step(jax.random.key(given[0]), sampler.init(position))
        return state.position, state.logdensity

    return scanned(wrap(step), jnp.ones(2))


# Harmless.


@harmless
def masked_by_where(wrap):
    def step(state, given):
        (total, best, history), (i, x) = state, given
        total += jnp.where(x > 0, jnp.log(x), 0).sum()
        best = jnp.where(i % 10 == 9, jnp.minimum(best, total), best)
        return (total, best, history.at[i].set(total)), None

    return scanned(wrap(step), (0.0, jnp.inf, jnp.full(STEPS, jnp.nan)), -1)


@harmless
def an_attention_mask(wrap):
    mask = jnp.tril(jnp.ones((4, 4), bool))
    return backward(wrap, lambda h: jax.nn.softmax(jnp.where(mask, h @ h.T, -jnp.inf)) @ h)


@harmless
def missing_data(wrap):
    return forward(wrap, jnp.nanmean, np.nan)


@harmless
def a_probability_of_zero(wrap):
    return forward(wrap, lambda x: jax.nn.logsumexp(jnp.log(x)))


@harmless
def proposals_that_leave_the_domain(wrap):
    sampler = blackjax.mala(lambda x: jnp.sum(jnp.log(x) - x), 2.0)
    step = lambda state, given: (sampler.step(jax.random.key(given[0]), state)[0], None)
    return scanned(wrap(step), sampler.init(jnp.ones(2)))


@harmless
def a_best_loss_from_python(wrap):
    step = wrap(jax.jit(lambda best, x, i: jnp.where(i > 20, jnp.minimum(best, x.sum()), best)))
    best = jnp.array(jnp.inf)
    for i, x in enumerate(batches()):
        best = step(best, x, i)
    return best


def watched(program, server):
    with mc.run() as run:
        result = program(mc.trace_nans)
    with mc.run():
        # XLA rounds a tiny loop otherwise once it has a callback, as the manual says.
        close = partial(np.testing.assert_allclose, rtol=1e-5)
        jax.tree.map(close, result, program(lambda step: step))
    return mc.findings(run.url), server.run(run.id)


@costly
@pytest.mark.parametrize("program", FAULTS)
def test_a_planted_fault_is_traced_to_its_line(server, program):
    lines, first = inspect.getsourcelines(program)
    ((line, comment),) = [
        (at, m[1]) for at, x in enumerate(lines, first) if (m := re.search("  # (.*)", x))
    ]

    (finding,), _ = watched(program, server)

    story, _, code = finding.text.partition("\n")
    assert (finding.kind, finding.file, finding.line) == ("non_finite", __file__, line), finding
    assert (finding.step, code.endswith(lines[line - first].strip())) == (BAD, True), finding
    assert [
        part for part in comment.split("; ") if part not in f"{story} {finding.advice}"
    ] == [], finding


@pytest.mark.parametrize("program", HARMLESS)
def test_a_harmless_nan_gives_no_finding(server, program):
    found, run = watched(program, server)

    assert (found, run["rows"]) == ([], 0)
