"""Looks at how chains move from one draw to the next: whether they stand still, or descend."""

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.draws import Draws
from monitor_core.protocol.records import Array

_PATH_DRAWS = 256
_PATH_CHAINS = 8
_PATH_ELEMENTS = 32
_FEWEST_TURNS = 16
_REGULAR = 0.8
_SETTLED = 0.05


class Standstill(BaseModel):
    """The longest stretch in which no element of a chain moved."""

    draws: int
    chain: int
    step: int
    until: int
    usual_moves: float
    """The share of all other transitions that moved."""


def longest_standstill(draws: Draws, moved: Array) -> Standstill:
    """``moved`` has the axes chain and transition."""
    # For each draw, how many before it are the same.
    places = np.arange(1, draws.length)
    still = places - np.maximum.accumulate(places * moved, axis=1)
    at, end = np.unravel_index(np.argmax(still), still.shape)
    length = int(still[at, end]) + 1
    step, until = draws.table.step[at, [end + 2 - length, end + 1]].tolist()
    usual = moved.sum() / max(moved.size - length + 1, 1)
    return Standstill(
        draws=length, chain=draws.chains[at], step=step, until=until, usual_moves=usual
    )


def ends_alike(draws: Draws, still: Standstill) -> bool:
    """Whether every element bears out a standstill that was seen in some."""
    at = draws.chains.index(still.chain)
    ends = draws.only(slice(at, at + 1), np.isin(draws.table.step[at], [still.step, still.until]))
    for leaf in draws.elements.leaves:
        every = np.arange(draws.elements.series.leaves[leaf].size)
        values = np.concatenate([own for _, own in ends.values(leaf, every)])
        if not np.array_equal(values[0], values[-1], equal_nan=True):
            return False
    return True


def descends(draws: Draws) -> Work[bool]:
    """Whether the paths are an optimiser's: they turn in a regular pattern, or come to rest.

    A sampler's next turn is as good as a toss of a coin, and its steps do not shrink.
    """
    begun = draws.only(slice(_PATH_CHAINS), slice(_PATH_DRAWS))
    positions = np.arange(min(len(draws.elements), _PATH_ELEMENTS))
    paths = yield from begun.estimate(positions, lambda each: np.moveaxis(each.draws, 0, -1))
    moves = np.nan_to_num(np.diff(paths, axis=1), posinf=0, neginf=0)
    turns = np.sign(moves[:, 1:]) * np.sign(moves[:, :-1])
    repeats = turns[:, 1:] * turns[:, :-1]
    known = np.count_nonzero(repeats)
    if known >= _FEWEST_TURNS and np.count_nonzero(repeats > 0) >= _REGULAR * known:
        return True
    lengths = np.abs(moves).sum(axis=2)
    quarter = max(lengths.shape[1] // 4, 1)
    early, late = lengths[:, :quarter].mean(axis=1), lengths[:, -quarter:].mean(axis=1)
    return bool(early.any() and (late <= _SETTLED * early).all())
