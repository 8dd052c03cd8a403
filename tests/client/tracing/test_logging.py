"""``log``: a series for each key, from Python and from compiled code."""

from collections import OrderedDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import monitor_client as mc

from harness.stored import Stored, assert_same_bits

SCALARS = float, int, np.float32, np.float64, jnp.float32, jnp.int32
CALLS = st.lists(
    st.dictionaries(
        st.sampled_from("abcd"), st.tuples(st.sampled_from(SCALARS), st.integers(0, 9))
    ),
    max_size=30,
)


def rows(series):
    ordered = series.sorted()
    assert not ordered.attempt.any()
    return list(zip(ordered.step.tolist(), ordered.value.tolist(), strict=True))


@settings(max_examples=8)
@given(CALLS)
def test_keys_come_and_go_and_each_is_one_series_whatever_type_its_numbers_have(record, calls):
    stored = record(lambda: [mc.log({k: t(x) for k, (t, x) in c.items()}) for c in calls])

    assert stored.names == sorted({key for call in calls for key in call})
    for key in stored.names:
        assert rows(stored[key]) == [
            (i, call[key][1]) for i, call in enumerate(calls) if key in call
        ]


def test_nested_keys_are_joined_and_lists_become_one_value_where_they_can(record):
    pair = namedtuple("Pair", "low high")
    values = {
        "val": OrderedDict(loss=0.5, top={1: 0.25}),
        "range": pair(1, 2),
        "vector": [1.0, 2.0],
        "ragged": [np.ones(1), np.ones(2)],
        "key": jax.random.key(3),
        "masked": np.ma.array([1.0, 2.0], mask=[False, True]),
        "half": jnp.ones(2, jnp.bfloat16),
        "nothing": None,
    }

    stored = record(lambda: mc.log(values, step=2**40))

    assert stored.names == [
        *("half", "key", "masked", "ragged/0", "ragged/1", "range/high", "range/low"),
        *("val/loss", "val/top/1", "vector"),
    ]
    assert {stored[name].step[0] for name in stored.names} == {2**40}
    assert stored["vector"].value.tolist() == [[1, 2]]
    assert stored["half"].value.tolist() == [[1, 1]]
    assert_same_bits(stored["masked"].value, [[1, np.nan]])


def test_a_value_is_kept_as_it_was_when_it_was_logged(record):
    def loop():
        x, step = np.zeros(2), jax.jit(lambda y: y + 1, donate_argnums=0)
        y, i = jnp.zeros(2), jnp.int32(0)
        for _ in range(3):
            mc.log({"nested": {"x": x, "y": y}}, i)
            x += 1
            y, i = step(y), step(i)

    stored = record(loop)

    assert rows(stored["nested/x"]) == rows(stored["nested/y"]) == [(i, [i, i]) for i in range(3)]


def scanned(step):
    return lambda: jax.lax.scan(lambda _, i: (step(i), None), None, jnp.arange(100))


def stepped(step):
    return lambda: [step(i) for i in range(100)]


LOOPS = {
    "scan": scanned,
    "buffered scan": lambda step: mc.buffered(scanned(step)),
    "step": lambda step: stepped(jax.jit(step)),
    "buffered step": lambda step: stepped(mc.buffered(jax.jit(step))),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("counted", [False, True])
def test_in_compiled_code_two_calls_may_share_a_key(record, loop, counted):
    def step(i):
        at = None if counted else i
        rare = lambda: mc.log({"loss": i * 2.0, "val": {"x": jnp.full(3, i)}}, at)
        jax.lax.cond(i % 40 == 0, rare, lambda: mc.log({"loss": i * 2.0}, at))

    stored = record(LOOPS[loop](step))

    assert stored.names == ["loss", "val/x"]
    assert rows(stored["loss"]) == [(i, 2 * i) for i in range(100)]
    assert rows(stored["val/x"]) == [(i, [i] * 3) for i in (0, 40, 80)]


def test_one_compiled_call_s_rows_at_a_step_all_count_and_a_later_call_s_replace_them(record):
    @jax.jit
    def step(x):
        jax.lax.scan(lambda _, layer: (mc.log({"x": x + layer}, 0), None), None, jnp.arange(2))
        mc.log({"x": x + 2, "y": x}, 0)

    tree = mc.open_run(record(lambda: [step(0), step(10)]).folder)

    assert np.sort(tree["x"]["value"]).tolist() == [[[10, 11, 12]]]
    assert tree["y"]["value"].values.tolist() == [[10]]


def test_it_takes_the_place_of_wandb_log_inside_a_callback(record):
    log = lambda values: values["i"] % 40 or mc.log(values | {"text": f"at {values['i']}"})

    stored = record(scanned(lambda i: jax.debug.callback(log, {"i": i})))

    assert rows(stored["text"]) == [(0, "at 0"), (1, "at 40"), (2, "at 80")]


def test_all_the_keys_of_a_compiled_call_share_one_callback():
    lowered = jax.jit(lambda x, i: mc.log({f"k{n}": x + n for n in range(9)}, i)).lower(1.0, 0)
    one = jax.jit(lambda x, i: mc.snapshot("k", x, i)).lower(1.0, 0)

    assert lowered.as_text().count("custom_call") == one.as_text().count("custom_call") > 0


def test_lanes_are_chains_and_the_gradient_is_unchanged(record):
    def loss(x):
        mc.log({"x": x, "square": x**2})
        return x**2

    stored = record(lambda: [jax.vmap(jax.grad(loss))(jnp.arange(2.0)) for _ in range(2)])

    assert stored.result[0].tolist() == [0, 2]
    assert stored["square"].sorted().keys == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: mc.buffered(jax.jit(f))])
def test_python_and_compiled_code_share_one_count(record, wrap):
    def loop():
        step = wrap(lambda x: (mc.log({"loss": x}), x)[1])
        for _ in range(2):
            jax.block_until_ready([step(1.0), step(1.0)])
            mc.log({"val": 0.5})

    stored = record(loop)

    assert stored["loss"].step.tolist() == [0, 1, 3, 4]
    assert stored["val"].step.tolist() == [2, 5]


def test_a_call_from_python_counts_for_every_lane(record):
    lanes = jax.jit(jax.vmap(lambda x: mc.log({"x": x})))

    stored = record(
        lambda: [(mc.log({"y": 1.0}), lanes(jnp.ones(2)), jax.effects_barrier()) for _ in range(2)]
    )

    assert stored["x"].sorted().keys == [(0, 1), (0, 3), (1, 1), (1, 3)]


def test_the_count_goes_on_from_a_step_that_was_given(record):
    stored = record(lambda: [mc.log({"x": 1.0}, step) for step in (None, 10, 20, None, None)])

    assert stored["x"].step.tolist() == [0, 10, 20, 21, 22]


@pytest.mark.parametrize("option", ["resume", "id"])
def test_the_count_goes_on_when_a_run_is_resumed_and_starts_anew_in_another(server, option):
    def session(**options):
        with mc.run(**options) as run:
            mc.log({"x": 1.0, "text": "a"})
            jax.jit(lambda x: mc.log({"x": x}))(2.0)
        return run.id

    first = session()
    session(**{option: first})
    session(**{option: first})

    tree = mc.open_run(server.store / first)
    assert tree["x"].step.values.tolist() == list(range(6))
    assert tree["text"].step.values.tolist() == [0, 2, 4]
    assert Stored(server.store / session())["x"].step.tolist() == [0, 1]


def looped():
    values = {}
    values["self"] = values
    return values


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mc.log("loss", 0.5), TypeError, r"must be a dict, not str.*\{\"loss\""),
        (lambda: mc.log({"ok": 1.0}, 0.5), TypeError, r"log\(\): step is the float"),
        (lambda: mc.log({"ok": 1.0, "": 2.0}), ValueError, "has 0 characters"),
        (lambda: mc.log({"ok": 1.0, "a/b": 1, "a": {"b": 2}}), ValueError, "key 'a/b'. Rename"),
        (lambda: mc.log({"ok": 1.0, "f": object()}), TypeError, r"log\(\): the leaf 'f'"),
        (lambda: mc.log({"ok": 1.0, "big": 2**70}), ValueError, "too large"),
        (lambda: mc.log(dict.fromkeys(range(5000), 1.0)), ValueError, "more keys.*snapshot"),
        (lambda: mc.log(looped()), ValueError, "holds itself"),
        (jax.jit(lambda: mc.log({"ok": 1.0, "t": "a"})), TypeError, "'t' is a text.*outside jit"),
    ],
)
def test_a_wrong_call_says_what_to_write_and_neither_records_nor_counts(
    record, call, error, message
):
    def loop():
        with pytest.raises(error, match=message):
            call()
        mc.log({"after": 1.0})

    stored = record(loop)

    assert (stored.names, stored["after"].step.tolist()) == (["after"], [0])
