"""Counts a run's calls of ``log``, and splits those of compiled code into a series for each key."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from monitor_client.recording import packed
from monitor_client.recording.numbering import CallCounter
from monitor_client.recording.packed import LOG, CallSite
from monitor_core.protocol.records import Array


class LogCounter(CallCounter):
    """After a call that gave a step, it counts on from there, so that no row replaces another."""

    def __init__(self) -> None:
        super().__init__()
        self.given: Any = None
        """The step of the latest call that had one. A device may still be computing it."""

    def next_step(self) -> int:
        """For a call from Python."""
        return self._advance(LOG, [0], [1])[0]

    def split(self, site: CallSite, lines: Array) -> Iterator[tuple[CallSite, Array]]:
        """Any other call than one of ``log`` stays as it is."""
        if not site.keys:
            yield site, lines
            return
        if site.kind == "counted":
            lines = self.number(LOG, lines)
        elif not site.counted and len(steps := packed.steps(lines)[lines[:, packed.KEEP] != 0]):
            self.given = int(steps.max()) + site.step_offset
        counted = site.counted or (site.kind == "counted" and self.given is None)
        for part, words in site.parts(counted):
            yield part, np.take(lines, words, axis=1)

    def _advance(self, name: str, chains: list[int], counts: list[int]) -> list[int]:
        if self.given is not None:
            least = int(self.given) + 1
            with self._lock:
                calls = self._calls[name]
                calls.update({chain: max(calls[chain], least) for chain in chains})
        return super()._advance(name, chains, counts)
