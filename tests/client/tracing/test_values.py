"""What can be recorded, and that it is stored exactly."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import xarray

import monitor_client as mc

from harness.cases import costly
from harness.stored import Stored, assert_same_bits

PLAIN = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
PLAIN += ["float16", "float32", "float64", "complex64", "complex128"]
WIDENED = ["bfloat16", *(name for name in dir(jnp) if name.startswith(("float8_", "float4_")))]
WIDENED = [name for name in WIDENED if name != "float8_e5m3fnu"]  # JAX 0.12 has no such CPU arrays
NARROW = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}
MODES = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.jit(jax.vmap(f))(jax.tree.map(lambda a: a[None], x)),
}


@pytest.fixture(params=MODES)
def snapshot(request, record):
    return lambda tree: record(MODES[request.param](lambda x: mc.snapshot("x", x, 0)), tree)


@costly
def test_plain_dtypes_keep_every_bit(snapshot):
    noise = np.random.default_rng(0).bytes
    tree = {name: np.frombuffer(noise(15 * np.dtype(name).itemsize), name) for name in PLAIN}
    tree["bool"] = np.array([True, False, True])
    tree["special"] = np.float32([np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-45])
    tree["negative zeros"] = np.full(3, -0.0)

    with jax.enable_x64():  # for this thread alone, and not for the callback's
        stored = snapshot(jax.tree.map(jnp.asarray, tree))

    for name, array in tree.items():
        assert_same_bits(stored["x"].leaves[name], array[None])


@pytest.mark.parametrize("other", ["complex128", "bfloat16"])
@pytest.mark.parametrize(
    ("dtype", "first"), [("int32", -3), ("uint32", 2**31), ("int64", -(2**40))]
)
def test_a_large_row_keeps_its_bits_its_step_and_its_chain(record, other, dtype, first):
    noise = np.random.default_rng(0).bytes
    tree = {"large": np.frombuffer(noise(3 * 2**17), "float64").reshape(3, -1, 2)}
    tree |= {"odd": np.ones((3, 3), bool), "empty": np.ones((3, 0)), "other": np.ones(3, other)}
    steps = np.arange(first, first + 3).astype(dtype)

    with jax.enable_x64():
        snapshot = lambda tree, step: mc.snapshot("x", tree, step, when=step != steps[1])
        stored = record(jax.jit(jax.vmap(snapshot)), tree, steps)["x"]

    assert (stored.step.tolist(), stored.chain.tolist()) == ([first, first + 2], [0, 2])
    assert_same_bits(stored.leaves["large"], tree["large"][::2])
    assert stored.leaves["odd"].all()
    assert stored.leaves["other"].tolist() == [1, 1]


def test_small_dtypes_widen_exactly_and_keep_their_name(snapshot):
    tree = {}
    for name in WIDENED:
        bits = ml_dtypes.finfo(name).bits
        tree[name] = np.arange(2**bits, dtype="uint16" if bits > 8 else "uint8").view(name)
    for name in NARROW:
        limits = ml_dtypes.iinfo(name)
        tree[name] = np.arange(limits.min, limits.max + 1).astype(name)

    stored = snapshot(jax.tree.map(jnp.asarray, tree))

    for name, array in tree.items():
        leaf = stored.group["x"][name]
        assert (leaf.dtype, leaf.attrs["dtype"]) == (NARROW.get(name, "float32"), name)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(leaf[0], array.astype(leaf.dtype))


def test_keys_are_stored_as_their_data(snapshot):
    keys = {"one": jax.random.key(7), "rbg": jax.random.split(jax.random.key(7, impl="rbg"), 3)}

    stored = snapshot(keys)

    for name, key in keys.items():
        assert_same_bits(stored["x"].leaves[name][0], jax.random.key_data(key))
    assert stored.group["x/one"].attrs["dtype"] == "key<fry>"


def test_scalars_and_empty_arrays_keep_their_shape(snapshot):
    shapes = {"scalar": (), "empty": (0,), "hollow": (3, 0, 2), "one": (1, 1), "deep": (2,) * 6}

    stored = snapshot({name: jnp.ones(shape) for name, shape in shapes.items()})

    assert {name: leaf.shape[1:] for name, leaf in stored["x"].leaves.items()} == shapes
    assert xarray.open_zarr(stored.folder / "x", consolidated=False).load()["deep"].sum() == 64


Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    kernel: jax.Array
    activation: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Keyless:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


def test_any_registered_pytree_gets_readable_paths(snapshot):
    n = jnp.arange(5)
    tree = {"dense": Layer(n[0], "relu"), "list": [Pair(n[1], None), (n[2],)], "k": Keyless(n[3])}
    tree["ordered"] = collections.OrderedDict({7: n[4]})

    stored = snapshot(tree)

    leaves = {path: leaf.item() for path, leaf in stored["x"].leaves.items()}
    assert leaves == {"dense/kernel": 0, "list/0/left": 1, "list/1/0": 2, "k/0": 3, "ordered/7": 4}
    assert stored.group["x/dense.kernel"].attrs["path"] == "dense/kernel"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_python_and_numpy_values_are_not_narrowed(record, wrap):
    tree = {"f": 0.1, "i": 2**40 + 1, "b": True, "c": 0.1j, "a": np.array([[0.1, 0.2]], ">f8").T}

    stored = record(wrap(lambda: mc.snapshot("x", tree, 2**40 + 5) and None))

    assert stored["x"].step.tolist() == [2**40 + 5]
    assert {path: leaf[0].tolist() for path, leaf in stored["x"].leaves.items()} == {
        **tree,
        "a": [[0.1], [0.2]],
    }


def test_the_gradient_of_an_integer_is_recordable(record):
    grad = jax.grad(lambda p: p["w"] * p["n"], allow_int=True)

    stored = record(jax.jit(lambda p: mc.snapshot("g", grad(p), 0)["w"]), {"w": 1.0, "n": 3})

    assert stored["g"].leaves["w"].tolist() == [3]
    assert stored.group["g/n"].attrs["dtype"] == "float0"


def test_a_tree_without_leaves_records_its_steps(record):
    assert record(lambda: mc.snapshot("x", {"none": None}, 4))["x"].step.tolist() == [4]


def test_a_later_change_to_a_numpy_array_does_not_reach_its_row(record):
    def reuse():
        buffer = np.zeros(3, np.float32)
        for i in range(3):
            buffer[:] = i
            mc.snapshot("x", buffer, i)

    assert record(reuse)["x"].value[:, 0].tolist() == [0, 1, 2]


def test_a_new_shape_dtype_or_tree_starts_a_sibling_and_warns_once(record, caplog):
    values = [jnp.ones(2), jnp.ones(3), jnp.ones(2), jnp.ones(2, int), {"a": jnp.ones(2)}]

    stored = record(lambda: [mc.snapshot("x", value, i) for i, value in enumerate(values)])

    assert [series.step.tolist() for series in stored.siblings("x")] == [[0, 2], [1], [3], [4]]
    assert caplog.text.count("new shape, dtype or tree") == 1


BIG = 2**53 + 1
SEQUENCES = [  # what is logged, and each series that it makes
    ([0, 0.5, 1], [("float64", [0, 0.5, 1])]),
    ([0.5, 1], [("float64", [0.5, 1])]),
    ([0, BIG, 2], [("int64", [0, BIG, 2])]),
    ([0.5, 1, BIG, 2], [("float64", [0.5, 1, 2]), ("int64", [BIG])]),
    ([0, BIG, 0.5], [("int64", [0, BIG]), ("float64", [0.5])]),
    ([True, 0.5, False], [("bool", [True, False]), ("float64", [0.5])]),
    ([0, np.float32(0.1), np.float32(2)], [("float64", [0, float(np.float32(0.1)), 2])]),
    ([np.int32(0), 0.5], [("int32", [0]), ("float64", [0.5])]),
]


@pytest.mark.parametrize("flushed", [False, True])
def test_python_numbers_make_one_series_unless_a_value_would_change(server, caplog, flushed):
    with mc.run() as run:
        for step in range(4):
            for name, (values, _) in enumerate(SEQUENCES):
                for value in values[step : step + 1]:
                    mc.snapshot(str(name), value, step)
            if flushed:
                run.flush()

    stored = Stored(server.store / run.id)
    for name, (_, expected) in enumerate(SEQUENCES):
        found = [(each.value.dtype, each.value.tolist()) for each in stored.siblings(str(name))]
        assert found == expected
        assert (f"'{name}' was recorded with a new" in caplog.text) == (len(expected) > 1)


def test_numbers_in_a_dict_widen_one_by_one_also_under_jit_and_after_a_resume(server):
    rows = [{"a": 0, "b": 0, "n": 0}, {"a": 0.5, "b": 1, "n": 1}, {"a": 2, "b": 0.25, "n": 2}]
    log = lambda row, step: mc.snapshot("x", row, step)
    as_arguments, as_constants = jax.jit(log), lambda row, step: jax.jit(lambda: log(row, step))()
    run_id, trees = None, []
    for step, (row, call) in enumerate(zip(rows, [as_arguments, log, as_constants], strict=True)):
        with mc.run(resume=run_id) as run:
            call(row, step)
        run_id = run.id
        trees.append(mc.open_run(run.url)["x"].sel(chain=0))

    assert [tree["b"].values.tolist() for tree in trees] == [[0], [0, 1], [0, 1, 0.25]]
    leaves = Stored(server.store / run_id)["x"].leaves
    assert {key: leaf.tolist() for key, leaf in leaves.items()} == {
        key: [row[key] for row in rows] for key in "abn"
    }
    assert [leaf.dtype.kind for leaf in leaves.values()] == ["f", "f", "i"]


def test_snapshot_returns_the_value_itself(record):
    value = {"a": [jnp.ones(2), 3]}

    assert record(lambda: mc.snapshot("x", value, 0)).result is value


def test_is_traced_finds_a_tracer_at_any_depth():
    seen = []

    def look(x):
        seen.append((mc.is_traced({"a": [1, "text", (x,)]}), mc.is_traced({"a": np.ones(2)})))
        return x

    for transform in (jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None]), lambda f: f):
        transform(look)(jnp.array(1.0))

    assert seen == [(True, False)] * 3 + [(False, False)]
    assert not mc.is_traced(None)


@pytest.mark.parametrize("traced", [False, True])
def test_masked_elements_are_nan(record, traced):
    def tree(mask):
        kinds = ["float32", "float64", "complex64", "int64", "uint8", "bool"]
        return {kind: np.ma.array([1, 0], kind, mask=mask) for kind in kinds}

    def loop():
        for step, mask in enumerate([np.ma.nomask, [False, True], True]):
            call = lambda: mc.snapshot("x", given, step) and None  # noqa: B023
            given = tree(mask)
            (jax.jit(call) if traced else call)()
            assert given["float32"].data.tolist() == [1, 0]

    stored = record(loop)

    assert stored.names == ["x"]
    for values in stored["x"].leaves.values():
        np.testing.assert_array_equal(values, [[1, 0], [1, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize("first", [0, 1])
def test_a_scalar_that_is_masked_at_times_stays_one_series(record, first):
    values = np.ma.array([1, 2, 3, 4], "float32", mask=[False, True, False, True])[first:]

    stored = record(lambda: [mc.snapshot("x", each, step) for step, each in enumerate(values)])

    np.testing.assert_array_equal(stored["x"].value, values.filled(np.nan))


def test_a_masked_condition_does_not_hold(record):
    when = np.ma.array([True, True], mask=[True, False])

    stored = record(lambda: mc.snapshot("x", np.ones(2), 0, when=when, chain=[0, 1]))

    assert stored["x"].chain.tolist() == [1]
