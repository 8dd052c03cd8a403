"""Every integer argument is exact or refused, whatever its dtype, and traced or not."""

import itertools

import jax
import numpy as np
import pytest

import monitor_client as mc
from monitor_client.tracing import arguments

DTYPES = ["int32", "uint32", "int64", "uint64"]
EDGES = [
    0,
    1,
    3,
    600,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**32,
    2**32 + 3,
    3 * 2**32,
    2**63 - 1,
    2**64 - 1,
]
EDGES += [-3, -(2**31), -(2**32), -(2**63)]


def edges(dtype, lowest=-(2**63)):
    return [n for n in EDGES if max(np.iinfo(dtype).min, lowest) <= n <= np.iinfo(dtype).max]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        yield


def table(function, dtypes, *values):
    """``function`` of each pair. A dtype of None stands for a value that is known."""
    pairs = list(itertools.product(*values))
    first, second = (
        np.array(each, dtype or "int64") for each, dtype in zip(values, dtypes, strict=True)
    )

    def over(each, array, dtype):
        return jax.vmap(each)(array) if dtype else jax.numpy.stack([each(x) for x in array])

    whole = lambda: over(
        lambda a: over(lambda b: function(a, b), second, dtypes[1]), first, dtypes[0]
    )
    return dict(zip(pairs, np.ravel(jax.jit(whole)()).tolist(), strict=True))


USUAL = [("int32", None), (None, "int32"), ("uint32", "int32"), ("int32", "int64")]
PAIRS = [
    pytest.param(pair, id=str(pair), marks=[pytest.mark.thorough] * (pair not in USUAL))
    for pair in itertools.product([*DTYPES, None], repeat=2)
    if any(pair)
]


@pytest.mark.parametrize("dtypes", PAIRS)
def test_multiples_and_last_steps_are_exact(dtypes):
    step, other = (dtype or "int64" for dtype in dtypes)
    divisible = [n for n in edges(step) if dtypes[0] or "64" in other or abs(n) < 2**32]

    multiples = table(
        lambda a, b: arguments.is_multiple("", a, b), dtypes, divisible, edges(other, 1)
    )
    lasts = table(arguments.is_last, dtypes, edges(step), edges(other, 1))

    assert multiples == {(a, b): a % b == 0 for a, b in multiples}
    assert lasts == {(a, b): a + 1 == b for a, b in lasts}


def test_a_known_step_that_a_traced_every_cannot_divide_is_refused():
    with pytest.raises(ValueError, match=r"step is 5000000000.*every as a Python int"):
        jax.eval_shape(lambda n: mc.snapshot("x", 0, 5 * 10**9, every=n), np.int32(7))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_traced_chain_or_step_is_stored_exactly_or_counted(record, caplog, dtype, wrap):
    values = edges(dtype, 0)

    def call(n):
        mc.snapshot("chain", 0, 0, chain=n)
        mc.snapshot("step", 0, n)

    stored = record(wrap(jax.vmap(call)), np.array(values, dtype))

    chains, kept = [n for n in values if n < 2**31], [n for n in values if n < 2**63]
    assert (stored["chain"].chain.tolist(), stored["step"].step.tolist()) == (chains, kept)
    assert stored.attrs["dropped"] == 2 * len(values) - len(chains) - len(kept)
    assert "'chain' was given a traced chain beyond" in caplog.text


def test_a_huge_traced_every_keeps_only_the_first_counted_call(record):
    call = jax.jit(lambda n: mc.snapshot("x", 0, every=n))

    assert record(lambda: [call(np.uint64(2**64 - 1)) for _ in range(3)])["x"].step.tolist() == [0]


def test_a_total_is_shown_exactly_or_not_at_all(record, caplog):
    def report(step, large, negative):
        mc.progress(step, 2**40, name="known")
        mc.progress(step, large, name="large")
        mc.progress(step, negative, name="negative")

    stored = record(jax.jit(report), np.int32(0), np.int64(2**32 + 1), np.int32(-1))

    totals = {name: chains["0"]["total"] for name, chains in stored.attrs["bars"].items()}
    assert totals == {"known": 2**40, "large": 2**32 + 1, "negative": None}
    assert "'negative' has the total -1" in caplog.text
