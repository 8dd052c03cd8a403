"""Some calls give no step. This module numbers them on the host, for each name and chain."""

import threading
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from monitor_client.recording import packed
from monitor_core.protocol.records import Array


class CallCounter:
    def __init__(self) -> None:
        self._calls: defaultdict[str, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
        self._guard = threading.RLock()

    def number(self, name: str, lines: Array) -> Array:
        """A copy of the lines whose turn it is, with the number of their call as their step."""
        kept = np.flatnonzero(lines[:, packed.KEEP])
        chains = packed.chains(lines)[kept]
        if len(kept) == 1:  # as for most calls, where sorting would be most of the work
            numbers = np.array(self._advance(name, chains.tolist(), [1]))
        else:
            order = np.argsort(chains, kind="stable")
            ids, starts, counts = np.unique(chains[order], return_index=True, return_counts=True)
            earlier = np.array(self._advance(name, ids.tolist(), counts.tolist()), np.int64)
            numbers = np.empty(len(kept), np.int64)
            numbers[order] = np.arange(len(kept)) + np.repeat(earlier - starts, counts)
        turn = numbers % np.maximum(packed.steps(lines)[kept], 1) == 0
        chosen: Array = lines[kept[turn]]
        packed.steps(chosen)[:] = numbers[turn]
        return chosen

    def reset(self, name: str, chains: Iterable[int] | None) -> None:
        """Counts from 0 again, for all chains if ``chains`` is None."""
        with self._guard:
            calls = self._calls[name]
            for chain in list(calls) if chains is None else chains:
                calls.pop(chain, None)

    def _advance(self, name: str, chains: list[int], counts: list[int]) -> list[int]:
        """Each chain's count before these calls."""
        with self._guard:
            calls, earlier = self._calls[name], []
            for chain, count in zip(chains, counts, strict=True):
                calls[chain] = total = calls[chain] + count  # at once, for a signal handler's sake
                earlier.append(total - count)
        return earlier
