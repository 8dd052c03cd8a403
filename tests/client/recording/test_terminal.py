import io
import math
import sys

import numpy as np
import pytest
from tqdm import tqdm

import monitor_client as mc
from monitor_client.recording.packed import CallSite, CompiledSite
from monitor_client.recording.terminal import Alerts, Hint
from monitor_core.protocol.messages import Alert, Receipt
from monitor_core.protocol.records import Scope


def test_a_finding_of_a_run_s_last_row_is_printed_before_it_has_closed(server, capsys, monkeypatch):
    monkeypatch.setattr("monitor_core.protocol.limits.LAST_FINDINGS_SECONDS", 600)
    with mc.run():
        for step, loss in enumerate([1.0, np.nan]):
            mc.snapshot("loss", loss, step)

    assert capsys.readouterr().err.count("found non_finite: loss is NaN at step 1 of chain 0.") == 1


def test_it_is_printed_once_for_each_fit_as_one_line_above_the_bars(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    alerts = Alerts()
    with tqdm(desc="theirs", total=9):
        for attempt, text in [(0, "a\n\x1b[2J"), (0, "after a reconnection"), (1, "b")]:
            alert = Alert(scope=Scope(kind="ess"), attempt=attempt, text=text)
            alerts.on_receipt(Receipt(alerts=(alert,)))

    *lines, bar, _ = (line.rpartition("\r")[2] for line in screen.getvalue().split("\n"))
    assert lines == ["jax-monitor: found ess: a  [2J", "jax-monitor: found ess: b"]
    assert bar.startswith("theirs")


def hint_for(rate, kind="rows", runs=math.inf, seconds=3):
    hint, site = Hint(), CallSite(kind, "hot", (), compiled=CompiledSite(None, 0, runs, 1, 0))
    for call in range(int(seconds * rate)):
        hint.count(site, call / rate)
    return hint.text


@pytest.mark.parametrize(
    "loop",
    [{"rate": 1000}, {"rate": 5000, "runs": 1}, {"rate": 5000, "seconds": 0.9}],
    ids=["slow", "called from Python", "soon over"],
)
def test_only_a_fast_compiled_loop_that_lasts_gets_a_hint(loop):
    assert hint_for(**loop) is None


def test_the_hint_has_the_series_the_count_and_the_remedy():
    assert "the series 'hot' made 4,096 calls to the host in one second" in hint_for(4096)
    assert "Pass step=" in hint_for(4096, "counted")


def test_a_loop_that_does_nothing_but_record_gets_one_hint(script):
    code = """
        import time
        from monitor_client.recording import terminal
        terminal._HINT_CALLBACKS = 20  # however busy the machine is
        loop = jax.jit(lambda: jax.lax.fori_loop(0, 500, lambda i, x: mc.snapshot("hot", x, i), 0))
        loop()
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            loop()
    """

    (hint,) = (line for line in script(code).finish().stderr.splitlines() if "hint:" in line)

    assert "'hot'" in hint
    assert "mc.buffered" in hint
