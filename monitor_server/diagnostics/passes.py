"""The passes of the health checks over one run, and what they have found so far.

Each lane makes its own passes, and has its own memo. A report combines the latest result of every
check, so a finding of the quick lane shows while the slow one is at work.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, get_args

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentRun
from monitor_core.checks import non_finite
from monitor_core.health import convergence as criteria
from monitor_core.health import examination, sampler, summary
from monitor_core.health.examination import CheckOrder, Lane, Memo, RunView
from monitor_core.health.findings import Finding, Report
from monitor_core.protocol.messages import Alert, Converged, Convergence
from monitor_core.protocol.records import Cause, Description, Scope
from monitor_core.store.record import FrozenRun
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.runs.live import Diagnosis, Occurrence

_REPEAT_SECONDS: dict[Lane, float] = {"quick": 0.2, "slow": 1.0}
_QUIET_REPEAT_SECONDS = 2.0
"""For the quick lane while no rows come, since silence can be a finding too."""
_PATIENCE_SECONDS = 0.5
_SAVE_SECONDS = 5.0


class _Inputs(NamedTuple):
    """The state of the run that a pass has read."""

    described: Mapping[str, Description]
    muted: frozenset[Scope]
    status: str
    causes: tuple[Cause, ...]
    series: int
    rows: int
    last_attempt: int
    done: int
    """The sum of its progress bars, which say when a fit has ended."""

    @classmethod
    def of(cls, run: FrozenRun) -> Self:
        counts = len(run.rows), run.row_count, run.last_attempt
        done = sum(bar.done for own in run.bars.values() for bar in own.values())
        return cls(run.described, run.muted, run.status, run.causes, *counts, done)

    def stands_for(self, now: Self) -> bool:
        """Whether a pass over these inputs is still good. A live run may have more rows since."""
        moved_on = self._replace(rows=now.rows, last_attempt=now.last_attempt, done=now.done)
        return now == (moved_on if now.status == "running" else self)


class _CheckResults(NamedTuple):
    """The latest results of a lane's checks. Its thread replaces it whole."""

    parts: Mapping[CheckOrder, Report] = {}
    occurrences: Mapping[Scope, Occurrence] = {}
    described: Mapping[str, Description] = {}


@dataclass
class _Passes:
    results: _CheckResults = field(default_factory=_CheckResults)
    whole: _Inputs | None = None
    """What the last complete pass has read."""
    last: tuple[Mapping[CheckOrder, Report], Mapping[str, int]] = ({}, {})
    """What that pass has found, which is all of one moment, and the fits that had ended by then."""
    wanted: _Inputs | None = None
    begun_at: float = -math.inf
    cut_short: int = 0
    """How many in a row have given way to a fresh one."""
    outlines: Outlines | None = None
    memo: bytes | None = None
    saved_at: float = -math.inf


class RunHealth:
    """What the server knows of one run's health.

    It lives on the event loop. Only the work that ``examine`` returns runs on a lane's thread.
    """

    def __init__(self, cache: Cache, warmup: int | None) -> None:
        self._cache = cache
        self.warmup = warmup
        self._lanes: dict[Lane, _Passes] = {lane: _Passes() for lane in get_args(Lane)}
        self._convergence = ConvergenceCheck()
        self._updated: float | None = None
        self._changed_at = 0.0

    def __str__(self) -> str:
        return f"the examination of run {self._cache.folder.name}"

    def fork(self) -> "RunHealth":
        """A copy that starts from the same memos, and makes passes of its own."""
        other = RunHealth(self._cache, self.warmup)
        other._updated, other._changed_at = self._updated, self._changed_at
        other._lanes = {lane: _Passes(memo=passes.memo) for lane, passes in self._lanes.items()}
        return other

    def reset_quiet_time(self) -> None:
        """Call while the run's process cannot reach the server, or it would seem stalled."""
        self._changed_at = time.time()

    def due(self, run: FrozenRun) -> list[Lane]:
        """The lanes that should make a pass now."""
        inputs, due = _Inputs.of(run), []
        for lane, passes in self._lanes.items():
            passes.wanted, waited = inputs, time.monotonic() - passes.begun_at
            if passes.whole != inputs:
                pressing = run.status != "running" or passes.results.described != run.described
                if pressing or waited >= _REPEAT_SECONDS[lane]:
                    due.append(lane)
            elif lane == "quick" and run.status == "running" and waited >= _QUIET_REPEAT_SECONDS:
                due.append(lane)
        return due

    def examine(
        self,
        lane: Lane,
        run: FrozenRun,
        on_results: Callable[[], object],
        criterion: Converged | None = None,
    ) -> Work[None]:
        """One pass. The slow lane's begins with the ``criterion`` that a writer stops on."""
        passes, inputs = self._lanes[lane], _Inputs.of(run)
        if passes.whole == inputs and run.status != "running":  # asked for again while under way
            return
        passes.wanted, passes.begun_at = inputs, time.monotonic()
        passes.outlines = passes.outlines or Outlines(self._cache)
        view = self._view(run, passes.outlines.current(run))
        # A fresh one each time, since a pass that is cut short leaves work under way in it.
        memo = Memo(passes.memo or self._cache.read(f"{lane} health"))
        try:
            work = _pass(passes, lane, inputs, run, view, memo, on_results)
            if criterion and lane == "slow":
                current = passes.outlines.current
                work = _after(self._convergence.check(criterion, run, view, memo, current), work)
            for _ in work:
                if time.monotonic() > max(passes.saved_at, passes.begun_at) + _SAVE_SECONDS:
                    self._save(lane, memo.dump())
                yield
                if _is_outdated(passes, lane, inputs):
                    passes.cut_short += 1
                    break
            else:
                passes.cut_short = 0
        finally:
            before, passes.memo = passes.memo, memo.dump()
        ended = run.status != "running"
        if ended or (passes.memo != before and time.monotonic() > passes.saved_at + _SAVE_SECONDS):
            self._save(lane, passes.memo)
        if ended:
            passes.outlines = passes.memo = None

    def diagnose(self, run: FrozenRun) -> Diagnosis:
        """It reads no rows."""
        inputs, lanes = _Inputs.of(run), self._lanes.values()
        complete = all(passes.whole and passes.whole.stands_for(inputs) for passes in lanes)
        results = [each for passes in lanes if (each := passes.results).described == run.described]
        view = self._view(run, Outlines(self._cache).current(run))
        found = examination.combine({p: part for each in results for p, part in each.parts.items()})
        report = (examination.conclude if complete else examination.unmuted)(view, found)
        known = {scope: one for each in results for scope, one in each.occurrences.items()}
        last = examination.combine({p: part for each in lanes for p, part in each.last[0].items()})
        ended = self._lanes["slow"].last[1] if complete else {}
        return Diagnosis(
            report=report,
            summaries=list(summary.summaries(examination.unmuted(view, last), ended)),
            occurrences=[
                _led_to(known[each.scope], each) for each in report.findings if each.scope in known
            ],
            convergence=self._convergence.convergence,
            lacks_draws=self._convergence.lacks_draws,
            final=complete and run.status != "running",
        )

    def _view(self, run: FrozenRun, current: CurrentRun) -> RunView:
        # The client's clock may be behind this one, so a change that was seen to arrive counts too.
        if self._updated is not None and run.updated > self._updated:
            self._changed_at = time.time()
        self._updated = max(run.updated, self._updated or run.updated)
        quiet_seconds = time.time() - max(run.updated, self._changed_at)
        return RunView.of(run, current, quiet_seconds, self.warmup)

    def _save(self, lane: Lane, memo: bytes) -> None:
        self._cache.write(f"{lane} health", memo)
        self._lanes[lane].saved_at = time.monotonic()


def _pass(
    passes: _Passes,
    lane: Lane,
    inputs: _Inputs,
    run: FrozenRun,
    view: RunView,
    memo: Memo,
    on_results: Callable[[], object],
) -> Work[None]:
    earlier = passes.results if passes.results.described == run.described else _CheckResults()
    standing: dict[CheckOrder, Report] = dict(earlier.parts)
    parts: dict[CheckOrder, Report] = {}

    def publish() -> None:
        # What a check found before stands until it has ended, so that findings do not flicker.
        merged = standing | {p: _with(part, standing.get(p)) for p, part in parts.items()}
        findings = (finding for part in parts.values() for finding in part.findings)
        new = {finding.scope: _occurrence(finding, run, view) for finding in findings}
        scopes = {finding.scope for part in merged.values() for finding in part.findings}
        kept = {scope: each for scope, each in earlier.occurrences.items() if scope in scopes}
        passes.results = _CheckResults(merged, kept | new, run.described)

    unpublished = False
    for place, found, ended in examination.take_turns(view, memo, lane):
        if found is not None and found != parts.get(place):
            parts[place], unpublished = found, True
        if ended and place in standing:
            del standing[place]
            unpublished = True
        # A check may revise its first result, so a short pass publishes only at its end.
        if unpublished and (
            passes.cut_short or time.monotonic() > passes.begun_at + _PATIENCE_SECONDS
        ):
            publish()
            on_results()
            unpublished = False
        yield
    standing.clear()
    publish()
    passes.last = parts, summary.ended(examination.combine(parts), view.current)
    passes.whole = inputs
    on_results()


def _after(first: Work[None], work: Work[None]) -> Work[None]:
    with suppress(Exception):  # the checks will meet that too, and report it
        yield from first
    yield from work


def _is_outdated(passes: _Passes, lane: Lane, inputs: _Inputs) -> bool:
    """Whether a pass should give way to a fresh one, which goes on from its memo."""
    wanted = passes.wanted or inputs
    if (wanted.described, wanted.status) != (inputs.described, inputs.status):
        return True
    # Catching up with a large series must not keep the quick lane from the new rows of a small
    # one. Its patience goes 1, 2, 1, 4, 1, 2, 1, 8, so that work of any length ends at some time.
    nth = passes.cut_short + 1
    impatient = time.monotonic() > passes.begun_at + _PATIENCE_SECONDS * (nth & -nth)
    return lane == "quick" and wanted != inputs and impatient


def _with(part: Report, earlier: Report | None) -> Report:
    if earlier is None:
        return part
    scopes = {finding.scope for finding in part.findings}
    kept = [finding for finding in earlier.findings if finding.scope not in scopes]
    return earlier.model_copy(update={"findings": [*part.findings, *kept]})


def _occurrence(finding: Finding, run: FrozenRun, view: RunView) -> Occurrence:
    latest = since = run.last_attempt
    evidence = finding.evidence
    if latest and evidence and finding.series:
        tracks = view.current[evidence.folder].tracks
        latest = since = int(tracks.attempt.max())
        if evidence.step is not None and evidence.chain is not None:
            showing = (tracks.chain == evidence.chain) & (tracks.first_step <= evidence.step)
            since = int(tracks.attempt[showing].max(initial=0))
    scope = non_finite.identity(view, sampler.identity(view, finding))
    alert = Alert(
        scope=scope,
        attempt=latest,
        text=finding.text,
        advice=finding.advice,
        severity=finding.severity,
    )
    return Occurrence(alert=alert, since=since)


def _led_to(occurrence: Occurrence, finding: Finding) -> Occurrence:
    kinds = tuple(each.kind for each in finding.consequences)
    alert = occurrence.alert.model_copy(update={"consequences": kinds})
    return Occurrence(alert=alert, since=occurrence.since)


class ConvergenceCheck:
    """Holds a run's draws to the ``Converged`` that its writer stops on, on the slow lane's thread.

    Estimates wander, and a loop that stopped at the first good one would stop on luck. So the
    criterion must hold on two checks in a row, with new draws between them.
    """

    def __init__(self) -> None:
        self.convergence: Convergence | None = None
        self.lacks_draws = False
        self._last: tuple[object, int] | None = None
        """The fit of the last check, and its draws in a chain, if the criterion held."""

    def check(
        self,
        criterion: Converged,
        run: FrozenRun,
        view: RunView,
        memo: Memo,
        current: Callable[[FrozenRun], CurrentRun],
    ) -> Work[None]:
        every = [each.draws for each in (yield from sampler.samplers(view, memo))]
        self.lacks_draws = not (every or view.current.with_role("warmup"))
        if not (view.live and every):
            self.convergence = self._last = None
            return
        # A fit that had ended when another began under another name will not get any better.
        begun = max(each.tracks.start_time.min() for each in every)
        going = [each for each in every if each.tracks.end_time.max() >= begun]
        if earlier := {each.name for each in every} - {each.name for each in going}:
            described = {**run.described, **dict.fromkeys(earlier, Description(draws=False))}
            view = replace(view, current=current(replace(run, described=described)))
        reached = yield from criteria.reached(view, memo, criterion.ess, criterion.r_hat)
        fit = criterion, [(each.folder, each.tracks.attempt.max()) for each in going]
        last, self._last = self._last, (fit, reached.draws) if reached else None
        if not (reached and last and last[0] == fit):
            self.convergence = None
        elif reached.draws > last[1]:
            self.convergence = Convergence(
                series=tuple(each.name for each in going),
                chains=reached.chains,
                draws=reached.draws,
                ess=reached.ess,
                r_hat=reached.r_hat,
                until=min(each.tracks.end_time.max() for each in going),
            )
