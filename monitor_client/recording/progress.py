"""Turns a loop's reports, which may arrive out of order, into progress bars.

A bar never goes back, unless its loop starts again. The loop may then have fewer chains, so each
name's passes are numbered, and only the chains of the latest pass have a bar.

A compiled loop reports only some of its steps. One that ends early has thus gone a little further
than its bar, and its rows tell how far.
"""

from dataclasses import dataclass, field

import numpy as np

from monitor_client import notices
from monitor_client.recording.packed import MonitorTag
from monitor_core.protocol import limits
from monitor_core.protocol.records import (
    HIGHEST_COUNT,
    Bar,
    Block,
    OverallBar,
    overall_bar,
    since_pass,
)

_RATE_SECONDS = 10.0
_REMEMBERED_STEPS = 32


@dataclass
class _ChainPass:
    """One pass of one chain through its loop."""

    chain: int
    pass_number: int
    total: int | None
    turns: int
    reported: int
    """The iterations that the loop has said are done."""
    time: float
    anchors: list[tuple[float, int]]
    """Two earlier (time, done) readings, between which the rate's window hops."""
    early_steps: set[int] = field(default_factory=set)
    last_step: int | None = None
    pause: float = 0.0
    before: tuple[float, int] | None = None
    """The (time, done) reading before the latest."""
    recorded: int = 0
    """The iterations that its rows show to be done."""

    @property
    def done(self) -> int:
        return max(self.reported, self.recorded)

    def is_restarted_by(self, step: int, total: int | None) -> bool:
        if total != self.total:
            return True
        if step == self.last_step:  # an iteration may be reported twice, as by an inner loop
            return self.done == total and len(self.early_steps) == 1
        return step in self.early_steps

    def report(self, step: int, time: float) -> None:
        self.last_step = step
        if len(self.early_steps) < _REMEMBERED_STEPS:
            self.early_steps.add(step)
        if step >= self.reported:
            self.before = self.time, self.reported
            self.reported, self.time = step + 1, time
            if time - self.anchors[-1][0] > _RATE_SECONDS:
                self.anchors = [self.anchors[-1], (time, self.reported)]

    def catch_up(self, step: int, time: float) -> bool:
        """Moves on to a row's step, if that was recorded lately and short of the next report."""
        if self.before is None:
            return False
        since, done = self.before
        next_report = self.reported + 2 * (self.reported - done)  # a stride may double
        limit = next_report if self.total is None else min(next_report, self.total)
        if ahead := time >= since and self.done <= step < limit - 1:
            self.recorded = step + 1
        return ahead

    @property
    def rate(self) -> float | None:
        time, done = self.anchors[0]
        return (self.reported - done) / (self.time - time) if self.time > time else None


@dataclass
class _Passes:
    """The chains of one name restart one by one, since they may run in turn or out of step.

    One that restarts begins a new pass only if it was in the latest. Otherwise it joins that.
    """

    latest: int = 0
    chains: dict[int, _ChainPass] = field(default_factory=dict)
    """Those of earlier passes too, to tell their late reports from a restart."""
    serial: int = -1
    in_turn: int | None = None
    """A chain that joined the pass after others, and has run alone since. Its turn may have several
    loops, and those are no reason to forget the chains before it."""

    def note_monitor(self, tag: MonitorTag) -> None:
        """A new fit begins a pass even if it shares no chain with the last, as on a job's hosts."""
        if tag.all_chains:  # a library's chain has one loop a turn
            self.in_turn = None
        if tag.all_chains and tag.serial > self.serial:
            self.serial = tag.serial
            self.latest += bool(self.chains)
            self.chains = {}

    def report(self, chain: int, step: int, time: float, total: int | None, turns: int) -> None:
        known = self.chains.get(chain)
        if chain != self.in_turn:
            self.in_turn = None
        if known is None or known.is_restarted_by(step, total):
            if not known or known.pass_number < self.latest:
                self.in_turn = chain if self.chains else None
            elif self.in_turn is None:
                self.latest += 1
            done = max(step + 1, 0)
            self.chains[chain] = _ChainPass(
                chain, self.latest, total, turns, done, time, [(time, done)]
            )
            previous = self.chains.get(chain - 1)
            if chain % turns and previous and previous.pass_number == self.latest:
                self.chains[chain].pause = max(time - previous.time, 0.0)
        self.chains[chain].report(step, time)

    def current(self) -> dict[int, _ChainPass]:
        return since_pass(self.chains, self.latest)


class Bars:
    def __init__(self) -> None:
        self._names: dict[str, _Passes] = {}
        self._last_rows: dict[str, dict[int, tuple[int, float]]] = {}
        """For each series and chain, the step and time of its latest row."""
        self.hidden: set[str] = set()
        """The names whose library draws a bar of its own in the terminal."""
        self._count = 0
        self._warn = notices.Once()
        self.changed: set[tuple[str, int]] = set()

    def update(self, block: Block, tag: MonitorTag | None = None) -> None:
        name = block.series.name
        if not len(block) or not self._has_room_for(name):
            return
        passes = self._names.setdefault(name, _Passes())
        (self.hidden.add if tag and tag.has_bar else self.hidden.discard)(name)
        others = self._count - len(passes.chains)
        if tag:
            passes.note_monitor(tag)
        steps, chains, times, *leaves = (column.tolist() for column in block.columns)
        given = {
            leaf.path: values for leaf, values in zip(block.series.leaves, leaves, strict=True)
        }
        totals, turns = given.get("total"), given.get("turns")
        for row, (step, chain, time) in enumerate(zip(steps, chains, times, strict=True)):
            if chain in passes.chains or others + len(passes.chains) < limits.BARS:
                total = self._total(name, totals[row]) if totals else None
                passes.report(chain, step, time, total, max(turns[row], 1) if turns else 1)
                self.changed.add((name, chain))
            else:
                self._warn(
                    "bars",
                    f"this run has {limits.BARS:,} bars, the limit, so new chains of {name!r} get "
                    "none. Leave out chain=, and the lanes of vmap share one bar.",
                )
        self._count = others + len(passes.chains)

    def _has_room_for(self, name: str) -> bool:
        if not (room := name in self._names or len(self._names) < limits.BAR_NAMES):
            self._warn(
                "names",
                f"this run's bars have {limits.BAR_NAMES:,} names, the limit, so {name!r} and "
                "other new ones are left out. Keep the name fixed: a bar restarts with its loop.",
            )
        return room

    def _total(self, name: str, total: int) -> int | None:
        """A traced one could not be checked before."""
        if 0 <= total <= HIGHEST_COUNT:
            return total
        self._warn(
            "total",
            f"the bar {name!r} has the total {total}, and is shown without one. Pass the number "
            "of iterations, or None if it is unknown.",
        )
        return None

    def note_rows(self, block: Block) -> None:
        steps, chains, times = (column[::-1] for column in block.columns[:3])
        ids, last = np.unique(chains, return_index=True)
        rows = zip(steps[last].tolist(), times[last].tolist(), strict=True)
        self._last_rows.setdefault(block.series.name, {}).update(
            zip(ids.tolist(), rows, strict=True)
        )

    def catch_up(self) -> None:
        """For when the loops may have ended. Brings each bar level with its loop's rows."""
        for name, passes in self._names.items():
            going = {c: state for c, state in passes.current().items() if state.done != state.total}
            for rows in self._last_rows.values() if going else ():
                for chain in going.keys() & rows.keys():
                    if going[chain].catch_up(*rows[chain]):
                        self.changed.add((name, chain))

    def changed_bars(self) -> tuple[Bar, ...]:
        current = {name: self._names[name].current() for name in {name for name, _ in self.changed}}
        return tuple(
            _bar(name, current[name][chain])
            for name, chain in sorted(self.changed)
            if chain in current[name]
        )

    def overall(self, name: str) -> tuple[OverallBar, int]:
        """How far the loop has come, and the number of chains that have begun."""
        chains = self._names[name].current()
        return overall_bar(chains), len(chains)


def _bar(name: str, state: _ChainPass) -> Bar:
    return Bar(
        name=name,
        chain=state.chain,
        done=min(state.done, HIGHEST_COUNT),
        total=state.total,
        rate=state.rate,
        pass_number=state.pass_number,
        turns=state.turns,
        pause=state.pause,
    )
