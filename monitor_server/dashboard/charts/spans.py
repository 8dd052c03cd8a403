"""Smooths a line, and reduces stretches of it to the few points that a column of pixels can show.

Smoothing comes first, on the rows themselves, so that a zoom cannot change it.
"""

import itertools
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from monitor_core.analysis.rows import RowIndex
from monitor_core.protocol.records import Array

KEY_FIELDS = 4

_LINES_OF_A_CHAIN = 8

_NEGLIGIBLE = 1e-300


class Spans(NamedTuple):
    """Columns of float64. The first four are a span's key."""

    chain: Array
    attempt: Array
    bin: Array
    replaced: Array
    """1 for rows that a later attempt has replaced."""
    row: Array
    """The first."""
    rows: Array
    non_finite: Array
    total: Array
    """The sum of the finite values."""
    first_x: Array
    first: Array
    last_x: Array
    last: Array
    low_x: Array
    low: Array
    high_x: Array
    high: Array
    odd_x: Array
    odd: Array
    """The first value that is not finite. Its x is NaN if there is none."""

    @property
    def size(self) -> int:
        return len(self.chain)

    def only(self, chosen: Array) -> "Spans":
        return Spans(*(column[chosen] for column in self))


NO_SPANS = Spans(*np.empty((len(Spans._fields), 0)))


def of_points(index: RowIndex, replaced: Array, x: Array, y: Array) -> Spans:
    finite, zero = np.isfinite(y), np.zeros(len(y))
    sound = np.where(finite, y, np.nan)
    keys = (
        column.astype(float) for column in (index.chain, index.attempt, zero, replaced, index.row)
    )
    counts = zero + 1, zero + ~finite, np.where(finite, y, 0)
    points = x, y, x, y, x, sound, x, sound, np.where(finite, np.nan, x), y
    return Spans._make([*keys, *counts, *points])


def groups(chain: Array, attempt: Array) -> list[Array]:
    """The places of each line's rows, by chain and then by attempt."""
    if (chain == chain[:1]).all() and (attempt == attempt[:1]).all():
        return [np.arange(len(chain))] if len(chain) else []
    order = np.lexsort((attempt, chain))
    fresh = (np.diff(chain[order]) != 0) | (np.diff(attempt[order]) != 0)
    return np.split(order, np.flatnonzero(fresh) + 1)


def joined(*parts: Spans) -> Spans:
    return Spans(*map(np.concatenate, zip(*parts, strict=True)))


def merged(spans: Spans) -> Spans:
    """One span for each key, in the order of the keys."""
    if not spans.size:
        return spans
    order = np.lexsort(spans[:KEY_FIELDS][::-1])
    if (order[1:] < order[:-1]).any():
        spans = spans.only(order)
    fresh = np.logical_or.reduce([key[1:] != key[:-1] for key in spans[:KEY_FIELDS]])
    starts = np.flatnonzero(np.concatenate([[True], fresh]))
    sizes, places = np.diff(starts, append=spans.size), np.arange(spans.size)

    def point(x: Array, y: Array, by: Array, best: np.ufunc) -> tuple[Array, Array]:
        hits = by == np.repeat(best.reduceat(by, starts), sizes)
        chosen = np.maximum(np.maximum.reduceat(places * hits, starts), starts)
        return x[chosen], y[chosen]

    columns = (
        *(key[starts] for key in spans[:KEY_FIELDS]),
        np.minimum.reduceat(spans.row, starts),
        *(np.add.reduceat(each, starts) for each in (spans.rows, spans.non_finite, spans.total)),
        *point(spans.first_x, spans.first, spans.first_x, np.fmin),
        *point(spans.last_x, spans.last, spans.last_x, np.fmax),
        *point(spans.low_x, spans.low, spans.low, np.fmin),
        *point(spans.high_x, spans.high, spans.high, np.fmax),
        *point(spans.odd_x, spans.odd, spans.odd_x, np.fmin),
    )
    return Spans._make(columns)


def with_old_lines_folded(spans: Spans) -> Spans | None:
    """A chain's oldest attempts as one line, or None if no chain has too many.

    Rows that were replaced never share a line with the others.
    """
    line = spans.attempt.copy()
    if not spans.size or line.min() == line.max():
        return None
    folded = False
    for chain, replaced in itertools.product(np.unique(spans.chain), (0, 1)):
        own = (spans.chain == chain) & (spans.replaced == replaced)
        if len(lines := np.unique(line[own])) > _LINES_OF_A_CHAIN:
            line[own], folded = np.maximum(line[own], lines[-_LINES_OF_A_CHAIN]), True
    return spans._replace(attempt=line) if folded else None


class Average(BaseModel):
    """The debiased exponential average of a line's finite values so far."""

    total: float = 0
    count: int = 0

    def follow(self, values: Array, weight: float) -> Array:
        """The average at each of these values, or NaN where the value is not finite."""
        finite, found = np.isfinite(values), np.full(len(values), np.nan)
        if not len(totals := (1 - weight) * values[finite]):
            return found
        totals[0] += weight * self.total
        reach = 1
        while reach < len(totals) and weight**reach > _NEGLIGIBLE:  # a prefix sum, by doubling
            totals[reach:] += weight**reach * totals[:-reach]
            reach *= 2
        counts = self.count + np.arange(1, len(totals) + 1)
        found[finite] = totals / (1 - weight**counts)
        self.total, self.count = float(totals[-1]), int(counts[-1])
        return found


class Smoother(BaseModel):
    """Must be shown each row once, in order. Each attempt starts anew."""

    lines: dict[int, tuple[int, Average]] = Field(default_factory=dict)
    """For each chain, the attempt of its latest rows and that attempt's average."""

    def follow(self, index: RowIndex, values: Array, weight: float) -> Array:
        found = values.copy()
        for places in sorted(groups(index.chain, index.attempt), key=lambda each: each[-1]):
            chain, attempt = int(index.chain[places[0]]), int(index.attempt[places[0]])
            if attempt != self.lines.get(chain, (None,))[0]:
                self.lines[chain] = attempt, Average()
            found[places] = self.lines[chain][1].follow(values[places], weight)
        return found
