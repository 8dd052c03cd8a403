"""The records in the JSON part of a frame, which describe its rows and progress bars."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    model_validator,
)

from monitor_core.protocol import limits
from monitor_core.protocol.system import System

Array: TypeAlias = NDArray[Any]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]
LeafPath = Annotated[str, Field(max_length=limits.PATH_CHARS)]
NON_FINITE = "non_finite"
"""The one kind of finding that a client can make too."""
INVALID_START = "invalid_start"
"""The series with each site's log density, where a sampler could not begin."""
HIGHEST_COUNT = 2**63 - 1
Count = Annotated[int, Field(ge=0, le=HIGHEST_COUNT)]
Step = Annotated[int, Field(ge=-HIGHEST_COUNT, le=HIGHEST_COUNT)]
Seconds = Annotated[float, Field(allow_inf_nan=False)]
StoredDtype = Literal[
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
Kind = Literal["text", "table", "image", "video"]
_OmitNone = Field(exclude_if=lambda value: value is None)


def _strict(value: JsonValue) -> JsonValue:
    json.dumps(value, allow_nan=False)
    return value


StrictJson = Annotated[JsonValue, AfterValidator(_strict)]


class Record(BaseModel):
    """Unknown fields are ignored, so that a later release can add optional ones."""

    model_config = ConfigDict(frozen=True)


class Leaf(Record):
    path: LeafPath
    dtype: StoredDtype | Literal["string"]
    shape: Annotated[tuple[Count, ...], Field(max_length=limits.RANK)]
    original: Name | None = None
    """The dtype in the user's program, where that is not the stored one."""
    kind: Annotated[Kind | None, _OmitNone] = None
    """What the user has said that it is. A string always has one, and plain numbers have none."""
    channel_axis: Annotated[Literal[-1, -3] | None, _OmitNone] = None
    """Of an array that is an image or a video. A grey one may have none."""
    fps: Annotated[Annotated[FiniteFloat, Field(gt=0)] | None, _OmitNone] = None

    @property
    def is_string(self) -> bool:
        return self.dtype == "string"

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.is_string else self.dtype)

    @property
    def size(self) -> int:
        """How many numbers a row holds. So whatever works on numbers passes over a string."""
        return 0 if self.is_string else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of a row. For a string, what to allow for when rows are read in batches."""
        return limits.TEXT_BYTES if self.is_string else self.size * np.dtype(self.dtype).itemsize

    @model_validator(mode="after")
    def _fits(self) -> Self:
        # One empty axis makes the size 0, however absurd the others are.
        if math.prod(filter(None, self.shape)) > limits.ROW_BYTES:
            raise ValueError(f"the shape {self.shape} is too large")
        return self

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        if self.is_string:
            suits = self.kind in ("text", "table", "image") and not self.shape
        elif self.kind:
            axes = 2 + (self.kind == "video") + (self.channel_axis is not None)
            suits = self.kind in ("image", "video") and len(self.shape) >= axes
        else:
            return self
        if not suits:
            raise ValueError(f"a {self.dtype} of shape {self.shape} cannot be of kind {self.kind}")
        return self


STEP = Leaf(path="step", dtype="int64", shape=())
CHAIN = Leaf(path="chain", dtype="int32", shape=())
WALL_TIME = Leaf(path="wall_time", dtype="float64", shape=())


class Series(Record):
    """A name with one tree of shapes and dtypes."""

    name: Name
    leaves: Annotated[tuple[Leaf, ...], Field(max_length=limits.LEAVES)]

    @property
    def columns(self) -> tuple[Leaf, ...]:
        return (STEP, CHAIN, WALL_TIME, *self.leaves)

    @property
    def has_strings(self) -> bool:
        return any(leaf.is_string for leaf in self.leaves)


@dataclass(frozen=True)
class Block:
    """Rows of one series, as one array for each of ``series.columns``."""

    series: Series
    columns: tuple[Array, ...]
    fit: int = 0
    """How often this writer has started over under the series' name before these rows."""
    numbers: frozenset[int] = frozenset()
    """The places of the leaves that were Python numbers."""
    repeats: bool = False
    """Whether some row is a repeat: one of several that a compiled call recorded at one step."""
    counted: bool = False
    """Whether its steps count the writer's calls of ``log``, which go on from earlier writers'."""

    @property
    def index(self) -> tuple[Array, ...]:
        return self.columns[: len(self.columns) - len(self.series.leaves)]

    @property
    def values(self) -> tuple[Array, ...]:
        """An array for each leaf."""
        return self.columns[len(self.index) :]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: slice | Array) -> "Block":
        return replace(self, columns=tuple(column[rows] for column in self.columns))

    @cached_property
    def nbytes(self) -> int:
        return sum(sum(map(len, x)) if x.dtype == object else x.nbytes for x in self.columns)


class Bar(Record):
    """The state of one chain's progress bar."""

    name: Name
    chain: int
    done: Count
    total: Count | None
    rate: Seconds | None
    """Iterations a second."""
    pass_number: Count = 0
    """Rises each time that the writer's loop of this name is run again."""
    turns: Annotated[int, Field(ge=1, le=HIGHEST_COUNT)] = 1
    """How many chains run one after another, this one among them."""
    pause: Annotated[Seconds, Field(ge=0)] = 0.0
    """Between the turn before and this one, as for compiling or a warm-up."""


class BarState(Protocol):
    """One chain's bar, as it is sent or as it is stored."""

    @property
    def done(self) -> int: ...

    @property
    def total(self) -> int | None: ...

    @property
    def rate(self) -> float | None: ...

    @property
    def pass_number(self) -> int: ...

    @property
    def turns(self) -> int: ...

    @property
    def pause(self) -> float: ...


_State = TypeVar("_State", bound=BarState)


def since_pass(chains: Mapping[int, _State], pass_number: int) -> dict[int, _State]:
    """A name's bars once a pass has begun. It may have fewer chains, so the earlier ones all go."""
    return {chain: bar for chain, bar in chains.items() if bar.pass_number >= pass_number}


class OverallBar(NamedTuple):
    """How far a name's loop has come, over all its chains."""

    done: int
    total: int | None
    rate: float | None
    """What is left, over the time that it will take."""
    turns: int


def overall_bar(chains: Mapping[int, BarState]) -> OverallBar:
    """Chains that run in turn add up. Of those that run side by side, the slowest stands for all.

    The turns go in order from chain 0. In a multi-host job each process has turns of its own, and
    numbers its chains on from the process before it.
    """
    side_by_side: list[BarState] = []
    queues: dict[tuple[int, int], dict[int, BarState]] = {}
    for chain, bar in chains.items():
        if bar.turns == 1:
            side_by_side.append(bar)
        else:
            queues.setdefault((bar.turns, chain // bar.turns), {})[chain % bar.turns] = bar
    every: list[BarState | OverallBar] = [*side_by_side, *map(_added_up, queues.values())]
    slowest = min(every, key=lambda bar: (bar.done == bar.total, bar.done))
    return OverallBar(slowest.done, slowest.total, slowest.rate, slowest.turns)


def _added_up(queue: Mapping[int, BarState]) -> OverallBar:
    """A chain with no bar is taken to be as long as the latest, and done if it came before all."""
    bars = [queue[turn] for turn in sorted(queue, reverse=True)]
    length, turns = bars[0].total or 0, bars[0].turns
    done = sum(bar.done for bar in bars) + min(queue) * length  # as when a run is resumed
    total = sum(bar.total or 0 for bar in bars) + (turns - len(bars)) * length
    rate = next((bar.rate for bar in bars if bar.rate and bar.rate > 0), None)
    if rate and done < total:
        pauses = (turns - 1 - max(queue)) * bars[0].pause
        rate /= 1 + pauses * rate / (total - done)
    return OverallBar(
        done=min(done, HIGHEST_COUNT),
        total=None if bars[0].total is None else min(total, HIGHEST_COUNT),
        rate=rate,
        turns=turns,
    )


Coordinate: TypeAlias = (
    Annotated[StrictStr, Field(max_length=limits.NAME_CHARS)]
    | Annotated[StrictInt, Field(ge=-HIGHEST_COUNT, le=HIGHEST_COUNT)]
    | Annotated[StrictFloat, Field(allow_inf_nan=False)]
    | StrictBool
)


class Labels(Record):
    """Names for the axes of a series' leaves, and for the positions along them, as in ArviZ."""

    dims: Annotated[dict[str, tuple[Name | None, ...]] | None, _OmitNone] = None
    """By the path of a leaf."""
    coords: Annotated[dict[Name, tuple[Coordinate, ...]] | None, _OmitNone] = None
    """By the name of a dimension."""

    @property
    def nbytes(self) -> int:
        return len(self.model_dump_json().encode())


class Model(Labels):
    """What an integration knows of a fit's model, beyond its labels."""

    derived: Annotated[tuple[str, ...] | None, _OmitNone] = None
    """The leaves that are computed from others, and not sampled."""
    parents: Annotated[dict[str, tuple[str, ...]] | None, _OmitNone] = None
    """For a leaf that is sampled, those that its prior depends on."""
    iterations: Annotated[Count | None, _OmitNone] = None
    """How many each chain is to do after its warm-up."""
    variational: Annotated[bool | None, _OmitNone] = None
    """Whether the series is the loss of a variational fit."""


Goal: TypeAlias = Literal["min", "max"]
Severity: TypeAlias = Literal["problem", "warning"]


EVERY_SERIES = "*"
"""The name under which a run's ``chains`` are described."""


class Layer(Record):
    """What ``probe`` knows of one position along the dimension ``layer``."""

    name: Name
    kind: Literal["dense", "convolution", "embedding", "attention"]
    shape: Annotated[tuple[Count, ...], Field(max_length=limits.RANK)]
    dtype: Name
    """Both are its weight's."""
    file: Annotated[str, Field(max_length=limits.PROSE_CHARS)] | None = None
    line: Count | None = None
    trained: bool = True
    """Whether a gradient was found for it. A frozen weight has none."""
    activation: bool = False
    """Whether an activation follows, without which no unit counts as dead."""
    last: bool = False
    """Whether no other layer reads its output."""
    examples: Count = 0
    """How many values each of its units takes in one call."""
    depth: Count = 0
    """The number of layers on the longest path before it."""


class Description(Labels):
    """What ``describe`` or an integration has set for a series' name. None means not set."""

    draws: bool | None = None
    """Whether its rows are a sampler's draws."""
    warmup: Step | None = None
    """The first step after its warm-up."""
    goal: Annotated[Goal | None, _OmitNone] = None
    """Which way is better. For this field, the name is a scalar's, as in ``list_runs``."""
    ignore: Annotated[tuple[LeafPath, ...] | None, _OmitNone, Field(max_length=limits.LEAVES)] = (
        None
    )
    """The leaves of its draws that the verdict and ``Converged`` leave out."""
    layers: Annotated[tuple[Layer, ...] | None, _OmitNone] = None
    """Set for a series that ``probe`` records, in the order in which data flows."""
    implied: Annotated[Model | None, _OmitNone] = None
    """What the latest fit's model gives. The user's own labels win over its."""
    chains: Annotated[dict[Name, tuple[Coordinate, ...]] | None, _OmitNone] = None
    """The settings that differ by chain, each with a value for chain 0, 1, 2 and so on."""

    @model_validator(mode="after")
    def _lanes_agree(self) -> Self:
        lengths = set(map(len, (self.chains or {}).values()))
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("each setting in chains needs one value for each chain")
        return self

    def __or__(self, later: Self) -> Self:
        """Merges the two. Where both set a field or a label, ``later`` wins."""
        given = {name: value for name, value in later if value is not None}
        for name in given.keys() & Labels.model_fields.keys():
            given[name] = (getattr(self, name) or {}) | given[name]
        return self.model_construct(**dict(self) | given)

    @property
    def has_labels(self) -> bool:
        return bool(self.dims or self.coords or (self.implied and self.implied.dims))

    def __hash__(self) -> int:
        return hash((self.draws, self.warmup, self.goal, self.ignore))


class Scope(Record):
    """What a finding is about. It stays the same while the finding's figures change."""

    kind: Name
    series: Name | None = None
    leaf: LeafPath | None = None
    """Its path. None for a finding about a whole series."""


MOST_RESULTS = 16
_Text = Annotated[str, AfterValidator(lambda text: text[: limits.PROSE_CHARS])]


class Cause(Record):
    """What ``trace_nans`` found when it replayed a step."""

    series: Name
    """It holds that step's inputs."""
    chain: int
    step: int | None
    """The one that it recorded under, if it did."""
    guess: int | None = None
    """Otherwise, what seems to count its calls."""
    results: Annotated[tuple[FiniteFloat | None, ...], Field(max_length=MOST_RESULTS)] = ()
    """Its scalar outputs, with None for those that are not finite. They help to find its step."""
    time: Seconds = 0.0
    """When its inputs reached the host."""
    leaf: _Text | None = None
    element: Count | None = None
    """Both are set if the value came in with the inputs."""
    text: _Text = ""
    advice: _Text = ""
    file: _Text | None = None
    line: Count | None = None
    code: _Text = ""
    """The text of that line."""
    pending: bool = False
    """Whether the replay is yet to end. Its outcome then takes the place of this."""

    @property
    def scope(self) -> Scope:
        """Differs while it is pending, so that the user hears of the NaN and then of its cause."""
        return Scope(kind=NON_FINITE, series=self.series, leaf="" if self.pending else None)

    @property
    def when(self) -> str:
        at = "in" if self.step is None else f"at step {self.step:,} of"
        return f"{at} chain {self.chain}"

    def at(self, step: int | None) -> "Cause":
        found = self.model_copy(update={"step": step})
        return found.model_copy(update={"text": self.text.replace(self.when, found.when, 1)})

    @property
    def place(self) -> object:
        """Is equal for chains whose NaN came from the same line."""
        return self.series, self.file, self.line, self.pending

    @property
    def full_text(self) -> str:
        """The line of code comes last, on a line of its own."""
        return f"{self.text}\n{self.file}:{self.line}: {self.code}" if self.file else self.text


def _trimmed(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank. Type some text")
    return text.strip()


VisibleName = Annotated[Name, AfterValidator(_trimmed)]


class Checkout(Record):
    """The state of the git repository that a program ran from."""

    commit: Name
    dirty: bool | None = Field(
        default=None, description="Whether tracked files had changed. Null if git took too long."
    )


class Annotations(Record):
    """Tags, note and commit. In an old run, a user may have put anything under these names."""

    tags: tuple[str, ...] = ()
    note: str = ""
    git: Checkout | None = None

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Self:
        """Leaves out the attributes that have another type."""
        given = {key: attributes[key] for key in cls.model_fields if key in attributes}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            odd = {fault["loc"][0] for fault in error.errors()}
            return cls.model_validate({key: given[key] for key in given.keys() - odd})


class RunUpdate(Record):
    """A change to a run after its start. Null leaves a field as it was."""

    config: StrictJson = Field(default=None, description="Settings to add.")
    tags: Annotated[tuple[VisibleName, ...], Field(max_length=limits.TAGS)] | None = None
    note: Annotated[str, Field(max_length=limits.NOTE_CHARS)] | None = None


class Ending(Record):
    status: Literal["finished", "failed", "stopped"]
    error: str | None = None
    stop_reason: str | None = None
    """Which of the conditions in ``stop_on`` ended it."""


STOPPED_ON_REQUEST = Ending(status="stopped", error="Stopped on request")
INTERRUPTED = Ending(status="stopped", error="Interrupted by Ctrl-C")
PRUNED = Ending(status="stopped", error="Pruned by Optuna")


class FrameMetadata(Record):
    """All that a frame holds besides its rows."""

    time: Seconds = 0.0
    produced: Count = 0
    """Rows that the writer has been handed so far. Those that never arrive count as dropped."""
    bars: tuple[Bar, ...] = ()
    described: dict[Name, Description] = Field(default_factory=dict)
    """The descriptions that were set since the last frame, by the name of their series."""
    causes: Annotated[tuple[Cause, ...], Field(max_length=2 * limits.CAUSES)] = ()
    revisions: tuple[RunUpdate, ...] = ()
    """In the order in which they were made."""
    devices: tuple[str, ...] | None = None
    system: Annotated[System | None, _OmitNone] = None
    flush: bool = False
    ending: Ending | None = None
