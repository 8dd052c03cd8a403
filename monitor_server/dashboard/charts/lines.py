"""Reduces a line to the extremes of each bin of steps or time, so that no spike is lost."""

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.protocol.records import Array
from monitor_server.dashboard.charts import spans
from monitor_server.dashboard.charts.digest import Digest
from monitor_server.dashboard.charts.spans import NO_SPANS, Spans
from monitor_server.dashboard.charts.subjects import Trace
from monitor_server.dashboard.charts.update import NARROWEST, Bins, LinesHead, Update
from monitor_server.diagnostics.cache import Cache

_BLOCKS_IN_A_TURN = 4
_MARGIN_BINS = 2
"""A span may overhang its bin, so those that reach into a window can lie just outside it."""


class Lines:
    """Starts from the digest, reads the blocks where that is too coarse, then follows the rows."""

    key_fields = spans.KEY_FIELDS

    def __init__(self, trace: Trace, cache: Cache) -> None:
        self._trace = trace
        self._cache = cache
        self._start_over()

    def _start_over(self) -> None:
        self._digest: Digest | None = None
        self._cursor: int | None = None
        """None until the digest is complete."""
        self._coarse: list[int] = []
        self._bins = self._first_bins()
        self._cells = NO_SPANS

    def advance(self, series: CurrentSeries) -> Update:
        rows, cuts = series.rows, series.cuts.of_chains(self._trace.chains)
        if self._digest and self._digest.cuts.table() != cuts.table():
            self._start_over()
        reset = self._cursor is None
        new: list[Spans] = []
        digest = self._digest = self._digest or Digest(self._trace, rows, cuts, self._cache)
        if self._cursor is None:
            while digest.due(rows) and len(new) < _BLOCKS_IN_A_TURN:
                new.append(digest.extend(rows))
            if digest.due(rows):
                return self._update(new, reset, digest.rows, loading=True)
            new, self._cursor = [self._start_from(digest)], digest.rows
        for _ in range(_BLOCKS_IN_A_TURN):
            if self._coarse:
                new.append(digest.revisited(rows, self._coarse.pop()))
            elif self._cursor < rows.count:
                start, self._cursor = self._cursor, min(self._cursor + digest.block, rows.count)
                new.append(digest.following(rows, start, self._cursor))
        return self._update(
            new, reset, self._cursor, loading=bool(self._coarse) or self._cursor < rows.count
        )

    def _first_bins(self) -> Bins:
        bins = Bins(self._trace.bins, NARROWEST[self._trace.axis])
        bins.cover(np.array(self._trace.window or ()))
        return bins

    def _start_from(self, digest: Digest) -> Spans:
        """The digest's spans, less those of the blocks that have to be read again."""
        self._bins, self._cells, known = self._first_bins(), NO_SPANS, digest.spans
        self._cover(known)
        wide = known.last_x - known.first_x > self._bins.width
        if window := self._trace.window:
            # A value that is not finite must be known to lie inside the window or outside it.
            astride = (known.first_x < window[0]) | (known.last_x > window[1])
            wide |= astride & (known.non_finite > 0)
            wide &= (known.last_x >= window[0]) & (known.first_x <= window[1])
        self._coarse, fine = digest.split(wide)
        return fine

    def _cover(self, new: Spans) -> bool:
        """Says whether the bins had to widen."""
        if self._trace.window or not new.size:
            return False
        return self._bins.cover(np.array([new.first_x.min(), new.last_x.max()]))

    def _binned(self, new: Spans) -> Spans:
        bins: Array = np.floor((new.first_x + new.last_x) / (2 * self._bins.width))
        if window := self._trace.window:
            first, last = np.floor(np.divide(window, self._bins.width))
            bins[new.last_x < window[0]] = first - _MARGIN_BINS
            bins[new.first_x > window[1]] = last + _MARGIN_BINS
        return spans.merged(new._replace(bin=bins))

    def _update(self, parts: list[Spans], reset: bool, rows: int, loading: bool) -> Update:
        reset = any([reset, *map(self._cover, parts)])
        new = spans.joined(NO_SPANS, *map(self._binned, parts))
        touched = reset | np.isin(self._cells.bin, new.bin)
        changed = self._binned(spans.joined(self._cells.only(touched), new))
        self._cells = spans.joined(self._cells.only(~touched), changed)
        if folded := spans.with_old_lines_folded(self._cells):
            self._cells = changed = spans.merged(folded)
            reset = True
        head = LinesHead(rows=rows, loading=loading, width=self._bins.width)
        return Update(head, np.column_stack(changed), reset)
