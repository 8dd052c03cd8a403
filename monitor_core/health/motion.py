"""Finds the elements of a series of draws that never move, and tells which of them are meant to."""

import math
from typing import NamedTuple

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.draws import Draws
from monitor_core.health.parameters import evenly
from monitor_core.protocol.records import Array, Leaf

_PILOT_CHAINS, _PILOT_DRAWS = 8, 3
_ROUNDINGS = 4
"""A constant that is computed, such as a correlation's diagonal, may be off by so many."""


class Motionless(NamedTuple):
    """The elements of one leaf that move in no chain."""

    elements: Array
    values: Array
    """In the first chain."""
    are_constant: Array
    """Whether all chains have the same value."""
    is_discrete: bool = False
    """Of the leaf: by its dtype, or since its other elements move among whole numbers."""


def motionless(draws: Draws, leaf: int) -> Work[Motionless]:
    """A few draws rule out nearly every element, and only the rest are read in full."""
    layout = draws.elements.series.leaves[leaf]
    pilot = draws.only(evenly(len(draws.chains), _PILOT_CHAINS), evenly(draws.length, _PILOT_DRAWS))
    some = _whole(pilot, leaf, np.arange(layout.size))
    elements = np.flatnonzero(_same(layout, some, some[:, :1]).all(axis=(0, 1)))
    if not len(elements):
        return Motionless(elements, np.empty(0), np.empty(0, bool))
    first = _whole(draws.only(slice(None), slice(1)), leaf, elements)[:, 0]
    still = np.ones(len(elements), bool)
    for places, batch in draws.values(leaf, elements):
        still &= _same(layout, batch, first[places // draws.length]).all(axis=0)
        if not still.any():
            break
        yield
    first = first[:, still]
    is_discrete = not layout.dtype.startswith("float") or (
        still.sum() < layout.size and not (some % 1).any()
    )
    are_constant = np.asarray(_same(layout, first, first[0]).all(axis=0))
    return Motionless(elements[still], first[0], are_constant, bool(is_discrete))


def of_a_matrix(leaf: Leaf, found: Motionless) -> Array:
    """Which are a triangle of zeros, or ones on the diagonal, as in a Cholesky factor."""
    if len(leaf.shape) < 2 or len(found.elements) == leaf.size:
        return np.zeros(len(found.elements), bool)
    *_, row, column = np.unravel_index(found.elements, leaf.shape)
    meant = (row == column) & _same(leaf, found.values, np.ones(1))
    *batch, rows, columns = leaf.shape
    for triangle, shape in ((row < column, (columns, rows)), (row > column, (rows, columns))):
        zeros = triangle & (found.values == 0)
        if zeros.sum() == math.prod(batch) * np.tri(*shape, -1, bool).sum() > 0:
            meant |= zeros
    return np.asarray(meant & found.are_constant)


def _whole(draws: Draws, leaf: int, elements: Array) -> Array:
    """With the axes chain, draw and element."""
    places, parts = zip(*draws.values(leaf, elements), strict=True)
    in_order = np.concatenate(parts)[np.argsort(np.concatenate(places))]
    return in_order.reshape(*draws.table.row.shape, -1)


def _same(leaf: Leaf, values: Array, others: Array) -> Array:
    if not leaf.dtype.startswith("float"):
        return np.asarray(values == others)
    return np.asarray(
        np.abs(values - others) <= _ROUNDINGS * np.finfo(leaf.dtype).eps * np.abs(others)
    )
