"""Gives each row its fit, its attempt and, if the call gave none, its step.

``Fits`` does its part as rows enter the queue, and ``Restarts`` as the writer takes them out.
When a chain records a step again:

- At its latest step, and in the same compiled call, the row is a *repeat*, as of a ``scan`` over
  layers. It gets the ``wall_time`` of the step's first row, which tells readers that both count.
- At its latest step, and in another call, the row replaces the earlier ones.
- At an earlier step, the loop has started over. That begins a new attempt, which replaces all
  that followed.

Steps may also come in any order, as in a backward pass or from an unrolled loop. So a step that
is merely lower starts nothing, unless it lies far behind a loop that was rising.
"""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite, MonitorTag
from monitor_client.recording.queue import Item
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array, Block

_RECENT_STEPS = 32
_TREND_STEPS = 8


class CallCounter:
    """Numbers the calls that give no step, for each name and chain."""

    def __init__(self) -> None:
        self._calls: defaultdict[str, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
        self._lock = threading.RLock()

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
        with self._lock:
            calls = self._calls[name]
            for chain in list(calls) if chains is None else chains:
                calls.pop(chain, None)

    def _advance(self, name: str, chains: list[int], counts: list[int]) -> list[int]:
        """Each chain's count before these calls."""
        with self._lock:
            calls, earlier = self._calls[name], []
            for chain, count in zip(chains, counts, strict=True):
                calls[chain] = total = calls[chain] + count  # at once, for a signal handler's sake
                earlier.append(total - count)
        return earlier


@dataclass
class _FitsOfName:
    latest: int = 0
    joined: dict[int, int] = field(default_factory=dict)
    """The fit of each chain that has had rows. Any other joins the latest."""
    serial: int = -1
    serials: dict[int, int] = field(default_factory=dict)


class Fits:
    """Numbers the fit that a row belongs to.

    Chains restart one by one, since they may run in turn, or on devices that are not in step.
    A fresh fit gets a number only if one of its chains has rows in the latest. So chains that
    restart one after another share it, and restarting twice is the same as once.
    """

    def __init__(self) -> None:
        self._names: dict[str, _FitsOfName] = {}
        self._counter = CallCounter()
        self._lock = threading.RLock()

    def restart(self, name: str, chains: Sequence[int] | None) -> None:
        """The next rows of ``chains``, or of all chains, are of a fresh fit."""
        with self._lock:
            state = self._names.setdefault(name, _FitsOfName())
            left = [state.joined.pop(c, None) for c in chains or list(state.joined)]
            if state.latest in left:
                state.latest = min(state.latest + 1, limits.FITS)
            self._counter.reset(name, chains)

    def assign(self, site: CallSite, lines: Array) -> Iterable[tuple[int, Array]]:
        """``lines`` in parts, each with its fit, and with steps if they had none."""
        name = site.name
        if site.kind == "progress":
            return [(0, lines)]
        if site.tag is None and name not in self._names:
            return [(0, self._counter.number(name, lines) if site.kind == "counted" else lines)]
        if not (keep := lines[:, packed.KEEP]).all():
            lines = lines[keep != 0]
        with self._lock:
            state = self._names.setdefault(name, _FitsOfName())
            if site.tag:
                self._start_fit(name, site.tag, lines)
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

    def _start_fit(self, name: str, tag: MonitorTag, lines: Array) -> None:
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


def _join(state: _FitsOfName, lines: Array) -> list[tuple[int, Array]]:
    chains = packed.chains(lines).tolist()
    fits = {chain: state.joined.setdefault(chain, state.latest) for chain in set(chains)}
    if len(distinct := set(fits.values())) <= 1:
        return [(fit, lines) for fit in distinct]
    each = np.array([fits[chain] for chain in chains])
    return [(fit, lines[each == fit]) for fit in sorted(distinct)]


class _Source(NamedTuple):
    """What recorded a row."""

    call: object
    """A call from Python, or a compiled program."""
    site: int = 0
    run: object = None
    """Which of that site's runs. The lanes of one share it."""
    most_runs: float = math.inf
    disorder: int = 0

    @property
    def is_python(self) -> bool:
        return self.run is None


class _Step:
    """The rows that the latest call has recorded at one step of one chain."""

    def __init__(self, source: _Source, time: float) -> None:
        self.call, self.is_python, self.time = source.call, source.is_python, time
        self.runs = {source.site: (1, source.run)}

    def takes(self, source: _Source, is_latest: bool) -> bool:
        """Whether a row is one more of that call. Once a site has had all its runs, it is not."""
        count, run = self.runs.get(source.site, (0, None))
        if source.call != self.call or (count and not is_latest):
            return False
        if count and run == source.run:
            return True
        self.runs[source.site] = count + 1, source.run
        return count < source.most_runs


class _Chain:
    """One chain's steps since it last started over."""

    def __init__(self, fit: int, attempt: int, step: int) -> None:
        self.fit, self.attempt = fit, attempt
        self.first = self.low = self.high = self.last = step
        self.falling = False
        self.recent: dict[int, _Step | None] = {}

    def is_near(self, step: int, disorder: int) -> bool:
        """Whether it is the latest step, but for the rows that may have overtaken it."""
        return step == self.last or step in itertools.islice(reversed(self.recent), 1 + disorder)

    def starts_over(self, step: int, memory: int, source: _Source) -> bool:
        if step == self.last or step > self.high:
            return False
        if step == self.first:
            return True
        # A row from Python waits for its array, and a compiled loop may overtake it by far.
        latest = self.recent.get(self.last)
        is_late = source.is_python and latest is not None and not latest.is_python
        is_far = len(self.recent) >= memory and self.high in self.recent and step < min(self.recent)
        if is_far and not is_late:
            steps = list(self.recent)
            if max(steps[:_TREND_STEPS]) < min(steps[-_TREND_STEPS:]):
                return True
        # Part of the way down, a new attempt would replace the higher steps that led there.
        descends = self.falling and step < self.last
        return not descends and (step in self.recent or step in (self.low, self.high))

    def note(self, step: int, rows: _Step, memory: int) -> None:
        self.low, self.high = min(self.low, step), max(self.high, step)
        self.falling, self.last = step < self.last, step
        self.recent[step] = rows
        if len(self.recent) > memory:
            del self.recent[next(iter(self.recent))]

    def rise(self, steps: list[int], rows: _Step) -> None:
        """The same for many steps, which are higher than any before. ``rows`` is of the last."""
        kept = [*self.recent, *steps][-_RECENT_STEPS:]
        self.recent = dict.fromkeys(kept) | {steps[-1]: rows}
        self.high, self.last, self.falling = steps[-1], steps[-1], False


@dataclass
class _AttemptsOfName:
    """Chains start over one by one, since they may run in turn, or on devices out of step.

    The first chain stands for the whole loop: no other stays in an attempt before its own.
    """

    first_chain: float = math.inf
    highest: int = -1
    floors: dict[int, int] = field(default_factory=dict)
    """The first chain's attempt in each fit."""
    siblings: dict[object, dict[int, _Chain]] = field(default_factory=dict)

    def floor(self, fit: int) -> int:
        if fit not in self.floors:
            self.floors[fit] = self.highest = min(max(fit, self.highest + 1), limits.FITS)
        return self.floors[fit]

    def after(self, number: int, chain: _Chain) -> int:
        """The attempt in which a chain starts over."""
        attempt = min(max(chain.attempt + 1, self.floors[chain.fit]), limits.FITS)
        self.highest = max(self.highest, attempt)
        if number == self.first_chain:
            self.floors[chain.fit] = attempt
        return attempt


class Restarts:
    """Numbers attempts. It must get each row once, in order of arrival within its name."""

    def __init__(self) -> None:
        self._names: dict[str, _AttemptsOfName] = {}
        self._items = 0

    def assign(self, block: Block, items: Sequence[Item], lines: Array) -> Iterator[Block]:
        """``block``, made of the ``lines`` of ``items``, in parts that each have one ``fit``."""
        tag, name = items[0].site.tag, self._names.setdefault(block.series.name, _AttemptsOfName())
        # A picture of another size is the next one of the same loop.
        shapes = tuple((leaf.path, leaf.kind or leaf.shape) for leaf in block.series.leaves)
        chains, floor = name.siblings.setdefault(shapes, {}), name.floor(block.fit)
        if tag and tag.overwrites:
            yield replace(block, fit=floor)
            return
        name.first_chain = min(name.first_chain, int(block.index[1].min()))
        sources = self._sources(items, lines, block.index[2])
        unordered = any(item.site.compiled and item.site.compiled.disorder for item in items)
        if unordered or (attempts := _rise(name, chains, block, sources)) is None:
            block, attempts = _row_by_row(name, chains, block, sources, may_repeat=not tag)
        if (attempts == attempts[0]).all():
            yield replace(block, fit=int(attempts[0]))
            return
        order = np.argsort(attempts, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(attempts[order])) + 1):
            yield replace(block[own], fit=int(attempts[own[0]]))

    def _sources(
        self, items: Sequence[Item], lines: Array, times: Array
    ) -> Callable[[Array], Iterator[_Source]]:
        """Gives those of some rows. Most rows never need theirs."""
        before, self._items = self._items, self._items + len(items)
        starts = np.cumsum([0, *(len(item.lines) for item in items)]) // lines[0].nbytes
        kept = np.flatnonzero(lines[:, packed.KEEP])

        def sources(rows: Array) -> Iterator[_Source]:
            line = kept[rows]
            item = np.searchsorted(starts, line, side="right") - 1
            columns = item, line - starts[item], times[rows], lines[line, packed.KEEP]
            for at, offset, *call in zip(*(each.tolist() for each in columns), strict=True):
                if (place := items[at].site.compiled) is None:
                    yield _Source(call)  # the backlog numbers the calls that it reads together
                else:
                    run = before + at, offset // place.lanes
                    yield _Source(place.program, place.site, run, place.runs, place.disorder)

        return sources


def _rise(
    name: _AttemptsOfName,
    chains: dict[int, _Chain],
    block: Block,
    sources: Callable[[Array], Iterator[_Source]],
) -> Array | None:
    """The rows' attempts if every chain's steps only rise, as nearly always. Otherwise None."""
    step, chain, times = block.index
    order = np.argsort(chain, kind="stable")
    step, chain = step[order], chain[order]
    fresh = chain[1:] != chain[:-1]
    if not (fresh | (step[1:] > step[:-1])).all():
        return None
    edges = np.flatnonzero(np.concatenate([[True], fresh, [True]]))
    numbers, firsts = chain[edges[:-1]].tolist(), step[edges[:-1]].tolist()
    found = [_of_fit(chains, number, block.fit) for number in numbers]
    if any(own and first <= own.high for own, first in zip(found, firsts, strict=True)):
        return None
    floor, lasts, attempts = name.floors[block.fit], order[edges[1:] - 1], []
    ends = map(_Step, sources(lasts), times[lasts].tolist())
    spans = itertools.pairwise(edges.tolist())
    for number, own, first, (start, stop), rows in zip(
        numbers, found, firsts, spans, ends, strict=True
    ):
        own = chains[number] = own or _Chain(block.fit, floor, first)
        own.rise(step[max(start, stop - _RECENT_STEPS) : stop].tolist(), rows)
        own.attempt = max(own.attempt, floor)
        attempts.append(own.attempt)
    result = np.empty(len(order), np.int64)
    result[order] = np.repeat(attempts, np.diff(edges))
    return result


def _row_by_row(
    name: _AttemptsOfName,
    chains: dict[int, _Chain],
    block: Block,
    sources: Callable[[Array], Iterator[_Source]],
    may_repeat: bool,
) -> tuple[Block, Array]:
    """``block`` with the times that tell repeats from replacements, and its rows' attempts."""
    fit, repeats, attempts, times = block.fit, False, [], []
    rows = zip(
        *(each.tolist() for each in block.index), sources(np.arange(len(block))), strict=True
    )
    for step, number, time, source in rows:
        if (own := _of_fit(chains, number, fit)) is None:
            own = chains[number] = _Chain(fit, name.floors[fit], step)
        earlier, memory = own.recent.get(step), _RECENT_STEPS + 2 * source.disorder
        is_open = may_repeat and earlier and own.is_near(step, source.disorder)
        if is_open and earlier and earlier.takes(source, step == own.last):
            repeats, time = True, earlier.time
        else:
            if own.starts_over(step, memory, source):
                own = chains[number] = _Chain(fit, name.after(number, own), step)
            elif earlier:
                time = max(time, math.nextafter(earlier.time, math.inf))
            own.attempt = max(own.attempt, name.floors[fit])
            own.note(step, _Step(source, time), memory)
        attempts.append(own.attempt)
        times.append(time)
    columns = (*block.index[:2], np.array(times), *block.values)
    return replace(block, columns=columns, repeats=repeats), np.array(attempts)


def _of_fit(chains: dict[int, _Chain], number: int, fit: int) -> _Chain | None:
    chain = chains.get(number)
    return chain if chain and chain.fit == fit else None
