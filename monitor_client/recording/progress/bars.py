"""Progress bars, from reports that may arrive out of order."""

from dataclasses import dataclass, field

from monitor_client.protocol.records import Bar, Block

_RATE_SECONDS = 10.0
_REMEMBERED_STEPS = 32


@dataclass
class _Lap:
    """One pass of one chain through its loop."""

    total: int | None
    done: int
    time: float
    anchors: list[tuple[float, int]]
    """Two earlier (time, done) readings, between which the rate's window hops."""
    early_steps: set[int] = field(default_factory=set)

    def report(self, step: int, time: float) -> None:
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


class Bars:
    """A bar never goes back, unless a step comes round again: then its loop has started anew."""

    def __init__(self) -> None:
        self._laps: dict[str, dict[int, _Lap]] = {}
        self.changed: set[tuple[str, int]] = set()

    def update(self, block: Block) -> None:
        name = block.series.name
        laps = self._laps.setdefault(name, {})
        steps, chains, times, *totals = (column.tolist() for column in block.columns)
        for row, (step, chain, time) in enumerate(zip(steps, chains, times, strict=True)):
            total = max(totals[0][row], 0) if totals else None
            lap = laps.get(chain)
            if lap is None or lap.total != total or step in lap.early_steps:
                done = max(step + 1, 0)
                lap = laps[chain] = _Lap(total, done, time, [(time, done)])
            lap.report(step, time)
            self.changed.add((name, chain))

    def news(self) -> tuple[Bar, ...]:
        return tuple(self._bar(name, chain) for name, chain in sorted(self.changed))

    def slowest(self, name: str) -> tuple[Bar, int]:
        """The chain that is furthest behind, and the number of chains."""
        laps = self._laps[name]
        chain = min(laps, key=lambda c: (laps[c].done == laps[c].total, laps[c].done))
        return self._bar(name, chain), len(laps)

    def _bar(self, name: str, chain: int) -> Bar:
        lap = self._laps[name][chain]
        return Bar(name=name, chain=chain, done=lap.done, total=lap.total, rate=lap.rate)
