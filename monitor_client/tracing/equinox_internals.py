"""All that we rely on in Equinox's private names. Equinox is never imported here."""

from collections.abc import Callable
from typing import Any


def with_inner_jit(fn: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of an ``eqx.filter_jit`` around ``change`` of its ``jax.jit``. None for all else."""
    if not type(fn).__module__.startswith("equinox.") or not hasattr(fn, "_cached"):
        return None
    copy = object.__new__(type(fn))
    vars(copy).update(vars(fn), _cached=change(fn._cached))
    return copy
