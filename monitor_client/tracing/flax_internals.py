"""All that we rely on in Flax NNX, whose API still changes between releases.

Flax is never imported here. If the user has not imported it, no argument can be an NNX object.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from monitor_client.tracing.jax_internals import Values


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Split:
    """Stands for an NNX object. Its children are the state's, so its paths are the user's."""

    graph: Any
    state: Any

    def tree_flatten_with_keys(self) -> tuple[Values, Any]:
        keyed, top = jax.tree.flatten_with_path(self.state, lambda node: node is not self.state)
        return [(keys[0], child) for keys, child in keyed], (self.graph, top)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Split":
        graph, top = static
        return cls(graph, top.unflatten(children))

    def values(self) -> dict[Any, Values]:
        """The leaves of each variable, by its path."""
        return {path: jax.tree.leaves(each) for path, each in _variables(self.state)}


def object_test() -> Callable[[Any], bool] | None:
    """An ``is_leaf`` that stops at NNX objects. Without Flax it is None, which is quicker."""
    return _is_object if _nnx() else None


def objects(tree: Any) -> Values:
    return list(filter(_is_object, jax.tree.leaves(tree, _is_object))) if _nnx() else []


def is_split(node: Any) -> bool:
    return isinstance(node, Split)


def split(tree: Any) -> Any:
    """``tree`` with a ``Split`` for each NNX object."""
    one = lambda node: Split(*_nnx().split(node)) if _is_object(node) else node
    return jax.tree.map(one, tree, is_leaf=_is_object)


def merge(tree: Any) -> Any:
    """``tree`` with a new NNX object for each ``Split``."""
    one = lambda node: _nnx().merge(node.graph, node.state) if is_split(node) else node
    return jax.tree.map(one, tree, is_leaf=is_split)


def count_variables(owners: Values) -> int:
    """One that several of them share counts once."""
    return len(_nnx().to_flat_state(_nnx().state(owners)))


def changes(target: Any, before: dict[Any, Values]) -> Any:
    """The state of the variables that no longer have the ``values`` of ``before``.

    Only they may be written back: under ``scan``, an object that is closed over is read-only.
    """

    def same(path: Any, variable: Any) -> bool:
        return list(map(id, before.get(path, ()))) == list(map(id, jax.tree.leaves(variable)))

    changed = [(path, x) for path, x in _variables(_nnx().split(target)[1]) if not same(path, x)]
    if isinstance(target, _nnx().Variable):
        return changed[0][1] if changed else None
    return _nnx().from_flat_state(changed)


def _variables(state: Any) -> Any:
    """With their paths. The state of a lone variable is a variable."""
    return [((), state)] if isinstance(state, _nnx().Variable) else _nnx().to_flat_state(state)


def update(target: Any, changed: Any) -> None:
    if changed is not None:
        _nnx().update(target, changed)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_object(node: Any) -> bool:
    nnx = _nnx()
    base = getattr(nnx, "Pytree", None) or nnx.Object  # its older name
    return isinstance(node, (base, nnx.Variable))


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
