"""Gathers one run's step time, memory and compilations, on the writer's thread."""

import bisect
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import psutil

from monitor_client import compilations, runtime
from monitor_client.compilations import Compiled
from monitor_core.protocol import system
from monitor_core.protocol.records import Array, Block
from monitor_core.protocol.system import Compilation, Loop, ProbedStep, Recompiled, Sample, System

_SAMPLE_SECONDS = 1.0
_SAMPLES = 64  # between the run's start and now, so that a long run takes them ever more seldom
_LONG_COMPILATION_SECONDS = 20.0
_SEVERAL = 5

_Steps: TypeAlias = dict[str, list[tuple[Array, ...]]]
"""By name, the steps, chains and times of each new block."""


@dataclass
class _Function:
    steps: list[int] = field(default_factory=list)
    """For each compilation, how many the loop had done."""
    seconds: float = 0.0
    second_step: int | None = None
    changed: str = ""


class SystemLog:
    def __init__(self, is_kept: bool) -> None:
        """In a multi-host job, only the first process's is."""
        self.compiled: deque[Compiled] = deque(maxlen=compilations.WAITING)
        self.probed: dict[object, ProbedStep] = {}
        """Any thread may add to either."""
        self._is_kept = is_kept
        self._opened = self._began = self._sampled_at = time.time()
        self._pace = _Pace()
        self._steps: _Steps = {}
        self._new: list[Compilation] = []
        self._functions: dict[str, _Function] = {}
        self._reported = Loop()

    @property
    def is_urgent(self) -> bool:
        """Whether to send a frame just for it: the run would seem stalled."""
        return self._is_kept and _compiling() != self._reported.compiling

    def note_steps(self, block: Block) -> None:
        """Of rows, or of a bar."""
        if self._is_kept and len(block):
            self._steps.setdefault(block.series.name, []).append(block.index)

    def report(self, is_last: bool, has_devices: bool) -> System | None:
        """What the next frame has to say, if anything."""
        if not self._is_kept:
            return None
        steps, self._steps = self._steps, {}
        step_at = self._pace.follow(steps)
        while self.compiled:
            self._note(self.compiled.popleft(), step_at)
        now, probed = time.time(), tuple(self.probed.copy().values())[: system.MOST_FUNCTIONS]
        is_due = now - self._sampled_at >= max(_SAMPLE_SECONDS, (now - self._began) / _SAMPLES)
        if not (is_due or is_last or self._new or self.is_urgent):
            return None
        samples = []
        if is_due or is_last:
            self._sampled_at, host = now, psutil.Process().memory_info().rss
            device = runtime.device_bytes() if has_devices else None
            samples.append(Sample(round(now, 3), self._pace.step, self._pace.take(), host, device))
        self._reported = Loop(
            steps=self._pace.steps,
            seconds=max(now - self._began, 0),
            compiling=_compiling(),
            recompiled=self._recompiled(),
            probed=probed,
        )
        new, self._new = system.longest(self._new), []
        return System(samples=tuple(samples), compilations=new, loop=self._reported)

    def _note(self, event: Compiled, step_at: Callable[[float], tuple[int | None, int]]) -> None:
        step, done = step_at(event.wall_time)
        self._began = min(self._began, event.wall_time - event.seconds)
        time_and_step, seconds = (round(event.wall_time, 4), step), round(event.seconds, 4)
        self._new.append(Compilation(*time_and_step, event.function, seconds, event.changed))
        # Before the loop, setting up compiles many a function for each shape of the model.
        in_loop = step is not None or (event.is_wrapped and event.wall_time > self._opened)
        if in_loop and not event.is_operation:
            function = self._functions.setdefault(event.function, _Function())
            function.steps.append(done)
            function.seconds += event.seconds
            function.changed = event.changed
            function.second_step = step if len(function.steps) == 2 else function.second_step

    def _recompiled(self) -> tuple[Recompiled, ...]:
        found = [
            Recompiled(
                function=name,
                count=len(each.steps),
                late=len(each.steps) - bisect.bisect(each.steps, self._pace.steps / 2),
                seconds=each.seconds,
                step=each.second_step,
                changed=each.changed,
            )
            for name, each in self._functions.items()
            if len(each.steps) >= _SEVERAL
        ]
        return tuple(sorted(found, key=lambda each: -each.seconds)[: system.MOST_FUNCTIONS])


def _compiling() -> str | None:
    return compilations.under_way(_LONG_COMPILATION_SECONDS)


class _Pace:
    """Follows the steps of the series that has had most rows, in one of its chains."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.steps = 0
        """By how many it has risen in all."""
        self._rows: dict[str, int] = {}
        self._leader, self._chain, self._time = "", 0, 0.0
        self._since_taken = [0.0, 0]

    def follow(self, new: _Steps) -> Callable[[float], tuple[int | None, int]]:
        """Returns what ``step`` and ``steps`` were at a given time."""
        before, (steps, times) = (self.step, self.steps), self._of_leader(new)
        if not len(steps):
            return lambda _: before
        is_first = not self._time
        rises = np.maximum(np.diff(steps, prepend=steps[0] if is_first else self.step or 0), 0)
        gaps = np.diff(times, prepend=times[0] if is_first else self._time)
        done = np.minimum(self.steps + np.cumsum(rises, dtype=float), 2**62)
        self._since_taken[0] += max(float(gaps[rises > 0].sum()), 0)
        self._since_taken[1] += float(rises.sum(dtype=float))
        self.step, self.steps, self._time = int(steps[-1]), int(done[-1]), float(times[-1])

        def at(moment: float) -> tuple[int | None, int]:
            row = int(np.searchsorted(times, moment)) - 1
            return before if row < 0 else (int(steps[row]), int(done[row]))

        return at

    def _of_leader(self, new: _Steps) -> tuple[Array, Array]:
        for name, blocks in new.items():
            self._rows[name] = self._rows.get(name, 0) + sum(len(each[0]) for each in blocks)
        most = max(new, key=self._rows.__getitem__, default=self._leader)
        if self._rows.get(most, 0) > 2 * self._rows.get(self._leader, 0):
            self._leader, self._time = most, 0.0
        if not (own := new.get(self._leader)):
            return np.zeros(0, np.int64), np.zeros(0)
        steps, chains, times = map(np.concatenate, zip(*own, strict=True))
        if self._chain not in chains:
            self._chain, self._time = int(chains[0]), 0.0
        return steps[chains == self._chain], times[chains == self._chain]

    def take(self) -> float | None:
        """The mean time of a step since the last call."""
        (seconds, steps), self._since_taken = self._since_taken, [0.0, 0]
        return float(f"{seconds / steps:.4g}") if steps else None
