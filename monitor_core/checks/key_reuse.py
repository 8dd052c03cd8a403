"""Finds a probed step that draws the same random numbers at every call."""

import os

from monitor_core.health.examination import Memo, Reports, RunView
from monitor_core.health.findings import Finding, Report
from monitor_core.health.pace import by_time, since

KIND = "key_reuse"
RANK = 78


def check(run: RunView, memo: Memo) -> Reports:
    for each in run.loop.probed:
        if each.same_key is not None:
            given = (
                f"gets the same key, {each.same_key}," if each.same_key else "uses one fixed key"
            )
            where = f" ({os.path.basename(each.file)}:{each.line})" if each.file else ""
            finding = Finding(
                kind=KIND,
                severity="warning",
                title="key reused",
                text=(
                    f"{each.function} {given} at each call{since(each.step)}, so it draws the same "
                    f"random numbers{where} every time."
                ),
                advice="Pass a new key at each call, such as jax.random.fold_in(key, step).",
                file=each.file,
                line=each.line,
                **by_time(run, each.step),
            )
            yield Report(findings=[finding])
            return
