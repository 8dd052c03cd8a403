"""Which row holds each step.

A later attempt replaces earlier ones from its first step on, and within one attempt the last row
of a step wins.
"""

from typing import NamedTuple

import numpy as np

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.layout import ATTEMPT, CHAIN, STEP
from monitor_client.protocol.records import Array

_SCAN_ROWS = 1 << 19


class Standing(NamedTuple):
    """Rows that nothing has replaced, by chain and then by step."""

    chain: Array
    step: Array
    attempt: Array
    row: Array

    def only(self, chosen: Array) -> "Standing":
        return Standing(*(column[chosen] for column in self))


def note_first_steps(first_steps: dict[int, int], attempt: Array, step: Array) -> bool:
    """Updates each attempt's lowest step, and says whether any has changed."""
    before = dict(first_steps)
    for one in np.unique(attempt).tolist():
        lowest = int(step[attempt == one].min())
        first_steps[one] = min(lowest, first_steps.get(one, lowest))
    return first_steps != before


def replaced(first_steps: dict[int, int], attempt: Array, step: Array) -> Array:
    """Which of these rows a later attempt has replaced."""
    found = np.zeros(len(step), bool)
    for one, first in first_steps.items():
        found |= (attempt < one) & (step >= first)
    return found


class Timeline:
    """Of one chain, or of all. With ``most``, it keeps evenly spaced steps once it has more."""

    def __init__(
        self, chain: int | None = None, since: int | None = None, most: int | None = None
    ) -> None:
        self.cursor = 0
        self.thinned = False
        self.standing = Standing(*(np.empty(0, kind) for kind in ("i4", "i8", "i4", "i8")))
        self._chain = chain
        self._since = since
        self._most = most
        self._first_steps: dict[int, int] = {}
        self._origin = 0
        self._stride = 1

    def scan(self, rows: Rows) -> None:
        """Reads one instalment of the rows that are new."""
        start, stop = self.cursor, min(self.cursor + _SCAN_ROWS, rows.count)
        if start >= stop:
            return
        index = (rows.between(column, start, stop) for column in (CHAIN, STEP, ATTEMPT))
        new = Standing._make([*index, np.arange(start, stop)])
        restarted = note_first_steps(self._first_steps, new.attempt, new.step)
        wanted = (new.step - self._origin) % self._stride == 0
        if self._chain is not None:
            wanted &= new.chain == self._chain
        if self._since is not None:
            wanted &= new.step >= self._since
        new = new.only(wanted & ~replaced(self._first_steps, new.attempt, new.step))
        old = self.standing
        if restarted:
            old = old.only(~replaced(self._first_steps, old.attempt, old.step))
        both = Standing(*map(np.concatenate, zip(old, new, strict=True)))
        self.standing = both if _in_order(both, max(len(old.row) - 1, 0)) else _resolved(both)
        self.cursor = stop
        self._thin()

    def scan_all(self, rows: Rows) -> Standing:
        while self.cursor < rows.count:
            self.scan(rows)
        return self.standing

    def _thin(self) -> None:
        while self._most and len(steps := self.standing.step) > self._most:
            if steps.min() == steps.max():
                return
            self._origin = self._origin if self.thinned else int(steps[0])
            self._stride, self.thinned = 2 * self._stride, True
            self.standing = self.standing.only((steps - self._origin) % self._stride == 0)


def _in_order(rows: Standing, start: int) -> bool:
    chain, step = rows.chain[start:], rows.step[start:]
    return bool((chain == chain[:1]).all() and (step[1:] > step[:-1]).all())


def _resolved(rows: Standing) -> Standing:
    rows = rows.only(np.lexsort((rows.step, rows.chain)))
    differs = (rows.chain[1:] != rows.chain[:-1]) | (rows.step[1:] != rows.step[:-1])
    return rows.only(np.append(differs, True))
