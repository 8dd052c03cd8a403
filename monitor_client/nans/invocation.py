"""This module takes one call of a step apart: its arguments as named arrays, and its jaxpr.

A Flax NNX step changes its arguments in place. Their state is therefore taken out before the call,
and what has changed of it counts among the outputs.
"""

import inspect
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from monitor_client.nans.flow import Flow
from monitor_client.tracing import versions
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.finiteness import can_fail
from monitor_client.tracing.leaves import path_of
from monitor_client.tracing.versions import Code, Values

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float, complex)


@dataclass(frozen=True)
class _Stateful:
    """Stands for an NNX object among the arguments."""

    graph: Any
    state: Any


jax.tree_util.register_pytree_with_keys(
    _Stateful,
    lambda self: (list(_children(self.state)), (self.graph, _top(self.state))),
    lambda static, children: _Stateful(static[0], static[1].unflatten(children)),
)


@dataclass(frozen=True)
class Staged:
    """A call as a jaxpr. Its arguments are some of the call's leaves, and it returns arrays."""

    code: Code
    arguments: list[int]
    """Their places among the leaves."""
    outputs: list[str]
    """Their names."""
    finish: Callable[[Values], Any]
    """Makes the call's result of the outputs, and brings its NNX arguments up to date."""

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.code)

    @cached_property
    def tested(self) -> dict[int, list[int]]:
        """The outputs that can fail, each with the jaxpr's inputs that it may only pass on."""
        outputs = enumerate(versions.opened(self.code).outvars)
        return {at: self.flow.passed_to(at) for at, var in outputs if can_fail(var.aval)}


class Invocation:
    def __init__(
        self, fn: Callable[..., Any], names: Sequence[str], args: Any, kwargs: Any
    ) -> None:
        self._fn, self._positional = fn, len(args)
        keys = [names[at] if at < len(names) else str(at) for at in range(len(args))]
        given = OrderedDict([*zip(keys, args, strict=True), *kwargs.items()])
        self._objects = _objects(given)
        self.leaves, self.tree = jax.tree.flatten(_split(given) if self._objects else given)

    @property
    def kept(self) -> list[int]:
        """The places of the leaves that can be recorded."""
        return [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, _NUMBERS)]

    @property
    def shares_variables(self) -> bool:
        """Whether two NNX arguments hold the same variable, which would be two once staged."""
        count: Callable[[Any], int] = lambda objects: len(
            _nnx().to_flat_state(_nnx().state(objects))
        )
        return count(self._objects) < sum(count([each]) for each in self._objects)

    def inputs(self) -> Any:
        """The arguments by name, without the other leaves."""
        return jax.tree.unflatten(
            self.tree, [x if isinstance(x, _NUMBERS) else None for x in self.leaves]
        )

    def changed_state(self) -> Values:
        """After the call has run as it stands."""
        return jax.tree.leaves([_split(each) for each in self._objects])

    def stage(self, is_argument: Callable[[Any], bool]) -> Staged:
        places = [at for at, leaf in enumerate(self.leaves) if is_argument(leaf)]
        found: dict[str, Any] = {}

        def flat(*values: Any) -> Values:
            leaves = dict(enumerate(self.leaves)) | dict(zip(places, values, strict=True))
            keyed, found["tree"] = jax.tree.flatten_with_path(self._run(list(leaves.values())))
            found["names"] = [_output_name(keys) for keys, leaf in keyed if is_tracer(leaf)]
            found["static"] = {at: x for at, (_, x) in enumerate(keyed) if not is_tracer(x)}
            return [leaf for _, leaf in keyed if is_tracer(leaf)]

        def finish(outputs: Values) -> Any:
            rest, static, tree = iter(outputs), found["static"], found["tree"]
            leaves = [static[at] if at in static else next(rest) for at in range(tree.num_leaves)]
            result, changes = tree.unflatten(leaves)
            for target, change in zip(self._objects, changes.values(), strict=True):
                _nnx().update(target, change)
            own = lambda leaf: self._objects[leaf.place] if isinstance(leaf, _Argument) else leaf
            return jax.tree.map(own, result) if self._objects else result

        code = jax.make_jaxpr(flat)(*(self.leaves[at] for at in places))
        return Staged(code, places, found["names"], finish)

    def _run(self, leaves: Values) -> tuple[Any, "OrderedDict[str, Any]"]:
        """The result, and what has changed in each NNX argument."""
        given, made = jax.tree.unflatten(self.tree, leaves), []
        if self._objects:
            keyed = jax.tree.leaves_with_path(given, _is_state)
            states = {path_of(keys): node for keys, node in keyed if _is_state(node)}
            merge = lambda node: _nnx().merge(node.graph, node.state) if _is_state(node) else node
            before = {name: _by_path(node.state) for name, node in states.items()}
            given = jax.tree.map(merge, given, is_leaf=_is_state)
            made = list(zip(states, _objects(given), strict=True))
        pairs = list(given.items())
        args, kwargs = [each for _, each in pairs[: self._positional]], pairs[self._positional :]
        was = _fingerprint(given)
        result = self._fn(*args, **dict(kwargs))
        if (now := _fingerprint(given))[0] != was[0] or any(map(operator.is_not, now[1], was[1])):
            raise TypeError(
                "trace_nans(): the step changes an argument in place, and that change would be "
                "lost, as under jax.jit. Have it return the new value."
            )
        if made:
            places = {id(each): _Argument(at) for at, (_, each) in enumerate(made)}
            is_made = lambda node: id(node) in places
            result = jax.tree.map(lambda x: places.get(id(x), x), result, is_leaf=is_made)
        return result, OrderedDict((name, _changes(each, before[name])) for name, each in made)


@dataclass(frozen=True)
class _Argument:
    """Stands for an NNX argument that the step returns."""

    place: int


def parameter_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _output_name(keys: Any) -> str:
    """Of a leaf of the pair that ``Invocation._run`` gives."""
    return path_of(keys[1:]) if keys[0].idx else f"result{jax.tree_util.keystr(keys[1:])}"


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_object(node: Any) -> bool:
    nnx = _nnx()
    return isinstance(node, (getattr(nnx, "Pytree", nnx.Object), nnx.Variable))


def _objects(tree: Any) -> Values:
    return list(filter(_is_object, jax.tree.leaves(tree, _is_object))) if _nnx() else []


def _is_state(node: Any) -> bool:
    return isinstance(node, _Stateful)


def _fingerprint(tree: Any) -> tuple[Any, Values]:
    leaves, structure = jax.tree.flatten(tree, _is_object if _nnx() else None)
    return structure, [leaf for leaf in leaves if is_tracer(leaf)]


def _split(tree: Any) -> Any:
    split = lambda node: _Stateful(*_nnx().split(node)) if _is_object(node) else node
    return jax.tree.map(split, tree, is_leaf=_is_object)


def _children(state: Any) -> Any:
    return (
        (keys[0], child)
        for keys, child in jax.tree.leaves_with_path(state, lambda x: x is not state)
    )


def _top(state: Any) -> Any:
    return jax.tree.structure(state, lambda node: node is not state)


def _by_path(state: Any) -> dict[Any, Values]:
    return {path: jax.tree.leaves(each) for path, each in _nnx().to_flat_state(state)}


def _changes(target: Any, before: dict[Any, Values]) -> Any:
    """Only they may be written back: under ``scan``, an object that is closed over is read-only."""

    def same(path: Any, variable: Any) -> bool:
        return list(map(id, before.get(path, ()))) == list(map(id, jax.tree.leaves(variable)))

    now = _nnx().to_flat_state(_nnx().state(target))
    return _nnx().from_flat_state([(path, each) for path, each in now if not same(path, each)])
