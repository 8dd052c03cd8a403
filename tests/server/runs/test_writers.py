import pytest

from monitor_core.protocol.frame import Frame
from monitor_core.protocol.limits import DISCONNECTED_SECONDS, SILENT_SECONDS
from monitor_core.protocol.records import Bar, FrameMetadata
from monitor_server.runs.writers import Lags, LostTimer

from harness import wire


def connect(ledger, timer, **fields):
    ledger.add_writer(hello := wire.hello("run", **fields))
    timer.on_message(ledger, hello, now=0)
    return hello


def status_at(ledger, timer, now):
    timer.check(ledger, now)
    return ledger.record.status


def test_a_silent_run_is_lost_until_its_writer_speaks_again(ledger):
    hello = connect(ledger, timer := LostTimer())
    assert status_at(ledger, timer, SILENT_SECONDS) == "running"
    assert status_at(ledger, timer, SILENT_SECONDS + 1) == "lost"

    assert timer.on_message(ledger, hello, now=100)
    assert status_at(ledger, timer, 100 + SILENT_SECONDS) == "running"


@pytest.mark.parametrize(("live", "grace"), [(True, DISCONNECTED_SECONDS), (False, 0)])
def test_only_a_live_writer_is_waited_for_after_it_hangs_up(ledger, live, grace):
    hello = connect(ledger, timer := LostTimer(), live=live)
    timer.on_disconnect(ledger, hello, now=0)
    assert [status_at(ledger, timer, now) for now in (grace, grace + 1)] == ["running", "lost"]


def test_a_writer_of_an_earlier_attempt_does_not_keep_a_run_alive(ledger):
    earlier = connect(ledger, timer := LostTimer())
    connect(ledger, timer, resumed=True)
    timer.on_message(ledger, earlier, now=SILENT_SECONDS)
    timer.on_disconnect(ledger, earlier, now=SILENT_SECONDS)
    assert status_at(ledger, timer, SILENT_SECONDS + 1) == "lost"


def test_a_run_that_has_ended_is_never_lost(ledger):
    hello = connect(ledger, timer := LostTimer())
    ledger.accept(hello.writer, Frame(1, (), FrameMetadata(ending=wire.FINISHED)), 0)
    assert status_at(ledger, timer, 10 * SILENT_SECONDS) == "finished"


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
