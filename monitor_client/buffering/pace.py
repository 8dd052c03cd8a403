"""This module says how many iterations the next block may take, so that blocks follow the clock."""

import time

UNTIMED = -1
_BLOCK_SECONDS = 0.02
_GROWTH = 32  # at most, so that a few quick first steps cannot commit a slow loop to a long block
_MOST_ITERATIONS = 2**24
_TICK_SECONDS = 1e-5
_TICKS = 2**31  # they wrap after six hours


def stamp() -> int:
    """The time, in a form that the loop can carry. The host then needs no state for it."""
    return int(time.monotonic() / _TICK_SECONDS) % _TICKS


def seconds_since(earlier: int) -> float | None:
    return None if earlier == UNTIMED else (stamp() - earlier) % _TICKS * _TICK_SECONDS


def next_block(iterations: int, seconds: float | None) -> int:
    """From the length and the duration of the last block."""
    if seconds is None:
        return 1
    growth = min(_BLOCK_SECONDS / max(seconds, _TICK_SECONDS), _GROWTH)
    return min(max(int(iterations * growth), 1), _MOST_ITERATIONS)
