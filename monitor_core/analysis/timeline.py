"""Gathers a series' current rows a part at a time, and keeps them up to date as more arrive."""

import numpy as np

from monitor_core.analysis import Work
from monitor_core.analysis.current import NO_CUTS, Cuts, current_rows
from monitor_core.analysis.rows import BATCH_ROWS, NO_ROWS, Rows
from monitor_core.protocol.records import Array


class Timeline:
    """Of one chain, of those ``among`` some, or of all, from the step ``since`` on.

    With ``most``, it keeps evenly spaced steps once it has more rows than that.
    """

    def __init__(
        self,
        chain: int | None = None,
        since: int | None = None,
        most: int | None = None,
        among: Array | None = None,
    ) -> None:
        self.cursor = 0
        self.thinned = False
        self.index = NO_ROWS
        """By chain, and then by step."""
        self._chain = chain
        self._among = among
        self._since = since
        self._most = most
        self._cuts = NO_CUTS
        self._has_repeats = False
        self._origin = 0
        self.stride = 1

    def scan(self, rows: Rows, cuts: Cuts, repeats: Rows | None = None) -> None:
        """Reads one batch of the rows that are new. ``repeats`` is as for ``current_rows``."""
        if self._has_repeats != bool(repeats):
            self.cursor, self.index, self._has_repeats = 0, NO_ROWS, bool(repeats)
        self._follow(cuts if self._chain is None else cuts.of_chains([self._chain]))
        start, stop = self.cursor, min(self.cursor + BATCH_ROWS, rows.count)
        if start >= stop:
            return
        new = rows.index(start, stop)
        wanted = (new.step - self._origin) % self.stride == 0
        if self._chain is not None:
            wanted &= new.chain == self._chain
        if self._among is not None:
            wanted &= np.isin(new.chain, self._among)
        if self._since is not None:
            wanted &= new.step >= self._since
        old, new = self.index, current_rows(new.only(wanted), self._cuts, repeats)
        self.index, self.cursor = old.joined(new), stop
        if len(old.row) and len(new.row):
            last, first = (
                [column[at] for column in each[:3]] for each, at in ((old, -1), (new, 0))
            )
            if first <= last:
                self.index = current_rows(self.index, NO_CUTS, repeats)
        self._thin()

    def scan_all(self, rows: Rows, cuts: Cuts, repeats: Rows | None = None) -> Work[None]:
        self.scan(rows, cuts, repeats)
        while self.cursor < rows.count:
            yield
            self.scan(rows, cuts, repeats)

    def _follow(self, cuts: Cuts) -> None:
        # Rows come back when a chain joins a new attempt at a later step than the others did.
        if len(self._cuts.beyond(cuts).step):
            self.cursor, self.index = 0, NO_ROWS
        elif len(cuts.beyond(self._cuts).step):
            self.index = self.index.only(~cuts.replace(*self.index[:3]))
        self._cuts = cuts

    def _thin(self) -> None:
        while self._most and len(steps := self.index.step) > self._most:
            if steps.min() == steps.max():
                return
            self._origin = self._origin if self.thinned else int(steps[0])
            self.stride, self.thinned = 2 * self.stride, True
            self.index = self.index.only((steps - self._origin) % self.stride == 0)
