"""A run's record lists each series' chains as ranges, and every commit writes all of them.

So any number of chains may be counted 0, 1, 2, but the gaps between their ids are limited.
"""

import bisect
import math
from collections.abc import Callable

import numpy as np

from monitor_core.protocol.layout import CHAIN
from monitor_core.protocol.records import Array, Block

Ranges = list[tuple[int, int]]
"""Rising, each as [first, last]."""


def gaps(ranges: Ranges) -> int:
    return max(len(ranges) - 1, 0)


def admit(ranges: Ranges, block: Block, room: Callable[[], float]) -> tuple[Ranges, Block]:
    """The rows whose chains open no more than ``room()`` new gaps, and ``ranges`` with them."""
    chains = block.columns[CHAIN]
    before = bisect.bisect(ranges, (int(chains.min()), math.inf))
    if before and chains.max() <= ranges[before - 1][1]:
        return ranges, block
    bounds = np.array(ranges, np.int64).reshape(-1, 2)
    lasts = np.append(bounds[:, 1], np.iinfo(np.int64).min)  # for a chain below all ranges
    known = chains <= lasts[np.searchsorted(bounds[:, 0], chains, side="right") - 1]
    if known.all():
        return ranges, block
    new = np.unique(chains[~known])
    merged, free = _merged(bounds, new), max(room(), 0)
    if gaps(merged) - gaps(ranges) <= free:
        return merged, block
    new = new[: int(free) + (not ranges)]
    return _merged(bounds, new), block[known | np.isin(chains, new)]


def _merged(bounds: Array, new: Array) -> Ranges:
    firsts, lasts = (np.sort(np.concatenate([side, new])) for side in bounds.T)
    apart = firsts[1:] > lasts[:-1] + 1
    firsts, lasts = firsts[np.append(True, apart)], lasts[np.append(apart, True)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))
