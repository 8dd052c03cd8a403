import io
import sys

import numpy as np
from tqdm import tqdm

import monitor_client as mc
from monitor_client.recording.alerts import Alerts
from monitor_core.protocol.controls import Alert
from monitor_core.protocol.messages import Receipt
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
            alerts.hear(Receipt(alerts=(alert,)))

    *lines, bar, _ = (line.rpartition("\r")[2] for line in screen.getvalue().split("\n"))
    assert lines == ["jax-monitor: found ess: a  [2J", "jax-monitor: found ess: b"]
    assert bar.startswith("theirs")
