"""This module decides which failed calls are kept. Once a loop has blown up, all later ones fail.

In each run, a step function gets one call for each of its first few chains. A function that is
defined again, as in a notebook, starts afresh, unless it only goes on from a step that had failed.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from monitor_client.lifecycle import active
from monitor_client.recording.recorder import Recorder
from monitor_core import interrupts
from monitor_core.protocol import limits


class Quota(NamedTuple):
    """Is the same for every wrapper of one function under one name."""

    series: str
    function: Any

    @classmethod
    def of(cls, series: str, fn: Any) -> Self:
        while inner := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None):
            fn = inner
        return cls(series, getattr(fn, "__func__", fn) if hasattr(fn, "__code__") else type(fn))

    def is_open(self, chain: int) -> bool:
        if (used := _used()) is None:
            return False
        chains = used.chains.get(self, ())
        room = sum(map(len, used.chains.values())) < limits.CAUSES
        return room and chain not in chains and len(chains) < limits.CAUSES_OF_A_STEP

    def claim(self, chain: int) -> bool:
        if (used := _used()) and self.is_open(chain):
            used.chains.setdefault(self, set()).add(chain)
            return True
        return False

    def goes_on(self, chain: int, step: int | None) -> bool:
        """Whether a call that was claimed only follows one that was kept under this name."""
        if step is None or (used := _used()) is None:
            return False
        if step > used.steps.get((self.series, chain), step):
            return True
        used.steps[self.series, chain] = step
        return False

    def count_call(self) -> int:
        """How many calls from Python the run has had before this one."""
        if (used := _used()) is None:
            return 0
        key = self.series, getattr(self.function, "__code__", self.function)
        used.calls[key] += 1
        return used.calls[key] - 1


@dataclass
class _Used:
    chains: dict[Quota, set[int]] = field(default_factory=dict)
    steps: dict[tuple[str, int], int] = field(default_factory=dict)
    calls: Counter[object] = field(default_factory=Counter)


_runs: WeakKeyDictionary[Recorder, _Used] = WeakKeyDictionary()


def _used() -> _Used | None:
    with interrupts.suppress(
        Exception
    ):  # a run that cannot be opened is reported with its first row
        if recorder := active.current():
            return _runs.setdefault(recorder, _Used())
    return None
