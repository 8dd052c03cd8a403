"""Sums up a long line in a few hundred spans for each block of rows, and caches them."""

import itertools
import time
import zlib
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import Cuts
from monitor_core.analysis.rows import RowIndex, Rows, batch_rows
from monitor_core.protocol.layout import ATTEMPT, CHAIN, FIRST_LEAF, STEP, WALL_TIME
from monitor_core.protocol.records import Array
from monitor_core.store.record import FrozenRun
from monitor_core.store.root import Store
from monitor_server.dashboard.charts import spans, values
from monitor_server.dashboard.charts.spans import NO_SPANS, Smoother, Spans, groups
from monitor_server.dashboard.charts.views import CHAINS_AT_ONCE, Trace
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.runs.live import LiveRun

BLOCK_ROWS = 65_536
"""A narrow series' chunks end where its blocks do."""

_SPANS_IN_A_BLOCK = 256
_SHORTEST_SHARE = 8
_SAVE_SECONDS = 5.0

_LEAVES = 24
"""How many leaves of a series are digested: as many as its section of the page shows at first."""


_Marks = dict[str, tuple[int, bool]]
"""For each long series, its whole blocks, and whether more may follow."""


class _Head(BaseModel):
    """A digest's file has this as its first line, and then the columns of its spans."""

    edges: list[int]
    smoothers: list[Smoother]
    cuts: list[list[int]]
    checksum: int


class Digest:
    """Covers only committed rows, which never change. Every method blocks."""

    def __init__(self, trace: Trace, rows: Rows, cuts: Cuts, cache: Cache) -> None:
        leaf = rows.stored.columns[FIRST_LEAF + trace.leaf]
        self.block = min(batch_rows(leaf), BLOCK_ROWS)
        self.cuts = cuts.of_chains(trace.chains)
        self.edges = [0]
        """Where each block starts, and where the last ends."""
        self._smoothers = [Smoother()]
        """If the line is smoothed, as it stood at each edge. The last moves on with the rows."""
        self._trace = trace
        self._cache = cache
        self._key = trace.model_dump_json(exclude={"window", "bins"})
        self._parts: list[Spans] = []
        self._stale: list[int] = []
        """Blocks that were digested under other cuts."""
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
        grown = rows.committed >= self.block and waiting * _SHORTEST_SHARE >= self.block
        return grown or bool(self._stale)

    def extend(self, rows: Rows) -> Spans:
        """Adds a block that is missing, and returns its spans."""
        if self._stale:
            block = self._stale.pop()
            start, stop = self.edges[block : block + 2]
            smoother = self._smoother_at(block)
        else:
            start = self.rows
            self.edges.append(stop := min((start // self.block + 1) * self.block, rows.committed))
            if smoother := self._smoother_at(-1):
                self._smoothers.append(smoother)
        points = self._read(rows, start, stop, smoother, None)
        points = spans.with_old_lines_folded(points) or points
        length = max(1, -(-points.size * self.block // (_SPANS_IN_A_BLOCK * (stop - start))))
        bins = np.empty(points.size)
        for places in groups(points.chain, points.attempt):
            bins[places] = np.arange(len(places)) // length
        self._parts.append(found := spans.merged(points._replace(bin=bins)))
        overdue = time.monotonic() - self._saved_at > _SAVE_SECONDS
        if not self.due(rows) or (overdue and not self._stale):
            self._save()
        return found

    def following(self, rows: Rows, start: int, stop: int) -> Spans:
        """A span for each of the rows that follow those read so far."""
        smoother = self._smoothers[-1] if self._trace.smoothing else None
        return self._read(rows, start, stop, smoother, self._trace.window)

    def revisited(self, rows: Rows, block: int) -> Spans:
        """A span for each row of a block."""
        start, stop = self.edges[block : block + 2]
        smoother = self._smoother_at(block)
        return self._read(rows, start, stop, smoother, self._trace.window)

    def split(self, chosen: Array) -> tuple[list[int], Spans]:
        """The blocks that hold one of the ``chosen`` spans, and the spans of all others."""
        known = self.spans
        if not chosen.any():
            return [], known
        blocks = np.searchsorted(self.edges, known.row, side="right") - 1
        taken = np.unique(blocks[chosen])
        return taken.tolist(), known.only(~np.isin(blocks, taken))

    def _smoother_at(self, edge: int) -> Smoother | None:
        return self._smoothers[edge].model_copy(deep=True) if self._trace.smoothing else None

    def _read(
        self,
        rows: Rows,
        start: int,
        stop: int,
        smoother: Smoother | None,
        window: tuple[float, float] | None,
    ) -> Spans:
        chain = rows.between(CHAIN, start, stop)
        shown = np.flatnonzero(np.isin(chain, self._trace.chains))
        row = start + shown
        index = RowIndex(chain[shown], rows.take(ATTEMPT, row), rows.take(STEP, row), row)
        x = index.step.astype(float)
        if self._trace.axis == "time":
            x = values.seconds(rows.take(WALL_TIME, row), self._cache.started)
        near: Array | slice = (
            _near(window, index.chain, index.attempt, x) if window else slice(None)
        )
        y = values.measured(rows, self._trace, row if smoother else row[near])
        if smoother:
            y = smoother.follow(index, y, self._trace.smoothing)[near]
        index = index.only(near)
        replaced = self.cuts.replace(index.chain, index.attempt, index.step)
        return spans.of_points(index, replaced, x[near], y)

    def _load(self, rows: Rows) -> None:
        data = self._cache.read(self._key) or b""
        with suppress(ValueError):
            head = _Head.model_validate_json(data[: (end := data.index(b"\n"))])
            table = np.frombuffer(data, "<f8", offset=end + 1).reshape(len(Spans._fields), -1)
            if head.edges[-1] <= rows.committed and zlib.crc32(table.data) == head.checksum:
                self._parts, self.edges = [Spans(*table)], head.edges
                self._smoothers = head.smoothers
                self._set_aside(Cuts(*np.array(head.cuts, np.int64)))

    def _set_aside(self, before: Cuts) -> None:
        """The blocks with rows that have been replaced since they were digested, or come back."""
        known = self.spans
        touched = np.zeros(known.size, bool)
        for moved in (self.cuts.beyond(before), before.beyond(self.cuts)):
            if len(moved.step):
                # A folded line has the attempt of its latest part.
                reaches = self._trace.axis == "time" or known.last_x >= moved.step.min()
                touched |= (known.attempt >= moved.attempt.min()) & reaches
        self._stale, rest = self.split(touched)
        self._parts = [rest]

    def _save(self) -> None:
        table = np.array(self.spans, "<f8")
        head = _Head(
            edges=self.edges,
            smoothers=self._smoothers,
            cuts=self.cuts.table(),
            checksum=zlib.crc32(table.data),
        ).model_dump_json()
        aligned = head.ljust(len(head) + -(len(head) + 1) % table.itemsize)
        self._cache.write(self._key, f"{aligned}\n".encode() + table.tobytes())
        self._saved_at = time.monotonic()


def _near(window: tuple[float, float], chain: Array, attempt: Array, x: Array) -> Array:
    """The rows in the window, and of those beyond it the ones that its lines run on to."""
    side = (x > window[1]).astype(np.int8) - (x < window[0])
    near = side == 0
    for places in groups(chain, attempt):
        crossings = np.flatnonzero(np.diff(side[places]))
        near[places[np.concatenate([[0, -1], crossings, crossings + 1])]] = True
    return np.flatnonzero(near)


class Digester:
    """Digests long scalar series as their rows are committed, before anyone opens their charts."""

    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store = store
        self._scheduler = scheduler
        self._digested: WeakKeyDictionary[LiveRun, _Marks] = WeakKeyDictionary()

    def on_commit(self, run: LiveRun) -> None:
        """Call after each commit."""
        if _marks(run.freeze()) != (digested := self._digested.setdefault(run, {})):
            key = f"the digests of run {run.id}"
            self._scheduler.submit(key, lambda: self._digest(run.freeze(), digested))

    def _digest(self, run: FrozenRun, digested: _Marks) -> Work[None]:
        cache, marks = Cache.of(self._store, run), _marks(run)
        current = Outlines(cache).current(run)
        for folder in [folder for folder, mark in marks.items() if digested.get(folder) != mark]:
            digested[folder], series = marks[folder], current[folder]
            leaves = (at for at, leaf in enumerate(series.layout.leaves) if leaf.size == 1)
            for leaf in itertools.islice(leaves, _LEAVES):
                chains = (c for first, last in series.chains for c in range(first, last + 1))
                shown = tuple(itertools.islice(chains, CHAINS_AT_ONCE))
                trace = Trace(folder=folder, leaf=leaf, chains=shown)
                digest = Digest(trace, series.rows, series.cuts, cache)
                while digest.due(series.rows):
                    digest.extend(series.rows)
                    yield


def _marks(run: FrozenRun) -> _Marks:
    return {
        folder: (rows.committed // BLOCK_ROWS, run.status == "running")
        for folder, rows in run.rows.items()
        if rows.committed >= BLOCK_ROWS
    }
