"""Digests of long scalar series, made as their rows are committed, before anyone asks."""

import itertools
from collections.abc import Iterable

import numpy as np

from monitor_client.analysis.rows import Rows
from monitor_server.dashboard.cache import Cache
from monitor_server.dashboard.chores import Chores, Job
from monitor_server.dashboard.views.lines.digest import BLOCK_ROWS, Digest
from monitor_server.dashboard.views.subjects import CHAINS_AT_ONCE, Trace
from monitor_server.runs.live import LiveRun

_LEAVES = 24
"""Of a series: as many as its section of the page shows at first."""
_GROWTH = 1.1
"""Each digest is written whole, so a running series must have grown by this much."""


class Digesting:
    def __init__(self, chores: Chores) -> None:
        self._chores = chores
        self._digested: dict[str, dict[str, int]] = {}

    def notice(self, run: LiveRun, cache: Cache) -> None:
        """Call after each commit."""
        ended = run.status != "running"
        digested = (self._digested.pop if ended else self._digested.setdefault)(run.id, {})
        for folder, entry in run.ledger.record.commit.series.items():
            if entry.rows >= max(BLOCK_ROWS, 0 if ended else _GROWTH * digested.get(folder, 0)):
                digested[folder] = entry.rows
                self._submit(run, folder, cache)

    def _submit(self, run: LiveRun, folder: str, cache: Cache) -> None:
        def start() -> Job:
            ranges = run.ledger.record.commit.series[folder].chains
            chains = (chain for first, last in ranges for chain in range(first, last + 1))
            shown = tuple(itertools.islice(chains, CHAINS_AT_ONCE))
            rows = run.ledger.rows(folder)
            leaves = (at for at, leaf in enumerate(rows.stored.series.leaves) if leaf.size == 1)
            traces = [
                Trace(folder=folder, leaf=at, chains=shown)
                for at in itertools.islice(leaves, _LEAVES)
            ]
            return _digest(traces, rows, cache)

        self._chores.submit(f"the digest of {folder} in run {run.id}", start)


def _digest(traces: Iterable[Trace], rows: Rows, cache: Cache) -> Job:
    for trace in traces:
        digest = Digest(trace, rows, cache)
        while digest.due(rows):
            with np.errstate(all="ignore"):
                digest.extend(rows)
            yield
