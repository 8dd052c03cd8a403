"""Which series a block's rows join. A name has one for each tree of shapes and dtypes.

Python numbers have no dtype that their user chose, so 0 and then 0.5 must make one series. A leaf
that begins as a Python number is therefore *loose*: it takes any signed or floating scalar, and
widens to float64 when its own dtype is no longer theirs. Any float64 scalar takes Python numbers,
and any floating one takes their NaN, which also stands for a masked scalar. No value ever changes.
A row that would need that starts a sibling, as any new dtype does.

A row may also be refused for its chain. A run's record lists each series' chains as ranges, and
every commit writes all of them. So any number of chains may be counted 0, 1, 2, but the gaps
between their ids are limited.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from monitor_core.protocol.layout import CHAIN
from monitor_core.protocol.records import Array, Block, Leaf, Series

_EXACT = 2**53  # float64 holds every integer up to here


@dataclass(eq=False)
class Form:
    """One series, as it is now."""

    series: Series
    loose: frozenset[int]
    """The places of the leaves that began as Python numbers, and that float64 would still hold."""

    def take(self, block: Block) -> tuple[Block | None, Block | None]:
        """The rows that it can hold, in its own dtypes, and the others. It widens to hold them."""
        if not self.loose and block.series == self.series:  # as for nearly every block of arrays
            return block, None
        leaves, values = list(self.series.leaves), list(block.values)
        fits = np.ones(len(block), bool)
        for at, new in enumerate(block.series.leaves):
            if new.dtype == (own := leaves[at]).dtype:
                continue
            if at not in self.loose and not (at in block.numbers and own.dtype.startswith("float")):
                return None, block
            if at not in self.loose and own.dtype != "float64":
                fits &= np.isnan(values[at])
            elif own.dtype.startswith("int") and new.dtype.startswith("int"):
                fits &= values[at].astype(own.dtype) == values[at]
            else:
                fits &= _fit_a_float(values[at])
                leaves[at] = own.model_copy(update={"dtype": "float64"})
        if not fits.any():
            return None, block
        if tuple(leaves) != self.series.leaves:
            self.series = Series(name=self.series.name, leaves=tuple(leaves))
        taken, rest = (block, None) if fits.all() else (block[fits], block[~fits])
        self.loose = frozenset(at for at in self.loose if _fit_a_float(taken.values[at]).all())
        cast = (
            x.astype(leaf.dtype, copy=False) for x, leaf in zip(taken.values, leaves, strict=True)
        )
        columns, numbers = (*taken.index, *cast), self.loose | block.numbers
        return replace(taken, series=self.series, columns=columns, numbers=numbers), rest


class Forms:
    """The series of one run."""

    def __init__(self) -> None:
        self._alike: dict[object, list[Form]] = {}

    def add(self, series: Series, numbers: frozenset[int]) -> Form:
        loose = frozenset(at for at, leaf in enumerate(series.leaves) if _is_real_scalar(leaf))
        self._alike.setdefault(_outline(series), []).append(form := Form(series, loose & numbers))
        return form

    def sort(self, block: Block) -> Iterator[tuple[Form | None, Block]]:
        """Each row goes to the oldest series that can hold it. None stands for a new one."""
        for form in self._alike.get(_outline(block.series), ()):
            taken, rest = form.take(block)
            if taken:
                yield form, taken
            if not rest:
                return
            block = rest
        yield None, block

    def begin(self, block: Block) -> Form:
        """A new series, for rows that no other can hold."""
        form = self.add(block.series, block.numbers)
        form.take(block)
        return form


def _outline(series: Series) -> object:
    """What series must share, for rows of one to fit in another."""
    leaves = (leaf.path if _is_real_scalar(leaf) else leaf for leaf in series.leaves)
    return series.name, *leaves


def _is_real_scalar(leaf: Leaf) -> bool:
    return not (leaf.shape or leaf.original) and leaf.dtype.startswith(("int", "float"))


def _fit_a_float(values: Array) -> Array:
    if values.dtype != np.int64:
        return np.ones(len(values), bool)
    return (values >= -_EXACT) & (values <= _EXACT)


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
