"""A TPU's arithmetic gives the words that a bitcast does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from monitor_client.tracing import bits

NARROW = ["int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float8_e5m2", "float8_e3m4"]
NARROW += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e8m0fnu"]


def assert_same_words(values):
    rows = np.resize(values, (2, len(values) // 2 + 1))  # of an odd length, so it is padded
    with jax.enable_x64(values.itemsize == 8):
        words = np.asarray(jax.jit(bits.by_arithmetic)(rows))
        assert words.shape == jax.eval_shape(bits.as_words, rows).shape

    found, codes = words.view(values.dtype)[:, : rows.shape[1]], f"uint{8 * values.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (found.view(codes) == rows.view(codes)) | (np.isnan(found) & np.isnan(rows))
    assert rows[~same].tolist() == []


@pytest.mark.parametrize("dtype", NARROW)
def test_for_every_narrow_value(dtype):
    width = 8 * jnp.dtype(dtype).itemsize

    assert_same_words(np.arange(2**width, dtype=f"uint{width}").view(jnp.dtype(dtype)))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64"])
def test_for_values_of_64_bits(dtype):
    codes = np.random.default_rng(0).integers(2**64, size=10_000, dtype=np.uint64)
    codes = codes[codes << 1 >> 53 != 0]  # XLA takes a subnormal for 0
    edges = np.array([0, np.inf, np.nan, 1, 2 - 2**-52, 2.0**-1022, np.finfo(float).max])

    assert_same_words(np.concatenate([codes.view(float), edges, -edges]).view(dtype))
