"""Takes one call of a step apart: its arguments as named arrays, and its jaxpr.

A Flax NNX step changes its arguments in place. Their state is therefore taken out before the call,
and what has changed of it counts among the outputs.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from monitor_client.nans.dataflow import Dataflow
from monitor_client.tracing import flax_internals as flax
from monitor_client.tracing import jax_internals
from monitor_client.tracing.arguments import is_tracer
from monitor_client.tracing.finiteness import can_fail
from monitor_client.tracing.jax_internals import Code, Values
from monitor_client.tracing.packing import path_of

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float, complex)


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
    def flow(self) -> Dataflow:
        return Dataflow(self.code)

    @cached_property
    def tested(self) -> dict[int, list[int]]:
        """The outputs that can fail, each with the jaxpr's inputs that it may only pass on."""
        outputs = enumerate(jax_internals.opened(self.code).outvars)
        return {at: self.flow.passed_to(at) for at, var in outputs if can_fail(var.aval)}


class Invocation:
    """One call of ``fn``. ``names`` are those of its positional parameters."""

    def __init__(
        self, fn: Callable[..., Any], names: Sequence[str], args: Any, kwargs: Any
    ) -> None:
        self._fn, self._positional = fn, len(args)
        keys = [names[at] if at < len(names) else str(at) for at in range(len(args))]
        given = OrderedDict([*zip(keys, args, strict=True), *kwargs.items()])
        self._objects = flax.objects(given)
        self.leaves, self.tree = jax.tree.flatten(flax.split(given) if self._objects else given)

    @property
    def kept(self) -> list[int]:
        """The places of the leaves that can be recorded."""
        return [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, _NUMBERS)]

    @property
    def shares_variables(self) -> bool:
        """Whether two NNX arguments hold the same variable, which would be two once staged."""
        apart = sum(flax.count_variables([each]) for each in self._objects)
        return flax.count_variables(self._objects) < apart

    def inputs(self, places: Sequence[int]) -> Any:
        """The arguments by name, with only the leaves at ``places``."""
        chosen = set(places)
        leaves = (leaf if at in chosen else None for at, leaf in enumerate(self.leaves))
        return jax.tree.unflatten(self.tree, leaves)

    def changed_state(self) -> Values:
        """The leaves of its NNX arguments, after the call has run without being staged."""
        return jax.tree.leaves([flax.split(each) for each in self._objects])

    def stage(self, is_argument: Callable[[Any], bool]) -> Staged:
        return self.stage_at([at for at, leaf in enumerate(self.leaves) if is_argument(leaf)])

    def stage_at(self, places: list[int]) -> Staged:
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
                flax.update(target, change)
            own = lambda leaf: self._objects[leaf.place] if isinstance(leaf, _Argument) else leaf
            return jax.tree.map(own, result) if self._objects else result

        code = jax.make_jaxpr(flat)(*(self.leaves[at] for at in places))
        return Staged(code, places, found["names"], finish)

    def _run(self, leaves: Values) -> tuple[Any, "OrderedDict[str, Any]"]:
        """The result, and what has changed in each NNX argument."""
        given, made = jax.tree.unflatten(self.tree, leaves), []
        if self._objects:
            keyed = jax.tree.leaves_with_path(given, flax.is_split)
            before = {path_of(keys): node.values() for keys, node in keyed if flax.is_split(node)}
            given = flax.merge(given)
            made = list(zip(before, flax.objects(given), strict=True))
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
        return result, OrderedDict((name, flax.changes(each, before[name])) for name, each in made)


@dataclass(frozen=True)
class _Argument:
    """Stands for an NNX argument that the step returns."""

    place: int


def _output_name(keys: Any) -> str:
    """Of a leaf of the pair that ``Invocation._run`` gives."""
    return path_of(keys[1:]) if keys[0].idx else f"result{jax.tree_util.keystr(keys[1:])}"


def _fingerprint(tree: Any) -> tuple[Any, Values]:
    leaves, structure = jax.tree.flatten(tree, flax.object_test())
    return structure, [leaf for leaf in leaves if is_tracer(leaf)]
