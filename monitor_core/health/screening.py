"""Ranks the elements of a large model by how badly they mix, in one pass over the draws.

Each chain is cut into batches. If an element mixes well, about the same share of every batch lies
in its lower tail, below its median and in its upper tail. The variance of those shares gives a
rough ESS. Like rank-normalised R-hat, it sees chains that differ in place or in scale, or that
drift, however heavy the tails are. It only decides which elements are judged in full first.
"""

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.draws import Draws
from monitor_core.protocol.records import Array

_BATCHES = 32
_GROUPS_OF_CHAINS = 16
_PILOT_DRAWS = 64
"""They give the quantiles."""
_TAIL_DRAWS = 5
_ELEMENTS_AT_ONCE = 1 << 17


def worst_first(draws: Draws) -> Work[Array]:
    """The positions of all elements. Those that never move come last."""
    chains, length = draws.table.row.shape
    groups = min(chains, _GROUPS_OF_CHAINS)
    parts = min(_BATCHES // groups, length)
    group, part = np.arange(chains) * groups // chains, np.arange(length) * parts // length
    batch = (group[:, np.newaxis] * parts + part).ravel()
    found = []
    for leaf in draws.elements.leaves:
        size = draws.elements.series.leaves[leaf].size
        for start in range(0, size, _ELEMENTS_AT_ONCE):
            elements = np.arange(start, min(start + _ELEMENTS_AT_ONCE, size))
            found.append((yield from _rough_ess(draws, leaf, elements, batch)))
    return np.argsort(np.concatenate(found), kind="stable")


def _rough_ess(draws: Draws, leaf: int, elements: Array, batch: Array) -> Work[Array]:
    pilot = np.sort(
        np.concatenate([own for _, own in _pilot(draws).values(leaf, elements)]), axis=0
    )
    tail = len(pilot) * _TAIL_DRAWS // _PILOT_DRAWS
    # An element that is mostly equal to all three limits still shows its other values.
    tests = (np.less, np.less_equal, np.greater)
    limits = pilot[[tail, len(pilot) // 2, -1 - tail]]
    sizes = np.bincount(batch)[:, np.newaxis]
    counts = np.zeros((len(tests), len(sizes), len(elements)), np.float32)
    for places, values in draws.values(leaf, elements):
        for each in np.unique(batch[places]):
            own = values[batch[places] == each]
            kind = np.min_scalar_type(len(own))
            for count, test, limit in zip(counts, tests, limits, strict=True):
                count[each] += test(own, limit).view(np.uint8).sum(axis=0, dtype=kind)
        yield
    found = np.full(len(elements), np.inf)
    for count in counts:
        share = count.sum(axis=0) / len(batch)
        variance = (sizes * (count / sizes - share) ** 2).sum(axis=0) / (len(sizes) - 1)
        found = np.fmin(found, len(batch) * share * (1 - share) / variance)
    return found


def _pilot(draws: Draws) -> Draws:
    chains, length = draws.table.row.shape
    some = _evenly(chains, _GROUPS_OF_CHAINS)
    return draws.only(some, _evenly(length, _PILOT_DRAWS // len(some)))


def _evenly(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(int)
