"""Has long scalar series digested as their rows are committed, before anyone opens their charts."""

import itertools
from weakref import WeakKeyDictionary

from monitor_core.analysis import Work
from monitor_core.store.root import Store
from monitor_server.dashboard.charts.digest import BLOCK_ROWS, Digest
from monitor_server.dashboard.charts.subjects import CHAINS_AT_ONCE, Trace
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.outlines import Outlines
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.runs.frozen import FrozenRun
from monitor_server.runs.live import LiveRun

_LEAVES = 24
"""Of a series: as many as its section of the page shows at first."""


_Marks = dict[str, tuple[int, bool]]
"""For each long series, its whole blocks, and whether more may follow."""


class Digesting:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store = store
        self._scheduler = scheduler
        self._digested: WeakKeyDictionary[LiveRun, _Marks] = WeakKeyDictionary()

    def notice(self, run: LiveRun) -> None:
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
