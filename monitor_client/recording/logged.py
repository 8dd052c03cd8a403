"""Counts a run's calls of ``log``, and splits those of compiled code into a series for each key."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from monitor_client.recording import packed
from monitor_client.recording.numbering import CallCounter
from monitor_client.recording.packed import HEADER_WORDS, LOG, CallSite
from monitor_core.protocol.records import Array


class _Callbacks:
    """Packs the callbacks of one compiled ``log``, so that the backlog splits many at once."""

    def __init__(self, site: CallSite, nbytes: int) -> None:
        self.sites: Sequence[CallSite] = (site,)
        self.keys = frozenset({site.key, *(part.key for part in site.parts)})
        self.nbytes = nbytes

    def lines(self, calls: list[Sequence[Any]]) -> Sequence[Array]:
        return [np.array([lines for (lines,) in calls])]


class LogCounter(CallCounter):
    """After a call that gave a step, it counts on from there, so that no row replaces another."""

    def __init__(self) -> None:
        super().__init__()
        self.given: Any = None
        """The step of the latest call that had one. A device may still be computing it."""
        self._least = 0
        self._packers: dict[int, _Callbacks] = {}

    def packer(self, site: CallSite, lines: Array) -> _Callbacks | None:
        """For the callback of one call of ``log``. A buffered block is many calls already."""
        if not (site.keys and site.compiled and len(lines) == site.compiled.lanes):
            return None
        if id(site) not in self._packers:
            self._packers[id(site)] = _Callbacks(site, lines.nbytes)
        return self._packers[id(site)]

    def next_step(self) -> int:
        """For a call from Python, which counts for every chain."""
        with self._lock:
            self._least = max([self._after_given(), *self._calls[LOG].values()]) + 1
            return self._least - 1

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
        parts = site.counted_parts if counted else site.parts
        yield from zip(parts, packed.split(parts, *np.hsplit(lines, [HEADER_WORDS])), strict=True)

    def _advance(self, name: str, chains: list[int], counts: list[int]) -> list[int]:
        """The lanes of one call share its step."""
        with self._lock:
            calls = self._calls[name]
            first = max([self._after_given(), *(calls[chain] for chain in chains)])
            calls.update(dict.fromkeys(chains, first))
            return super()._advance(name, chains, counts)

    def _after_given(self) -> int:
        return self._least if self.given is None else max(self._least, int(self.given) + 1)
