import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import monitor_client as mc

from harness.cases import combinations, costly
from harness.stored import assert_same_bits

X = jnp.array([0.3, 1.7])


def move(x):
    return 0.37 * jnp.sin(x) + x


def scan(x):
    return lax.scan(lambda x, i: (move(x), x * i), x, jnp.arange(7))[0]


def in_shard_map(x):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(scan, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(x)


with_rule = jax.custom_vjp(scan)
with_rule.defvjp(lambda x: (scan(x), None), lambda _, g: (g,))

LOOPS = {
    "scan": scan,
    "reversed": lambda x: lax.scan(lambda x, _: (move(x), x), x, length=7, reverse=True)[0],
    "fori": lambda x: lax.fori_loop(0, 7, lambda _, x: move(x), x),
    "while": lambda x: lax.while_loop(lambda c: c[0] < 7, lambda c: (c[0] + 1, move(c[1])), (0, x))[
        1
    ],
    "nested": lambda x: lax.fori_loop(
        0, 7, lambda _, x: lax.fori_loop(0, 1, lambda _, x: move(x), x), x
    ),
    "jit": jax.jit(scan),
    "cond": lambda x: lax.cond(x[0] > 0, scan, lambda x: x, x),
    "checkpoint": jax.checkpoint(scan),
    "custom rule": with_rule,
    "shard_map": in_shard_map,
    "buffered": mc.buffered(
        lambda x: lax.fori_loop(0, 7, lambda i, x: mc.snapshot("own", move(x), i), x)
    ),
}


@pytest.mark.parametrize(("kind", "outer"), combinations(list(LOOPS), [lambda f: f, jax.jit]))
@costly
def test_the_carry_is_recorded_after_each_nth_iteration(record, server, kind, outer):
    watched = mc.watch(LOOPS[kind], "x", every=3, select=lambda carry: carry[-1])

    run = record(lambda: [outer(watched)(X), outer(LOOPS[kind])(X)])

    assert_same_bits(*run.result)
    history = lax.scan(lambda x, _: (move(x),) * 2, X, length=7)[1]
    assert run["x"].step.tolist() == [0, 3, 6]
    assert_same_bits(run["x"].value, history[::3])
    bars = server.run(run.id)["progress"]
    assert bars == ({} if kind == "while" else {"x": {"done": 7, "total": 7}})


def halve(x):
    return lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)


def test_under_vmap_lanes_are_chains_and_end_when_they_finish(record):
    run = record(jax.vmap(mc.watch(halve)), jnp.array([2.0, 8.0]))

    rows = run["watch"].sorted()
    assert rows.keys == [(0, 0), (1, 0), (1, 1), (1, 2)]
    assert rows.leaves["0"].tolist() == [1, 4, 2, 1]


def test_a_vmap_inside_is_one_row(record):
    run = record(mc.watch(jax.vmap(halve)), jnp.array([2.0, 8.0]))

    assert run["watch"].leaves["0"].tolist() == [[1, 4], [1, 2], [1, 1]]


def test_under_grad_it_records_or_says_why_not(record, caplog):
    gradient = lambda f: jax.grad(lambda x: f(x).sum())(X)

    run = record(lambda: [gradient(mc.watch(scan, "plain")), gradient(mc.watch(with_rule))])

    assert_same_bits(run.result[0], gradient(scan))
    assert (run.names, run["plain"].step.tolist()) == (["plain"], list(range(7)))
    assert "watch(jax.grad(fn))" in caplog.text


def test_it_says_once_which_leaf_is_which(record, capsys):
    @jax.jit
    def solve(start):
        body = lambda _, c: (c[0] + 1.0, move(c[1]), c[2] * 2)
        _, best, _ = lax.fori_loop(0, 3, body, (0.0, start["x"], jnp.ones((2, 3), int)))
        return {"best": best}

    watched = mc.watch(solve)
    record(lambda: [watched({"x": X}), watched({"x": X})])

    printed = capsys.readouterr().err
    assert printed.count("select=") == 1
    assert "2  float32[2]         starts as start['x'], ends as result['best']" in printed
    assert "3  int32[2, 3]        set at " in printed


def test_of_several_loops_it_takes_the_largest_or_the_one_asked_for(record, capsys):
    both = lambda x: scan(lax.fori_loop(0, 2, lambda _, x: x + 1, x))

    run = record(lambda: [mc.watch(both, "largest")(X), mc.watch(both, "first", loop=0)(X)])

    assert (len(run["largest"].step), len(run["first"].step)) == (7, 2)
    assert "takes loop=1" in capsys.readouterr().err
    with pytest.raises(ValueError, match="loop=0  a loop of 2 iterations"):
        mc.watch(both, loop=2)(X)


def test_a_function_without_a_loop_runs_and_is_pointed_out(caplog):
    assert_same_bits(mc.watch(move)(X), move(X))
    assert "move has no scan, fori_loop or while_loop" in caplog.text


def test_mistakes_name_their_fix():
    with pytest.raises(TypeError, match="Wrap only the part"):
        mc.watch(lambda x: float(x.sum()))(X)
    with pytest.raises(IndexError, match="a tuple of 1 leaves"):
        mc.watch(scan, select=lambda carry: carry[5])(X)


@pytest.mark.parametrize("kind", ["scan", "jit"])
def test_a_second_call_compiles_nothing(record, caplog, kind):
    body = lambda x, _: (move(x), None)
    fn = lambda x: lax.scan(body, x, length=3)[0]
    watched = mc.watch(jax.jit(fn) if kind == "jit" else fn)
    record(watched, X)

    with jax.log_compiles():
        run = record(watched, X + 0)

    assert len(run["watch"].step) == 3
    assert not [line for line in caplog.messages if "Compiling" in line and "add" not in line]


def test_an_optimistix_solver_is_watched_unchanged(record):
    rosenbrock = lambda y, _: (1 - y[0]) ** 2 + 100 * (y[1] - y[0] ** 2) ** 2
    solve = lambda y0: optimistix.minimise(rosenbrock, optimistix.BFGS(1e-5, 1e-5), y0)
    expected = solve(X)

    run = record(mc.watch(solve, select=lambda carry: carry[3]), X)

    assert_same_bits(run.result.value, expected.value)
    assert len(run["watch"].step) == expected.stats["num_steps"]
    assert_same_bits(run["watch"].value[-1], expected.value)


def test_conjugate_gradients_are_watched(record):
    solve = lambda b: jax.scipy.sparse.linalg.cg(jnp.array([[2.0, 0.3], [0.3, 1.1]]), b)[0]

    run = record(mc.watch(solve, select=lambda carry: carry[0]), X / 2)

    assert_same_bits(run.result, solve(X / 2))
    assert_same_bits(run["watch"].value[-1], run.result)


def test_a_diffrax_solver_is_watched_unchanged(record):
    term, control = diffrax.ODETerm(lambda t, y, _: -y), diffrax.PIDController(1e-6, 1e-6)
    solve = lambda y0: diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 1, 0.1, y0, stepsize_controller=control
    )
    expected = solve(X)

    run = record(mc.watch(solve), X)

    assert_same_bits(run.result.ys, expected.ys)
    assert len(run["watch"].step) == expected.stats["num_steps"]
    assert any(np.array_equal(v[-1], expected.ys[0]) for v in run["watch"].leaves.values())
