"""Finds a probed step for which the device waits longer than it works."""

from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Finding, Report
from monitor_core.health.pace import by_time, since
from monitor_core.protocol.system import NOTICEABLE_SECONDS

KIND = "input_bound"
RANK = 84


def check(run: RunView, memo: Memo) -> Reports:
    for each in run.loop.probed:
        if each.idle_seconds > max(each.work_seconds, NOTICEABLE_SECONDS):
            finding = Finding(
                kind=KIND,
                severity="warning",
                title="input-bound",
                text=(
                    f"The device waits {each.idle_seconds * 1e3:,.0f} ms for Python at each call "
                    f"of {each.function}{since(each.step)}, and works for "
                    f"{each.work_seconds * 1e3:,.1f} ms."
                ),
                advice=(
                    "Prepare the next batches on another thread or in other processes, or move "
                    "that work into the jitted step."
                ),
                **by_time(run, each.step),
            )
            yield Report(findings=[finding])
            return
