import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from monitor_client.tracing import jax_internals, walker
from monitor_client.tracing.walker import Loop, Walker, marked_p, ranges_in

X = np.array([1.0, -2.0], np.float32)


def move(x):
    return -x + 1  # exact, and with one negation


def scan(x, **options):
    x, ys = lax.scan(lambda x, i: (move(x) + i, x), x, jnp.arange(5), **options)
    return x + ys[0] - 2 * ys[4]


def until_three(x):
    return lax.while_loop(lambda c: -c[0] > -3, lambda c: (c[0] + 1, move(c[1])), (x[0], x))[1]


with_jvp = jax.custom_jvp(move)
with_jvp.defjvp(lambda primals, tangents: (move(*primals), 7 * tangents[0]))
with_vjp = jax.custom_vjp(move)
with_vjp.defvjp(lambda x: (move(x), None), lambda _, g: (7 * g,))

# Each with the number of negations that it runs.
PROGRAMS = {
    "flat": (move, 1),
    "scan": (scan, 5),
    "reversed and unrolled": (lambda x: scan(x, reverse=True, unroll=2), 5),
    "empty scan": (lambda x: lax.scan(lambda x, _: (move(x), x), x, length=0)[0], 0),
    "while": (until_three, 2 + 3),
    "while in vmap": (lambda x: jax.vmap(until_three)(jnp.stack([x, x + 1])), 2 + 3),
    "cond": (lambda x: lax.cond(x[0] > 0, lambda x: move(move(x)), move, x), 2),
    "switch": (lambda x: lax.switch(x[0].astype(int), [move, scan, move], x), 5),
    "jit": (jax.jit(scan), 5),
    "checkpoint": (jax.checkpoint(move), 1),
    "custom_jvp": (with_jvp, 1),
    "custom_vjp": (with_vjp, 1),
    "nested": (lambda x: lax.fori_loop(0, 3, lambda _, x: jax.jit(scan)(with_jvp(x)), x), 18),
}


class Negations(Walker):
    def operation(self, eqn, operands, count):
        return super().operation(eqn, operands, count + (eqn.primitive is lax.neg_p))


def walk(rewriter, f, state, x):
    (result,), state = rewriter.run(jax.make_jaxpr(f)(x), state, x)
    return result, state


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_unchanged_and_the_state_passes_every_operation_that_runs(name):
    f, negations = PROGRAMS[name]

    result, count = jax.jit(lambda x: walk(Negations(), f, jnp.int32(0), x))(X)

    assert (result.tolist(), count) == (f(X).tolist(), negations)


def test_an_equation_that_is_not_entered_is_one_operation():
    class OutsideLoops(Negations):
        def enters(self, eqn):
            return Loop.of(eqn) is None

    f = jax.jit(lambda x: move(scan(x)))

    result, count = walk(OutsideLoops(), f, 0, X)

    assert (result.tolist(), count) == (f(X).tolist(), 1)


def test_it_sees_through_a_marked_loop():
    code = jax.make_jaxpr(scan)(X)
    mark = lambda eqn, loop: eqn.replace(primitive=marked_p, params={"loop": loop}) if loop else eqn
    eqns = [mark(eqn, Loop.of(eqn)) for eqn in code.eqns]
    assert [eqn.primitive for eqn in eqns].count(marked_p) == 1

    (result,), count = Negations().run(jax_internals.opened(code).replace(eqns=eqns), 0, X)

    assert (result.tolist(), count) == (scan(X).tolist(), 5)


def test_a_rebuilt_scan_can_be_differentiated():
    walked = lambda x: walk(Walker(), scan, None, x)[0].sum()

    assert jax.grad(walked)(X).tolist() == jax.grad(lambda x: scan(x).sum())(X).tolist()


def test_a_rebuilt_scan_still_shows_which_of_its_xs_is_a_range():
    code = jax.make_jaxpr(lambda x: walk(Walker(), scan, None, x))(X)

    (loop,) = filter(None, (Loop.of(eqn, ranges_in(code)) for eqn in code.eqns))

    assert (loop.length, loop.ranges) == (5, {1})


def test_operations_keep_their_source_line_and_scope():
    f = jax.named_scope("outer")(lambda x: move(x))

    (before, _), (after, _) = (
        jax.make_jaxpr(g)(X).eqns for g in (f, lambda x: walk(Walker(), f, None, x))
    )

    assert jax_internals.source_line(after) == jax_internals.source_line(before) != ""
    assert str(after.source_info.name_stack) == "outer"


class Scaling(Walker):
    """Multiplies each negation by its state, and keeps the equations around it."""

    def equation(self, eqn, operands, factor, ranges):
        if bodies := jax_internals.bodies(eqn):
            return self.in_place(eqn, len(bodies) - 1, operands, factor), factor
        outputs, _ = self.operation(eqn, operands, factor)
        return [factor * outputs[0]] if eqn.primitive is lax.neg_p else outputs, factor


def sharded(x):
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,))
    return jax.shard_map(move, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(x)


WRAPPED = {
    "jit": jax.jit(move),
    "cond": lambda x: lax.cond(x[0] > 0, move, lambda x: x, x),
    "checkpoint": jax.checkpoint(move),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "shard_map": sharded,
    "linear solve": lambda x: lax.custom_linear_solve(lambda x: x, x, lambda _, x: move(x)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_in_place_changes_a_body_and_keeps_the_equation(name):
    f = WRAPPED[name]
    walked = lambda x: walk(Scaling(), f, 10, x)[0]

    kinds = [[eqn.primitive for eqn in jax.make_jaxpr(g)(X).eqns] for g in (walked, f)]

    assert (walked(X).tolist(), kinds[0]) == ([-9, 21], kinds[1])


@pytest.mark.parametrize("f", [with_jvp, with_vjp])
def test_in_place_keeps_a_custom_derivative(f):
    assert jax.grad(lambda x: walk(Scaling(), f, 10, x)[0].sum())(X).tolist() == [7, 7]


def test_in_place_gives_the_same_jaxpr_again_so_nothing_is_compiled_twice():
    scaling, f = Scaling(), jax.jit(move)

    def body(factor):
        (eqn,) = jax.make_jaxpr(lambda x: walk(scaling, f, factor, x)[0])(X).eqns
        return jax_internals.bodies(eqn)[0]

    assert body(10) is body(10) is not body(2)


def test_the_example_in_its_docstring_runs():
    results = doctest.testmod(walker)

    assert (results.failed, results.attempted > 0) == (0, True)
