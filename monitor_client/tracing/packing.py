"""This module packs a call's operands into lines, on the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.tracing.leaves import check_size
from monitor_core.protocol import limits


def operand_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    result = packed.packed_dtype(dtype)
    assert result is not None  # checked when the leaf was flattened
    return result


def check_limits(site: CallSite, lanes: int) -> None:
    call = "progress()" if site.kind == "progress" else f"snapshot({site.name!r})"
    if lanes > limits.CHAINS:
        raise ValueError(
            f"{call}: {lanes:,} chains are over the limit of {limits.CHAINS:,}. If the lanes of "
            "vmap are a batch and not chains, pass stack=True to snapshot()."
        )
    if (rank := max((len(slot.shape) for slot in site.slots), default=0)) > limits.RANK:
        raise ValueError(f"{call}: a leaf has {rank} axes. Reshape it to {limits.RANK} or fewer.")
    check_size(call, site.slots)


@partial(jax.jit, static_argnames="numbered")  # so that like calls are lowered once
def pack(step: Any, chain: Any, keep: Any, leaves: Sequence[Any], numbered: bool) -> jax.Array:
    """The device's twin of ``packed.pack``.

    It uses ``lax`` alone: each ``jnp`` function is a ``jit`` of its own, and slow to lower. And it
    avoids ``concatenate`` where it can: on CPU, that and each of its operands is a kernel to
    compile, where padding and selecting fuse into one.
    """
    head = _header(step, chain, keep, numbered)
    parts = [_words(whole(x), keep.size) for x in leaves if x.size]
    if len(parts) != 1:
        return lax.concatenate([head, *parts], 1)
    (body,), zero = parts, np.uint32(0)
    before = lax.pad(head, zero, [(0, 0, 0), (0, body.shape[1], 0)])
    return lax.bitwise_or(before, lax.pad(body, zero, [(0, 0, 0), (packed.HEADER_WORDS, 0, 0)]))


def _header(step: Any, chain: Any, keep: Any, numbered: bool) -> jax.Array:
    lanes = keep.size
    shape = lanes, packed.HEADER_WORDS
    step, chain, keep = (
        lax.broadcast_in_dim(lax.reshape(whole(x), (lanes,)), shape, (0,))
        for x in (step, chain, keep)
    )
    if numbered and lanes > 1:
        lane = lax.broadcasted_iota(np.int32, shape, 0)
        chain = lax.add(lax.mul(chain, lax.full_like(chain, lanes)), lane)
    if step.dtype == np.uint32:
        high = lax.full_like(step, 0)
    else:  # of an int32, that leaves its sign
        bits = lax.full_like(step, 31 if step.dtype == np.int32 else 32)
        high = lax.shift_right_arithmetic(step, bits)
    head, *rest = (lax.convert_element_type(x, np.uint32) for x in (step, high, chain, keep))
    for place, word in zip(np.eye(packed.HEADER_WORDS, dtype=bool)[1:], rest, strict=True):
        head = lax.select(lax.broadcast_in_dim(place, shape, (1,)), word, head)
    return head


def is_native(leaf: Any) -> bool:
    """Whether its dtype is NumPy's own, so that the host can take its bytes as they are."""
    return bool(leaf.dtype.isbuiltin == 1)


def any_kept(keep: Any) -> Any:
    return lax.reduce_or(keep, tuple(range(keep.ndim))) if keep.ndim else keep


def whole(x: Any) -> Any:
    """``x`` on every device. With explicit sharding, JAX will not gather it unasked."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def _words(x: Any, lanes: int) -> jax.Array:
    """Each lane's bytes as 32-bit words, padded to a whole word."""
    if x.dtype.kind == "c":
        x = lax.concatenate([lax.reshape(part(x), (x.size, 1)) for part in (lax.real, lax.imag)], 1)
    x = lax.reshape(x, (lanes, x.size // lanes))
    if x.dtype != (dtype := np.dtype(np.uint8) if x.dtype == bool else operand_dtype(x.dtype)):
        x = lax.convert_element_type(x, dtype)
    if (per_word := packed.WORD_BYTES // dtype.itemsize) > 1:
        unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
        padding = [(0, 0, 0), (0, -x.shape[1] % per_word, 0)]
        x = lax.pad(lax.bitcast_convert_type(x, unsigned), unsigned.type(0), padding)
        x = lax.reshape(x, (lanes, x.shape[1] // per_word, per_word))
    words = lax.bitcast_convert_type(x, np.uint32)
    return lax.reshape(words, (lanes, words.size // lanes))
