"""Defines what a panel can ask to see of a leaf."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from monitor_core.protocol import limits

CHAINS_AT_ONCE = 8
_FARTHEST = 2**63 - 1

Index = Annotated[int, Field(ge=0, le=_FARTHEST)]
Whole = Annotated[int, Field(ge=-_FARTHEST - 1, le=_FARTHEST)]
Position = Annotated[float, Field(ge=-2.0 * _FARTHEST, le=2.0 * _FARTHEST)]
Axis = Annotated[int, Field(ge=0, lt=limits.RANK)]
Part = Literal["real", "imaginary", "modulus", "phase"]
Measure = Literal["element", "norm", "min", "max", "non_finite"]
Pooling = Literal["extreme", "mean"]
Smoothing = Annotated[float, Field(ge=0, lt=1)]
"""The weight of the past in an exponential average."""


class SubjectError(Exception):
    """The leaf has no such element, axis or step. The message says what it has."""


class _OfLeaf(BaseModel):
    model_config = ConfigDict(frozen=True)

    folder: str
    leaf: Index
    part: Part = "real"
    """Of a complex leaf."""


class _OverTime(_OfLeaf):
    window: tuple[Position, Position] | None = None

    @model_validator(mode="after")
    def _window_rises(self) -> Self:
        if self.window and not self.window[0] < self.window[1]:
            raise ValueError("a window must end after its start")
        return self


class _OfElement(_OverTime):
    element: Index = 0
    axis: Literal["step", "time"] = "step"
    bins: Annotated[int, Field(ge=16, le=2048)] = 1024
    smoothing: Smoothing = 0


class Trace(_OfElement):
    """One number for each row, as lines."""

    kind: Literal["lines"] = "lines"
    chains: Annotated[tuple[Whole, ...], Field(min_length=1, max_length=CHAINS_AT_ONCE)]
    measure: Measure = "element"


class Band(_OfElement):
    """One element's mean over all chains, with the least and the greatest of them."""

    kind: Literal["band"]


class _OfChain(_OfLeaf):
    chain: Whole
    repeat: Index | None = None
    """Which of a step's repeats to show. A step with fewer shows its last, and so does None."""


class Sweep(_OverTime, _OfChain):
    """The flattened leaf against its step."""

    kind: Literal["sweep"]
    elements: tuple[Index, Index] | None = None
    pooling: Pooling = "extreme"


class Histogram(_OverTime, _OfChain):
    """How the leaf's values are spread, against its step."""

    kind: Literal["histogram"]
    bounds: tuple[Index, Index] | None = None
    """For a leaf that holds counts already: the leaves with the ends of their range."""


class Plane(_OfChain):
    """Up to three axes of one row, or of the difference between two."""

    kind: Literal["plane"]
    step: Whole | None = None
    """The row shown is the last at or before it. None follows the newest."""
    versus: Whole | None = None
    down: Axis | None = None
    across: Axis
    channel: Axis | None = None
    batch: Axis | None = None
    """Several planes along this axis are shown, from its index on."""
    index: Annotated[tuple[Index, ...], Field(max_length=limits.RANK)] = ()
    """Where to slice each of the other axes."""
    box: tuple[Index, Index, Index, Index] | None = None
    """Top, bottom, left and right."""
    pooling: Pooling = "extreme"
    cells: Annotated[int, Field(ge=16, le=512)] = 128


Subject = Trace | Band | Sweep | Histogram | Plane
