"""What the findings about a loop's pace share. They are about no series."""

from typing import Any

from monitor_core.health.examination import RunView
from monitor_core.health.findings import Evidence


def by_time(run: RunView, step: int | None) -> dict[str, Any]:
    """The fields of a finding that link to the run's charts against time."""
    longest = max(run.series(), key=lambda series: series.rows.count, default=None)
    evidence = None if longest is None else Evidence(folder=longest.folder, step=step)
    return {"evidence": evidence, "shown_in": "charts_by_time"}


def since(step: int | None) -> str:
    return "" if step is None else f", from step {step:,} on"
