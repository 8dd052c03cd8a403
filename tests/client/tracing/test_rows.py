"""Which rows a call makes: step, every, when, chain and stack."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import monitor_client as mc

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def over(steps, call):
    return lax.scan(lambda _, i: (call(i), None)[::-1], None, steps)


def test_when_and_every_must_both_hold(record):
    stored = record(over, jnp.arange(-4, 9), lambda i: mc.snapshot("x", i, i, every=2, when=i != 4))

    assert stored["x"].step.tolist() == [-4, -2, 0, 2, 6, 8]


@pytest.mark.parametrize(
    ("dtype", "steps"),
    [("int8", [0, 100]), ("uint32", [0, 4_000_000_001]), ("int64", [0, -(2**40)])],
)
def test_a_traced_step_of_any_integer_dtype_is_exact(record, dtype, steps):
    def both(i):
        mc.snapshot("all", 0, i)
        mc.snapshot("rare", 0, i, every=1000)

    with jax.enable_x64():
        stored = record(over, jnp.array(steps, dtype), both)

    assert stored["all"].step.tolist() == steps
    assert stored["rare"].step.tolist() == [0]


def test_rows_with_a_repeated_step_are_all_kept_in_order(record):
    stored = record(over, jnp.arange(4), lambda i: mc.snapshot("x", i, i // 2))

    assert (stored["x"].step.tolist(), stored["x"].value.tolist()) == ([0, 0, 1, 1], [0, 1, 2, 3])


@both_ways
def test_without_a_step_calls_are_counted_for_each_chain_where_when_holds(record, wrap):
    call = wrap(jax.vmap(lambda x: mc.snapshot("x", x, every=2, when=x % 10 != 1)))

    rows = record(lambda: [call(jnp.array([i, 15 + i])) for i in range(5)])["x"].sorted()

    assert rows.keys == [(0, 0), (0, 2), (1, 0), (1, 2), (1, 4)]
    assert rows.value.tolist() == [0, 3, 15, 17, 19]


def test_the_count_spans_shapes_and_starts_again_in_each_run(record):
    call = jax.jit(lambda x: mc.snapshot("x", x))

    for _ in range(2):
        stored = record(lambda: [call(jnp.ones(n)) for n in (2, 3, 2)])
        assert [series.step.tolist() for series in stored.siblings("x")] == [[0, 2], [1]]


@both_ways
def test_chain_can_be_given_by_hand(record, wrap):
    def calls(x):
        mc.snapshot("one", x[0], 0, chain=7)
        mc.snapshot("vector", {"x": x, "wide": np.eye(3)}, 5, chain=jnp.array([4, 2, 9]))
        mc.snapshot("ragged", x, x, when=x != 20, chain=np.arange(3))
        jax.vmap(lambda x, c: mc.snapshot("mapped", x, 0, chain=c))(x, x + 1)

    stored = record(wrap(calls), jnp.array([10, 20, 30]))

    assert stored["one"].keys == [(7, 0)]
    assert stored["vector"].keys == [(4, 5), (2, 5), (9, 5)]
    assert stored["vector"].leaves["x"].tolist() == [10, 20, 30]
    assert stored["vector"].leaves["wide"].tolist() == np.eye(3).tolist()
    assert stored["ragged"].keys == [(0, 10), (2, 30)]
    assert stored["mapped"].chain.tolist() == [11, 21, 31]


@both_ways
def test_stack_keeps_the_lanes_in_one_row(record, wrap):
    x = jnp.arange(24.0).reshape(2, 3, 4)

    def call(x):
        mc.snapshot("x", {"x": x, "shared": 0.1}, 1, stack=True)

    rows = record(wrap(jax.vmap(jax.vmap(call))), x)["x"]

    assert rows.keys == [(0, 1)]
    assert rows.leaves["x"].tolist() == [x.tolist()]
    assert rows.leaves["shared"].tolist() == [[[0.1] * 3] * 2]


@both_ways
def test_stack_leaves_alone_the_vmap_that_chain_is_mapped_over(record, wrap):
    x = jnp.arange(6).reshape(2, 3)

    def chain(c, batch):
        jax.vmap(lambda x: mc.snapshot("x", x, x, when=x % 3 < 2, chain=c, stack=True))(batch)

    rows = record(wrap(jax.vmap(chain)), jnp.array([5, 6]), x)["x"]

    assert (rows.keys, rows.value.tolist()) == ([(5, 1), (6, 4)], x.tolist())


def test_when_hides_the_finished_lanes_of_a_ragged_while_loop(record):
    def count_to(n):
        return lax.while_loop(lambda i: i < n, lambda i: mc.snapshot("i", i, i, when=i < n) + 1, 0)

    stored = record(jax.jit(jax.vmap(count_to)), jnp.array([1, 3]))

    assert stored["i"].sorted().keys == [(0, 0), (1, 0), (1, 1), (1, 2)]
    assert stored.result.tolist() == [1, 3]


def test_when_hides_the_branch_that_a_lane_did_not_take(record):
    def branch(x):
        return lax.cond(x > 0, lambda: mc.snapshot("x", x, 0, when=x > 0), lambda: -x)

    stored = record(jax.jit(jax.vmap(branch)), jnp.array([-1, 2, -3, 4]))

    assert (stored["x"].chain.tolist(), stored["x"].value.tolist()) == ([1, 3], [2, 4])


@both_ways
def test_an_empty_vmap_records_nothing(record, wrap):
    assert record(wrap(jax.vmap(lambda x: mc.snapshot("x", x, 0))), jnp.ones(0)).names == []


def test_the_most_chains_pass(record):
    x = jnp.arange(65_536)

    stored = record(jax.jit(jax.vmap(lambda x: mc.snapshot("x", x, 0))), x)

    assert stored["x"].chain.tolist() == stored["x"].value.tolist() == x.tolist()


@pytest.mark.parametrize("every", [None, 1, 10, 1000])
def test_a_bar_ends_at_its_total(record, server, capfd, every):
    stored = record(over, jnp.arange(103), lambda i: mc.progress(i, 103, every=every))

    assert server.run(stored.id)["progress"] == {"progress": {"done": 103, "total": 103}}
    assert "103/103" in capfd.readouterr().err


def test_each_chain_has_its_own_bar_and_total(record, server):
    def count_to(n):
        mc.progress(n - 1, name="open")
        lax.fori_loop(0, n, lambda i, _: mc.progress(jnp.minimum(i, n - 1), n), None)

    run = server.run(record(jax.jit(jax.vmap(count_to)), jnp.array([5, 900])).id)

    bars = {bar["name"]: [(c["done"], c["total"]) for c in bar["chains"]] for bar in run["bars"]}
    assert bars == {"progress": [(5, 5), (900, 900)], "open": [(5, None), (900, None)]}


@pytest.mark.parametrize(("total", "most"), [(100_000, 220), (None, 4_500)])
def test_by_default_a_long_loop_reports_seldom_but_at_once(record, monkeypatch, total, most):
    from monitor_client.lifecycle import active

    steps = []
    monkeypatch.setattr(active, "deliver", lambda _, lines, *__: steps.append(int(lines[0, 0])))

    record(over, jnp.arange(100_000), lambda i: mc.progress(i, total))

    assert steps[:3] == [0, 1, 2]
    assert 200 < len(steps) < most
    assert steps[-1] >= (99_999 if total else 99_800)
