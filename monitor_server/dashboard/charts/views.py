"""What all charts share.

A panel asks for a *subject*, such as the lines of one leaf. A ``View`` reduces the rows to *cells*,
and returns those that changed as an ``Update``. A ``Picture`` keeps a view's cells so far, from
which any number of browsers are brought up to date.
"""

import logging
import math
import struct
import time
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Protocol, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, model_validator

from monitor_core.analysis.current import CurrentSeries
from monitor_core.health.findings import unreadable
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array
from monitor_core.store.files import OutageError

_log = logging.getLogger(__name__)

CHAINS_AT_ONCE = 8
_FARTHEST = 2**63 - 1
OPEN_END = 2.0**63
"""A window that ends here reaches to the last row, wherever that is."""

Figure = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "null"}]})]
"""JSON has null for NaN and the infinities."""
Index = Annotated[int, Field(ge=0, le=_FARTHEST)]
Whole = Annotated[int, Field(ge=-_FARTHEST - 1, le=_FARTHEST)]
Position = Annotated[float, Field(ge=-2.0 * _FARTHEST, le=2.0 * _FARTHEST)]
Axis = Annotated[int, Field(ge=0, lt=limits.RANK)]
Part = Literal["real", "imaginary", "modulus", "phase"]
Measure = Literal["element", "norm", "min", "max", "non_finite"]
Pooling = Literal["extreme", "mean"]
Smoothing = Annotated[float, Field(ge=0, lt=1)]
"""The weight of the past in an exponential average."""

NARROWEST = {"step": 1.0, "time": 2.0**-14}
"""The least width of a line's bins, for each axis."""


class SubjectError(Exception):
    """The leaf has no such element, axis or step. The message says what it has."""


class _OfLeaf(BaseModel):
    model_config = ConfigDict(frozen=True)

    folder: str
    leaf: Index
    part: Part = "real"
    """Which part of a complex leaf to show."""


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


class Head(BaseModel):
    """What goes before the cells of an update. The first three are filled in when it is sent."""

    panel: int = 0
    reset: bool = False
    stride: int = Field(default=0, description="The values in a cell.")
    rows: int = Field(description="How many of the series' rows the view has seen.")
    loading: bool = Field(description="Whether more history follows.")
    repeats: int = Field(default=1, description="In a tensor's picture, the most that a step has.")


class LinesHead(Head):
    kind: Literal["lines"] = "lines"
    width: float = Field(description="Of a bin, in steps or seconds.")


class BandHead(Head):
    kind: Literal["band"] = "band"
    thinned: bool = Field(description="Whether it is of evenly spaced steps only.")


class HistogramHead(Head):
    kind: Literal["histogram"] = "histogram"
    width: float = Field(description="Of a bin, in steps.")
    skips: bool = Field(description="Whether some bin has more rows than the one shown.")


class SweepHead(Head):
    kind: Literal["sweep"] = "sweep"
    width: float
    skips: bool
    elements: tuple[int, int] = Field(description="The first, and the one after the last.")
    group: int = Field(description="The elements in a value.")
    placed: bool = Field(description="Whether each value is followed by its place in its group.")


class PlaneHead(Head):
    kind: Literal["plane"] = "plane"
    box: tuple[int, int, int, int] = Field(description="Top, bottom, left and right.")
    group: tuple[int, int] = Field(description="The elements in a value, down and across.")
    shape: tuple[int, int, int] = Field(description="Height, width and channels.")
    placed: bool = Field(description="Whether each value is followed by its place in its group.")
    planes: int = Field(description="How many of a batch follow one another.")
    step: int = 0
    versus: int | None = None
    around_versus: tuple[int, int] = Field(default=(0, 0), description="The steps on each side.")
    first: int = 0
    previous: int = 0
    next: int = 0
    last: int = 0


@dataclass(frozen=True)
class Update:
    """Cells that replace those with the same key; with ``reset``, all earlier ones."""

    head: Head
    cells: Array
    reset: bool

    def encode(self, panel: int) -> bytes:
        """A length, that much JSON, and the cells as float64: JSON has no NaN."""
        sent = {"panel": panel, "reset": self.reset, "stride": self.cells.shape[1]}
        text = self.head.model_copy(update=sent).model_dump_json().encode()
        text += b" " * (-(4 + len(text)) % 8)
        return struct.pack("<I", len(text)) + text + self.cells.astype("<f8").tobytes()


class View(Protocol):
    key_fields: int
    """How many of a cell's first values are its key."""

    def advance(self, series: CurrentSeries) -> Update:
        """Blocks, but for a bounded time, so that a long history holds up no other panel.

        It is called again while its head says ``loading``, and whenever the series has changed.
        """


class Bins:
    """Bins whose width doubles whenever there would be more than ``most``."""

    def __init__(self, most: int, width: float = 1.0) -> None:
        self.width = width
        self._most = most
        self._ends: list[float] = []

    def cover(self, places: Array) -> bool:
        """Says whether the bins had to widen."""
        if not len(places):
            return False
        ends = [float(places.min()), float(places.max()), *self._ends]
        low, high = self._ends = [min(ends), max(ends)]
        before = self.width
        while math.floor(high / self.width) - math.floor(low / self.width) >= self._most:
            self.width *= 2
        return self.width != before


class Picture:
    def __init__(self, view: View) -> None:
        self.version = 0
        self.problem: str | None = None
        self.interrupted = False
        """By an outage of the store, after which the view may have lost its place."""
        self.read_at = 0.0
        self._view = view
        self._seen: int | None = None
        """The series' version behind the latest update."""
        self._latest: Update | None = None
        self._reset_at = 0
        self._cells: dict[tuple[float, ...], tuple[int, Array]] = {}  # with its version

    @property
    def loading(self) -> bool:
        return not self.problem and (self._latest is None or self._latest.head.loading)

    def behind(self, series: CurrentSeries) -> bool:
        return not self.problem and (self.loading or self._seen != series.version)

    def read(self, series: CurrentSeries) -> Update | Exception:
        """Blocks. A damaged chunk costs this picture alone."""
        try:
            with np.errstate(all="ignore"):
                return self._view.advance(series)
        except (SubjectError, OutageError) as error:
            return error
        except Exception as error:
            _log.warning("%s cannot be read: %r", series.name, error)
            return error

    def apply(self, update: Update | Exception, series: CurrentSeries) -> None:
        self._seen = series.version
        self.version += 1
        self.read_at = time.monotonic()
        if isinstance(update, Exception):
            self.interrupted = isinstance(update, OutageError)
            self.problem = str(update) if isinstance(update, SubjectError) else unreadable(update)
            return
        if update.reset:
            self._cells, self._reset_at = {}, self.version
        keys = update.cells[:, : self._view.key_fields].tolist()
        for key, cell in zip(keys, update.cells, strict=True):
            self._cells[tuple(key)] = self.version, cell.copy()
        self._latest = update

    def since(self, version: int) -> Update:
        """What a browser lacks if it has seen ``version``, which must be an earlier one."""
        assert self._latest
        if version == self.version - 1 or self._latest.reset:
            return self._latest
        cells = [cell for written, cell in self._cells.values() if written > version]
        stacked = np.reshape(cells, (-1, self._latest.cells.shape[1]))
        return replace(self._latest, cells=stacked, reset=version < self._reset_at)
