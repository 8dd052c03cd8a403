"""Tells from Python's stack which loop a call is in, and whether that loop was running earlier."""

import dis
import functools
import sys
from collections.abc import Hashable, Iterable
from itertools import islice, takewhile
from types import CodeType, FrameType
from typing import NamedTuple

Stack = tuple[tuple[CodeType, int], ...]
"""The code and the line of each frame, the outermost first."""


class Loop(NamedTuple):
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


def of(frame: FrameType | None) -> Stack:
    found = []
    while frame:
        found.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(found))


def of_all_threads() -> list[Stack]:
    return [of(frame) for frame in sys._current_frames().values()]


def position(frame: FrameType) -> Hashable:
    """Of the call in the source. Python compiles the condition of a ``while`` twice."""
    return frame.f_code, next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def innermost_loop(stack: Stack) -> Loop | None:
    for depth, (code, line) in reversed(list(enumerate(stack))):
        if around := [lines for lines in _loops(code) if line in lines]:
            return Loop(stack[:depth], code, min(around, key=len))
    return None


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    """Their lines."""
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
