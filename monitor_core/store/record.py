"""The one model of what a run's groups say of it, for the writer and for every reader.

The commit record is among the run's attributes. They share a file, so they change at once. Groups
are read and written as plain JSON, since listing thousands of runs through Zarr would be slow.
"""

import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic_core import to_jsonable_python

from monitor_core.analysis.current import CurrentRun
from monitor_core.analysis.rows import Outline, Rows
from monitor_core.analysis.values import Results
from monitor_core.protocol.layout import FORMAT, INDEX, METADATA, STRING_FORMAT
from monitor_core.protocol.messages import Controls, Origin
from monitor_core.protocol.records import (
    Cause,
    Count,
    Description,
    Leaf,
    Name,
    RunUpdate,
    Scope,
    Series,
)
from monitor_core.protocol.system import Loop, System
from monitor_core.store.folders import inside

Status = Literal["running", "finished", "failed", "stopped", "lost"]

_OF_A_SAMPLER = re.compile(r"(posterior|sample_stats|draws|samples|position)(/|$)")


class FormatError(ValueError):
    """The run was written by a later release."""


def decode_group(data: bytes) -> dict[str, Any]:
    """The attributes in a group's ``zarr.json``. Raises ValueError if it has none."""
    document = json.loads(data)
    if not isinstance(document, dict) or not isinstance(found := document.get("attributes"), dict):
        raise ValueError(f"{METADATA} has no attributes")
    return found


def encode_group(attributes: Mapping[str, Any]) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(document, allow_nan=False).encode()


class SeriesGroup(NamedTuple):
    """The attributes of a series' group."""

    series: Series
    arrays: tuple[str, ...]
    """The name of each leaf's array."""

    @property
    def columns(self) -> dict[str, Leaf]:
        """By the name of their array, the index first."""
        leaves = zip(self.arrays, self.series.leaves, strict=True)
        return {leaf.path: leaf for leaf in INDEX} | dict(leaves)

    @classmethod
    def read(cls, folder: str, fetch: Callable[[str], bytes]) -> Self:
        """Raises ValueError or KeyError for a group that is not a sound series."""
        attributes = decode_group(fetch(f"{inside(folder)}/{METADATA}"))
        series = Series.model_validate(attributes)
        return cls(series, tuple(inside(str(leaf["array"])) for leaf in attributes["leaves"]))

    def encode(self) -> bytes:
        leaves = [
            {"array": name, **leaf.model_dump(exclude_none=True)}
            for name, leaf in zip(self.arrays, self.series.leaves, strict=True)
        ]
        return encode_group({"name": self.series.name, "leaves": leaves})


class SeriesEntry(BaseModel):
    rows: Count = 0
    chains: list[tuple[int, int]] = Field(default_factory=list)
    """The chains that have rows, as rising ranges [first, last]."""
    loose: list[Count] = Field(default_factory=list)
    """The places of the leaves that began as Python numbers, and may still widen to float64."""
    repeats: bool = False
    """Whether some compiled call has recorded several rows at one step."""


class WriterEntry(BaseModel):
    attempt: Count
    origin: Origin
    fit: Count = 0
    """The highest in its blocks. A row's attempt is the writer's plus its block's fit."""
    frame: Count = 0
    rows: Count = 0
    produced: Count = 0
    ending: Status | None = None
    controls: Controls = Controls()
    passes: dict[str, Count] = Field(default_factory=dict)
    """The latest pass of each bar that the writer has run more than once."""
    causes: list[Cause] = Field(default_factory=list)
    logged_before: Count = 0
    """The run's ``logged`` when it began. That is added to the steps of its counted blocks."""


class Commit(BaseModel):
    """What is safely in the arrays. Anything beyond it is to be ignored."""

    series: dict[str, SeriesEntry] = Field(default_factory=dict)
    writers: dict[str, WriterEntry] = Field(default_factory=dict)
    added_config: JsonValue = None
    """The settings that were added after a start. A resumed run keeps them beside its own."""
    logged: Count = 0
    """One more than the highest step that came from counting the calls of ``log``."""
    epoch: Count = 0
    """In a bucket, one more each time that a server takes the run over."""
    owner: str | None = None
    """Drawn at random for each epoch, since a deleted run's epochs can come round again."""
    results: Results | None = None
    """Of these rows, or None if they were not worked out."""
    system: System | None = None
    """Step time, memory and compilations."""

    @property
    def last_attempt(self) -> int:
        """No row has a higher one."""
        return max((entry.attempt + entry.fit for entry in self.writers.values()), default=0)

    @property
    def rows(self) -> dict[str, int]:
        """By folder."""
        return {folder: entry.rows for folder, entry in self.series.items()}

    @property
    def newest(self) -> dict[str, WriterEntry]:
        """The writers of the latest attempt: one, or the processes of a multi-host job."""
        attempt = max((entry.attempt for entry in self.writers.values()), default=0)
        return {name: entry for name, entry in self.writers.items() if entry.attempt == attempt}


class BarEntry(BaseModel):
    done: Count
    total: Count | None
    rate: float | None
    pass_number: Count = 0
    turns: int = Field(default=1, ge=1)
    pause: float = Field(default=0.0, ge=0)


class RunRecord(BaseModel):
    model_config = ConfigDict(extra="allow")  # attributes that a user adds are kept

    format: int = FORMAT
    name: str
    config: JsonValue = None
    status: Status = "running"
    error: str | None = None
    stop_reason: str | None = None
    started: float
    updated: float
    command: tuple[str, ...] = ()
    versions: dict[str, str] = Field(default_factory=dict)
    devices: tuple[str, ...] = ()
    host: str = ""
    dropped: Count = 0
    bars: dict[str, dict[int, BarEntry]] = Field(default_factory=dict)
    described: dict[str, Description] = Field(default_factory=dict)
    """By the name of their series."""
    muted_findings: list[Scope] = Field(default_factory=list)
    # Read these three through Annotations: a user may have put anything under such a name.
    tags: JsonValue = Field(default_factory=list)
    note: JsonValue = ""
    git: JsonValue = None
    commit: Commit = Field(default_factory=Commit)

    @property
    def results(self) -> Results | None:
        """None if they must be worked out, also where release 0.1 took a sampler's last draw."""
        if self.versions.get("jax-monitor", "").startswith("0.1.") and (
            any(map(_OF_A_SAMPLER.search, self.commit.results or ()))
            or any(each.draws or each.warmup is not None for each in self.described.values())
        ):
            return None
        return self.commit.results

    @property
    def aims(self) -> dict[str, Description]:
        """What a list needs of its descriptions: the goals, and the settings of the lanes."""
        return {
            name: Description.model_construct(goal=each.goal, chains=each.chains)
            for name, each in self.described.items()
            if each.goal or each.chains
        }

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Self:
        """From a run's group. Raises ValueError or KeyError unless that is a sound run's."""
        if attributes["format"] not in (FORMAT, STRING_FORMAT):
            raise FormatError(
                f"The run's format is {attributes['format']!r}, and this release reads up to "
                f"{STRING_FORMAT}. Upgrade jax-monitor."
            )
        if "commit" not in attributes:  # the default would hide every row
            raise KeyError("commit")
        return cls.model_validate(attributes)


def bulky_parts(attributes: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    """By their path, the attributes that may be large, and that few commits change."""
    commit = attributes["commit"]
    return {
        ("config",): attributes["config"],
        ("described",): attributes["described"],
        ("commit", "added_config"): commit["added_config"],
        **{("commit", "writers", k, "origin"): v["origin"] for k, v in commit["writers"].items()},
    }


class RecordDumper:
    """Makes attributes of a record, again and again. An unchanged bulky part is the same object."""

    def __init__(self) -> None:
        self._dumped: dict[object, tuple[Sequence[object], Any]] = {}

    def dump(self, record: RunRecord) -> dict[str, Any]:
        """Without the results."""
        inner = {"results": True, "added_config": True, "writers": {"__all__": {"origin"}}}
        bulky: Any = {"config": True, "described": True, "commit": inner}
        attributes = record.model_dump(mode="json", exclude=bulky)
        attributes["config"] = self._part("config", record.config, [record.config])
        held = [*record.described, *record.described.values()]
        attributes["described"] = self._part("described", record.described, held)
        commit, added = attributes["commit"], record.commit.added_config
        commit["added_config"] = self._part("added_config", added, [added])
        for name, entry in record.commit.writers.items():
            commit["writers"][name]["origin"] = self._part((name,), entry.origin, [entry.origin])
        return attributes

    def _part(self, key: object, value: object, held: Sequence[object]) -> Any:
        """``held`` are the objects that make up ``value``, and that are never changed in place."""
        known = self._dumped.get(key)
        if not (known and len(known[0]) == len(held) and all(map(operator.is_, known[0], held))):
            known = self._dumped[key] = held, to_jsonable_python(value, inf_nan_mode="null")
        return known[1]


@dataclass(frozen=True)
class FrozenRun:
    """A run as it stood at one moment, in a server or in the store. Any thread may read it."""

    id: str
    status: Status
    started: float
    updated: float
    last_attempt: int
    """No row has a higher attempt."""
    rows: Mapping[str, Rows]
    """By the folder of their series, oldest series first."""
    chains: Mapping[str, Sequence[tuple[int, int]]]
    """For each folder, the chains that have rows, as ranges [first, last]."""
    bars: Mapping[str, Mapping[int, BarEntry]]
    """By name, one for each chain."""
    described: Mapping[str, Description]
    muted: frozenset[Scope]
    dropped: int
    causes: tuple[Cause, ...] = ()
    """Of the latest attempt."""
    loop: Loop = field(default_factory=Loop)

    @classmethod
    def of(cls, run_id: str, status: Status, record: RunRecord, rows: Mapping[str, Rows]) -> Self:
        commit = record.commit
        return cls(
            id=run_id,
            status=status,
            started=record.started,
            updated=record.updated,
            last_attempt=commit.last_attempt,
            rows=MappingProxyType(rows),
            chains=MappingProxyType({name: tuple(commit.series[name].chains) for name in rows}),
            bars=MappingProxyType({name: dict(own) for name, own in record.bars.items()}),
            described=MappingProxyType(dict(record.described)),
            muted=frozenset(record.muted_findings),
            dropped=record.dropped,
            causes=tuple(each for entry in commit.newest.values() for each in entry.causes),
            loop=(commit.system or System()).loop,
        )

    @property
    def row_count(self) -> int:
        return sum(rows.count for rows in self.rows.values())

    def current(self, outline: Callable[[str, Rows], Outline]) -> CurrentRun:
        """``outline`` outlines a folder's rows, as an ``OutlineCache`` does."""
        return CurrentRun(self.rows, self.chains, self.last_attempt, outline, self.described)


class RunPatch(BaseModel):
    """A user's change to a run, made through the server."""

    described: dict[Name, Description] = Field(default_factory=dict)
    """Each replaces the description of its series, but only adds to its labels."""
    mute: Scope | None = None
    unmute: Scope | None = None
    revision: RunUpdate = RunUpdate()
    add_tags: tuple[str, ...] = ()
    remove_tags: tuple[str, ...] = ()
    """Both apply to the tags that the run has when its leader makes the change."""


class BinnedRun(BaseModel):
    """A deleted run that can still be restored."""

    id: str
    name: str
    started: float
    rows: int
    status: Status | None = None
    tags: tuple[str, ...] = ()
    settings: dict[str, str] = Field(default_factory=dict, description="The first few, cut short.")
    result: tuple[str, str] | None = Field(
        default=None, description="What it aimed at, and its value."
    )
    deleted: float = Field(description="Seconds since 1970, by the server's clock.")
    expires: float = Field(description="From then on, it may be deleted for good.")
