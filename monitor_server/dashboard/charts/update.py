"""Defines what a view sends to the browser, and the interface that all views have."""

import math
import struct
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import BaseModel, Field

from monitor_core.analysis.current import CurrentSeries
from monitor_core.protocol.records import Array

NARROWEST = {"step": 1.0, "time": 2.0**-14}
"""Of a line's bins."""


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
