from monitor_core.protocol.frame import Frame
from monitor_core.protocol.records import Bar, FrameMetadata
from monitor_server.runs.lags import Lags


def reach(lags, writer, done, now, clock_error=0, pass_number=0):
    bar = Bar(name="x", chain=0, done=done, total=None, rate=None, pass_number=pass_number)
    lags.note(writer, Frame(1, (), FrameMetadata(time=now + clock_error, bars=[bar])), now)


def test_a_process_lags_by_the_time_since_the_front_was_at_its_step_whatever_its_clock_says():
    lags = Lags()
    for done in range(1, 6):
        reach(lags, "fast", done, now=10 * done, clock_error=3600)
    reach(lags, "slow", 2, now=50)
    assert (lags.of("fast"), lags.of("slow")) == (0, 30)


def test_a_loop_that_is_run_again_is_compared_within_its_pass():
    lags = Lags()
    for writer in ("fast", "slow"):
        reach(lags, writer, 100, now=10)
        reach(lags, writer, 1, now=20, pass_number=1)
    reach(lags, "fast", 50, now=27, pass_number=1)
    assert lags.of("slow") == 7
