"""Packing a call's operands into lines, on the device."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from monitor_client.recording import packed


def operand_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    result = packed.packed_dtype(dtype)
    assert result is not None  # checked when the leaf was flattened
    return result


def pack(step: Any, chain: Any, keep: Any, leaves: Sequence[Any], numbered: bool) -> jax.Array:
    """The device's twin of ``packed.pack``."""
    lanes = keep.size
    step, chain, keep = (_whole(x).reshape(lanes) for x in (step, chain, keep))
    if numbered:
        chain = chain * lanes + lax.iota(np.int32, lanes)
    header = [step]
    if step.dtype.itemsize == 4:
        header.append(-(step < 0).astype(np.int32))  # the high word
    parts = [*header, chain, keep.astype(np.uint32), *(_whole(x) for x in leaves if x.size)]
    return jnp.concatenate([_words(part.reshape(lanes, -1)) for part in parts], axis=1)


def _whole(x: Any) -> Any:
    """``x`` on every device. With explicit sharding, JAX will not gather it unasked."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def _words(x: Any) -> jax.Array:
    """A matrix's bytes as 32-bit words, each of its rows padded to a whole word."""
    lanes = len(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], axis=-1).reshape(lanes, -1)
    x = x.astype(np.uint8 if x.dtype == bool else operand_dtype(x.dtype))
    if (per_word := packed.WORD_BYTES // x.dtype.itemsize) > 1:
        x = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % per_word))).reshape(lanes, -1, per_word)
    return lax.bitcast_convert_type(x, np.uint32).reshape(lanes, -1)
