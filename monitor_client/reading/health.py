"""``findings`` says what is wrong with a run, by the same checks as the page.

A server examines the runs that it serves. A folder or a bucket is examined in this process.
"""

import json
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from monitor_client import connection, notices
from monitor_client.reading import sources
from monitor_client.reading.sources import Served
from monitor_core import lease
from monitor_core.health.examination import Memo, RunView, examine
from monitor_core.health.findings import Finding, Report, of_damage
from monitor_core.protocol import limits
from monitor_core.protocol.layout import LEASES, METADATA
from monitor_core.protocol.records import Series, Severity
from monitor_core.store.files import OnDisk, Place
from monitor_core.store.reader import RunReader
from monitor_core.store.record import RunRecord, Status, decode_group

_POLL_SECONDS = 0.2
_EXAMINATION_SECONDS = 3600.0
_UNCOMMITTED_SECONDS = 2 * limits.SILENT_SECONDS  # a busy server commits that much later
_UNATTENDED = (
    "Its record says that it is running, but nothing seems to be writing it. If its process has "
    "ended, `jax-monitor sync` sends the rows that it left."
)


@dataclass(frozen=True)
class FindingRecord:
    """One thing that is wrong with a run, as ``findings`` gives it.

    Each field from ``series`` to ``line`` is None where it does not apply.

    Attributes:
        kind: A word such as ``non_finite`` or ``r_hat``, which ``stop_on`` takes too.
        text: What is wrong.
        advice: What to try.
        severity: ``"problem"`` makes the verdict red, and ``"warning"`` makes it amber.
        series: The name of the series in which it was found.
        leaf: The leaf's path, which is "" for a bare array.
        element: The index in the flattened leaf.
        chain: The chain in which it was found.
        step: The step at which it was found.
        file: The source file, of a layer, or of the line at fault that ``trace_nans`` has found.
        line: The number of that line.
        consequences: The findings that this one has led to, which are not listed by themselves.
    """

    kind: str
    text: str
    advice: str
    severity: Severity = "problem"
    series: str | None = None
    leaf: str | None = None
    element: int | None = None
    chain: int | None = None
    step: int | None = None
    file: str | None = None
    line: int | None = None
    consequences: tuple["FindingRecord", ...] = ()


def findings(source: object) -> list[FindingRecord]:
    """Lists what is wrong with a run, gravest first.

    It waits until all the rows so far have been examined. Muted findings are left out. If the list
    is empty because the run could not be judged, a warning says why.

    >>> import monitor_client as mc
    >>> with mc.run() as run:
    ...     losses = [mc.snapshot("loss", x, step=n) for n, x in enumerate([2.0, float("nan")])]
    >>> [(each.kind, each.series, each.step) for each in mc.findings(run.url)]
    [('non_finite', 'loss', 1)]

    Args:
        source: As for ``open_run``. A folder or a bucket needs no server.
    """
    report, found = examined(sources.locate(source))
    if report.verdict == "not_judged":
        notices.warn(f"there are no findings, but the run was not judged. {why_not(report)}")
    return found


def examined(place: Place) -> tuple[Report, list[FindingRecord]]:
    if isinstance(place, Served):
        report = served_report(place)
        detail = json.loads(
            connection.request(place.server, "GET", connection.run_path(place.run_id))
        )
        layouts = {each["folder"]: Series.model_validate(each) for each in detail["layouts"]}
    else:
        run = RunReader(place)
        report = stored_report(run, stored_status(place, run.record), Memo())
        layouts = {folder: each.series for folder, each in run.series.items()}
    return report, [_record(finding, layouts) for finding in report.findings]


def why_not(report: Report) -> str:
    """Why a complete report is not a verdict."""
    return " ".join(report.unjudged)


def served_report(place: Served, wait: bool = True) -> Report:
    """Without ``wait``, what the server knows so far, as the page shows it."""
    path = f"{connection.run_path(place.run_id)}/health{'?present=true' * wait}"
    while True:
        answer = connection.request(place.server, "GET", path, _EXAMINATION_SECONDS)
        if (report := Report.model_validate_json(answer)).complete or not wait:
            return report
        time.sleep(_POLL_SECONDS)


def stored_report(run: RunReader, status: Status, memo: Memo) -> Report:
    if damage := run.find_damage():
        return of_damage(damage)
    frozen = replace(run.frozen, status=status)
    now = _clock_of_writer(run.place) if status == "running" else time.time()
    view = RunView.of(frozen, run.current, quiet_seconds=now - frozen.updated)
    (report,) = deque(examine(view, memo), maxlen=1)
    return report if status == run.record.status else _with_reason(report, _UNATTENDED)


def stored_status(place: Place, record: RunRecord) -> Status:
    """Only a server marks a run as lost, so a record can say "running" for ever."""
    if record.status != "running":
        return record.status
    if not isinstance(place, OnDisk):
        return "running" if abs(time.time() - record.updated) < _UNCOMMITTED_SECONDS else "lost"
    if lease.held([_lease_of(place)]):
        return "running"
    # It may have ended, and been let go, since that record was read.
    return "lost" if decode_group(place.fetch(METADATA))["status"] == "running" else "running"


def _clock_of_writer(place: Place) -> float:
    """This machine's may differ."""
    holder = lease.look(_lease_of(place)) if isinstance(place, OnDisk) else None
    return (holder and holder.clock) or time.time()


def _lease_of(place: OnDisk) -> Path:
    return place.path.resolve().parent / LEASES / place.run_id


def _with_reason(report: Report, reason: str) -> Report:
    return report.model_copy(update={"unjudged": [*report.unjudged, reason]})


def _record(finding: Finding, layouts: Mapping[str, Series]) -> FindingRecord:
    record = partial(
        FindingRecord,
        finding.kind,
        finding.text,
        finding.advice,
        finding.severity,
        file=finding.file,
        line=finding.line,
        consequences=tuple(_record(each, layouts) for each in finding.consequences),
    )
    if (evidence := finding.evidence) is None:
        return record(series=finding.series, leaf=finding.leaf)
    layout = layouts[evidence.folder]
    leaf = None if evidence.leaf is None else layout.leaves[evidence.leaf]
    return record(
        series=layout.name,
        leaf=leaf.path if leaf else None,
        element=evidence.element if leaf and leaf.shape else None,
        chain=evidence.chain,
        step=evidence.step,
    )
