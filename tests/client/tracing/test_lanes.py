"""Under ``vmap``, a lane records just what it would record if it ran alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import monitor_client as mc
from monitor_client.integrations.optax import monitor

from harness.cases import combinations, costly
from harness.stored import assert_same_bits

COUNTS = np.array([2, 0, 3, 1], np.int32)
X = np.float32([1, 2, 3, 4])


def while_loop(step, n, x):
    return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, step(*c)), (0, x))[1]


def fori_loop(step, n, x):
    return lax.fori_loop(0, n, step, x)


def cond(step, n, x):
    body = lambda x, i: (lax.cond(i < n, step, lambda _, x: x, i, x), None)
    return lax.scan(body, x, jnp.arange(3))[0]


def switch(step, n, x):
    def steps(count, x):
        for i in range(count):
            x = step(jnp.int32(i), x)
        return x

    return lax.switch(n, [partial(steps, count) for count in range(4)], x)


def same(f):
    return f


def custom_jvp(step):
    fn = jax.custom_jvp(step)
    fn.defjvp(lambda primals, tangents: (fn(*primals), 2 * tangents[1]))
    return fn


def custom_vjp(step):
    fn = jax.custom_vjp(step)
    fn.defvjp(lambda i, x: (fn(i, x), None), lambda _, g: (None, 2 * g))
    return fn


def in_scan(step):
    return lambda i, x: lax.scan(lambda x, _: (step(i, x), None), x, length=1)[0]


def in_while(step):
    return lambda i, x: while_loop(lambda _, x: step(i, x), jnp.minimum(i + 1, 1), x)


def in_cond(step):
    return lambda i, x: lax.cond(x > 0, step, lambda i, x: step(i + 99, x), i, x)


def in_linear_solve(step):
    def solve(i, x):
        return lax.custom_linear_solve(lambda v: v / 2, x, lambda _, b: step(i, b), symmetric=True)

    return solve


NESTS = {
    "directly": same,
    "jit": jax.jit,
    "scan": in_scan,
    "while": in_while,
    "cond": in_cond,
    "checkpoint": jax.checkpoint,
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "linear solve": in_linear_solve,
    "buffered step": mc.buffered,
    "buffered scan": lambda step: mc.buffered(in_scan(step)),
    "buffered while": lambda step: mc.buffered(in_while(step)),
    "all": lambda step: jax.jit(in_scan(jax.checkpoint(in_cond(custom_vjp(custom_jvp(step)))))),
}


def squared(f):
    return lambda n, x: f(n.reshape(2, 2), x.reshape(2, 2)).ravel()


def mesh(kind):
    return jax.make_mesh((2,), ("a",), (kind,))


def on_devices(f):
    specs = {"in_specs": P("a"), "out_specs": P("a")}
    return jax.jit(jax.shard_map(jax.vmap(f), mesh=mesh(AxisType.Auto), check_vma=False, **specs))


MAPS = {
    "vmap": jax.vmap,
    "jit": lambda f: jax.jit(jax.vmap(f)),
    "nested": lambda f: jax.jit(squared(jax.vmap(jax.jit(jax.vmap(f))))),
    "buffered outside": lambda f: mc.buffered(jax.jit(jax.vmap(f))),
    "buffered inside": lambda f: jax.jit(jax.vmap(mc.buffered(f))),
    "shard_map": on_devices,
}


def doubled(i, x):
    return 2 * mc.snapshot("x", x, i)


def assert_only_running_lanes(rows, counts=COUNTS):
    rows = rows.sorted()
    assert rows.keys == [(chain, i) for chain, n in enumerate(counts) for i in range(n)]
    assert rows.value.tolist() == [X[chain] * 2**i for chain, i in rows.keys]


@pytest.mark.parametrize(
    ("loop", "nest", "mapping"),
    combinations([while_loop, cond, fori_loop, switch], [*NESTS], [*MAPS]),
)
@costly
def test_only_lanes_that_run_record(record, loop, nest, mapping):
    stored = record(MAPS[mapping](partial(loop, NESTS[nest](doubled))), COUNTS, X)

    assert_only_running_lanes(stored["x"])
    assert_same_bits(stored.result, np.float32(X * 2**COUNTS))


@pytest.mark.parametrize("loop", [fori_loop, cond])
def test_so_it_is_if_the_lanes_are_explicitly_sharded(record, loop):
    if loop is fori_loop:  # JAX cannot map a carry that begins as a constant
        loop = lambda step, n, x: lax.fori_loop(0 * n, n, step, x)

    with jax.set_mesh(on := mesh(AxisType.Explicit)):
        given = jax.device_put((COUNTS, X), NamedSharding(on, P("a")))
        stored = record(jax.jit(jax.vmap(partial(loop, jax.jit(doubled)))), *given)

    assert_only_running_lanes(stored["x"])


DERIVATIVES = {
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(COUNTS, x).sum()),
    "vmap of grad": lambda f: partial(jax.vmap(jax.grad(f, 1)), COUNTS),
    "jit of grad of two vmaps": lambda f: jax.jit(
        jax.grad(lambda x: squared(jax.vmap(jax.vmap(f)))(COUNTS, x).sum())
    ),
}


@pytest.mark.parametrize(
    ("loop", "nest", "derivative"),
    combinations(
        [cond, switch],
        ["directly", "checkpoint", "cond", "custom_jvp", "custom_vjp", "jit", "scan", "all"],
        list(DERIVATIVES),
    ),
)
@costly
def test_so_it_is_under_grad_and_for_gradients(record, loop, nest, derivative):
    step = NESTS[nest](lambda i, x: 2 * mc.snapshot("x", x, i, grad=True))

    stored = record(DERIVATIVES[derivative](partial(loop, step)), X)

    assert_only_running_lanes(stored["x"])
    assert stored.result.tolist() == (2**COUNTS).tolist()
    if "custom" not in nest and nest != "all":  # their rules take the place of ours
        gradients = stored["x/grad"].sorted()
        assert gradients.keys == stored["x"].sorted().keys
        assert gradients.value.tolist() == [2 ** (COUNTS[c] - i) for c, i in gradients.keys]


def test_so_it_is_in_a_backward_rule(record):
    step = jax.custom_vjp(doubled)
    step.defvjp(lambda i, x: (step(i, x), i), lambda i, g: (None, 2 * mc.snapshot("g", g, i)))

    stored = record(DERIVATIVES["grad of vmap"](partial(cond, step)), X)

    assert stored["g"].sorted().keys == stored["x"].sorted().keys


def test_so_it_is_under_jvp_of_a_while_loop(record):
    fn = partial(jax.vmap(partial(while_loop, custom_jvp(doubled))), COUNTS)

    stored = record(jax.jvp, fn, (X,), (X,))

    assert_only_running_lanes(stored["x"])
    assert stored.result[1].tolist() == (X * 2**COUNTS).tolist()


@pytest.mark.parametrize("wrap", [same, mc.buffered])
def test_a_loop_s_test_records_once_for_each_time_it_is_made(record, wrap):
    count_to = lambda n: lax.while_loop(lambda i: mc.snapshot("i", i, i) < n, lambda i: i + 1, 0)

    rows = record(jax.vmap(wrap(count_to)), COUNTS)["i"].sorted()

    assert rows.keys == [(chain, i) for chain, n in enumerate(COUNTS) for i in range(n + 1)]


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_either_of_two_vmaps_may_map_the_test(record, in_axes):
    fn = jax.vmap(jax.vmap(partial(while_loop, doubled), in_axes), in_axes[::-1])

    rows = record(fn, np.array([2, 1]), np.float32([1, 1]))["x"]

    assert np.bincount(rows.chain).tolist() == ([2, 2, 1, 1] if in_axes[1] == 0 else [2, 1, 2, 1])


def test_counted_steps_chain_vectors_and_bars_follow_their_lanes(record):
    def step(i, state):
        lane, x = state
        mc.snapshot("counted", x)
        mc.snapshot("pair", jnp.stack([x, x]), i, chain=2 * lane + jnp.arange(2))
        mc.progress(i, 3)
        return lane, 2 * x

    stored = record(jax.vmap(partial(while_loop, step)), COUNTS, (np.arange(4), X))

    assert_only_running_lanes(stored["counted"])
    assert np.bincount(stored["pair"].chain).tolist() == np.repeat(COUNTS, 2).tolist()
    bars = stored.attrs["bars"]["progress"]
    assert {int(chain): bar["done"] for chain, bar in bars.items()} == {0: 2, 2: 3, 3: 1}


def test_a_stacked_row_has_zeros_for_lanes_that_do_not_run_and_needs_one_that_does(record):
    log = lambda x: mc.snapshot("log", jnp.log(x), stack=True)
    safe_log = jax.jit(jax.vmap(lambda x: lax.cond(x > 0, log, same, x)))

    stored = record(lambda: [safe_log(np.float32(x)) for x in ([-1, -2], [-1, np.e])])

    np.testing.assert_allclose(stored["log"].value, [[0, 1]], rtol=1e-6)


@pytest.mark.parametrize("wrap", [same, mc.trace_nans])
def test_a_guarded_logarithm_is_no_finding(server, wrap):
    log = wrap(lambda x: mc.snapshot("log", jnp.log(x), 0))

    with mc.run() as run:
        jax.jit(jax.vmap(lambda x: lax.cond(x > 0, log, same, x)))(np.float32([-1, 1]))

    assert not mc.findings(run.url)
    assert mc.open_run(run.url)["log"].chain.values.tolist() == [1]


def test_an_optimiser_in_a_lane_that_has_finished_reports_no_nan(record):
    optimizer = monitor(optax.sgd(1.0), every=100, record=["grads"])

    def fit(n):
        def step(i, state):
            return optimizer.update(jnp.where(i < n, 1.0, jnp.nan), state)[1]

        return while_loop(step, n, optimizer.init(0.0))

    assert record(jax.jit(jax.vmap(fit)), COUNTS)["grads"].sorted().keys == [(0, 0), (2, 0), (3, 0)]


def test_a_watched_loop_in_a_branch_records_only_where_it_is_taken(record):
    solve = mc.watch(partial(while_loop, lambda _, x: 2 * x, 2), "x", select=lambda c: c[1] / 2)

    stored = record(jax.vmap(lambda n, x: lax.cond(n > 1, solve, same, x)), COUNTS, X)

    assert_only_running_lanes(stored["x"], [2, 0, 2, 0])


def test_an_eager_loop_that_is_run_again_compiles_nothing(record, caplog):
    going, step = lambda c: c[0] < c[1], lambda c: (doubled(0, c[0]), c[1])
    run = partial(record, jax.vmap(partial(lax.while_loop, going, step)), (X, 2 * X[::-1]))
    run()

    with jax.log_compiles():
        run()

    assert "Compiling" not in caplog.text


def test_inexact_results_keep_every_bit(record):
    def solve(watch, x):
        def step(i, x):
            return watch("x", x - 0.1 * (jnp.tanh(x) + x / jnp.linalg.norm(x)), i)

        going = lambda c: jnp.linalg.norm(c[1]) > 0.5
        return lax.while_loop(going, lambda c: (c[0] + 1, step(*c)), (0, x))[1]

    x = jax.random.normal(jax.random.key(0), (4, 256))

    stored = record(jax.vmap(partial(solve, mc.snapshot)), x)

    assert_same_bits(stored.result, jax.vmap(partial(solve, lambda _, x, i: x))(x))


@pytest.mark.parametrize("loop", [while_loop, cond])
def test_other_code_reaches_jax_s_rules_untouched(monkeypatch, loop):
    def code(step, in_axes):
        fn = jax.vmap(partial(loop, step), in_axes)
        return str(jax.make_jaxpr(fn)(2 if in_axes else COUNTS, X))

    cases = [(lambda i, x: jax.debug.print("{}", x) or 2 * x, 0), (doubled, (None, 0))]
    wrapped = [code(*case) for case in cases]
    rules = jax.interpreters.batching.fancy_primitive_batchers
    for primitive in (lax.while_p, lax.cond_p):
        monkeypatch.setitem(rules, primitive, rules[primitive].args[0])
    jax.clear_caches()

    assert [code(*case) for case in cases] == wrapped
