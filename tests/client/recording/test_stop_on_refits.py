"""Each loop makes a fit twice in one run. The server's word is given by hand, at a known draw."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import monitor_client as mc
from monitor_client.lifecycle import active
from monitor_core.protocol.messages import Convergence, Receipt

ENOUGH, MOST = 30, 200


def converge():
    found = Convergence(
        series=["posterior"], chains=1, draws=ENOUGH, ess=999, r_hat=1, until=time.time()
    )
    active.current().conditions.on_receipt(Receipt(alerts=(), convergence=found))


def judge(i):
    active.current().backlog.catch_up()
    if np.all(i == ENOUGH):
        converge()
    return np.asarray(i, np.int32)


def draw(i):
    mc.snapshot("posterior", 1.0, i + 1)
    if mc.is_traced(i):
        return io_callback(judge, jax.ShapeDtypeStruct((), np.int32), i) + 1
    return int(judge(i)) + 1


def loop(i=0, most=MOST, step=draw):
    return lax.while_loop(lambda i: (i < most) & ~mc.should_stop(), step, i)


def flag_in_the_carry():
    def step(carry):
        return draw(carry[0]), mc.should_stop()

    return lax.while_loop(lambda c: (c[0] < MOST) & ~c[1], step, (0, False))[0]


def asks_twice():
    return loop(step=lambda i: draw(i) + 0 * mc.should_stop())


def mapped():
    """The lanes' bounds differ, so JAX evaluates the condition in the body too."""

    def step(carry):
        mc.snapshot("posterior", 1.0, carry + 1)
        jax.debug.callback(lambda i: (judge(i), None)[1], carry)
        return carry + 1

    return jax.vmap(lambda most: loop(most=most, step=step))(MOST + jnp.arange(2))


def in_step(x):
    return loop(step=lambda i: draw(i) + 0 * lax.psum(x, "i").sum())[None]


def python_while():
    i = 0
    while i < MOST and not mc.should_stop():
        i = draw(i)
    return i


def python_break():
    for i in range(MOST):
        if mc.should_stop():
            break
        draw(i)
    return i


def python_asks_twice(leaves):
    i = 0
    while i < MOST and not mc.should_stop():
        i = draw(i)
        if mc.should_stop() and leaves:
            break
    return i


def unrecorded_warm_up():
    for i in range(-10, MOST):
        if mc.should_stop():
            break
        if i >= 0:
            draw(i)
    return i


compiled = jax.jit(loop)


def chunks():
    i = 0
    while i < MOST and not mc.should_stop():
        i = int(compiled(i, i + 50))
    return i


def chunks_then_asks():
    for chunk in range(4):
        i = int(compiled(50 * chunk, 50 * chunk + 50))
        if mc.should_stop():
            break
    return i


def sharded():
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,))
    return jax.jit(jax.shard_map(in_step, mesh=mesh, in_specs=P("i"), out_specs=P("i")))


def with_ones(fit):
    return lambda: fit(jnp.ones(2, int))


FITS = {
    "while_loop": lambda: compiled,
    "traced again": lambda: loop,
    "a flag in the carry": lambda: jax.jit(flag_in_the_carry),
    "asks twice": lambda: jax.jit(asks_twice),
    "nested": lambda: jax.jit(lambda: loop(step=lambda i: loop(i, i + 50))),
    "vmap": lambda: jax.jit(mapped),
    "pmap": lambda: with_ones(jax.pmap(in_step, "i")),
    "shard_map": lambda: with_ones(sharded()),
    "while": lambda: python_while,
    "for": lambda: python_break,
    "while, and an if": lambda: lambda: python_asks_twice(False),
    "while, and a break": lambda: lambda: python_asks_twice(True),
    "an unrecorded warm-up": lambda: unrecorded_warm_up,
    "chunks": lambda: chunks,
    "chunks, then it asks": lambda: chunks_then_asks,
}


@pytest.fixture
def converging(server):
    with mc.run(stop_on=[mc.Converged()]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(active.current()._sender.state, "_on_receipt", lambda _: None)
        yield


@pytest.mark.parametrize("kind", FITS)
def test_each_fit_runs_until_it_has_converged_itself(converging, kind):
    fit = FITS[kind]()

    lengths = [np.ravel(fit()).tolist() for _ in range(2)]
    lengths += [[python_while()], [int(compiled())], np.ravel(fit()).tolist()]

    assert all(ENOUGH < length <= ENOUGH + 6 for own in lengths for length in own), lengths


@pytest.mark.parametrize("fit", [compiled, python_while])
def test_a_word_that_comes_after_a_fit_has_ended_does_not_stop_the_next(converging, fit):
    jax.block_until_ready(compiled(0, 10))
    converge()

    assert fit() > ENOUGH


def test_python_is_told_after_the_loop_however_often_it_asks(converging):
    jax.block_until_ready(compiled())

    assert [bool(mc.should_stop()), bool(mc.should_stop())] == [True, True]
    assert mc.should_stop()


def test_a_loop_that_can_only_skip_its_work_soon_skips_it_all(converging):
    skip = lambda _, i: lax.cond(mc.should_stop(), lambda i: i, draw, i)

    assert ENOUGH < lax.fori_loop(0, MOST, skip, 0) <= ENOUGH + 6
