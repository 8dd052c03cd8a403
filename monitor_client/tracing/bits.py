"""The bytes of an array as 32-bit words.

That is a bitcast, which a TPU cannot be relied on to do for values of 8, 16 or 64 bits. There the
same words are worked out by arithmetic. A NaN then loses its sign and its payload.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from monitor_client.recording.packed import WORD_BYTES

_SINGLE, _DOUBLE = np.finfo(np.float32), np.finfo(np.float64)

_words_p = Primitive("jax_monitor_words")


def as_words(x: jax.Array) -> jax.Array:
    """Each row of a matrix of real numbers, padded to a whole word."""
    if x.dtype.itemsize == WORD_BYTES:
        return lax.bitcast_convert_type(x, np.uint32)
    return _words_p.bind(x)  # type: ignore[no-any-return]


def _by_bitcast(x: jax.Array) -> jax.Array:
    lanes = len(x)
    if x.dtype.itemsize < WORD_BYTES:
        x = _in_groups(lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}"), x.dtype.itemsize)
    words = lax.bitcast_convert_type(x, np.uint32)
    return lax.reshape(words, (lanes, words.size // lanes))


def _in_groups(codes: jax.Array, itemsize: int) -> jax.Array:
    """With one more axis, for those that share a word."""
    per_word = WORD_BYTES // itemsize
    padding = [(0, 0, 0), (0, -codes.shape[1] % per_word, 0)]
    codes = lax.pad(codes, codes.dtype.type(0), padding)
    return lax.reshape(codes, (len(codes), codes.shape[1] // per_word, per_word))


def by_arithmetic(x: jax.Array) -> jax.Array:
    width, is_float = 8 * x.dtype.itemsize, jnp.issubdtype(x.dtype, jnp.floating)
    if width == 64:
        halves = _of_double(x) if is_float else (x, x >> 32)
        return jnp.stack([half.astype(np.uint32) for half in halves], -1).reshape(len(x), -1)
    codes = _of_narrow_float(x) if is_float else x.astype(np.int32) & (2**width - 1)
    groups = _in_groups(codes.astype(np.uint32), x.dtype.itemsize)
    shifts = np.arange(0, 32, width, dtype=np.uint32).reshape(1, 1, -1)
    return jnp.sum(groups << shifts, -1, np.uint32)


def _of_narrow_float(x: jax.Array) -> jax.Array:
    """Every such value is a float32 too, with more bits of mantissa and another bias."""
    kind, wide = jnp.finfo(x.dtype), x.astype(np.float32)

    def code_of(value: float) -> int:
        return int(np.array(value).astype(x.dtype).view(f"uint{kind.bits}"))

    bits, size = lax.bitcast_convert_type(wide, np.int32), jnp.abs(wide)
    above_one = (bits & (2**31 - 1)) - int(np.float32(1).view(np.int32))
    code = (above_one >> int(_SINGLE.nmant - kind.nmant)) + code_of(1.0)
    if kind.nexp < _SINGLE.nexp:
        subnormal = (size / float(kind.smallest_subnormal)).astype(np.int32)
        code = jnp.where(size < float(kind.smallest_normal), subnormal, code)
    code = jnp.where(jnp.isinf(wide), code_of(np.inf), code)
    code = jnp.where(bits < 0, code | 1 << (kind.bits - 1), code)
    return jnp.where(jnp.isnan(wide), code_of(np.nan), code)


def _of_double(x: jax.Array) -> tuple[Any, Any]:
    """Its low and its high word. Multiplying by a power of two is exact."""
    size, bias = jnp.abs(x), _DOUBLE.maxexp - 1
    is_normal = (size > 0) & jnp.isfinite(size)
    rest, exponent = jnp.where(is_normal, size, 1.0), jnp.full(x.shape, bias, np.uint32)
    for power in (2**n for n in reversed(range(_DOUBLE.nexp - 1))):
        large, small = rest >= 2.0**power, rest < 2.0 ** (1 - power)
        rest = rest * jnp.where(large, 2.0**-power, jnp.where(small, 2.0**power, 1.0))
        exponent = jnp.where(large, exponent + power, jnp.where(small, exponent - power, exponent))
    rest, digits = rest - 1, list[jax.Array]()
    for width in (20, 16, 16):  # of the mantissa's 52 bits
        whole = jnp.floor(rest := rest * 2.0**width)
        rest, digits = rest - whole, [*digits, whole.astype(np.uint32)]
    special = jnp.where(jnp.isnan(x), 0x7FF80000, jnp.where(size > 0, 0x7FF00000, 0))
    high = jnp.where(is_normal, exponent << 20 | digits[0], special.astype(np.uint32))
    is_negative = (x < 0) | (1 / x < 0)
    return digits[1] << 16 | digits[2], high | is_negative.astype(np.uint32) << 31


def _type_of_words(x: Any) -> Any:
    words = -(-x.shape[1] * x.dtype.itemsize // WORD_BYTES)
    return x.update(shape=(x.shape[0], words), dtype=np.dtype(np.uint32), weak_type=False)


_words_p.def_impl(_by_bitcast)
_words_p.def_abstract_eval(_type_of_words)
mlir.register_lowering(_words_p, mlir.lower_fun(_by_bitcast, multiple_results=False))
mlir.register_lowering(_words_p, mlir.lower_fun(by_arithmetic, multiple_results=False), "tpu")
