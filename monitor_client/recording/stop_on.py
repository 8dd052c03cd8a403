"""Decides from the server's receipts whether a condition in ``run(stop_on=...)`` holds.

A finding holds for the rest of the run. Convergence holds only for the fit whose draws showed it.
A receipt takes a while, and the next fit may have begun by then. So it gives the time of the
latest draw that the server judged, and counts only if that came after the latest fit began.
"""

import dis
import functools
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from monitor_client import notices
from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_core.names import one_line
from monitor_core.protocol.messages import Converged, Convergence, Receipt
from monitor_core.protocol.records import Array, Ending

_PATIENCE_SECONDS = 60.0
"""From a run's first row, for a loop to ask and for draws to come."""
_CERTAIN_AFTER = 4
"""After so many yeses, a caller is a loop of fixed length, which skips its work and asks again."""
Stack = tuple[tuple[CodeType, int], ...]
"""The code and the line of each frame, the outermost first."""


@dataclass(frozen=True)
class StopOn:
    kinds: frozenset[str] = frozenset()
    criterion: Converged | None = None

    def __bool__(self) -> bool:
        return bool(self.kinds or self.criterion)


class FitCallers:
    """Decides which callers of ``should_stop`` belong to a fit that has converged.

    The loops of that fit must get a yes, however many ask. The next fit's loop must not, though it
    asks before it has recorded anything, and perhaps from the same code. What tells them apart is
    that only a loop of this fit adds to its draws. So a caller first gets a no, and gets a yes once
    the draws have gone on. If the series starts over instead, the convergence no longer holds.

    That costs an iteration, which in Python may be a whole fit. But there the stack shows whether
    the caller's loop was already running with this fit, and then it gets a yes at once.
    """

    def __init__(self) -> None:
        self._deliveries = 0
        self._waiting: dict[Hashable, int] = {}
        """For each caller that got a no, the deliveries of draws until then."""
        self._yeses: Counter[Hashable] = Counter()
        self._recent_yeses: set[Hashable] = set()
        """The callers that got a yes since the last no."""
        self._running: list[Stack] | None = None
        """Where Python was when the fit was last known to be going on."""
        self._leaving: Stack = ()
        """The stack of the last caller that got a yes, if that was Python."""

    def note_draws(self) -> None:
        self._deliveries += 1
        if self._running is None:
            self._running = all_stacks()

    def includes(self, place: Hashable, frame: FrameType | None = None) -> bool:
        """``frame`` is the caller's, unless compiled code asks."""
        stack = stack_of(frame)
        caller = place, stack
        if included := self._is_of_this_fit(caller, stack):
            self._yeses[caller] += 1
            self._recent_yeses.add(caller)
            self._waiting.pop(caller, None)
            if self._yeses[caller] <= _CERTAIN_AFTER:
                self._running, self._leaving = all_stacks(), stack
            return included
        if self._recent_yeses:  # a new loop may have begun, and so all are in doubt again
            self._waiting, self._recent_yeses, self._running = {}, set(), []
        self._waiting.setdefault(caller, self._deliveries)
        return False

    def _is_of_this_fit(self, caller: Hashable, stack: Stack) -> bool:
        if self._yeses[caller] >= _CERTAIN_AFTER:
            return True
        loop = innermost_loop(stack)
        # An earlier line of the loop that just got a yes: it has gone round, or begun again.
        if loop and self._recent_yeses and (left_at := loop.line_in(self._leaving)):
            is_own = innermost_loop(self._leaving) == loop
            if is_own and stack[len(loop.callers)][1] < left_at:
                return False
        if caller in self._waiting:
            only_waits = bool(stack) and not self._yeses
            return self._deliveries > self._waiting[caller] or only_waits
        if not stack or caller in self._recent_yeses:
            return False
        if self._running is None:  # the receipt came after the fit's last draw
            return loop is None or len(loop.callers) < len(stack) - 1
        return loop.runs_in(self._running) if loop else bool(self._running)


class Conditions:
    """Which of a run's ``stop_on`` conditions hold now."""

    def __init__(self, stop_on: StopOn, catch_up: Callable[[], None]) -> None:
        """``catch_up`` returns once ``on_rows`` has had the rows that have been made so far."""
        self.stop_on = stop_on
        self._catch_up = catch_up
        self.finding: Ending | None = None
        """How the run ends if its loop stops on the finding that holds."""
        self.listened = False
        """Whether any loop has asked yet."""
        self._convergence: Convergence | None = None
        self._lacks_draws = False
        self._in_turn: str | None = None
        """The bar of a loop whose chains run one after another."""
        self._first_row_at = math.inf
        self._begun_at = time.time()
        self._starts: dict[str, float] = {}
        """When each series last started over, or else had its first row."""
        self._first_steps: dict[str, int] = {}
        self._callers = -math.inf, FitCallers()
        """When the current fit began, and its callers."""
        self._lock = threading.RLock()
        self._judged: frozenset[str] = frozenset()
        self._warn = notices.Once()

    @property
    def convergence(self) -> Convergence | None:
        if self._current() is None:
            return None
        self._catch_up()  # the next fit may have begun
        return self._current()

    def _current(self) -> Convergence | None:
        if (found := self._convergence) is None or self._in_turn:
            return None
        return found if found.until > self._fit_begun_at else None

    @property
    def _fit_begun_at(self) -> float:
        return max([self._begun_at, *(self._starts.get(name, -math.inf) for name in self._judged)])

    def convergence_for(self, place: Hashable, frame: FrameType | None) -> Convergence | None:
        """For a call of ``should_stop``, which may be the next fit's. ``frame`` is Python's."""
        if (found := self.convergence) is None:
            return None
        with self._lock:
            return found if self._of_this_fit().includes(place, frame) else None

    def _of_this_fit(self) -> FitCallers:
        if self._callers[0] != (begun_at := self._fit_begun_at):
            self._callers = begun_at, FitCallers()
        return self._callers[1]

    def begin_fit(self) -> None:
        self._begun_at, self._in_turn = time.time(), None

    def on_rows(self, site: CallSite, lines: Array, wall_time: float | Array) -> None:
        """Call for all rows, once they have their steps."""
        if site.kind == "progress":
            if self.stop_on.criterion and not site.tag and _counts_chains_in_turn(site, lines):
                self._in_turn = site.name
                self.cannot_converge("its chains are sequential. Run them together, as with vmap")
            elif site.name == self._in_turn:
                self._in_turn = None
            return
        before = np.broadcast_to(np.nextafter(wall_time, 0), len(lines))
        if site.name not in self._starts and len(lines):
            self._starts[site.name] = float(before[0])
            self._begun_at = max(self._begun_at, self._starts[site.name])
            self._first_row_at = min(self._first_row_at, time.monotonic())
        if self.stop_on.criterion and (kept := lines[:, packed.KEEP] != 0).any():
            self._note_steps(site.name, packed.steps(lines)[kept], before[kept])

    def _note_steps(self, name: str, steps: Array, times: Array) -> None:
        first = self._first_steps.setdefault(name, int(steps.min()))
        if len(firsts := times[steps <= first]):
            self._starts[name], self._first_steps[name] = float(firsts[-1]), int(steps.min())
        elif name in self._judged and self._current():
            self._of_this_fit().note_draws()

    def on_receipt(self, receipt: Receipt) -> None:
        for alert in receipt.alerts:
            if self.finding is None and self.stop_on.kinds & {
                alert.scope.kind,
                *alert.consequences,
            }:
                reason = f"Stopped on {alert.scope.kind}: {one_line(alert.text)}"
                self.finding = Ending(status="stopped", stop_reason=reason)
        if found := receipt.convergence:
            self._judged |= set(found.series)
        self._convergence, self._lacks_draws = found, receipt.lacks_draws
        if self.finding or found or time.monotonic() > self._first_row_at + _PATIENCE_SECONDS:
            self.review()

    def review(self) -> None:
        """Says what has kept ``stop_on`` from working so far."""
        if not self.listened:
            self.cannot_work(
                "unused",
                "because nothing has listened so far. Have the loop test mc.should_stop(), or "
                "monitor a NumPyro fit outside jit",
            )
        if self._lacks_draws and self.stop_on.criterion:
            self.cannot_converge(
                "no series holds a sampler's draws so far. Name one posterior, or call "
                "mc.describe(name, draws=True)"
            )

    def cannot_work(self, topic: str, why: str) -> None:
        if self.stop_on:
            self._warn(topic, f"stop_on cannot end this run {why}.")

    def cannot_converge(self, why: str) -> None:
        self._warn(why, f"stop_on cannot end this fit on Converged(), because {why}.")


def _counts_chains_in_turn(site: CallSite, lines: Array) -> bool:
    """Whether this is ``progress(chains=n)``, for more than one."""
    if "turns" not in (paths := [slot.path for slot in site.slots]):
        return False
    leaves = packed.unpack(site, lines, np.zeros(len(lines)), 0).columns[-len(paths) :]
    return bool((leaves[paths.index("turns")] > 1).any())


def ending_on(found: Convergence) -> Ending:
    chains = f"{found.chains:,} chain{'s' * (found.chains != 1)}"
    reason = (
        f"Converged: with {chains} of {found.draws:,} draws, the lowest ESS was {found.ess:,.0f} "
        f"and the highest R-hat {found.r_hat:.3f}, when last checked."
    )
    return Ending(status="finished", stop_reason=reason)


class Loop(NamedTuple):
    """A ``for`` or ``while`` in Python's code, and the calls that led to it."""

    callers: Stack
    code: CodeType
    lines: range

    def line_in(self, stack: Stack) -> int | None:
        """Where in this loop the stack is. None if it is elsewhere."""
        depth = len(self.callers)
        if len(stack) <= depth or stack[:depth] != self.callers:
            return None
        code, line = stack[depth]
        return line if code == self.code and line in self.lines else None

    def runs_in(self, stacks: Iterable[Stack]) -> bool:
        return any(self.line_in(stack) is not None for stack in stacks)


def stack_of(frame: FrameType | None) -> Stack:
    found = []
    while frame:
        found.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(found))


def all_stacks() -> list[Stack]:
    return [stack_of(frame) for frame in sys._current_frames().values()]


def call_position(frame: FrameType) -> Hashable:
    """Where the call is in the source. A ``while`` has its condition compiled twice."""
    return frame.f_code, next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def innermost_loop(stack: Stack) -> Loop | None:
    for depth, (code, line) in reversed(list(enumerate(stack))):
        if around := [lines for lines in _loops(code) if line in lines]:
            return Loop(stack[:depth], code, min(around, key=len))
    return None


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    """The lines of each loop in ``code``."""
    # From 3.12, exception handlers come last, and jump back without being loops.
    handler = "PUSH_EXC_INFO" if sys.version_info >= (3, 12) else None
    steps = list(takewhile(lambda step: step.opname != handler, dis.get_instructions(code)))
    lines = {s.offset: line for s in steps if s.positions and (line := s.positions.lineno)}
    ends: dict[int, int] = {}
    for jump in steps:
        if "BACKWARD" in jump.opname:
            own = [line for at, line in lines.items() if jump.argval <= at <= jump.offset] or [0]
            ends[min(own)] = max(*own, ends.get(min(own), 0))
    return [range(first, last + 1) for first, last in ends.items()]
