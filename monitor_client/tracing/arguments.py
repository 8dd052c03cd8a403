"""Checks the arguments of a call at trace time, and works out which steps they keep.

A value that is known at trace time comes back as a Python or NumPy one, so that a skipped step
of an eager or unrolled loop costs nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from monitor_client.recording import packed
from monitor_core import interrupts, names
from monitor_core.protocol import limits

_INT32_MAX = 2**31 - 1
_FIX_FOR_FLOAT = {
    "step": "Count with integers (jnp.arange(n), not linspace), or pass step.astype(int). "
    "To keep a time, record it as a leaf.",
}

_REPORTS = 200  # by default, for a bar with a total
_EXACT_BITS = 10  # a bar without one is exact to 2**10, and within 0.2% from there


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def name(call: str, value: object) -> str:
    # str() of a tracer names its type, which is how one gets into an f-string.
    if is_tracer(value) or (isinstance(value, str) and _looks_traced(value)):
        raise TypeError(
            f"{call}(): name is traced, or was formatted from a traced value, but it must be a "
            "string known at trace time. Use a fixed name and pass the number as step= or "
            "chain=, or list the argument in jax.jit's static_argnames."
        )
    return names.check(call, value)


def _looks_traced(text: str) -> bool:
    return "Traced<" in text or "Tracer<" in text or "Tracer(" in text


def chain(call: str, value: Any) -> Any:
    ids = _integer(call, "chain", value)
    if np.ndim(ids) > 1:
        raise ValueError(
            f"{call}: chain has shape {np.shape(ids)}. Pass a scalar, or a vector with one entry "
            "for each index of the leaves' leading axis."
        )
    if not is_tracer(ids) and not np.all((ids >= 0) & (ids <= _INT32_MAX)):
        raise ValueError(f"{call}: chain is {value!r}. Number the chains 0, 1, 2 and so on.")
    if not is_tracer(ids) or ids.dtype == np.int32:
        return ids.astype(np.int32)
    lowest = max(np.iinfo(ids.dtype).min, packed.UNFIT_CHAIN)
    return jnp.where(
        (ids >= lowest) & (ids <= _INT32_MAX), ids.astype(np.int32), packed.UNFIT_CHAIN
    )


def step(call: str, value: Any, chains: int | None) -> Any:
    return _scalar(call, "step", _integer(call, "step", value), chains)


def every(call: str, value: Any) -> Any:
    stride = _scalar(call, "every", _integer(call, "every", value), None)
    if not is_tracer(stride) and stride < 1:
        raise ValueError(
            f"{call}: every is {stride}, but must be at least 1. Use every=1 for all steps; to "
            "record nothing, pass when=False or set JAX_MONITOR_DISABLED=1."
        )
    return stride


def total(call: str, value: Any, chains: int | None) -> Any:
    count = _scalar(call, "total", _integer(call, "total", value), chains)
    if not is_tracer(count) and np.any(count < 0):
        raise ValueError(
            f"{call}: total is {count}. Pass the number of iterations, or None if it is unknown."
        )
    return count


def turns(call: str, value: Any, ids: Any) -> Any:
    """``chains=``, for the checked ``ids`` of ``chain=``."""
    count = _scalar(call, "chains", _integer(call, "chains", value), None)
    if ids is None or ids.ndim:
        raise ValueError(
            f"{call}: chains is for chains that run one after another. Pass the one whose turn it "
            "is as chain=, or leave chains out if they run side by side."
        )
    if not is_tracer(count):
        last = min(int(count) * jax.process_count(), _INT32_MAX) - 1
        if not 0 < count <= _INT32_MAX or (not is_tracer(ids) and ids > last):
            raise ValueError(
                f"{call}: chains is {count}. Pass the number of chains, and number them from "
                "chain=0."
            )
    return count.astype(np.int32)


def when(call: str, value: Any, chains: int | None) -> Any:
    condition = _array(call, "when", value.filled(False) if _is_masked_bool(value) else value)
    if condition is None or condition.dtype != bool:
        raise TypeError(
            f"{call}: when is {_describe(value)}, but must be a boolean. "
            "Pass a comparison, such as when=loss > 0."
        )
    return _scalar(call, "when", condition, chains)


def _is_masked_bool(value: Any) -> bool:
    return np.ma.isMaskedArray(value) and value.dtype == bool and value.size <= limits.CHAINS


def _array(call: str, argument: str, value: Any) -> Any:
    if is_tracer(value):
        return value
    if (count := _count(value)) > limits.CHAINS:  # before it is copied
        raise ValueError(
            f"{call}: {argument} has {count:,} entries, over the limit of {limits.CHAINS:,} "
            "chains in a call. Pass a scalar, or one entry for each chain."
        )
    if np.ma.is_masked(value):
        raise ValueError(
            f"{call}: {argument} is masked, so it has no value. Fill it in, and leave such rows "
            "out with when=False."
        )
    with interrupts.suppress(TypeError, ValueError):
        return np.asarray(value)
    return None


def _count(value: Any) -> int:
    """How many entries it would have as an array."""
    if isinstance(value, range):  # len() fails beyond 2**63
        return max(0, -((value.start - value.stop) // value.step))
    if isinstance(value, list | tuple):
        return len(value) and len(value) * _count(value[0])
    return size if isinstance(size := getattr(value, "size", 1), int) else 1


def _integer(call: str, argument: str, value: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{call}: {argument} is {value}, but must be below 2**63 in size.")
    array = _array(call, argument, value)
    if array is None or not jnp.issubdtype(array.dtype, np.integer):
        fix = f"Pass an int, or {argument}.astype(int) for an array."
        if array is not None and jnp.issubdtype(array.dtype, np.floating):
            fix = _FIX_FOR_FLOAT.get(argument, fix)
        raise TypeError(f"{call}: {argument} is {_describe(value)}, but must be an integer. {fix}")
    if not is_tracer(array):
        if array.dtype == np.uint64 and (array >= 2**63).any():
            raise ValueError(f"{call}: {argument} is {value}, but must be below 2**63.")
        return array.astype(np.int64)
    return array.astype(np.int32) if array.dtype.itemsize < 4 else array


def _scalar(call: str, argument: str, array: Any, chains: int | None) -> Any:
    if array.shape not in ((), (chains,)):
        fix = (
            "jnp.any() or jnp.all() of it" if argument == "when" else f"one element, {argument}[0]"
        )
        raise ValueError(
            f"{call}: {argument} has shape {array.shape}, but must be a scalar. Pass {fix}; for "
            "one row for each element, make the call under jax.vmap."
        )
    return array


def _describe(value: Any) -> str:
    if hasattr(value, "dtype"):
        return f"of dtype {value.dtype}"
    return f"the {type(value).__name__} {str(value)[:40]}"


def is_multiple(call: str, step: Any, stride: Any) -> Any:
    """Whether ``step`` is a multiple of ``stride``, exactly, whatever their dtypes.

    JAX would wrap a known integer that does not fit a traced one's dtype, and has no common dtype
    for some pairs. So sizes are compared as unsigned integers, which hold those of either sign.
    """
    if not is_tracer(stride) and (stride == 1).all():
        return np.True_
    if not (is_tracer(step) or is_tracer(stride)):
        return step % stride == 0
    if is_tracer(stride):  # a traced every cannot be checked; below 1 it keeps every step
        stride = jnp.maximum(stride, 1)
    dtype = _unsigned(step, stride)
    if not is_tracer(stride) and not _fits(stride, dtype):
        return step == 0
    if not is_tracer(step) and not _fits(step, dtype):
        raise ValueError(
            f"{call}: step is {step}, which is too large to divide by a traced every of dtype "
            f"{stride.dtype}. Pass every as a Python int, or turn on jax_enable_x64."
        )
    if is_tracer(step) and (stride.dtype == step.dtype if is_tracer(stride) else stride < 2**31):
        return lax.rem(step, stride.astype(step.dtype)) == 0  # the usual case, in one operation
    return jnp.remainder(_size(step, dtype), _size(stride, dtype)) == 0


def is_last(step: Any, total: Any) -> Any:
    if is_tracer(step) and is_tracer(total):
        dtype = _unsigned(step, total)
        return (step >= 0) & (total > 0) & (step.astype(dtype) == total.astype(dtype) - 1)
    if is_tracer(step):
        return _equal(step, total - 1)
    if is_tracer(total):
        return (total > 0) & _equal(total - 1, step)
    return step == total - 1


def default_stride(step: Any, total: Any) -> Any:
    """Wide enough to cost little, and narrow at first so that a slow loop shows life at once."""
    if not is_tracer(step):
        return np.int64(1)
    log2 = np.iinfo(step.dtype).bits - 1 - lax.clz(jnp.maximum(step, 1))
    if total is None:
        return 1 << (jnp.maximum(log2, _EXACT_BITS - 1) - (_EXACT_BITS - 1))
    widest = total.dtype.type(min(np.iinfo(step.dtype).max, np.iinfo(total.dtype).max))
    stride = (total // _REPORTS).clip(0, widest).astype(step.dtype)
    return jnp.minimum(1 << log2, stride)


def _equal(traced: Any, known: Any) -> Any:
    bounds = np.iinfo(traced.dtype)
    fits = (known >= bounds.min) & (known <= min(bounds.max, 2**63 - 1))
    equal = traced == known.astype(traced.dtype)
    return equal if fits.all() else equal & fits


def _unsigned(*integers: Any) -> np.dtype[Any]:
    return np.dtype(f"u{max(x.dtype.itemsize for x in integers if is_tracer(x))}")


def _fits(known: Any, dtype: np.dtype[Any]) -> bool:
    return bool((_size(known, np.dtype(np.uint64)) <= np.iinfo(dtype).max).all())


def _size(x: Any, dtype: np.dtype[Any]) -> Any:
    """The lowest integer is its own absolute value, but has the right bits for an unsigned one."""
    return (jnp if is_tracer(x) else np).abs(x).astype(f"u{x.dtype.itemsize}").astype(dtype)
