"""This module turns a loop's reports, which may arrive out of order, into progress bars.

A bar never goes back, unless its loop starts again. The loop may then have fewer chains, so each
name's passes are numbered, and only the chains of the latest pass have a bar.
"""

from dataclasses import dataclass, field

from monitor_client.protocol.records import HIGHEST_COUNT, Bar, Block, furthest_behind, since_pass
from monitor_client.recording.packed import MonitorTag

_RATE_SECONDS = 10.0
_REMEMBERED_STEPS = 32


@dataclass
class _ChainPass:
    """One pass of one chain through its loop."""

    chain: int
    pass_number: int
    total: int | None
    done: int
    time: float
    anchors: list[tuple[float, int]]
    """Two earlier (time, done) readings, between which the rate's window hops."""
    early_steps: set[int] = field(default_factory=set)
    last_step: int | None = None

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
        if step >= self.done:
            self.done, self.time = step + 1, time
            if time - self.anchors[-1][0] > _RATE_SECONDS:
                self.anchors = [self.anchors[-1], (time, self.done)]

    @property
    def rate(self) -> float | None:
        time, done = self.anchors[0]
        return (self.done - done) / (self.time - time) if self.time > time else None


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

    def meet(self, tag: MonitorTag) -> None:
        """A new fit begins a pass even if it shares no chain with the last, as on a job's hosts."""
        if tag.all_chains and tag.serial > self.serial:
            self.serial = tag.serial
            self.latest += bool(self.chains)
            self.chains = {}

    def report(self, chain: int, step: int, total: int | None, time: float) -> None:
        known = self.chains.get(chain)
        if chain != self.in_turn:
            self.in_turn = None
        if known is None or known.is_restarted_by(step, total):
            if not known or known.pass_number < self.latest:
                self.in_turn = chain if self.chains else None
            elif self.in_turn is None:
                self.latest += 1
            done = max(step + 1, 0)
            self.chains[chain] = _ChainPass(chain, self.latest, total, done, time, [(time, done)])
        self.chains[chain].report(step, time)

    def current(self) -> dict[int, _ChainPass]:
        return since_pass(self.chains, self.latest)


class Bars:
    def __init__(self) -> None:
        self._names: dict[str, _Passes] = {}
        self.changed: set[tuple[str, int]] = set()

    def update(self, block: Block, tag: MonitorTag | None = None) -> None:
        if not len(block):
            return
        name = block.series.name
        passes = self._names.setdefault(name, _Passes())
        if tag:
            passes.meet(tag)
        steps, chains, times, *totals = (column.tolist() for column in block.columns)
        for row, (step, chain, time) in enumerate(zip(steps, chains, times, strict=True)):
            passes.report(chain, step, max(totals[0][row], 0) if totals else None, time)
            self.changed.add((name, chain))

    def news(self) -> tuple[Bar, ...]:
        current = {name: self._names[name].current() for name in {name for name, _ in self.changed}}
        return tuple(
            _bar(name, current[name][chain])
            for name, chain in sorted(self.changed)
            if chain in current[name]
        )

    def slowest(self, name: str) -> tuple[Bar, int]:
        """The chain that is furthest behind, and the number of chains."""
        chains = self._names[name].current()
        return _bar(name, furthest_behind(chains.values())), len(chains)


def _bar(name: str, state: _ChainPass) -> Bar:
    return Bar(
        name=name,
        chain=state.chain,
        done=min(state.done, HIGHEST_COUNT),
        total=state.total,
        rate=state.rate,
        pass_number=state.pass_number,
    )
