"""Measures how long the device waits for Python at each probed call.

Only waiting for a step tells how long it works. So that is done seldom, and only where the calls
are milliseconds apart and the device is found idle.
"""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from monitor_core import interrupts
from monitor_core.protocol.system import NOTICEABLE_SECONDS

_PERIODS, _READINGS, _LEAST_READINGS = 16, 5, 3


class Reading(NamedTuple):
    idle_seconds: float = 0.0
    work_seconds: float = 0.0


class Stopwatch:
    """One for all the probed steps of a run, since the device does not wait while another runs."""

    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=_PERIODS + 1)
        """Of the latest calls, on a clock that stands still while ``probe`` is at work."""
        self._calls, self._left_out = 0, 0.0
        self._readings: deque[Reading] = deque(maxlen=_READINGS)
        self._work: dict[object, float] = {}
        self._since = self._calls, _on_other_threads()

    def note_call(self) -> None:
        self._starts.append(time.perf_counter() - self._left_out)
        self._calls += 1

    def leave_out(self, seconds: float) -> None:
        self._left_out += seconds

    @property
    def reading(self) -> Reading:
        enough = len(self._readings) >= _LEAST_READINGS
        return statistics.median_low(self._readings) if enough else Reading()

    def is_idle(self, arguments: Any) -> bool:
        """Whether this call is worth timing. If not, that counts as a reading."""
        if self._period() > NOTICEABLE_SECONDS and all(x.is_ready() for x in _arrays(arguments)):
            return True
        self._add(Reading())
        return False

    def time(self, owner: object, step: Callable[[], Any], arguments: Any, earlier: Any) -> Any:
        """Calls ``step``, once the device has computed ``earlier``. NNX changes ``arguments``."""
        calls, before = self._since
        elsewhere = (_on_other_threads() - before) / max(self._calls - calls, 1)
        _wait_for(earlier)
        began, own = time.perf_counter(), _on_other_threads()
        result = step()
        _wait_for((result, arguments))
        self._work[owner] = time.perf_counter() - began
        # On a CPU, that shows the programs that run between the calls.
        work = max(self._work.values()) + max(elsewhere - (_on_other_threads() - own), 0)
        self._add(Reading(max(self._period() - work, 0), work))
        return result

    def _period(self) -> float:
        """The lower quartile, since a pause for validation is not at each step."""
        starts = list(self._starts)
        periods = sorted(b - a for a, b in itertools.pairwise(starts))
        return periods[len(periods) // 4] if periods else 0.0

    def _add(self, reading: Reading) -> None:
        self._readings.append(reading)
        self._since = self._calls, _on_other_threads()


def _on_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _arrays(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not x.is_deleted()]


def _wait_for(tree: Any) -> None:
    with interrupts.suppress(Exception):  # it is raised where the result is used
        jax.block_until_ready(_arrays(tree))
