"""Says which runs a comparison has, in which groups, and what sets them apart."""

from pydantic import BaseModel, Field

from monitor_core.analysis.query import QueryError
from monitor_core.analysis.search import Finder
from monitor_server.dashboard.sweeps import columns, groups
from monitor_server.dashboard.sweeps.columns import ListColumn
from monitor_server.dashboard.sweeps.groups import SINGLY, Members, RunGroup
from monitor_server.dashboard.sweeps.listing import Keys, RunChoice

_MOST_RUNS = 1000
_MOST_SETTINGS = 64


class ComparedRuns(RunChoice):
    id: list[str] = Field(default_factory=list, description="In place of a query.")

    def members(self, finder: Finder) -> Members:
        """Oldest first, so that a new run changes no other's colour. Raises QueryError."""
        if self.id:
            known = {run.id: run for run in finder.runs}
            runs = tuple(known[each] for each in dict.fromkeys(self.id) if each in known)
        else:
            runs = self.among(finder)[::-1]
        if len(runs) > _MOST_RUNS:
            raise QueryError(
                f"These are {len(runs):,} runs, and at most {_MOST_RUNS:,} can be compared. Go "
                "back, and narrow the search."
            )
        return runs

    def parted(self, runs: Members) -> dict[str, Members]:
        return groups.partition(runs, groups.keys_for(runs, self.group or [SINGLY]))


class ComparisonRequest(ComparedRuns):
    order: str = ""
    column: Keys = Field(description="The results to show, in place of the usual ones.")


class Contrast(BaseModel):
    groups: list[RunGroup] = Field(
        default_factory=list, description="Without grouping, each run is one."
    )
    ranking: list[str] = Field(default_factory=list, description="Their keys, in the order asked.")
    columns: list[ListColumn] = Field(default_factory=list)
    differing: list[str] = Field(default_factory=list, description="The keys of such settings.")
    same: list[tuple[str, str]] = Field(
        default_factory=list, description="The key and the text of each setting that all share."
    )
    results: list[str] = Field(default_factory=list, description="Names.")
    missing: list[str] = Field(default_factory=list, description="Ids that no run has.")
    rows: int = Field(default=0, description="Of all the runs.")
    problem: str | None = None


class Fit(BaseModel):
    id: str
    label: str
    folder: str = Field(description="Of its draws.")
    rows: int


def contrast(finder: Finder, asked: ComparisonRequest) -> Contrast:
    try:
        runs = asked.members(finder)
    except QueryError as error:
        return Contrast(problem=str(error))
    found, parted = columns.survey(runs), asked.parted(runs)
    settings = groups.keys_for(runs, asked.group) if asked.group else _differing(runs)
    chosen = [each.key for each in columns.arranged(asked.column) if each.kind == "result"]
    results, order = chosen or found.usual_results(), asked.order.removeprefix("-")
    if columns.is_result(order) and order not in (*settings, *results):
        results.append(order)
    ranked = groups.in_order(parted, order, asked.order.startswith("-"))
    differing = set(found.differing)
    (same,) = columns.cells(runs[:1], [k for k in found.settings if k not in differing]) or [{}]
    return Contrast(
        groups=groups.described(parted, settings, results),
        ranking=list(ranked),
        columns=[ListColumn.of(key) for key in (*settings, *results)],
        differing=found.differing,
        same=[(key, cell.whole or cell.text) for key, cell in same.items()],
        results=found.results,
        missing=sorted(set(asked.id) - {run.id for run in runs}),
        rows=sum(run.rows for run in runs),
    )


def fits(runs: Members, folders: dict[str, str]) -> list[Fit]:
    """``folders`` are those of the runs that have draws."""
    own = tuple(run for run in runs if run.id in folders)
    named = groups.described(groups.partition(own, [SINGLY]), _differing(own), [])
    return [
        Fit(id=run.id, label=each.label, folder=folders[run.id], rows=run.rows)
        for run, each in zip(own, named, strict=True)
    ]


def _differing(runs: Members) -> list[str]:
    found = columns.survey(runs)
    shown = set(found.differing[:_MOST_SETTINGS])
    return [key for key in found.settings if key in shown]
