import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from monitor_client.tracing import finiteness

from harness.cases import thorough

SHAPES = [(), (5,), (5_000,), (80, 64), (3, 40, 50), (2_000, 3)]
DTYPES = ["float64", "float16", "bfloat16", "complex64"]
TESTS = [finiteness.any_fails, jax.jit(finiteness.result_fails)]


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(d, marks=thorough) for d in DTYPES)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_bad_element_fails_and_the_largest_finite_numbers_do_not(shape, dtype):
    with jax.enable_x64(dtype == "float64"):
        leaf = np.full(shape, jnp.finfo(dtype).max, jnp.dtype(dtype))
        assert not any(test(leaf) for test in TESTS)

        for bad in (np.nan, np.inf, -np.inf):
            for at in (0, leaf.size // 2, -1):
                broken = leaf.copy()
                broken.flat[at] = bad
                assert all(test(broken) for test in TESTS), (bad, at)


def test_each_lane_of_vmap_gets_its_own_answer_from_any_of_its_leaves():
    tree = [np.ones((4, *shape), np.float32) for shape in [(3,), (3,), (80, 64)]]
    tree[1][1, 2], tree[2][3, 79, 0] = np.inf, np.nan

    assert jax.vmap(finiteness.any_fails)(tree).tolist() == [False, True, False, True]


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("x", None), (None, "x"), ()], ids=str)
def test_a_sharded_matrix_fails_on_any_device(axes, spec):
    mesh, leaf = jax.make_mesh((4,), ("x",), (axes,)), np.ones((80, 64), np.float32)
    placed = lambda: jax.device_put(leaf.copy(), NamedSharding(mesh, PartitionSpec(*spec)))

    assert not any(test(placed()) for test in TESTS)
    leaf[-1, -1] = np.inf
    assert all(test(placed()) for test in TESTS)
