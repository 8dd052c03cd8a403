"""A long trace in brief: a few hundred spans for each block of rows, kept in the cache."""

import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from pydantic import BaseModel

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.layout import ATTEMPT, CHAIN, FIRST_LEAF, STEP, WALL_TIME
from monitor_client.protocol.records import Array
from monitor_server.dashboard.cache import Cache
from monitor_server.dashboard.views import values
from monitor_server.dashboard.views.lines import spans
from monitor_server.dashboard.views.lines.laps import Laps, groups
from monitor_server.dashboard.views.lines.spans import NO_SPANS, Spans
from monitor_server.dashboard.views.subjects import Trace

BLOCK_ROWS = 65_536
"""A narrow series' chunks end where its blocks do."""

_SPANS_IN_A_BLOCK = 256
_SHORTEST_SHARE = 8
_SAVE_SECONDS = 5.0

Numbering = Callable[[Array, Array, Array, Array], Array]
"""The laps of rows, from their chains, attempts, steps and indices."""


class _Head(BaseModel):
    """A digest's file has this as its first line, and then the columns of its spans."""

    edges: list[int]
    laps: Laps
    checksum: int


class Digest:
    """Covers only committed rows, which never change. Every method blocks."""

    def __init__(self, trace: Trace, rows: Rows, cache: Cache) -> None:
        leaf = rows.stored.columns[FIRST_LEAF + trace.leaf]
        self.block = min(max(values.BATCH_BYTES // leaf.nbytes, 1), BLOCK_ROWS)
        self.edges = [0]
        """Where each block starts, and where the last ends."""
        self._laps = Laps()
        self._trace = trace
        self._cache = cache
        self._key = trace.model_dump_json(exclude={"window", "bins"})
        self._parts: list[Spans] = []
        self._saved_at = time.monotonic()
        if rows.committed >= self.block:
            self._load(rows)

    @property
    def rows(self) -> int:
        return self.edges[-1]

    @property
    def spans(self) -> Spans:
        if len(self._parts) != 1:
            self._parts = [spans.joined(NO_SPANS, *self._parts)]
        return self._parts[0]

    def due(self, rows: Rows) -> bool:
        """A short series needs no digest, and a few rows at the end are quick to read."""
        waiting = rows.committed - self.rows
        return rows.committed >= self.block and waiting * _SHORTEST_SHARE >= self.block

    def extend(self, rows: Rows) -> Spans:
        """Adds the next block, and returns its spans."""
        stop = min((self.rows // self.block + 1) * self.block, rows.committed)
        points = self._read(rows, self.rows, stop, self._count_laps, None)
        points = spans.with_old_lines_folded(points) or points
        length = max(1, -(-points.size * self.block // (_SPANS_IN_A_BLOCK * (stop - self.rows))))
        bins = np.empty(points.size)
        for _, _, places in groups(points.chain, points.attempt):
            bins[places] = np.arange(len(places)) // length
        self._parts.append(block := spans.merged(points._replace(bin=bins)))
        self.edges.append(stop)
        if not self.due(rows) or time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save()
        return block

    def following(self, rows: Rows, start: int, stop: int) -> Spans:
        """A span for each of the rows that follow those read so far."""
        return self._read(rows, start, stop, self._count_laps, self._trace.window)

    def revisited(self, rows: Rows, block: int, known: Spans) -> Spans:
        """A span for each row of a block, given that block's spans."""

        def number(chain: Array, attempt: Array, _: Array, row: Array) -> Array:
            laps = np.zeros(len(row))
            for one_chain, one_attempt, places in groups(chain, attempt):
                own = np.flatnonzero((known.chain == one_chain) & (known.attempt == one_attempt))
                if known.lap[own].any():
                    own = own[np.argsort(known.row[own])]
                    latest = np.searchsorted(known.row[own], row[places], side="right") - 1
                    laps[places] = known.lap[own[np.maximum(latest, 0)]]
            return laps

        return self._read(
            rows, self.edges[block], self.edges[block + 1], number, self._trace.window
        )

    def _count_laps(self, chain: Array, attempt: Array, step: Array, _: Array) -> Array:
        return self._laps.number(chain, attempt, step)

    def _read(
        self,
        rows: Rows,
        start: int,
        stop: int,
        number: Numbering,
        window: tuple[float, float] | None,
    ) -> Spans:
        chain = rows.between(CHAIN, start, stop)
        shown = np.flatnonzero(np.isin(chain, self._trace.chains))
        chain, row = chain[shown], start + shown
        step, attempt = (values.take(rows, column, row) for column in (STEP, ATTEMPT))
        x = step.astype(float)
        if self._trace.axis == "time":
            x = np.nan_to_num(
                values.take(rows, WALL_TIME, row) - self._cache.started, False, 0, 0, 0
            )
        lap = number(chain, attempt, step, row)
        if window:
            near = _near(window, chain, attempt, x)
            chain, attempt, lap, row, x = (each[near] for each in (chain, attempt, lap, row, x))
        return spans.of_points(chain, attempt, lap, row, x, values.measured(rows, self._trace, row))

    def _load(self, rows: Rows) -> None:
        data = self._cache.read(self._key) or b""
        with suppress(ValueError):
            head = _Head.model_validate_json(data[: (end := data.index(b"\n"))])
            table = np.frombuffer(data, "<f8", offset=end + 1).reshape(len(Spans._fields), -1)
            if head.edges[-1] <= rows.committed and zlib.crc32(table.data) == head.checksum:
                self._parts, self.edges, self._laps = [Spans(*table)], head.edges, head.laps

    def _save(self) -> None:
        table = np.array(self.spans, "<f8")
        head = _Head(
            edges=self.edges, laps=self._laps, checksum=zlib.crc32(table.data)
        ).model_dump_json()
        aligned = head.ljust(len(head) + -(len(head) + 1) % table.itemsize)
        self._cache.write(self._key, f"{aligned}\n".encode() + table.tobytes())
        self._saved_at = time.monotonic()


def _near(window: tuple[float, float], chain: Array, attempt: Array, x: Array) -> Array:
    """The rows in the window, and of those beyond it the ones that its lines run on to."""
    side = (x > window[1]).astype(np.int8) - (x < window[0])
    near = side == 0
    for _, _, places in groups(chain, attempt):
        crossings = np.flatnonzero(np.diff(side[places]))
        near[places[np.concatenate([[0, -1], crossings, crossings + 1])]] = True
    return np.flatnonzero(near)
