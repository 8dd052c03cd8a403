import pytest

from monitor_core.protocol.frame import Frame
from monitor_core.protocol.limits import DISCONNECTED_SECONDS, SILENT_SECONDS
from monitor_core.protocol.records import FrameMetadata
from monitor_server.runs.silence import Silence

from harness import wire


def connect(ledger, silence, **fields):
    ledger.greet(hello := wire.hello("run", **fields))
    silence.hear(ledger, hello, now=0)
    return hello


def status_at(ledger, silence, now):
    silence.check(ledger, now)
    return ledger.record.status


def test_a_silent_run_is_lost_until_its_writer_speaks_again(ledger):
    hello = connect(ledger, silence := Silence())
    assert status_at(ledger, silence, SILENT_SECONDS) == "running"
    assert status_at(ledger, silence, SILENT_SECONDS + 1) == "lost"

    assert silence.hear(ledger, hello, now=100)
    assert status_at(ledger, silence, 100 + SILENT_SECONDS) == "running"


@pytest.mark.parametrize(("live", "grace"), [(True, DISCONNECTED_SECONDS), (False, 0)])
def test_only_a_live_writer_is_waited_for_after_it_hangs_up(ledger, live, grace):
    hello = connect(ledger, silence := Silence(), live=live)
    silence.hang_up(ledger, hello, now=0)
    assert [status_at(ledger, silence, now) for now in (grace, grace + 1)] == ["running", "lost"]


def test_a_writer_of_an_earlier_attempt_does_not_keep_a_run_alive(ledger):
    earlier = connect(ledger, silence := Silence())
    connect(ledger, silence, resumed=True)
    silence.hear(ledger, earlier, now=SILENT_SECONDS)
    silence.hang_up(ledger, earlier, now=SILENT_SECONDS)
    assert status_at(ledger, silence, SILENT_SECONDS + 1) == "lost"


def test_a_run_that_has_ended_is_never_lost(ledger):
    hello = connect(ledger, silence := Silence())
    ledger.accept(hello.writer, Frame(1, (), FrameMetadata(ending=wire.FINISHED)), 0)
    assert status_at(ledger, silence, 10 * SILENT_SECONDS) == "finished"
