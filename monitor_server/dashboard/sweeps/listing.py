"""Makes one page of the list of runs, or of their groups."""

from collections.abc import Mapping
from datetime import timedelta, timezone
from functools import lru_cache
from typing import Annotated

from pydantic import BaseModel, Field

from monitor_core.analysis.listed import Listed
from monitor_core.analysis.query import QUERY_CHARS, QueryError
from monitor_core.analysis.search import Finder, ordered
from monitor_core.health.findings import Report
from monitor_server.dashboard.sweeps import columns, groups
from monitor_server.dashboard.sweeps.columns import Cell, ListColumn
from monitor_server.dashboard.sweeps.groups import RunGroup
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
    found = columns.survey(runs)
    page.matches, page.differing = len(runs), found.differing
    if not runs:
        page.unmet = asked.unmet(finder)
    if asked.choices:
        page.settings, page.results = found.settings, found.results
    if asked.everyone:
        page.everyone = [MatchingRun.model_validate(run, from_attributes=True) for run in runs]

    name, descending = asked.order.removeprefix("-"), asked.order.startswith("-")
    order = [name] if columns.is_result(name) else next(iter(finder.meanings(name)), [name])
    has = lambda key: any(run.value(key) is not None for run in runs)
    mentioned = filter(has, [*finder.keys_in(asked.query), *order])
    page.columns = columns.arranged([*(asked.column or found.usual_columns()), *mentioned][:_KEYS])
    part = slice(asked.offset, asked.offset + asked.limit)

    if asked.group:
        keys = groups.keys_for(runs, asked.group)
        results = [column for column in page.columns if column.kind == "result"]
        parted = groups.partition(runs, keys)
        if order[0] in (groups.BY_SIZE, *keys, *(column.key for column in results)):
            parted = groups.in_order(parted, order[0], descending)
        page.columns = [*map(ListColumn.of, keys), *results]
        page.groups = groups.described(parted, keys, [column.key for column in results])[part]
        page.group_count = len(parted)
        return page

    shown = _ordered(runs, tuple(order), descending)[part]
    cells = columns.cells(shown, [column.key for column in page.columns])
    page.runs = [
        FoundRun.model_validate(dict(summaries[run.id], note=run.note[:_NOTE_CHARS], cells=own))
        for run, own in zip(shown, cells, strict=True)
    ]
    return page
