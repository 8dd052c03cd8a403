"""Each mistake raises at trace time, naming the argument or leaf, and the fix."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from monitor_client import describe, progress, snapshot


def huge(*shape):
    return jnp.zeros(shape, jnp.float32)


MISTAKES = [
    (lambda x, i: snapshot("s", {"net": [x, jnp.tanh]}), TypeError, "'net/1'.*function.*callable"),
    (lambda x, i: snapshot("s", {"tag": "adam"}), TypeError, "'tag'.*string.*config="),
    (lambda x, i: snapshot("s", "adam"), TypeError, r"snapshot\('s'\): value is a string"),
    (lambda x, i: snapshot("s", {"o": object()}), TypeError, "'o'.*register_dataclass"),
    (lambda x, i: snapshot("s", np.array(["a"])), TypeError, "dtype <U1.*astype"),
    (lambda x, i: snapshot("s", 2**70), ValueError, "too large.*float"),
    (lambda x, i: snapshot(i, x), TypeError, "name is traced.*static_argnames"),
    (lambda x, i: snapshot(f"layer {i}", x), TypeError, "name is traced.*step="),
    (lambda x, i: snapshot(3, x), TypeError, "name must be a string"),
    (lambda x, i: snapshot("", x), ValueError, "name has 0 characters"),
    (lambda x, i: snapshot("n" * 300, x), ValueError, "between 1 and 256"),
    (lambda x, i: snapshot("s", x, i, every=0), ValueError, "every is 0.*every=1"),
    (lambda x, i: snapshot("s", x, every=-2), ValueError, "every is -2"),
    (lambda x, i: snapshot("s", x, i, every=1e3), TypeError, "every is the float.*Pass an int"),
    (lambda x, i: snapshot("s", x, i / 2), TypeError, "step is of dtype float32.*astype"),
    (lambda x, i: snapshot("s", x, 0.5), TypeError, "step is the float 0.5.*astype"),
    (lambda x, i: snapshot("s", x, 2**63), ValueError, "step is 9223372036854775808.*below"),
    (lambda x, i: snapshot("s", x, every=2**31), ValueError, "every is 2147483648.*below"),
    (lambda x, i: snapshot("s", x[:2], [0, 5 * 10**9], chain=[0, 1]), ValueError, "each chain"),
    (lambda x, i: snapshot("s", x, True), TypeError, "step is the bool"),
    (lambda x, i: snapshot("s", x, [i, i]), TypeError, "step is the list"),
    (lambda x, i: snapshot("s", x, i + jnp.arange(3)), ValueError, r"step has shape \(3,\).*vmap"),
    (lambda x, i: snapshot("s", x, i, when=i), TypeError, "when.*boolean.*comparison"),
    (lambda x, i: snapshot("s", x, i, when=x > 0), ValueError, r"when has shape.*jnp.any"),
    (lambda x, i: snapshot("s", x, i, chain=-1), ValueError, "chain is -1"),
    (lambda x, i: snapshot("s", x, i, chain=x), TypeError, "chain is of dtype float32"),
    (lambda x, i: snapshot("s", x, i, chain=np.eye(3, dtype=int)), ValueError, "chain has shape"),
    (lambda x, i: snapshot("s", {"w": x}, chain=[0, 1]), ValueError, "'w'.*leading axis of 2"),
    (lambda x, i: snapshot("s", x, stack=i > 0), TypeError, "stack.*static_argnames"),
    (lambda x, i: snapshot("s", [0] * 20_000), ValueError, "20,000 leaves.*16,384"),
    (lambda x, i: snapshot("s", {"k" * 2000: x}), ValueError, "shorter keys"),
    (lambda x, i: snapshot("s", huge(2**15, 2**15)), ValueError, "4,294,967,296 bytes.*slice"),
    (lambda x, i: snapshot("s", huge(*[1] * 31)), ValueError, "31 axes"),
    (lambda x, i: jax.vmap(lambda x: snapshot("s", x))(huge(70_000)), ValueError, "stack=True"),
    (lambda x, i: snapshot("s", x, np.ma.array(1, mask=True)), ValueError, "step is masked"),
    (lambda x, i: progress(i / 2, 10), TypeError, r"progress\(\): step"),
    (lambda x, i: progress(i, 1e4), TypeError, "total is the float"),
    (lambda x, i: progress(i, -1), ValueError, "total is -1"),
    (lambda x, i: progress(i, 10, every=0), ValueError, "every is 0"),
    (lambda x, i: progress(i, 10, name=i), TypeError, "name is traced"),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_raises_before_anything_runs(call, kind, message):
    with pytest.raises(kind, match=message):
        jax.eval_shape(call, jnp.ones(3), 0)


VAST = np.broadcast_to(1.0, 2**30)
FAR_PAST = {
    "list": lambda many: snapshot("s", many, 0),
    "nested lists": lambda many: snapshot("s", {"a": [many[:2_000]] * 2_000}),
    "row": lambda _: snapshot("s", VAST, 0),
    "row of chains": lambda _: snapshot("s", VAST[np.newaxis], 0, chain=[0]),
    "many leaves": lambda _: snapshot("s", [VAST[: 2**24]] * 64, 0),
    "masked row": lambda _: snapshot("s", np.ma.array(np.broadcast_to(1, 2**30)), 0),
    "traced row": lambda _: jax.make_jaxpr(lambda: snapshot("s", VAST, 0))(),
    "chains": lambda _: snapshot("s", 1.0, 0, chain=range(10**9)),
    "steps": lambda _: progress(np.broadcast_to(1, 10**9)),
    "coords": lambda _: describe("s", coords={"i": range(10**9)}),
    "array of coords": lambda _: describe("s", coords={"i": VAST}),
    "long coords": lambda _: describe("s", coords={"i": ["x" * 250] * 10**6}),
    "endless coords": lambda _: describe("s", coords={"i": itertools.repeat("x" * 100)}),
}


@pytest.mark.parametrize("call", FAR_PAST.values(), ids=FAR_PAST)
def test_what_is_far_past_a_limit_is_refused_before_it_is_copied(call):
    many = [0.5] * 3_000_000
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="over the limit"):
            call(many)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["URL", "CALLBACK", "SPOOL_LIMIT"])
def test_a_bad_setting_raises_before_anything_runs(monkeypatch, name):
    monkeypatch.setenv(f"JAX_MONITOR_{name}", "ftp://what?")

    with pytest.raises(ValueError, match=f"JAX_MONITOR_{name} is"):
        jax.eval_shape(lambda x: snapshot("s", x), 1.0)
