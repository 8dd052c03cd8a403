"""Turns a user's pytree into operands, or says why it cannot, and packs those on the device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite, Slot, packed_dtype
from monitor_client.tracing import bits, media
from monitor_core import names
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array

_FEWER_LEAVES = (
    "Stack like leaves into one array (a Python list counts one leaf for each item), or record "
    "parts of the tree under different names."
)


class TooLargeError(ValueError):
    """A tree has more nodes than the limit."""


def node_counter() -> Callable[[Any], bool]:
    """An ``is_leaf`` that changes nothing, but raises before a huge tree is flattened."""
    left = limits.NODES

    def count(node: Any) -> bool:
        nonlocal left
        left -= 1
        if left < 0 or (isinstance(node, dict) and len(node) > left):  # JAX would sort it first
            raise TooLargeError
        return False

    return count


def flatten(call: str, value: Any, chains: int | None) -> tuple[tuple[Slot, ...], list[Any]]:
    """A slot and an operand for each leaf. With ``chains``, leading axes run over that many."""
    try:
        count = len(jax.tree_util.tree_leaves(value, node_counter()))
    except TooLargeError:
        raise ValueError(
            f"{call}: value has more than {limits.NODES:,} parts, far over the limit of "
            f"{limits.LEAVES:,} leaves. {_FEWER_LEAVES}"
        ) from None
    if count > limits.LEAVES:
        raise ValueError(
            f"{call}: value has {count:,} leaves, over the limit of {limits.LEAVES:,}. "
            f"{_FEWER_LEAVES}"
        )
    slots, arrays = [], []
    for keys, leaf in jax.tree_util.tree_leaves_with_path(value, _is_pictures):
        path, meaning = path_of(keys), None
        if _is_pictures(leaf):
            leaf, meaning = _checked(leaf), leaf.meaning
        place = f"{call}: the leaf {path!r} of value" if keys else f"{call}: value"
        array, original = _as_array(place, leaf)
        dtype = packed_dtype(array.dtype)
        if dtype is None:
            raise TypeError(
                f"{place} has dtype {array.dtype}, which cannot be recorded. "
                "Convert it to a numeric or boolean dtype with .astype()."
            )
        if np.ma.isMaskedArray(leaf) and dtype.kind in "biu":
            # It needs room for NaN even if nothing is masked now, or its rows would be two series.
            dtype = np.result_type(dtype, np.float32)
            original = dtype.name
        if chains is not None and array.shape[:1] != (chains,):
            raise ValueError(
                f"{place} has shape {array.shape}, but chain is a vector of {chains}, so every "
                f"leaf needs a leading axis of {chains}. Record this leaf in a call of its own."
            )
        if len(path) > limits.PATH_CHARS:
            raise ValueError(
                f"{call}: the path of the leaf {path[:60]!r}... is over {limits.PATH_CHARS:,} "
                "characters long. Use shorter keys."
            )
        shape = array.shape if chains is None else array.shape[1:]
        slots.append(Slot(path, shape, dtype, original, not shape and _is_number(leaf), meaning))
        arrays.append((array, np.ma.getmask(leaf) if np.ma.isMaskedArray(leaf) else None))
    check_size(call, slots)  # nothing has been copied so far
    return tuple(slots), [
        _as_words(array, mask, slot.dtype) if isinstance(array, np.ndarray) else array
        for (array, mask), slot in zip(arrays, slots, strict=True)
    ]


def _is_pictures(node: Any) -> bool:
    return isinstance(node, media.Pictures)


def _checked(pictures: media.Pictures) -> Any:
    if not pictures.meaning.is_string:  # otherwise it is no array, and is refused as such
        pictures.check()
    return pictures.array


def check_size(call: str, slots: Iterable[Slot]) -> None:
    if (size := sum(slot.stored_bytes for slot in slots)) > limits.ROW_BYTES:
        raise ValueError(
            f"{call}: a row takes {size:,} bytes, over the limit of {limits.ROW_BYTES:,}. Record "
            "a slice or a summary, or parts of the tree under different names."
        )


def path_of(keys: Any) -> str:
    return names.valid(jax.tree_util.keystr(keys, simple=True, separator="/"))


def _as_array(place: str, leaf: Any) -> tuple[Any, str]:
    """The leaf as a JAX or NumPy array, and the name of the dtype that it had."""
    if isinstance(leaf, str | bytes):
        raise TypeError(
            f"{place} is a string ({leaf[:40]!r}), and only arrays and numbers can be recorded. "
            'Record text with mc.log({"sample": text}, step), or put it in run(config=...).'
        )
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"{place} {_explain(leaf)}")
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
        raise ValueError(f"{place} is an integer too large for 64 bits. Record float() of it.")
    array: Any = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if array.dtype == jax.dtypes.float0:  # the gradient of an integer: a shape and no data
        return np.zeros(array.shape, bool), "float0"
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array), str(array.dtype)
    return array, array.dtype.name


def _is_number(leaf: Any) -> bool:
    """A Python number that is passed to a jitted function becomes a weakly typed array.

    ``np.ma.masked`` has no dtype that anyone chose either.
    """
    weak = leaf is np.ma.masked or getattr(leaf, "weak_type", False)
    return isinstance(leaf, int | float) or bool(weak)


def _explain(leaf: object) -> str:
    kind = type(leaf).__name__
    if media.is_pil_image(leaf) or media.figure_of(leaf) or kind == "DataFrame":
        return f'is a {kind}, not an array. Record it from Python with mc.log({{"name": value}}).'
    if hasattr(leaf, "__array__"):
        return f"is a {kind}, not an array. Convert it with jnp.asarray()."
    if callable(leaf):
        return (
            f"is a function ({getattr(leaf, '__name__', kind)}), and only arrays and numbers can "
            "be recorded. Record its result, or drop such leaves first: "
            "jax.tree.map(lambda x: None if callable(x) else x, value)."
        )
    return (
        f"is a {kind}, which is neither an array nor a registered pytree. Record its arrays in a "
        "dict, or register it with jax.tree_util.register_dataclass."
    )


def _as_words(array: Array, mask: Any, dtype: np.dtype[Any]) -> Array:
    """Host values go in as they are packed, since JAX would narrow 64-bit ones."""
    array = array.astype(dtype, copy=mask is not None)
    if mask is not None:
        np.copyto(array, np.array(np.nan).astype(dtype), where=mask)
    if dtype.itemsize <= 4:
        return array
    return np.ravel(array).view(np.uint32).reshape(*array.shape, dtype.itemsize // 4)


def operand_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    result = packed.packed_dtype(dtype)
    assert result is not None  # checked when the leaf was flattened
    return result


def check_limits(site: CallSite, lanes: int) -> None:
    call = "progress()" if site.kind == "progress" else f"snapshot({site.name!r})"
    call = site.name if site.keys else call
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
    """As ``packed.pack``, on the device.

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
    return bits.as_words(x)
