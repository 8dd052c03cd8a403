"""The list of runs: one page of it, or of its groups."""

from collections.abc import Mapping
from datetime import timedelta, timezone
from functools import lru_cache
from typing import Annotated

from pydantic import BaseModel, Field

from monitor_core.analysis import search
from monitor_core.analysis.search import QUERY_CHARS, Finder, Listed, QueryError, ordered
from monitor_core.health.findings import Report
from monitor_server.dashboard.sweeps import tables
from monitor_server.dashboard.sweeps.groups import BY_SIZE, Groups, RunGroup
from monitor_server.dashboard.sweeps.tables import Cell, ListColumn, Members
from monitor_server.runs.summaries import RunSummary

_PAGE_RUNS = 100
_KEYS = 256
_NOTE_CHARS = 200
_DAY_MINUTES = 24 * 60

_ordered = lru_cache(maxsize=8)(ordered)  # an open page asks for the same each second

Keys = Annotated[list[str], Field(default_factory=list, max_length=_KEYS)]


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
    by_chain: bool = Field(default=False, description="Whether a sweep's lanes stand for it.")

    @property
    def asks_of_health(self) -> bool:
        try:
            return search.asks_of_health(self.query)
        except QueryError:  # the page says so
            return False

    def among(self, finder: Finder) -> tuple[Listed, ...]:
        """Raises QueryError."""
        runs = finder.find(self.query, self._zone())
        return tuple(run for run in runs if run.status == self.status) if self.status else runs

    def grouped(self, finder: Finder, found: Members) -> Groups:
        pool = finder.find(self.query, self._zone(), however_they_did=True)
        return Groups.of(found, pool, self.group)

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

    @property
    def asks_of_health(self) -> bool:
        return super().asks_of_health or any(map(search.is_of_health, [self.order, *self.column]))


class FoundRun(RunSummary):
    key: str = Field(description="Its id or, for a lane, id/chain.")
    chain: int | None = Field(description="If it is one lane of a sweep.")
    lanes: int | None = Field(description="How many the sweep has.")
    lane_name: str | None = Field(description="Of a whole sweep, that of its best group.")
    note: str = Field(default="", description="Its beginning.")
    cells: dict[str, Cell]


class MatchingRun(BaseModel):
    key: str
    id: str
    name: str
    status: str
    tags: list[str]


class Listing(BaseModel):
    runs: list[FoundRun] = Field(default_factory=list)
    groups: list[RunGroup] = Field(default_factory=list)
    group_count: int = 0
    members: int = Field(default=0, description="The runs in all groups, found or not.")
    columns: list[ListColumn] = Field(default_factory=list)
    differing: list[str] = Field(default_factory=list, description="The keys of such settings.")
    settings: list[str] = Field(default_factory=list, description="Keys, if choices were asked.")
    results: list[str] = Field(default_factory=list, description="Names, likewise.")
    figures: list[str] = Field(default_factory=list, description="Results that health gives.")
    everyone: list[MatchingRun] | None = None
    matches: int = 0
    total: int
    sweeps: bool = Field(description="Whether any run has lanes.")
    unknown: int = Field(description="The runs whose results are still being worked out.")
    problem: str | None = Field(default=None, description="What is wrong with the query.")
    unmet: list[str] = Field(default_factory=list, description="Its terms that no run meets.")
    health: dict[str, Report] = Field(default_factory=dict)


def page_of(finder: Finder, summaries: Mapping[str, RunSummary], asked: ListRequest) -> Listing:
    judged = asked.asks_of_health
    unknown = {
        run.id
        for run in finder.runs
        if run.results is None
        or (judged and not run.outcome)
        or (asked.by_chain and run.lanes and run.chain is None)
    }
    sweeps = any(run.lanes for run in finder.runs)
    page = Listing(total=len(finder.runs), sweeps=sweeps, unknown=len(unknown))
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
        page.settings, page.results, page.figures = found.settings, found.results, found.figures
    if asked.everyone:
        page.everyone = [MatchingRun.model_validate(run, from_attributes=True) for run in runs]

    name, descending = asked.order.removeprefix("-"), asked.order.startswith("-")
    order = [name] if tables.is_result(name) else next(iter(finder.meanings(name)), [name])
    has = lambda key: any(run.value(key) is not None for run in runs)
    mentioned = filter(has, [*finder.keys_in(asked.query), *order])
    keys = tables.arranged([*(asked.column or found.usual_columns()), *mentioned][:_KEYS])
    part = slice(asked.offset, asked.offset + asked.limit)

    if asked.group:
        groups = asked.grouped(finder, runs)
        results = [key for key in keys if not key.startswith(search.CONFIG)]
        if order[0] in (BY_SIZE, *groups.texts, *results):
            groups = groups.in_order(order[0], descending)
        page.columns = found.columns([*groups.texts, *results])
        page.groups, page.group_count = groups.described(results)[part], len(groups.members)
        page.members = len(groups.runs)
        return page

    shown = _ordered(runs, tuple(order), descending)[part]
    page.columns = found.columns(keys)
    page.runs = [
        _found(run, summaries[run.id], cells)
        for run, cells in zip(shown, tables.cells_of(shown, keys), strict=True)
    ]
    return page


def _found(run: Listed, summary: RunSummary, cells: dict[str, Cell]) -> FoundRun:
    own = {name: getattr(run, name) for name in ("key", "chain", "lane_name")}
    own |= {"lanes": run.lanes and run.lanes.count, "note": run.note[:_NOTE_CHARS], "cells": cells}
    return FoundRun.model_validate(dict(summary) | own)
