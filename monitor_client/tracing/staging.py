"""Turns a call of a user's function into a jaxpr, whatever the function returns."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from monitor_client.tracing import jax_internals
from monitor_client.tracing.arguments import is_tracer

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_TRACED = object()


def is_staged() -> bool:
    """Whether code here runs later, as under ``jit``. Under a bare ``vmap`` it runs at once."""
    return jax_internals.is_tracing() and is_tracer(jnp.zeros(()) + 0)


def trace(thunk: Callable[[], Any]) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """The jaxpr of the traced leaves of a result, and how to put them back among the others."""
    kept: list[Any] = []

    def traced_leaves() -> list[Any]:
        leaves, tree = jax.tree.flatten(thunk())
        kept.extend((tree, *(_TRACED if is_tracer(leaf) else leaf for leaf in leaves)))
        return [leaf for leaf in leaves if is_tracer(leaf)]

    def rebuild(values: Sequence[Any]) -> Any:
        (tree, *leaves), rest = kept, iter(values)
        return tree.unflatten([next(rest) if leaf is _TRACED else leaf for leaf in leaves])

    return jax.make_jaxpr(traced_leaves)(), rebuild
