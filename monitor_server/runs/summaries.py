"""The models of a run that the HTTP routes and the live feed send."""

import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import BaseModel, Field, JsonValue, SkipValidation

from monitor_core.analysis import axes
from monitor_core.analysis.lanes import Lanes
from monitor_core.analysis.search import Listed
from monitor_core.analysis.values import Results, StrictNumber, named, settings_of, text_of
from monitor_core.health.outcome import HealthInputs
from monitor_core.protocol.limits import MIB
from monitor_core.protocol.messages import STOP
from monitor_core.protocol.records import (
    Annotations,
    Checkout,
    Count,
    Description,
    Leaf,
    Scope,
    Series,
    overall_bar,
)
from monitor_core.protocol.system import System
from monitor_core.store.record import BarEntry, RunRecord, Status
from monitor_server.runs.live import LiveRun
from monitor_server.runs.writers import ProcessState

_FUNCTIONS_SHOWN = 4
_CHAINS_SHOWN = 64
_VALUES_SHOWN = 32


class Progress(BaseModel):
    """A bar's chain that is furthest behind, or the sum of chains that run in turn."""

    done: int
    total: int | None


class ChainBar(BaseModel):
    done: Count
    total: Count | None
    rate: float | None
    chain: int


class TurnsBar(BaseModel):
    """The sum of chains that run in turn, with those that have not begun."""

    done: Count
    total: Count | None
    rate: float | None
    turns: int


class BarDetail(BaseModel):
    name: str
    chain_count: int
    chains: list[ChainBar] = Field(description=f"The first {_CHAINS_SHOWN}.")
    in_turn: TurnsBar | None = None


class RunSummary(BaseModel):
    id: str
    name: str
    status: Status
    started: float = Field(description="Seconds since 1970, by the client's clock.")
    updated: float
    rows: int = 0
    dropped: int = Field(default=0, description="Rows for which the client had no room.")
    progress: dict[str, Progress] = Field(default_factory=dict)
    trouble: str | None = Field(default=None, description="Why the run cannot be read or written.")
    damaged: bool = Field(default=False, description="Whether files are lost; trouble says which.")
    tags: tuple[str, ...] = ()
    config: JsonValue = Field(default=None, exclude=True)
    note: str = Field(default="", exclude=True)
    git: Checkout | None = Field(default=None, exclude=True)
    results: SkipValidation[Results | None] = Field(default=None, exclude=True)
    described: dict[str, Description] = Field(default_factory=dict, exclude=True)
    """Only the goals, and the settings of the lanes."""
    health_inputs: HealthInputs | None = Field(default=None, exclude=True)

    @property
    def unsent(self) -> dict[str, object]:
        """What is too bulky to go with each change of a run."""
        return {
            name: getattr(self, name) for name in ("config", "note", "git", "results", "described")
        }

    def listed(self, results: Results | None) -> Listed:
        own = {name: value for name, value in self if name in Listed.__dataclass_fields__}
        own["results"] = results
        return Listed(**own)


class ResultFigures(BaseModel):
    """Of several chains, each is the mean of theirs. min and max pass over NaN."""

    last: StrictNumber
    min: StrictNumber
    max: StrictNumber


class RunItem(RunSummary):
    config: JsonValue = None
    note: str = ""
    git: Checkout | None = None
    described: dict[str, Description] = Field(
        default_factory=dict,
        description="The goals of its scalars, and under * its lanes' settings.",
    )
    results: dict[str, ResultFigures] | None = Field(  # type: ignore[assignment]
        default=None, description="For each scalar. Null while they are being worked out."
    )

    @classmethod
    def of(cls, run: RunSummary, results: Results | None) -> Self:
        figures = None if results is None else named(results)
        return cls.model_validate(dict(run) | {"results": figures})


class SeriesState(BaseModel):
    folder: str
    rows: int
    chains: list[tuple[int, int]] = Field(description="Ranges [first, last].")


class SeriesLayout(BaseModel):
    folder: str
    name: str
    leaves: tuple[Leaf, ...]
    titles: tuple[str, ...] | None = Field(
        default=None,
        exclude_if=lambda x: x is None,
        description="If its paths are shown otherwise.",
    )

    @classmethod
    def of(cls, folder: str, series: Series) -> Self:
        titles = axes.shown_paths(series)
        are_paths = titles == tuple(leaf.path for leaf in series.leaves)
        return cls(folder=folder, titles=None if are_paths else titles, **dict(series))


class RunState(RunSummary):
    """The part of a run that changes with its rows."""

    stoppable: bool = Field(default=False, description="Whether it listens for a request to stop.")
    stopping: bool = Field(default=False, description="Whether it was asked to, and still runs.")
    processes: list[ProcessState] = Field(
        default_factory=list, description="Empty unless the run is multi-host."
    )
    bars: list[BarDetail] = Field(default_factory=list)
    series: list[SeriesState] = Field(default_factory=list)
    system: list[tuple[str, str]] = Field(
        default_factory=list, description="Step time, memory and compilations, as names and text."
    )


class RunInfo(BaseModel):
    config: JsonValue = None
    settings: list[tuple[str, str]] = Field(
        default_factory=list, description="The config as dotted names and text, with every digit."
    )
    note: str = ""
    git: Checkout | None = None
    error: str | None = None
    stop_reason: str | None = Field(default=None, description="What in stop_on ended it.")
    command: tuple[str, ...] = ()
    versions: dict[str, str] = Field(default_factory=dict)
    devices: tuple[str, ...] = ()
    host: str = ""
    attempts: int = 0
    described: dict[str, Description] = Field(default_factory=dict, description="By series.")
    muted_findings: list[Scope] = Field(default_factory=list)


class RunDetail(RunState, RunInfo):
    config: JsonValue = None
    note: str = ""
    git: Checkout | None = None
    described: dict[str, Description] = Field(default_factory=dict, description="By series.")
    layouts: list[SeriesLayout] = Field(default_factory=list)


class RunPage(BaseModel):
    runs: list[RunItem] = Field(description="Newest first.")
    total: int
    next: int | None = Field(description="The offset of the next page, if there is one.")


def of_record(run_id: str, record: RunRecord) -> RunSummary:
    bars = {name: overall_bar(chains) for name, chains in record.bars.items() if chains}
    return RunSummary(
        id=run_id,
        name=record.name,
        status=record.status,
        started=record.started,
        updated=record.updated,
        rows=sum(record.commit.rows.values()),
        dropped=record.dropped,
        config=record.config,
        progress={name: Progress(done=bar.done, total=bar.total) for name, bar in bars.items()},
        health_inputs=HealthInputs.of(record),
        results=record.results,
        described=record.aims,
        **dict(Annotations.of(vars(record))),
    )


def of_damaged(run_id: str, trouble: str) -> RunSummary:
    """The summary of a run that cannot even be opened."""
    unknown = RunSummary(id=run_id, name=run_id, status="lost", started=0, updated=0, results={})
    return with_damage(unknown, trouble)


def with_damage(run: RunSummary, damage: str | None) -> RunSummary:
    if damage is None:
        return run
    status = "lost" if run.status == "running" else run.status
    return run.model_copy(update={"status": status, "trouble": damage, "damaged": True})


def summary(run: LiveRun) -> RunSummary:
    now = {"status": run.status, "trouble": run.trouble, "damaged": bool(run.damage)}
    return of_record(run.id, run.ledger.record).model_copy(update=now)


def state(run: LiveRun) -> RunState:
    activity = run.activity
    return stored_state(summary(run), run.ledger.record).model_copy(
        update={
            "stoppable": STOP in activity.supported_controls,
            "stopping": activity.status == "running" and run.ledger.open_controls.stop,
            "processes": activity.processes,
        }
    )


def stored_state(run: RunSummary, record: RunRecord) -> RunState:
    bars = [
        BarDetail(
            name=name,
            chain_count=len(chains),
            chains=[
                ChainBar(chain=chain, **dict(chains[chain]))
                for chain in heapq.nsmallest(_CHAINS_SHOWN, chains)
            ],
            in_turn=_in_turn(chains),
        )
        for name, chains in record.bars.items()
    ]
    series = [
        SeriesState(folder=name, **dict(entry)) for name, entry in record.commit.series.items()
    ]
    system = list(_system_facts(record.commit.system or System()))
    return RunState(**dict(run), bars=bars, series=series, system=system)


def _system_facts(system: System) -> Iterator[tuple[str, str]]:
    if paces := [each.step_seconds for each in system.samples if each.step_seconds]:
        usual = statistics.median(paces)
        yield "step time", f"{usual * 1e3:.3g} ms" if usual < 1 else f"{usual:,.1f} s"
    for place in ("host", "device"):
        if sizes := [size for each in system.samples if (size := getattr(each, f"{place}_bytes"))]:
            yield f"{place} memory", f"{sizes[-1] / MIB:,.0f} MiB, at most {max(sizes) / MIB:,.0f}"
    times: defaultdict[str, list[float]] = defaultdict(list)
    for each in system.compilations:
        times[each.function].append(each.seconds)
    counts = {each.function: (each.count, each.seconds) for each in system.loop.recompiled}
    totals = {
        name: max((len(own), sum(own)), counts.get(name, (0, 0))) for name, own in times.items()
    }
    for name in heapq.nlargest(_FUNCTIONS_SHOWN, totals, key=lambda name: totals[name][1]):
        count, seconds = totals[name]
        yield f"compiling {name}", f"{seconds:,.2f} s" + f", {count:,} times" * (count > 1)


def _in_turn(chains: dict[int, BarEntry]) -> TurnsBar | None:
    if any(bar.turns > 1 for bar in chains.values()) and (whole := overall_bar(chains)).turns > 1:
        return TurnsBar(**whole._asdict())
    return None


def info(run: LiveRun) -> RunInfo:
    return stored_info(run.ledger.record)


def stored_info(record: RunRecord) -> RunInfo:
    attempts = len({writer.attempt for writer in record.commit.writers.values()})
    settings = [(name, text_of(value)) for name, value in settings_of(record.config).items()]
    lanes = Lanes.of(record.described)
    for name, own in lanes.settings.items() if lanes else ():
        kinds = list(map(text_of, dict.fromkeys(own)))
        settings.append(
            (name, ", ".join(kinds[:_VALUES_SHOWN] + ["…"] * (len(kinds) > _VALUES_SHOWN)))
        )
    worked_out = dict(Annotations.of(vars(record)), attempts=attempts, settings=settings)
    return RunInfo.model_validate(dict(record) | worked_out)


def layouts(run: LiveRun, known: Mapping[str, Series] | None = None) -> list[SeriesLayout]:
    """The layouts of the series that are not ``known``, or have widened since."""
    return [
        SeriesLayout.of(folder, stored.series)
        for folder, stored in run.ledger.stored.series.items()
        if not known or known.get(folder) != stored.series
    ]


def detail(run: LiveRun) -> RunDetail:
    return RunDetail(**(dict(state(run)) | dict(info(run))), layouts=layouts(run))
