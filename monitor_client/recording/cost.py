"""This module estimates from a loop's calls how much of its time monitoring takes.

Our own code is timed. JAX's share happens before that code runs, and comes from a table.
"""

import heapq
import math
import time
from collections import defaultdict
from typing import Literal, NamedTuple, TypeAlias

from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_core.protocol.records import Array

Delivery: TypeAlias = Literal["eager", "checked", "output", "io", "buffer", "block"]
"""How rows reached the host. An eager call that is not like an earlier one is ``checked``."""

_Cause: TypeAlias = Literal[Delivery, "dispatch", "quiet"]
_Key: TypeAlias = tuple[str, str, _Cause]
"""A call's kind and name, and what takes the time."""

# On a core whose pace is 1. The benchmarks print how close they come.
_UNSEEN_SECONDS: dict[_Cause, float] = {
    "eager": 1e-6,
    "checked": 100e-6,
    "output": 10e-6,  # hidden behind the step while a core is free, and three times this if none is
    "io": 130e-6,
    "buffer": 8e-6,
    "block": 20e-6,
    "dispatch": 150e-6,
    "quiet": 30e-6,
}
# JAX dispatches a program with an effect in Python. It is quick with a quiet one, but waits for it,
# so that the next dispatch no longer overlaps the step.
_SECONDS_PER_ARRAY: dict[_Cause, float] = {"dispatch": 8e-6, "quiet": 0.35e-6}
_SECONDS_PER_COPY = 4e-6  # an integration sets each leaf aside at every step, kept or not
_PROBE_SECONDS = 100e-6
_PROBES = 200
_MOST_SHARE = 0.99  # the table may overshoot, but the loop itself takes some time
_HINT_SHARE = 0.1
_HINT_AFTER_SECONDS = 1.0
_FROM_PYTHON = "Raise every=, or call snapshot() in the jitted step: mc.buffered(jax.jit(step))."
_REMEDIES: dict[_Cause, str | None] = {
    "eager": _FROM_PYTHON,
    "checked": _FROM_PYTHON,
    "output": None,  # it is what a step costs at best, whatever is kept
    "io": "Wrap the function that holds the loop in mc.buffered, or raise every=.",
    "buffer": "Raise every=, record less, or wrap the function that holds the loop in mc.buffered.",
    "block": "Raise every=, or record less.",
    "dispatch": "JAX is slow to call a jitted function that holds a callback, also on steps that "
    "keep nothing. Call mc.buffered(jax.jit(step)) in place of jax.jit(step).",
    "quiet": None,
}


class Dispatch(NamedTuple):
    """How JAX calls a program that holds a callback."""

    arrays: int
    """Those that go in and out."""
    quiet: bool
    """Whether JAX sees no effect in it, and so keeps its fast dispatch."""


class _Pace:
    """How long this core takes over Python, against the one that the table is for.

    A busy moment can only slow a probe, so the fastest counts, and they are spread over time.
    """

    def __init__(self) -> None:
        self._fastest, self._left = math.inf, _PROBES

    def __call__(self) -> float:
        for _ in range(min(self._left, 5)):
            began = time.perf_counter()
            sorted({str(number): (number,) for number in range(500)}.items())
            self._fastest = min(self._fastest, time.perf_counter() - began)
            self._left -= 1
        return self._fastest / _PROBE_SECONDS


_pace = _Pace()


class Cost:
    """Callbacks add to it, and the writer reads it. A rare lost update is fine in an estimate."""

    def __init__(self) -> None:
        self._seconds: defaultdict[_Key, float] = defaultdict(float)
        self._tabled: defaultdict[_Key, float] = defaultdict(float)
        """Seconds at a pace of 1, like the dispatches."""
        self._dispatches: defaultdict[_Key, float] = defaultdict(float)
        """The calls in one step share its dispatch, so only the largest of these counts."""
        self._steps: dict[tuple[bool, str], int] = {}
        self._first: float | None = None
        self._last = 0.0

    def add(self, kind: str, name: str, delivery: Delivery, entered: float, left: float) -> None:
        """For a callback. ``entered`` and ``left`` are the times between which our code ran."""
        if self._first is None:  # the first call also opens the run
            self._first = self._last = left
            return
        # JAX's share cannot have been longer than the time since the last call.
        unseen = min(_UNSEEN_SECONDS[delivery], max(entered - self._last, 0.0))
        self._seconds[kind, name, delivery] += unseen + left - entered
        self._last = left

    def add_dispatch(self, site: CallSite, lines: Array, dispatch: Dispatch | None) -> None:
        """For a callback. The steps since its last one show how often Python called its program."""
        if dispatch is None or not site.calls_apart:
            return
        step = int(packed.steps(lines)[0])
        before, self._steps[site.key] = self._steps.get(site.key), step
        if before is not None:
            calls = min(max(step - before, 1), site.calls_apart)
            cause: _Cause = "quiet" if dispatch.quiet else "dispatch"
            each = _UNSEEN_SECONDS[cause] + dispatch.arrays * _SECONDS_PER_ARRAY[cause]
            each += len(site.slots) * _SECONDS_PER_COPY if site.tag else 0
            self._dispatches[site.kind, site.name, cause] += calls * each

    def add_calls(
        self, site: CallSite, delivery: Delivery, calls: int, seen: float, first: float, last: float
    ) -> None:
        """For calls from Python between two times, in which our code ran for ``seen`` seconds."""
        self._first = first if self._first is None else self._first
        self._last = max(self._last, last)
        self._seconds[site.kind, site.name, delivery] += seen
        self._tabled[site.kind, site.name, delivery] += calls * _UNSEEN_SECONDS[delivery]

    @property
    def share(self) -> float | None:
        """Of the time from the first call to the last, once that is long enough to tell."""
        if self._first is None or self._last - self._first < _HINT_AFTER_SECONDS:
            return None
        return min(sum(self._causes().values()) / (self._last - self._first), _MOST_SHARE)

    def hint(self) -> str | None:
        if (share := self.share) is None or share <= _HINT_SHARE:
            return None
        (kind, name, cause), _ = _largest(self._causes())[0]
        if (remedy := _REMEDIES[cause]) is None:
            return None
        what = f"the {'bar' if kind == 'progress' else 'series'} {name!r}"
        if kind == "counted" and cause in ("io", "buffer"):
            remedy = f"Pass step=, so that skipped calls stay on the device. {remedy}"
        return f"monitoring takes about {share:.0%} of the loop's time, most for {what}. {remedy}"

    def _causes(self) -> dict[_Key, float]:
        causes, pace = self._seconds.copy(), _pace()
        for key, seconds in [*self._tabled.copy().items(), *_largest(self._dispatches.copy())]:
            causes[key] += seconds * pace
        return causes


def _largest(seconds: dict[_Key, float]) -> list[tuple[_Key, float]]:
    return heapq.nlargest(1, seconds.items(), key=lambda item: item[1])
