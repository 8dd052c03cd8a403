"""The list of runs: one page of it or of its groups, and the index that it searches."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta, timezone
from functools import lru_cache
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from monitor_core.analysis import Work
from monitor_core.analysis.search import QUERY_CHARS, Finder, Listed, QueryError, ordered
from monitor_core.analysis.tally import Tally
from monitor_core.analysis.values import Results
from monitor_core.health.findings import Report
from monitor_core.store.files import OutageError
from monitor_server.concurrency import cancel_all
from monitor_server.dashboard.sweeps import tables
from monitor_server.dashboard.sweeps.tables import Cell, ListColumn, RunGroup
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.diagnostics.scheduler import OverloadedError, Scheduler
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_PAGE_RUNS = 100
_KEYS = 256
_NOTE_CHARS = 200
_DAY_MINUTES = 24 * 60

_ordered = lru_cache(maxsize=8)(ordered)  # an open page asks for the same each second

Keys = Annotated[list[str], Field(default_factory=list, max_length=_KEYS)]

_NOTE = "results"


class RunChoice(BaseModel):
    """Which runs, and how they are grouped."""

    query: str = Field(default="", max_length=QUERY_CHARS)
    status: str = ""
    zone: int | None = Field(
        default=None,
        gt=-_DAY_MINUTES,
        lt=_DAY_MINUTES,
        description="Of the query's dates, in minutes east of UTC.",
    )
    group: Keys = Field(description="Keys to group by, or * for all settings but the seed.")

    def among(self, finder: Finder) -> tuple[Listed, ...]:
        """Raises QueryError."""
        runs = finder.find(self.query, self._zone())
        return tuple(run for run in runs if run.status == self.status) if self.status else runs

    def unmet(self, finder: Finder) -> list[str]:
        return [str(term) for term in finder.unmet(self.query, self._zone())]

    def _zone(self) -> timezone | None:
        return None if self.zone is None else timezone(timedelta(minutes=self.zone))


class ListRequest(RunChoice):
    order: str = Field(default="-started", description="A key, after a minus if it falls.")
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=_PAGE_RUNS, ge=1, le=_PAGE_RUNS)
    column: Keys = Field(description="By default, settings that differ and a few results.")
    choices: bool = Field(default=False, description="Whether to name all that can be shown.")
    everyone: bool = Field(default=False, description="Whether to name every run that matches.")


class FoundRun(RunSummary):
    note: str = Field(default="", description="Its beginning.")
    cells: dict[str, Cell]


class MatchingRun(BaseModel):
    id: str
    name: str
    status: str
    tags: list[str]


class Listing(BaseModel):
    runs: list[FoundRun] = Field(default_factory=list)
    groups: list[RunGroup] = Field(default_factory=list)
    group_count: int = 0
    columns: list[ListColumn] = Field(default_factory=list)
    differing: list[str] = Field(default_factory=list, description="The keys of such settings.")
    settings: list[str] = Field(default_factory=list, description="Keys, if choices were asked.")
    results: list[str] = Field(default_factory=list, description="Names, likewise.")
    everyone: list[MatchingRun] | None = None
    matches: int = 0
    total: int
    unknown: int = Field(description="The runs whose results are still being worked out.")
    problem: str | None = Field(default=None, description="What is wrong with the query.")
    unmet: list[str] = Field(default_factory=list, description="Its terms that no run meets.")
    health: dict[str, Report] = Field(default_factory=dict)


def page_of(finder: Finder, summaries: Mapping[str, RunSummary], asked: ListRequest) -> Listing:
    unknown = sum(run.results is None for run in finder.runs)
    page = Listing(total=len(finder.runs), unknown=unknown)
    try:
        runs = asked.among(finder)
    except QueryError as error:
        page.problem = str(error)
        return page
    found = tables.survey(runs)
    page.matches, page.differing = len(runs), found.differing
    if not runs:
        page.unmet = asked.unmet(finder)
    if asked.choices:
        page.settings, page.results = found.settings, found.results
    if asked.everyone:
        page.everyone = [MatchingRun.model_validate(run, from_attributes=True) for run in runs]

    name, descending = asked.order.removeprefix("-"), asked.order.startswith("-")
    order = [name] if tables.is_result(name) else next(iter(finder.meanings(name)), [name])
    has = lambda key: any(run.value(key) is not None for run in runs)
    mentioned = filter(has, [*finder.keys_in(asked.query), *order])
    page.columns = tables.arranged([*(asked.column or found.usual_columns()), *mentioned][:_KEYS])
    part = slice(asked.offset, asked.offset + asked.limit)

    if asked.group:
        keys = tables.keys_for(runs, asked.group)
        results = [column for column in page.columns if column.kind == "result"]
        parted = tables.partition(runs, keys)
        if order[0] in (tables.BY_SIZE, *keys, *(column.key for column in results)):
            parted = tables.in_order(parted, order[0], descending)
        page.columns = [*map(ListColumn.of, keys), *results]
        page.groups = tables.described(parted, keys, [column.key for column in results])[part]
        page.group_count = len(parted)
        return page

    shown = _ordered(runs, tuple(order), descending)[part]
    cells = tables.cells_of(shown, [column.key for column in page.columns])
    page.runs = [
        FoundRun.model_validate(dict(summaries[run.id], note=run.note[:_NOTE_CHARS], cells=own))
        for run, own in zip(shown, cells, strict=True)
    ]
    return page


class _WorkedOut(BaseModel):
    state: str
    results: Results


class SearchIndex:
    """Keeps every run ready to be searched, and works out the results that a record lacks.

    Those are of runs that an earlier release wrote, or that were too long to read during a commit.
    They are worked out once, when a list first wants them, and kept in a note beside the run.
    """

    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self.summaries: dict[str, RunSummary] = {}
        """The summaries of the runs in the latest finder."""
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
        runs, listed = await self._registry.summaries(allow_stale=True), {}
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
        await cancel_all([self._task] if self._task else [])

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
    return repr((run.started, run.rows, run.health_inputs and run.health_inputs.described))
