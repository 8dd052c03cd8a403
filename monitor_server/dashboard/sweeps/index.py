"""Keeps every run ready to be searched, and finds out what its record does not say.

That is its health, the results of each lane of a sweep, and the results of a run that an earlier
release wrote, or that was too long to read during a commit. Each is worked out in the background
when a list first wants it, and kept in a note beside the run.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, Field, ValidationError

from monitor_core.analysis import Work
from monitor_core.analysis.lanes import Lanes
from monitor_core.analysis.search import Finder, Listed
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import Outcome, Results
from monitor_core.health import outcome
from monitor_core.health.findings import Report
from monitor_core.store.files import OutageError
from monitor_server.concurrency import cancel_all
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.diagnostics.checker import HealthChecker
from monitor_server.diagnostics.scheduler import OverloadedError, Scheduler
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_NOTE = "results"
_PATIENCE_SECONDS = 0.5
"""For which a list waits for what it lacks, before it goes without."""
_POLL_SECONDS = 0.02
_POLL_GROWTH = 1.2

_Key = tuple[str, float]


class _WorkedOut(BaseModel):
    state: str
    results: Results
    lanes: dict[int, Results] = Field(default_factory=dict)


class _Queue:
    """Does a job for one run after another."""

    def __init__(self, job: Callable[[RunSummary], Awaitable[None]]) -> None:
        self._job = job
        self._waiting: OrderedDict[str, RunSummary] = OrderedDict()
        self._task: asyncio.Task[None] | None = None

    def add(self, run: RunSummary, first: bool = False) -> None:
        self._waiting[run.id] = run
        if first:
            self._waiting.move_to_end(run.id, last=False)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    async def wait(self) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=_PATIENCE_SECONDS)

    async def close(self) -> None:
        await cancel_all([self._task] if self._task else [])

    async def _work(self) -> None:
        while self._waiting:
            _, run = self._waiting.popitem(last=False)
            try:
                await self._job(run)
            except Exception as error:  # the next list asks again
                _log.debug("run %s is passed over: %r", run.id, error)


class SearchIndex:
    def __init__(self, registry: Registry, scheduler: Scheduler, checker: HealthChecker) -> None:
        self.summaries: dict[str, RunSummary] = {}
        """The summaries of the runs in the latest finder."""
        self._registry = registry
        self._scheduler = scheduler
        self._checker = checker
        self._listed: dict[str, Listed] = {}
        self._runs: list[RunSummary] = []
        self._lagging = False
        """Whether the results of some may have changed while their summaries have not."""
        self._finder = self._lane_finder = Finder(())
        self._lanes: dict[_Key, tuple[Listed, _WorkedOut, list[Listed]]] = {}
        self._worked_out: dict[_Key, _WorkedOut] = {}
        self._tallies: dict[_Key, tuple[Tally, Outlines]] = {}
        """Of running runs, so that each row is read once."""
        self._outcomes: dict[_Key, tuple[object, Outcome]] = {}
        self._counting, self._judging = _Queue(self._count), _Queue(self._judge)

    async def finder(self, by_chain: bool = False, judged: bool = False) -> Finder:
        """Of all runs, newest first. It is the same object for as long as none has changed."""
        runs = await self._registry.summaries(allow_stale=True)
        if judged:
            await self._have_judged(runs, first=False)
        if by_chain and [run for run in runs if Lanes.of(run.described) and not self._counted(run)]:
            await self._counting.wait()
        if runs != self._runs or self._lagging:
            self._list(runs)
        return self._by_lane() if by_chain else self._finder

    def results(self, run: RunSummary, lagging: bool = False) -> Results | None:
        """None until they are worked out. With ``lagging``, those of fewer rows will do."""
        if run.results is not None:
            return run.results
        found = self._counted(run, lagging)
        return found.results if found else None

    async def outcomes(self, runs: Iterable[RunSummary]) -> dict[str, Outcome]:
        """By id, those that are known after a short wait. They go before the rest of the store."""
        await self._have_judged(runs := list(runs), first=True)
        return {run.id: found for run in runs if (found := self._outcome(run))}

    def note(self, run: RunSummary, report: Report) -> None:
        """Takes what the list shows from a run's health."""
        if report.complete or run.status == "running":
            new = _health_state(run), outcome.of(report)
            if self._outcomes.get(_key(run)) != new:
                self._outcomes[_key(run)], self._lagging = new, True

    def on_commit(self, run: LiveRun) -> None:
        """A sweep that has ended is about to be opened into its lanes."""
        if run.status != "running" and Lanes.of((summary := summaries.summary(run)).described):
            self._counted(summary)

    async def close(self) -> None:
        await self._counting.close()
        await self._judging.close()

    def _list(self, runs: list[RunSummary]) -> None:
        self._runs, self._lagging, listed = runs, any(run.results is None for run in runs), {}
        for run in runs:
            known, results = self._listed.get(run.id), self.results(run, run.status == "running")
            if not (known and self.summaries[run.id] is run and known.results is results):
                known = run.listed(results)
            found = self._outcome(run)
            listed[run.id] = known if known.outcome == found else replace(known, outcome=found)
        self._listed, self.summaries = listed, {run.id: run for run in runs}
        if tuple(listed.values()) != self._finder.runs:
            self._finder = Finder(listed.values())
            present = set(map(_key, runs))
            for kept in (self._worked_out, self._tallies, self._outcomes, self._lanes):
                for gone in kept.keys() - present:
                    del kept[gone]

    def _by_lane(self) -> Finder:
        """A sweep stands for its lanes until their results are known."""
        runs: list[Listed] = []
        for run in self._finder.runs:
            found = run.lanes and self._counted(self.summaries[run.id], run.status == "running")
            if not found or not run.lanes or len(found.lanes) != run.lanes.count:
                runs.append(run)
                continue
            if (known := self._lanes.get(_key(run))) is None or known[:2] != (run, found):
                known = self._lanes[_key(run)] = run, found, run.chains(found.lanes)
            runs += known[2]
        if tuple(runs) != self._lane_finder.runs:
            self._lane_finder = Finder(runs)
        return self._lane_finder

    def _outcome(self, run: RunSummary) -> Outcome | None:
        known = self._outcomes.get(_key(run))
        return known[1] if known and known[0] == _health_state(run) else None

    async def _have_judged(self, runs: list[RunSummary], first: bool) -> None:
        if lacking := [run for run in runs if run.status == "running" or not self._outcome(run)]:
            for run in lacking:
                self._judging.add(run, first)
            await self._judging.wait()

    async def _judge(self, run: RunSummary) -> None:
        """One examination at a time, since a whole store may be waiting."""
        pause = _POLL_SECONDS  # it grows, since each look lists the run's files
        while not (report := await self._checker.report(run)).complete and run.status != "running":
            await asyncio.sleep(pause)
            pause = min(_POLL_GROWTH * pause, _PATIENCE_SECONDS)
            run = summaries.summary(await self._registry.get(run.id))
        self.note(run, report)

    def _counted(self, run: RunSummary, lagging: bool = False) -> _WorkedOut | None:
        known = self._worked_out.get(_key(run))
        if known and known.state == _state(run):
            return known
        self._counting.add(run)
        return known if lagging else None

    async def _count(self, run: RunSummary) -> None:
        try:
            found = await asyncio.to_thread(self._read_note, run) or await self._work_out(run)
        except (UnknownRunError, OutageError, OverloadedError):
            raise
        except Exception as error:  # its health says what is damaged
            _log.warning("the results of run %s cannot be worked out: %r", run.id, error)
            found = _WorkedOut(state=_state(run), results={})
        self._worked_out[_key(run)] = found

    async def _work_out(self, run: RunSummary) -> _WorkedOut:
        frozen, state = (await self._registry.get(run.id)).freeze(), _state(run)
        fresh = Tally(), Outlines(Cache.of(self._registry.store, frozen))
        tally, outlines = self._tallies.pop(_key(run), fresh)

        def as_json() -> Work[str]:
            current = outlines.current(frozen)
            results = yield from tally.results(current)
            lanes = (yield from tally.by_chain(current)) if current.lanes else {}
            return _WorkedOut(state=state, results=results, lanes=lanes).model_dump_json()

        live = run.status == "running"
        text = await self._scheduler.answer((_NOTE, _key(run)), state, live, as_json)
        if live:
            self._tallies[_key(run)] = tally, outlines
        else:
            await asyncio.to_thread(self._write_note, run.id, text.encode())
        return _WorkedOut.model_validate_json(text)

    def _read_note(self, run: RunSummary) -> _WorkedOut | None:
        with suppress(OSError, ValidationError):
            kept = self._registry.store.read_note(run.id, _NOTE) or ""
            found = _WorkedOut.model_validate_json(kept)
            return found if found.state == _state(run) else None
        return None

    def _write_note(self, run_id: str, data: bytes) -> None:
        with suppress(OSError):  # that costs only time
            if self._registry.store.has(run_id):
                self._registry.store.revise_note(run_id, _NOTE, lambda _: data)


def _key(run: RunSummary | Listed) -> _Key:
    """A deleted run's id can be used again."""
    return run.id, run.started


def _state(run: RunSummary) -> str:
    """What its results depend on."""
    inputs = run.health_inputs
    rest = inputs and (inputs.last_attempt, inputs.described)
    return repr((run.started, run.rows, run.damaged, rest))


def _health_state(run: RunSummary) -> object:
    """What a running run's health said a moment ago will do."""
    return None if run.status == "running" else (run.status, run.damaged, run.health_inputs)
