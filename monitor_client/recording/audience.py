"""Decides which calls of ``should_stop`` are told that a fit has converged.

The loops of that fit must hear it, however many ask. The next fit's loop must not, though it asks
before it has recorded anything, and perhaps from the same code. What tells them apart is that only
a loop of this fit adds to its draws. So an asker is first told no, and is told yes once the draws
have gone on. If the series starts over instead, the convergence no longer holds at all.

That costs an iteration, which in Python may be a whole fit. But there the stack shows whether the
asker's loop was already running with this fit, and then it is told at once.
"""

from collections import Counter
from collections.abc import Hashable
from types import FrameType

from monitor_client.recording import stacks
from monitor_client.recording.stacks import Stack

_MOST_DOUBTS = 4
"""A loop of fixed length cannot leave. It only skips its work, and asks again."""


class Audience:
    """Of one fit, from when it is known to have converged."""

    def __init__(self) -> None:
        self._deliveries = 0
        self._waiting: dict[Hashable, int] = {}
        """For each asker that was told no, the deliveries of draws until then."""
        self._told: Counter[Hashable] = Counter()
        self._told_lately: set[Hashable] = set()
        """Since anyone was last told no."""
        self._running: list[Stack] | None = None
        """Where Python was when the fit was last known to be going on."""
        self._leaving: Stack = ()
        """Of the last asker that was told yes, if that was Python."""

    def note_draws(self) -> None:
        self._deliveries += 1
        if self._running is None:
            self._running = stacks.of_all_threads()

    def hears(self, place: Hashable, frame: FrameType | None = None) -> bool:
        """``frame`` is the caller's, unless compiled code asks."""
        stack = stacks.of(frame)
        asker = place, stack
        if heard := self._is_of_this_fit(asker, stack):
            self._told[asker] += 1
            self._told_lately.add(asker)
            self._waiting.pop(asker, None)
            if self._told[asker] <= _MOST_DOUBTS:
                self._running, self._leaving = stacks.of_all_threads(), stack
            return heard
        if self._told_lately:  # a new loop may have begun, and so all are in doubt again
            self._waiting, self._told_lately, self._running = {}, set(), []
        self._waiting.setdefault(asker, self._deliveries)
        return False

    def _is_of_this_fit(self, asker: Hashable, stack: Stack) -> bool:
        if self._told[asker] >= _MOST_DOUBTS:
            return True
        loop = stacks.innermost_loop(stack)
        # An earlier line of the loop that was just told: it has gone round, or begun again.
        if loop and self._told_lately and (left_at := loop.line_in(self._leaving)):
            is_own = stacks.innermost_loop(self._leaving) == loop
            if is_own and stack[len(loop.callers)][1] < left_at:
                return False
        if asker in self._waiting:
            only_waits = bool(stack) and not self._told
            return self._deliveries > self._waiting[asker] or only_waits
        if not stack or asker in self._told_lately:
            return False
        if self._running is None:  # the word came after the fit's last draw
            return loop is None or len(loop.callers) < len(stack) - 1
        return loop.runs_in(self._running) if loop else bool(self._running)
