"""Defines what a check is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from monitor_core.analysis.current import CurrentRun, CurrentSeries
from monitor_core.health.findings import Report
from monitor_core.health.memo import Memo
from monitor_core.protocol.records import BarState, Cause, Scope
from monitor_core.store.record import FrozenRun

Bars: TypeAlias = Mapping[int, BarState]
"""Those of one name, by chain."""


@dataclass(frozen=True)
class RunView:
    """A run at one moment. Nothing in it can change the run."""

    current: CurrentRun
    status: str = "finished"
    quiet_seconds: float = 0.0
    """For how long it has sent no news."""
    bars: Mapping[str, Bars] = field(default_factory=dict)
    """By name."""
    muted: Set[Scope] = frozenset()
    dropped: int = 0
    causes: Sequence[Cause] = ()
    """What trace_nans has found in the latest attempt."""
    warmup: int | None = None
    """The step at which warm-up ends, in place of what is stored with the run."""

    @classmethod
    def of(
        cls, run: FrozenRun, current: CurrentRun, quiet_seconds: float, warmup: int | None = None
    ) -> Self:
        return cls(
            current, run.status, quiet_seconds, run.bars, run.muted, run.dropped, run.causes, warmup
        )

    @property
    def live(self) -> bool:
        return self.status == "running"

    def series(self) -> Iterator[CurrentSeries]:
        """Those that are to be judged."""
        return (each for each in self.current.values() if not each.superseded)


Reports: TypeAlias = Iterator[Report | None]
"""A check yields None to pause, and a report of all that it has found so far. The last counts."""

Check: TypeAlias = Callable[[RunView, Memo], Reports]
