"""The findings that come from what a run keeps unasked."""

import numpy as np
import pytest

from monitor_core.protocol.system import Loop, ProbedStep, Recompiled

from harness import runs
from harness.memory import findings

ROWS = runs.rows(range(5), np.ones(5), seconds=np.arange(5.0))


@pytest.mark.parametrize(
    ("count", "late", "steps", "seconds", "live", "found"),
    [
        pytest.param(60, 30, 60, 30, True, True, id="each step"),
        pytest.param(12, 6, 600, 30, False, True, id="each epoch"),
        pytest.param(70, 2, 5_000, 30, False, True, id="each length"),
        pytest.param(17, 3, 60, 90, False, True, id="each size of a short run"),
        pytest.param(12, 0, 300, 90, False, False, id="buckets of a short run"),
        pytest.param(24, 0, 1_000, 30, False, False, id="buckets"),
        pytest.param(12, 5, 20, 30, True, False, id="meeting its buckets"),
        pytest.param(60, 30, 60_000, 1, False, False, id="cheap"),
    ],
)
def test_compilations_that_go_on(count, late, steps, seconds, live, found):
    step = Recompiled(function="f", count=count, late=late, seconds=seconds, step=1, changed="")
    loop = Loop(steps=steps, seconds=100, recompiled=[step])

    assert ("recompiles" in findings(ROWS, live=live, loop=loop)) == found


@pytest.mark.parametrize(
    ("idle", "work", "found"), [(0.02, 0.01, True), (0.02, 0.1, False), (0.001, 0.0001, False)]
)
def test_the_device_must_wait_milliseconds_and_longer_than_it_works(idle, work, found):
    loop = Loop(probed=[ProbedStep(function="f", idle_seconds=idle, work_seconds=work)])

    assert ("input_bound" in findings(ROWS, loop=loop)) == found


def test_a_long_compilation_is_no_stall_until_an_hour_has_passed():
    stalled = lambda *given, **said: findings(*given, live=True, **said).get("stalled")
    compiling = Loop(compiling="train")

    assert stalled(ROWS, quiet_seconds=600)
    assert not stalled(ROWS, quiet_seconds=600, loop=compiling)
    assert "compiling train" in stalled(ROWS, quiet_seconds=4_000, loop=compiling).advice
    assert not stalled(ROWS[:1], quiet_seconds=600)
    assert stalled(ROWS[:1], quiet_seconds=1_000)
