"""All that we rely on in Flax NNX, whose API still changes between releases."""

from collections.abc import Callable
from typing import Any


def with_inner_jit(fn: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of an ``nnx.jit`` around ``change`` of its ``jax.jit``. None for all else."""
    if not type(fn).__module__.startswith("flax.nnx.") or not hasattr(fn, "jitted_fn"):
        return None
    # Flax files a call's objects under the caller, and the traced code looks them up under fn.
    equal = {"__hash__": lambda _: hash(fn), "__eq__": lambda self, it: it is self or it is fn}
    copy: Any = object.__new__(type(type(fn).__name__, (type(fn),), equal))
    vars(copy).update(vars(fn), jitted_fn=change(fn.jitted_fn))
    return copy


def is_from_another_trace(error: Exception) -> bool:
    """Flax lets an NNX object be changed only by the trace that made it."""
    return "trace level" in str(error)
