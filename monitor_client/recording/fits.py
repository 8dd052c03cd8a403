"""This module numbers the fit that a row belongs to. The server adds that to the attempt."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor_client.recording import packed
from monitor_client.recording.counting import CallCounter
from monitor_client.recording.packed import CallSite, MonitorTag
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array


@dataclass
class _Name:
    latest: int = 0
    joined: dict[int, int] = field(default_factory=dict)
    """The fit of each chain that has had rows. Any other joins the latest."""
    serial: int = -1
    serials: dict[int, int] = field(default_factory=dict)


class Fits:
    """Chains restart one by one, since they may run in turn, or on devices that are not in step.

    A fresh fit gets a number only if one of its chains has rows in the latest. So chains that
    restart one after another share it, and restarting twice is the same as once.
    """

    def __init__(self) -> None:
        self._names: dict[str, _Name] = {}
        self._counter = CallCounter()
        self._guard = threading.RLock()

    def restart(self, name: str, chains: Sequence[int] | None) -> None:
        """The next rows of ``chains``, or of all chains, are of a fresh fit."""
        with self._guard:
            state = self._names.setdefault(name, _Name())
            left = [state.joined.pop(c, None) for c in chains or list(state.joined)]
            if state.latest in left:
                state.latest = min(state.latest + 1, limits.FITS)
            self._counter.reset(name, chains)

    def label(self, site: CallSite, lines: Array) -> Iterable[tuple[int, Array]]:
        """``lines`` in parts, each with its fit, and with steps if they had none."""
        name = site.name
        if site.kind == "progress":
            return [(0, lines)]
        if site.tag is None and name not in self._names:
            return [(0, self._counter.number(name, lines) if site.kind == "counted" else lines)]
        if not (keep := lines[:, packed.KEEP]).all():
            lines = lines[keep != 0]
        with self._guard:
            state = self._names.setdefault(name, _Name())
            if site.tag:
                self._meet(name, site.tag, lines)
            if site.kind == "counted":
                return _join(state, _completed(site, self._counter.number(name, lines)))
            if site.tag is None or site.tag.overwrites or packed.steps(lines).all():
                return _join(state, lines)
            parts = []
            for part in _from_each_start(lines):
                if starting := packed.chains(part)[packed.steps(part) == 0].tolist():
                    self.restart(name, starting)
                parts += _join(state, part)
            return parts

    def _meet(self, name: str, tag: MonitorTag, lines: Array) -> None:
        state = self._names[name]
        if not tag.all_chains:
            chains = set(packed.chains(lines).tolist())
            if new := [c for c in chains if state.serials.get(c, state.serial) < tag.serial]:
                state.serials.update(dict.fromkeys(new, tag.serial))
                self.restart(name, new)
        elif tag.serial > state.serial:
            state.serial = tag.serial
            self.restart(name, None)


def _completed(site: CallSite, lines: Array) -> Array:
    if site.tag and site.tag.complete and len(lines):
        views = packed.unpack(site, lines, np.zeros(len(lines)), 0).values
        leaves = {slot.path: view for slot, view in zip(site.slots, views, strict=True)}
        site.tag.complete(packed.chains(lines), leaves)
    return lines


def _from_each_start(lines: Array) -> list[Array]:
    """``lines``, cut before each run of step 0: a buffered block can hold several fits."""
    zero = packed.steps(lines) == 0
    cuts = [0, *(np.flatnonzero(zero[1:] & ~zero[:-1]) + 1).tolist(), len(lines)]
    return [lines[start:stop] for start, stop in itertools.pairwise(cuts)]


def _join(state: _Name, lines: Array) -> list[tuple[int, Array]]:
    chains = packed.chains(lines).tolist()
    fits = {chain: state.joined.setdefault(chain, state.latest) for chain in set(chains)}
    if len(distinct := set(fits.values())) <= 1:
        return [(fit, lines) for fit in distinct]
    each = np.array([fits[chain] for chain in chains])
    return [(fit, lines[each == fit]) for fit in sorted(distinct)]
