"""Examines the runs that someone is looking at, in the background, and remembers what it found."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from monitor_client.analysis.rows import Rows
from monitor_server.dashboard.cache import Cache
from monitor_server.dashboard.chores import Chores, Job
from monitor_server.dashboard.health import course, sampling, scan
from monitor_server.dashboard.health.findings import Finding, Kind, Report
from monitor_server.dashboard.health.scan import Scan
from monitor_server.dashboard.sampler.draws import Source
from monitor_server.dashboard.views.picture import unreadable
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunSummary
from monitor_server.store.files import OutageError

_KEPT = 4096
_SAVE_SECONDS = 5.0
_AGAIN_SECONDS = 1.0
_CACHE_KEY = "health"
# Proposals that overflow are routine while a sampler finds its step size.
_ROUTINELY_ODD = "warmup_sample_stats"


class _Notes(BaseModel):
    """What need not be worked out again."""

    scans: dict[str, Scan] = Field(default_factory=dict)
    samplers: dict[str, tuple[str, Report]] = Field(default_factory=dict)
    """For each folder, what was judged and the verdict."""


@dataclass
class _Case:
    report: Report = field(default_factory=Report)
    version: object = None
    """Of the run, when the examination behind ``report`` began."""
    ended_at: float = 0.0
    updated: float | None = None
    changed_at: float = 0.0


@dataclass(frozen=True)
class _Moment:
    """What an examination needs of a run, taken on the event loop."""

    version: object
    live: bool
    rows: dict[str, Rows]
    samplers: list[Source]
    quiet: float
    slowest_iteration: float


def _version(summary: RunSummary) -> object:
    return summary.started, summary.rows, summary.status


class Examiner:
    def __init__(self, chores: Chores) -> None:
        self._chores = chores
        self._cases: dict[tuple[str, int | None], _Case] = {}

    def latest(self, summary: RunSummary, warmup: int | None) -> tuple[Report, bool]:
        """What is known, and whether it is time to ``examine`` the run again."""
        case = self._cases.get((summary.id, warmup), _Case())
        idle = _job_name(summary.id, warmup) not in self._chores
        if summary.status == "running":
            return case.report, idle and time.monotonic() - case.ended_at > _AGAIN_SECONDS
        if case.version == _version(summary):
            return case.report, False
        return case.report.model_copy(update={"complete": False}), idle

    def examine(self, run: LiveRun, summary: RunSummary, warmup: int | None, cache: Cache) -> None:
        case = self._cases[run.id, warmup] = self._cases.pop((run.id, warmup), _Case())
        if len(self._cases) > _KEPT:
            del self._cases[next(iter(self._cases))]
        self._chores.submit(
            _job_name(run.id, warmup),
            lambda: _examination(case, _moment(run, summary, case), warmup, cache),
        )


def _job_name(run_id: str, warmup: int | None) -> str:
    return f"the examination of run {run_id} from step {warmup}"


def _moment(run: LiveRun, summary: RunSummary, case: _Case) -> _Moment:
    record, series = run.ledger.record, run.ledger.stored.series
    rows = {folder: run.ledger.rows(folder) for folder in record.commit.series}
    latest = {series[folder].series.name: folder for folder in rows}
    samplers = [
        Source.of(run, folder)
        for name, folder in latest.items()
        if sampling.holds_draws(
            name, sum(b - a + 1 for a, b in record.commit.series[folder].chains)
        )
    ]
    # The client's clock may be behind this one, so news that was seen to arrive counts too.
    if case.updated not in (None, record.updated):
        case.changed_at = time.time()
    case.updated = record.updated
    bars = [bar for chains in record.bars.values() for bar in chains.values()]
    going = [bar for bar in bars if bar.done != bar.total]
    live = summary.status == "running"
    expected = live and bool(going if bars else rows)
    quiet = time.time() - max(record.updated, case.changed_at) if expected else 0.0
    slowest = max((1 / bar.rate for bar in going if bar.rate), default=0.0)
    return _Moment(_version(summary), live, rows, samplers, quiet, slowest)


def _examination(case: _Case, moment: _Moment, warmup: int | None, cache: Cache) -> Job:
    notes = _Notes()
    with suppress(ValidationError):
        notes = _Notes.model_validate_json(cache.read(_CACHE_KEY) or b"{}")
    report, saved, saved_at = Report(), notes.model_dump_json(), time.monotonic()
    checks = _checks(moment, warmup, notes, report)
    while not report.complete:
        try:
            with np.errstate(all="ignore"):
                next(checks)
        except StopIteration:
            report.complete = True
        except OutageError:
            raise  # the next to ask starts it again
        except Exception as error:
            trouble = Finding(
                kind="unreadable",
                title="unreadable",
                text="The run could not be examined in full.",
                advice=unreadable(error),
                evidence=None,
            )
            report.findings, report.complete = [*report.findings, trouble], True
        if report.complete or not case.report.complete:
            found = filter(None, [scan.finding(notes.scans, moment.rows), *report.findings])
            gravest = sorted(found, key=lambda each: get_args(Kind).index(each.kind))
            case.report = report.model_copy(update={"findings": gravest})
        if report.complete or time.monotonic() - saved_at > _SAVE_SECONDS:
            if (text := notes.model_dump_json()) != saved:
                cache.write(_CACHE_KEY, text.encode())
            saved, saved_at = text, time.monotonic()
        if not report.complete:
            yield
    case.version, case.ended_at = moment.version, time.monotonic()


def _checks(moment: _Moment, warmup: int | None, notes: _Notes, report: Report) -> Job:
    """The quick ones first. The scans leave their results in ``notes``."""
    found = [course.stall(moment.quiet, moment.slowest_iteration, moment.rows)]
    found += [course.blow_up(folder, rows) for folder, rows in moment.rows.items()]
    report.findings += filter(None, found)
    for source in moment.samplers:
        judged = repr((source.version, warmup, moment.live))
        if notes.samplers.get(source.folder, ("",))[0] != judged:
            verdict = Report()
            yield from sampling.examine(source, warmup, moment.live, verdict)
            notes.samplers[source.folder] = judged, verdict
        report.findings += notes.samplers[source.folder][1].findings
        report.notes += notes.samplers[source.folder][1].notes
    for folder, rows in sorted(moment.rows.items(), key=lambda pair: _bytes(pair[1])):
        if not rows.stored.series.name.endswith(_ROUTINELY_ODD):
            yield from notes.scans.setdefault(folder, Scan()).advance(rows)


def _bytes(rows: Rows) -> int:
    return rows.count * sum(leaf.nbytes for leaf in rows.stored.series.leaves)
