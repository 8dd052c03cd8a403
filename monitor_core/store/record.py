"""These are a run's attributes, with its commit record. They share a file, so change at once."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from monitor_core.analysis.values import Results
from monitor_core.protocol.controls import Controls
from monitor_core.protocol.layout import FORMAT
from monitor_core.protocol.messages import Origin
from monitor_core.protocol.records import Cause, Count, Description, Name, RunUpdate, Scope

Status = Literal["running", "finished", "failed", "stopped", "lost"]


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


class Commit(BaseModel):
    """What is safely in the arrays. Anything beyond it is to be ignored."""

    series: dict[str, SeriesEntry] = Field(default_factory=dict)
    writers: dict[str, WriterEntry] = Field(default_factory=dict)
    added_config: JsonValue = None
    """The settings that were added after a start. A resumed run keeps them beside its own."""
    epoch: Count = 0
    """In a bucket, one more each time that a server takes the run over."""
    owner: str | None = None
    """Drawn at random for each epoch, since a deleted run's epochs can come round again."""
    results: Results | None = None
    """Of these rows, or None if they were not worked out."""

    @property
    def last_attempt(self) -> int:
        """No row has a higher one."""
        return max((entry.attempt + entry.fit for entry in self.writers.values()), default=0)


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


class RunPatch(BaseModel):
    """What a user says of a run through the server."""

    described: dict[Name, Description] = Field(default_factory=dict)
    """Each replaces all that was said of its series, but only adds to its labels."""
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
    deleted: float = Field(description="Seconds since 1970, by the server's clock.")
    expires: float = Field(description="From then on, it may be deleted for good.")
