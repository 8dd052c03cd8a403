"""Calls from Python leave their values here, and the writer makes rows of many calls at once.

A value may be an array that the device has yet to compute. Nobody waits for it: the writer takes
the calls that are ready, and looks again in its next round. Order matters only within a name, so a
call that is not ready holds back the later ones of its names, and no others.

Like the queue, the backlog shares no lock with a caller, whom a signal handler may interrupt.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from monitor_client import notices, runtime
from monitor_client.recording import packed
from monitor_client.recording.logged import LogCounter
from monitor_client.recording.packed import CallSite, CompiledSite
from monitor_client.recording.queue import OVERHEAD_BYTES, Queue
from monitor_client.waiting import SignalSafeEvent
from monitor_core import interrupts
from monitor_core.protocol.records import Array


class Packer(Protocol):
    """Packs the values of calls into lines. Calls that share one are packed together."""

    sites: Sequence[CallSite]
    keys: frozenset[tuple[bool, str]]
    nbytes: int
    """Of one call's values."""

    def lines(self, calls: list[Sequence[Any]]) -> Sequence[Array]:
        """For each of its sites, new lines, with a leading axis over the calls."""


class Collected(NamedTuple):
    """Lines whose word ``KEEP`` numbers their call from 1, so that each can find its time."""

    site: CallSite
    lines: Array
    call_times: Array

    def times_of(self, lines: Array) -> Array:
        times: Array = self.call_times[lines[:, packed.KEEP] - 1]
        return times


_Call: TypeAlias = tuple[Sequence[Any], Sequence[Any], float]
"""Its values, those of them that are on a device, and when it was made."""
_BySite: TypeAlias = dict[tuple[CallSite, CompiledSite | None], list[Array]]


@dataclass
class _Held:
    """The calls that were not ready when the writer last looked."""

    unready: list[_Call] = field(default_factory=list)
    """Those that hold back the others."""
    keys: set[tuple[bool, str]] = field(default_factory=set)
    numbers: set[int] = field(default_factory=set)
    nbytes: int = 0


class Backlog:
    def __init__(self, queue: Queue, on_rows: Callable[[], None], logged: LogCounter) -> None:
        """``on_rows`` is called before the first rows of each name."""
        self._queue, self._on_rows, self._logged = queue, on_rows, logged
        self._calls: dict[int, _Call] = {}
        self._packers: dict[int, Packer] = {}
        """Apart from the calls, since the garbage collector skips tuples of plain numbers."""
        self._numbers = itertools.count()
        self._keys: set[tuple[bool, str]] = set()
        self._begun = self._ended = 0
        """How many rounds of collecting the writer has begun, and how many it has ended."""
        self._held = _Held()
        self._unready_at = 0.0
        self._collected = SignalSafeEvent()
        self._warn = notices.Once()

    def add(self, packer: Packer, values: Sequence[Any], on_device: Sequence[Any]) -> bool:
        """Nothing may change or donate ``values`` from now on. False if the run has ended."""
        queue = self._queue
        unready = bool(on_device) or not self._held.keys.isdisjoint(packer.keys)
        if not queue.admit(packer.nbytes, unready):
            parts = zip(packer.sites, packer.lines([_on_host(values)]), strict=True)
            queue.refuse(sum(packed.discard(site, lines[0]) for site, lines in parts))
            return True
        if not self._keys >= packer.keys:
            self._on_rows()
            self._keys |= packer.keys
        self._packers[number := next(self._numbers)] = packer
        self._calls[number] = values, on_device, time.time()
        if queue.last:  # whoever pops it has it
            return self._calls.pop(number, None) is None
        queue.count(packer.nbytes)
        return True

    def drain_before(self, site: CallSite) -> None:
        """Before a callback's rows, queues the calls of the same name that are ready."""
        if site.key in self._keys:
            self.catch_up()

    def catch_up(self) -> None:
        """Waits until the calls that are ready are in the queue. A callback may do so."""
        held = self._held
        unchanged = len(self._calls) == len(held.numbers) and not any(map(_is_ready, held.unready))
        self._await_round(not unchanged and bool(self._sort(self._calls.copy())[0]))

    def settle(self) -> None:
        """Waits for the device, and then until every call so far is in the queue."""
        calls = self._calls.copy()
        for _, on_device, _ in calls.values():
            for array in on_device:
                with interrupts.suppress(Exception):  # it is raised where the result is used
                    array.block_until_ready()
        self._await_round(bool(calls))

    def collect(self, take: Callable[[Collected], None], final: bool) -> int:
        """For the writer. Hands on the calls that are ready, and returns the bytes of the rest."""
        started = time.time()
        self._begun += 1
        waiting = self._calls.copy()
        numbers, held = (list(waiting), _Held()) if final else self._sort(waiting)
        calls = {number: call for number in numbers if (call := self._calls.pop(number, None))}
        if final and len(calls) > len(calls := {n: c for n, c in calls.items() if _is_ready(c)}):
            notices.warn("rows of steps that were still running as the run closed are not kept.")
        try:
            packers = list(map(self._packers.pop, calls))
            for each in self._in_order(packers, calls) if calls else ():
                take(each)
        except Exception as error:  # out of memory, most likely
            self._warn("fault", f"the rows of {len(calls):,} calls may be lost: {error!r}")
        self._held, self._unready_at, self._ended = held, started, self._begun
        self._collected.set()
        return held.nbytes

    def _sort(self, calls: dict[int, _Call]) -> tuple[list[int], _Held]:
        """Those that can be collected, and the others."""
        ready, held = [], _Held()
        for number, call in calls.items():
            if (call[1] or held.keys) and (packer := self._packers.get(number)):
                behind = not held.keys.isdisjoint(packer.keys)
                if behind or not _is_ready(call):
                    held.unready += [] if behind else [call]
                    held.keys |= packer.keys
                    held.numbers.add(number)
                    held.nbytes += packer.nbytes + OVERHEAD_BYTES
                    continue
            ready.append(number)
        return ready, held

    def _await_round(self, new: bool) -> None:
        """Waits for the end of the round that is under way, or of a ``new`` one."""
        queue, wanted = self._queue, self._begun + new

        def has_ended() -> bool:
            if not (ended := self._ended >= wanted or queue.last is not None):
                queue.hurry()
            return ended

        if self._ended < wanted:
            queue.await_writer(self._collected, has_ended)

    def _in_order(self, packers: list[Packer], calls: dict[int, _Call]) -> Iterator[Collected]:
        """Each site's lines together, but never out of their order within a name."""
        values, on_device, made = transposed(list(calls.values()))
        times = np.array(made)
        if held := self._held.numbers:
            # Python may run ahead of the device, and a row was not made while it had to wait.
            waited = [number in held for number in calls]
            times[waited] = np.maximum(times[waited], self._unready_at)
        places: defaultdict[Packer, list[int]] = defaultdict(list)
        for place, packer in enumerate(packers):
            places[packer].append(place)
        parts: defaultdict[tuple[bool, str], _BySite] = defaultdict(dict)
        for packer, own in places.items():
            if any(on_device):
                own, given = self._fetch(packer, own, values, on_device)
            else:
                given = [values[place] for place in own]
            if not own:
                continue
            numbers = np.array(own, np.uint32)[:, np.newaxis] + 1
            for site, lines in zip(packer.sites, packer.lines(given), strict=True):
                lines[..., packed.KEEP] = np.where(lines[..., packed.KEEP], numbers, 0)
                lines = lines.reshape(-1, site.words)
                kept = lines[:, packed.KEEP] != 0
                whole = site, lines if kept.all() else lines[kept]
                # Calls of log that have no step must first be put in order, to be counted.
                for part, lines in self._logged.split(*whole) if site.kind == "rows" else [whole]:
                    parts[part.key].setdefault((part, part.compiled), []).append(lines)
        for named in parts.values():
            yield from (Collected(site, lines, times) for site, lines in _merged(named))

    def _fetch(
        self, packer: Packer, places: list[int], values: Sequence[Any], on_device: Sequence[Any]
    ) -> tuple[list[int], list[Sequence[Any]]]:
        """Those of ``places`` whose arrays could be read, and their values on the host."""
        fetched = {}
        with runtime.transfers_allowed():
            for place in places:
                try:
                    fetched[place] = _on_host(values[place]) if on_device[place] else values[place]
                except Exception as error:
                    name = packer.sites[0].name
                    self._warn("failed", f"a step failed, so {name!r} has no row of it: {error!r}")
        return list(fetched), list(fetched.values())


def transposed(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """As ``zip(*rows)``, whose iterator for each row would set off the garbage collector."""
    return [list(map(itemgetter(at), rows)) for at in range(len(rows[0]))]


def _is_ready(call: _Call) -> bool:
    for array in call[1]:  # noqa: SIM110 - all() takes twice as long
        if not array.is_ready():
            return False
    return True


def _on_host(values: Sequence[Any]) -> list[Array]:
    return [np.asarray(value) for value in values]


def _merged(by_site: _BySite) -> Iterator[tuple[CallSite, Array]]:
    """The lines in the order of their calls, cut where the site changes."""
    parts = [(site, _by_call(lines)) for (site, _), lines in by_site.items()]
    owners = np.repeat(np.arange(len(parts)), [len(lines) for _, lines in parts])
    if len(parts) > 1:
        calls = np.concatenate([lines[:, packed.KEEP] for _, lines in parts])
        owners = owners[np.argsort(calls, kind="stable")]
    taken = [0] * len(parts)
    for run in np.split(owners, np.flatnonzero(np.diff(owners)) + 1) if len(owners) else ():
        (site, lines), start = parts[run[0]], taken[run[0]]
        taken[run[0]] += len(run)
        yield site, lines[start : start + len(run)]


def _by_call(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    lines = np.concatenate(parts)
    return lines[np.argsort(lines[:, packed.KEEP], kind="stable")]
