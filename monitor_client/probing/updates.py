"""Finds what a step does to a weight: its new value, its update and its gradient.

Nothing names them. But an optimiser works element by element, on arrays of the weight's size. So
such arrays lead from the weight to its new value, and from there back to the backward pass.
"""

import heapq
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from monitor_client.probing.graph import (
    BORDERS,
    CARRY,
    PRODUCTS,
    VIEWS,
    Graph,
    Operation,
    Value,
    forward_users,
    reach,
)

_SUMS = {"add", "add_any", "reduce_sum", "psum_scatter", "reduce_scatter"}
_SCALINGS = {"mul", "div", "neg"}


@dataclass(frozen=True)
class Update:
    result: int | None = None
    """The position of the new weight among the step's outputs."""
    addition: tuple[Operation, int] | None = None
    """What adds the update to the weight, and which of its operands is the update."""
    gradient: Value | None = None


def find(graph: Graph, weights: dict[Value, str], results: Sequence[str]) -> dict[Value, Update]:
    """``weights`` has the name of each, and ``results`` those of the outputs."""
    positions = {value: at for at, value in reversed(list(enumerate(graph.results)))}
    found, distances = {}, {}
    for weight, name in weights.items():
        candidates = list(_new_values(weight, positions))
        found[weight] = Update(*candidates[0]) if candidates else Update()
        for at, addition in candidates or _namesakes(graph, weight, name, results):
            if nearest := _gradient(graph.results[at]):
                distances[weight], gradient = nearest
                is_gradient = _origin(graph.results[at], {}) is not None
                found[weight] = Update(None if is_gradient else at, addition, gradient)
                break
    # A target network or an average follows the trained weights, and so leads to their gradient.
    owners = {found[w].gradient: w for w in sorted(distances, key=distances.__getitem__)[::-1]}
    for weight in distances.keys() - owners.values():
        found[weight] = Update(found[weight].result, found[weight].addition)
    return found


def _new_values(
    weight: Value, positions: dict[Value, int]
) -> Iterator[tuple[int, tuple[Operation, int] | None]]:
    """The outputs that are made of it, the likeliest first: a moment or an average scales it."""
    ties, seen = itertools.count(), set()
    waiting: list[tuple[int, int, int, Value, tuple[Operation, int] | None]]
    waiting = [(0, 0, next(ties), weight, None)]
    while waiting:
        scalings, steps, _, value, addition = heapq.heappop(waiting)
        if value in seen:
            continue
        seen.add(value)
        if value in positions and _are_alike(value, weight):
            yield positions[value], addition
        for user in forward_users(value):
            if user.name in BORDERS or (
                user.name not in PRODUCTS and user.output.size == value.size
            ):
                cost = scalings + (user.name in _SCALINGS), steps + 1, next(ties)
                heapq.heappush(waiting, (*cost, user.output, addition or _addition(user, value)))


def _addition(user: Operation, weight: Value) -> tuple[Operation, int] | None:
    if user.name not in ("add", "sub"):
        return None
    other = int(user.inputs[0] is weight)
    return (user, other) if user.inputs[other].after_backward else None


def _namesakes(
    graph: Graph, weight: Value, name: str, results: Sequence[str]
) -> list[tuple[int, None]]:
    """The output whose path ends as the weight's: its gradient, or a cast of a master weight."""

    def shared(at: int) -> int:
        pairs = zip(*(re.findall(r"\w+", each)[::-1] for each in (name, results[at])), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def fits(value: Value) -> bool:
        if not _are_alike(value, weight) or value.maker is None:
            return False
        return value.maker.name == "convert_element_type" or _origin(value, {}) == "gradient"

    fitting = [at for at, value in enumerate(graph.results) if fits(value) and shared(at)]
    return [(max(fitting, key=shared), None)] if fitting else []


def _are_alike(a: Value, b: Value) -> bool:
    return a.is_float and a.shape == b.shape and a.aval.dtype == b.aval.dtype


def _gradient(new: Value) -> tuple[int, Value] | None:
    """How far before a new weight its gradient is, and that, once it has been summed up."""

    def inputs(value: Value) -> list[Value]:
        return value.maker.full_inputs if value.maker and not value.maker.is_backward else []

    known: dict[Value, _Origin] = {}
    for distance, value in enumerate(reach([new], inputs)):
        if value.found_at and value.is_float and _origin(value, known) == "gradient":
            return distance, value
    return None


_Origin = Literal["gradient", "scaled", None]
"""A gradient times a number is most often an optimiser's work, unless it is then summed."""


def _origin(value: Value, known: dict[Value, _Origin]) -> _Origin:
    if value not in known:
        known[value] = None  # for a loop that leads back to it
        known[value] = _made_by(value.maker, known) if value.maker and not _is_zero(value) else None
    return known[value]


def _made_by(maker: Operation, known: dict[Value, _Origin]) -> _Origin:
    if maker.is_backward:
        return "gradient"
    if not maker.output.after_backward or maker.name not in _SUMS | _SCALINGS | VIEWS | BORDERS:
        return None
    terms = [each for each in maker.full_inputs if not _is_zero(each)]
    origins = {_origin(each, known) for each in terms}
    if not terms or None in origins:
        return None
    if maker.name in _SCALINGS:
        if sum(each.after_backward for each in maker.inputs) > 1:  # a square, or a clipping
            return None
        return origins.pop() if _averages(maker) else "scaled"
    return "gradient" if maker.name in _SUMS or "scaled" not in origins else "scaled"


def _averages(scaling: Operation) -> bool:
    """Whether it takes out a count or a loss scale, before the optimiser's work begins."""
    if scaling.name != "div":  # Adam's moments both use it, and a rate would be negative
        is_positive = any(x.number is not None and x.number > 0 for x in scaling.inputs)
        return is_positive and len(scaling.output.users) > 1
    # Adam corrects its bias with a power.
    made_of = reach([scaling.inputs[1]], lambda x: x.maker.inputs if x.maker else [])
    return not any(each.maker and "pow" in each.maker.name for each in itertools.islice(made_of, 8))


def _is_zero(value: Value) -> bool:
    """Whether a sum could begin with it."""
    if value.is_constant or (maker := value.maker) is None or value.after_backward:
        return value.is_constant
    if maker.name == CARRY:
        return _is_zero(maker.inputs[0])
    return maker.name in _SUMS | VIEWS and all(map(_is_zero, maker.inputs))
