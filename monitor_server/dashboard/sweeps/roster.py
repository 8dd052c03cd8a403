"""Keeps every run ready to be searched, and works out the results that a record lacks.

Those are of runs that an earlier release wrote, or that were too long to read during a commit.
They are worked out once, when a list first wants them, and kept in a note beside the run.
"""

import asyncio
import logging
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from monitor_core.analysis import Work
from monitor_core.analysis.listed import Listed
from monitor_core.analysis.search import Finder
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import Results
from monitor_core.store.files import OutageError
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.outlines import Outlines
from monitor_server.diagnostics.scheduler import OverloadedError, Scheduler
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_NOTE = "results"


class _WorkedOut(BaseModel):
    state: str
    results: Results


class Roster:
    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self.summaries: dict[str, RunSummary] = {}
        """Those of the latest finder."""
        self._registry = registry
        self._scheduler = scheduler
        self._listed: dict[str, Listed] = {}
        self._runs: list[RunSummary] = []
        self._lagging = False
        """Whether the results of some may change while their summaries do not."""
        self._finder = Finder(())
        self._worked_out: dict[str, _WorkedOut] = {}
        self._wanted: dict[str, RunSummary] = {}
        self._task: asyncio.Task[None] | None = None

    async def finder(self) -> Finder:
        """Of all runs, newest first. It is the same object for as long as none has changed."""
        runs, listed = await self._registry.summaries(at_a_glance=True), {}
        if runs == self._runs and not self._lagging:
            return self._finder
        self._runs, self._lagging = runs, any(run.results is None for run in runs)
        for run in runs:
            known, results = self._listed.get(run.id), run.results
            if results is None:
                results = self.results(run, lagging=run.status == "running")
            same = known and self.summaries[run.id] is run and known.results is results
            listed[run.id] = known if known and same else run.listed(results)
        self._listed, self.summaries = listed, {run.id: run for run in runs}
        if tuple(listed.values()) != self._finder.runs:
            self._finder = Finder(listed.values())
            self._worked_out = {id_: x for id_, x in self._worked_out.items() if id_ in listed}
        return self._finder

    def results(self, run: RunSummary, lagging: bool = False) -> Results | None:
        """None until they are worked out. With ``lagging``, those of fewer rows will do."""
        if run.results is not None:
            return run.results
        known = self._worked_out.get(run.id)
        if known and known.state == _state(run):
            return known.results
        self._wanted[run.id] = run
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
        return known.results if known and lagging else None

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _work(self) -> None:
        while self._wanted:
            run = next(iter(self._wanted.values()))
            try:
                found = await asyncio.to_thread(self._read_note, run) or await self._work_out(run)
                self._worked_out[run.id] = found
            except (UnknownRunError, OutageError, OverloadedError):
                pass  # the next list asks again
            except Exception as error:  # its health says what is damaged
                _log.warning("the results of run %s cannot be worked out: %r", run.id, error)
                self._worked_out[run.id] = _WorkedOut(state=_state(run), results={})
            del self._wanted[run.id]

    async def _work_out(self, run: RunSummary) -> _WorkedOut:
        frozen, state = (await self._registry.get(run.id)).freeze(), _state(run)

        def as_json() -> Work[str]:
            current = Outlines(Cache.of(self._registry.store, frozen)).current(frozen)
            results = yield from Tally().results(current)
            return _WorkedOut(state=state, results=results).model_dump_json()

        live = run.status == "running"
        text = await self._scheduler.answer((_NOTE, run.id), state, live, as_json)
        if not live:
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


def _state(run: RunSummary) -> str:
    return repr((run.started, run.rows, run.terms and run.terms.described))
