import threading
from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

import monitor_client as mc
from monitor_client import notices
from monitor_client.lifecycle import active
from monitor_client.tracing import row_buffer

from harness.cases import costly, thorough
from harness.platforms import ON_ACCELERATOR, as_on_an_accelerator
from harness.processes import until
from harness.stored import assert_same_bits


@pytest.fixture
def deliveries(monkeypatch):
    """The size in bytes of each batch of lines that reached the host."""
    seen, deliver = [], active.deliver

    def spy(site, lines, *rest):
        lines = lines() if callable(lines) else lines
        seen.append(lines.nbytes)
        deliver(site, lines, *rest)

    monkeypatch.setattr(active, "deliver", spy)
    return seen


def counting(n, x, **options):
    return lax.fori_loop(0, n, lambda i, x: mc.snapshot("x", x, i, **options) + 1, x)


# A program is a tree of these. It maps (x, n) to (x, n), where n numbers the calls that it makes.
calls = st.tuples(
    st.just("snapshot"),
    st.sampled_from(["a", "b", "stepless", "wide"]),
    st.integers(1, 3),
    st.booleans(),
)
programs = st.recursive(
    calls,
    lambda inner: st.one_of(
        st.tuples(st.just("scan"), inner, st.integers(0, 6), st.booleans(), st.integers(1, 4)),
        st.tuples(st.sampled_from(["fori", "while"]), inner, st.integers(0, 4)),
        st.tuples(st.sampled_from(["cond", "both"]), inner, inner),
        st.tuples(st.sampled_from(["jit", "checkpoint", "buffered"]), inner),
    ),
    max_leaves=4,
)


def execute(program, wrap, x, n):
    kind, *parts = program
    if kind == "snapshot":
        name, every, choosy = parts
        x = jnp.floor(3 * x + 1) % 101
        value = {"n": n, "x": jnp.full(1100, x) if name == "wide" else x}
        step = None if name == "stepless" else n
        mc.snapshot(name, value, step, every=every, when=x > 30 if choosy else True)
        return x, n + 1
    first = partial(execute, parts[0], wrap)
    if kind == "scan":
        length, reverse, unroll = parts[1:]
        step = lambda carry, i: (first(carry[0] + i, carry[1]), carry[0])
        (x, n), ys = lax.scan(step, (x, n), jnp.arange(length), reverse=reverse, unroll=unroll)
        return x + ys @ jnp.arange(length), n
    if kind == "fori":
        return lax.fori_loop(0, parts[1], lambda _, carry: first(*carry), (x, n))
    if kind == "while":  # of a length that differs between lanes
        limit = parts[1] + x % 2
        return lax.while_loop(
            lambda c: c[0] < limit, lambda c: (c[0] + 1, *first(*c[1:])), (0, x, n)
        )[1:]
    if kind == "cond":
        return lax.cond(x % 2 == 0, first, partial(execute, parts[1], wrap), x, n)
    if kind == "both":
        return execute(parts[1], wrap, *first(x, n))
    return {"jit": jax.jit, "checkpoint": jax.checkpoint, "buffered": wrap}[kind](first)(x, n)


def table(stored, name):
    """A series' rows in a fixed order: JAX does not order the callbacks within an iteration."""
    rows = stored[name]
    values = [rows.chain, *(leaf.reshape(len(leaf), -1)[:, -1] for leaf in rows.leaves.values())]
    if name == "stepless":  # so which of two such calls gets which number is not fixed either
        return sorted(rows.keys)
    return sorted(np.column_stack([rows.step, *values]).tolist())


@pytest.mark.parametrize("where", [nullcontext, pytest.param(as_on_an_accelerator, marks=thorough)])
@settings(max_examples=20)
@given(programs, st.booleans(), st.sampled_from([1, 300, 2**20]))
@costly
def test_any_loop_gives_the_same_results_and_rows(record, where, program, mapped, block_bytes):
    def outcome(wrap):
        f = wrap(partial(execute, ("fori", program, 3), wrap))
        if mapped:
            return record(jax.jit(jax.vmap(f, (0, None))), jnp.arange(3.0), 0)
        return record(f, jnp.float32(1), 0)

    plain = outcome(lambda f: f)
    block_bytes = block_bytes if where is nullcontext else min(block_bytes, 50_000)
    with mock.patch.object(row_buffer, "BLOCK_BYTES", block_bytes), where():
        buffered = outcome(mc.buffered)

    jax.tree.map(assert_same_bits, *jax.tree.map(jnp.asarray, (buffered.result, plain.result)))
    for name in {*plain.names, *buffered.names} - {"stepless"}:
        assert table(buffered, name) == table(plain, name)
    if "stepless" in plain.names and str(program).count("stepless") == 1:
        assert table(buffered, "stepless") == table(plain, "stepless")


FORMS = {
    "alone": lambda: mc.buffered(counting)(50_000, 0),
    "traced length": lambda: jax.jit(mc.buffered(counting))(50_000, 0),
    "around jit": lambda: mc.buffered(jax.jit(counting))(50_000, 0),
    "in vmap": lambda: jax.vmap(mc.buffered(partial(counting, 50_000)))(jnp.zeros(1, int)),
    "in pmap": lambda: jax.pmap(mc.buffered(partial(counting, 50_000)))(jnp.zeros(1, int)),
    "around grad": lambda: mc.buffered(jax.grad(partial(counting, 50_000)))(0.0),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_come_in_order_in_few_blocks_of_bounded_size(record, deliveries, monkeypatch, form):
    monkeypatch.setattr(row_buffer, "_BLOCK_SECONDS", 1e6)
    monkeypatch.setattr(row_buffer, "BLOCK_BYTES", 200_000)

    rows = record(FORMS[form])["x"]

    assert rows.step.tolist() == rows.value.tolist() == list(range(50_000))
    assert len(deliveries) < 12
    assert 190_000 < max(deliveries) <= 200_000
    assert len(set(rows.wall_time)) > 2 * len(deliveries)  # spread over each block


@pytest.mark.parametrize(
    ("length", "options", "width"),
    [(3_001, {}, 1), (1_003, {"reverse": True, "unroll": 3}, 1), (700, {}, 1_100), (5, {}, 1)],
)
def test_an_accelerator_s_stretches_and_single_steps_leave_out_no_row(
    record, deliveries, monkeypatch, length, options, width
):
    monkeypatch.setattr(row_buffer, "_ACCELERATOR_SECONDS", 1e6)
    monkeypatch.setattr(row_buffer, "BLOCK_BYTES", 60_000)  # so wide lines go in several parts

    def loop(watch, x):
        def step(x, i):
            watch("x", x, length - 1 - i if options else i, every=2)
            return jnp.sin(x) / 1.7 + i, x

        return lax.scan(step, x, jnp.arange(length), **options)[1]

    with as_on_an_accelerator():
        stored = record(jax.jit(mc.buffered(partial(loop, mc.snapshot))), x := jnp.ones(width))

    if not options:  # see "Your results" in docs/recording.md
        assert_same_bits(stored.result, jax.jit(partial(loop, lambda *_, **__: None))(x))
    assert stored["x"].step.tolist() == list(range(0, length, 2))
    assert_same_bits(stored["x"].value, stored.result[:: -2 if options else 2])
    assert len(deliveries) < 8 + stored["x"].value.nbytes // 40_000


def test_an_inner_loop_shares_its_blocks_with_the_outer_one(record, deliveries, monkeypatch):
    monkeypatch.setattr(row_buffer, "_BLOCK_SECONDS", 1e6)
    nested = mc.buffered(lambda: lax.fori_loop(0, 1000, lambda i, x: counting(i % 5, x), 0))

    assert record(nested)["x"].value.tolist() == list(range(2000))
    assert len(deliveries) < 8


@pytest.mark.parametrize("where", [nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize("nested", [False, True])
def test_a_slow_loop_shows_each_step_before_it_takes_the_next(server, nested, where):
    shown = []

    def slow(i):
        threading.Event().wait(0.2)
        shown.append(until(lambda: server.run(run.id).get("rows", 0) >= i, seconds=20))

    def loop(_, x):
        return lax.fori_loop(
            0, 5, lambda i, x: io_callback(slow, None, i) or mc.snapshot("x", x, i), x
        )

    with mc.run() as run, where():
        mc.buffered(lambda: lax.fori_loop(0, 1, loop, 0) if nested else loop(0, 0))()

    assert shown == [True] * 5


@pytest.mark.parametrize(
    ("iterations", "seconds", "following"),
    [(1, None, 1), (1, 1.0, 1), (1, 1e-9, 32), (4000, 0.04, 2000)],
)
def test_the_next_block_follows_the_clock(iterations, seconds, following):
    assert row_buffer.next_block(iterations, seconds) == following


def test_what_cannot_be_buffered_takes_the_plain_path(record, deliveries):
    def both():
        jax.grad(mc.buffered(partial(counting, 3)))(0.0)
        mc.buffered(counting)(3, jnp.zeros(1_100_000 if ON_ACCELERATOR else 100_000))

    assert [each.step.tolist() for each in record(both).siblings("x")] == [[0, 1, 2]] * 2
    assert len(deliveries) == 6  # a callback for each row


def test_a_loop_that_the_rewriter_does_not_understand_still_records(record, monkeypatch):
    warnings = []
    monkeypatch.setattr(notices, "warn", warnings.append)
    monkeypatch.setattr(row_buffer.RowBuffer, "has_room", None)

    assert record(mc.buffered(counting), 3, 0)["x"].value.tolist() == [0, 1, 2]
    assert ["could not rewrite" in warning for warning in warnings] == [True]


def test_calls_without_a_step_keep_their_count_across_shapes(record):
    def step(i, x):
        lax.cond(i % 2 == 0, lambda: mc.snapshot("x", i) * 0, lambda: mc.snapshot("x", [i])[0])

    stored = record(mc.buffered(lambda: lax.fori_loop(0, 200, step, None)))

    for series in stored.siblings("x"):
        assert [series.step.tolist()] == [leaf.tolist() for leaf in series.leaves.values()]


def test_keys_collectives_refs_and_a_recording_condition_survive(record):
    def loop(x):
        def step(key, _):
            key = mc.snapshot("key", jax.random.fold_in(key, 1))
            return key, (key, lax.psum(x, "lanes"))

        ref = jax.new_ref(x)
        lax.fori_loop(
            0, 2, lambda i, _: ref.__setitem__(..., mc.snapshot("ref", ref[...], i) + 1), None
        )
        keys, sums = lax.scan(step, jax.random.key(0), length=3)[1]
        last = lax.while_loop(lambda i: mc.snapshot("test", i, i) < 3, lambda i: i + 1, 0)
        return jax.random.key_data(keys), sums, last, ref[...]

    plain, buffered = (
        record(jax.jit(jax.vmap(f, axis_name="lanes")), jnp.arange(2))
        for f in (loop, mc.buffered(loop))
    )

    jax.tree.map(assert_same_bits, buffered.result, plain.result)
    for name in ("key", "ref", "test"):
        assert_same_bits(buffered[name].sorted().value, plain[name].sorted().value)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_a_second_call_compiles_nothing(record, caplog, jit):
    def step(x, i):
        return mc.snapshot("x", x, i) + 1, None

    f, x, steps = (
        mc.buffered(jit(lambda x, steps: lax.scan(step, x, steps))),
        jnp.ones(2),
        jnp.arange(3),
    )
    record(f, x, steps)

    with jax.log_compiles():
        assert len(record(f, x, steps)["x"].step) == 3
    assert "Compiling" not in caplog.text


def test_arguments_and_results_need_not_be_arrays(record):
    def f(n, *, label):
        return {"label": label.upper(), "n": len(range(n)), "x": counting(n, 0)}

    assert record(lambda: mc.buffered(f)(3, label="a")).result == {"label": "A", "n": 3, "x": 3}


@pytest.mark.parametrize(
    ("f", "warning"),
    [
        (lambda: int(counting(1, 0)), "could not trace"),
        (lambda: mc.snapshot("x", 0, 0), "no effect"),
    ],
)
def test_it_says_once_when_it_cannot_help(record, caplog, f, warning):
    wrapped = mc.buffered(f)

    assert record(lambda: (wrapped(), wrapped()))["x"].step.tolist() == [0, 0]
    assert caplog.text.count(warning) == 1


INEXACT = {
    "constants": lambda x, i, a, c, w, z: jnp.sin(x) / c + x / w,
    "invariants": lambda x, i, a, c, w, z: x / jnp.linalg.norm(x) + z @ x / 100 + a * c * z,
    "products": lambda x, i, a, c, w, z: x * 0.5 + z * w - jnp.sin(x) * 3 + a * i / (i + 1),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", INEXACT)
@costly
def test_xla_rounds_a_rewritten_loop_as_it_does_the_original(record, name, mapped, nested):
    """It folds constants into loops, and hoists invariants out, and both change the last bit."""

    def loop(watch, x, a):
        given = a, jnp.sqrt(jnp.float32(2) * 1.7), 3 * jnp.linspace(1, 2, 20), jnp.exp(x) * a

        def step(x, i):
            x = INEXACT[name](x, i, *given)
            watch("x", x, i)
            return x, x

        inner = lambda x, _=None: lax.scan(step, x, jnp.arange(30))
        return lax.scan(inner, x, length=3)[1] if nested else inner(x)[1]

    x = jax.random.normal(jax.random.key(0), (3, 20) if mapped else (20,))
    compiled = lambda f: jax.jit(jax.vmap(f, (0, None)) if mapped else f)
    stored = record(compiled(mc.buffered(partial(loop, mc.snapshot))), x, 1.3)

    assert_same_bits(stored.result, compiled(partial(loop, lambda *_: None))(x, 1.3))
    rows = stored["x"].value[np.argsort(stored["x"].chain, kind="stable")]
    assert_same_bits(rows, stored.result.reshape(-1, 20))
