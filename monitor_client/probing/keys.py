"""Finds a step that draws the same random numbers at each call.

One key at every call is sound if the step folds a count into it, as NNX does. So what is compared
is all that a draw depends on. Once that has changed, nothing more is read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from monitor_client.nans.invocation import Invocation
from monitor_client.probing.graph import Graph, Value, reach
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


def draws(graph: Graph, places: Sequence[int], names: Sequence[str]) -> list[Draw]:
    """``places`` are those of the graph's arguments, and ``names`` are of all leaves."""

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
            if own not in found and not any(each.is_float for each in given):
                keys = [place_of[each] for each in given if _is_key(each.aval) or each.shape]
                key = names[min(keys or own)] if own else ""
                found[own] = Draw(own, key, sources.site_of(draw.eqns))
    return list(found.values())


class KeyWatch:
    def __init__(self, tree: object, found: list[Draw], static: list[int]) -> None:
        """``tree`` is of the call. ``static`` are the places of numbers that are compiled in."""
        self._tree = tree
        self.suspects = found
        self._static = static
        self._first: dict[int, bytes] = {}
        self._calls = 0

    @property
    def reused(self) -> Draw | None:
        return self.suspects[0] if self.suspects and self._calls >= _ENOUGH_CALLS else None

    def compare(self, call: Invocation, number: int) -> None:
        def is_same(at: int) -> bool:
            leaf = call.leaves[at]
            now = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf).tobytes()
            return self._first.setdefault(at, now) == now

        same = lambda draw: (
            call.tree == self._tree and all(map(is_same, (*draw.places, *self._static)))
        )
        self.suspects, self._calls = list(filter(same, self.suspects)), number


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
