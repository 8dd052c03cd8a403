"""Finds a step that draws the same random numbers at each call.

One key at every call is sound if the step folds a count into it, as NNX does. So what is compared
is all that a draw depends on. Once that has changed, nothing more is read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from monitor_client.nans.invocation import Invocation
from monitor_client.probing.graph import PRODUCTS, Operation, Value, forward_users, reach
from monitor_client.probing.layers import Model
from monitor_client.tracing import sources
from monitor_client.tracing.sources import Site

_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator"}
_ENOUGH_CALLS = 8


class Draw(NamedTuple):
    places: tuple[int, ...]
    """Among the call's leaves, of all that its key is made of."""
    key: str
    """The name of the first of those, or "" if the step takes no key."""
    site: Site | None


def draws(model: Model, places: Sequence[int], names: Sequence[str]) -> list[Draw]:
    """``places`` are those of the graph's arguments, and ``names`` are of all leaves."""
    graph = model.graph

    def inputs(value: Value) -> list[Value]:
        return value.maker.inputs if value.maker else []

    place_of, used = (
        dict(zip(graph.arguments, places, strict=True)),
        set(reach(graph.results, inputs)),
    )
    found: dict[tuple[int, ...], Draw] = {}
    for draw in graph.operations:
        if draw.name in _DRAWS and not used.isdisjoint(draw.outputs):
            given = [each for each in reach(draw.inputs[:1], inputs) if each in place_of]
            own = tuple(sorted(place_of[each] for each in given))
            is_meant = not own and _makes_a_weight(draw, model)
            if not (own in found or is_meant or any(each.is_float for each in given)):
                keys = [place_of[each] for each in given if _is_key(each.aval) or each.shape]
                key = names[min(keys or own)] if own else ""
                found[own] = Draw(own, key, sources.own_site_of(draw.eqns))
    return list(found.values())


def _makes_a_weight(draw: Operation, model: Model) -> bool:
    """Whether it gives a constant matrix, as of a teacher or of random features."""

    def onward(value: Value) -> list[Value]:
        return [each for user in value.users for each in user.outputs]

    varying = set(reach(model.graph.arguments, onward))
    constant = reach(draw.outputs, lambda value: (x for x in onward(value) if x not in varying))
    layers = {use.product for weight in model.weights for use in weight.uses}
    users = (user for value in constant for user in forward_users(value))
    return any(user.name in PRODUCTS and user not in layers for user in users)


class KeyWatch:
    def __init__(self, tree: object, found: list[Draw], static: list[int]) -> None:
        """``tree`` is of the call. ``static`` are the places of numbers that are compiled in."""
        self._tree = tree
        self.suspects, self._draws = found, len(found)
        self._static = static
        self._first: dict[int, bytes] = {}
        self._calls = 0

    @property
    def reused(self) -> Draw | None:
        """A key that is written into the step is meant to be fixed, if another one changes."""
        found = (each for each in self.suspects if each.key or len(self.suspects) == self._draws)
        return next(found, None) if self._calls >= _ENOUGH_CALLS else None

    def compare(self, call: Invocation, number: int) -> None:
        def is_same(at: int) -> bool:
            leaf = call.leaves[at]
            if not getattr(leaf, "is_fully_addressable", True):
                return False
            now = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf).tobytes()
            return self._first.setdefault(at, now) == now

        same = lambda draw: (
            call.tree == self._tree and all(map(is_same, (*draw.places, *self._static)))
        )
        self.suspects, self._calls = list(filter(same, self.suspects)), number


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
