"""This module works out how far each process of a multi-host run is behind the most advanced."""

import bisect
from collections import defaultdict
from collections.abc import Hashable

from monitor_core.protocol.frame import Frame

_MILESTONES = 512


class Lags:
    """A process lags by the time that the front took from that process's step to its own.

    So one that computes slowly and one whose upload is slow both show, and a clock that is wrong
    does not. Only series and bars that a process records count for it.
    """

    def __init__(self) -> None:
        self._fronts: dict[Hashable, list[tuple[int, float]]] = defaultdict(list)
        """The steps that some process was the first to reach, each with its time."""
        self._steps: dict[str, dict[Hashable, int]] = defaultdict(dict)
        self._skews: dict[str, float] = {}

    def note(self, writer: str, frame: Frame, now: float) -> None:
        # The frame that came quickest gives the best idea of the writer's clock.
        skew = self._skews[writer] = min(now - frame.news.time, self._skews.get(writer, now))
        for block in frame.blocks:
            step, _, wall_time, *_ = block.columns
            last = int(step.argmax())
            track = (block.series.name, block.fit)
            self._reach(writer, track, int(step[last]), float(wall_time[last]) + skew)
        for bar in frame.news.bars:
            self._reach(
                writer, ("bar", bar.name, bar.pass_number), bar.done, frame.news.time + skew
            )

    def of(self, writer: str) -> float:
        lag = 0.0
        for track, step in self._steps[writer].items():
            front = self._fronts[track]
            passed = front[bisect.bisect_left(front, step, key=lambda milestone: milestone[0])]
            lag = max(lag, front[-1][1] - passed[1])
        return lag

    def _reach(self, writer: str, track: Hashable, step: int, time: float) -> None:
        steps, front = self._steps[writer], self._fronts[track]
        steps[track] = max(step, steps.get(track, step))
        if not front or step > front[-1][0]:
            front.append((step, time))
            if len(front) > _MILESTONES:  # the older half loses every other one
                del front[1 : _MILESTONES // 2 : 2]
