import numpy as np
import pytest

from monitor_client.recording.progress.bars import Bars

from harness import wire


def readings(steps, total=5):
    bars, seen = Bars(), []
    for step in steps:
        bars.update(wire.block([step], np.array([total])))
        seen.append(bars.slowest("x")[0])
    return seen


@pytest.mark.parametrize(
    ("steps", "done"),
    [
        ([0, 2, 1, 4, 3], [1, 3, 3, 5, 5]),
        ([4, 0, 2], [5, 5, 5]),
        ([0, 2, 4, 0, 2, 4], [1, 3, 5, 1, 3, 5]),
        ([4, 0, 2, 4, 0, 2], [5] * 6),
    ],
)
def test_a_bar_goes_back_only_when_its_loop_starts_again(steps, done):
    assert [bar.done for bar in readings(steps)] == done


def test_the_rate_is_iterations_a_second():
    assert [bar.rate for bar in readings([0, 10, 30, 70], 100)] == [None, 1, 1, 1]
