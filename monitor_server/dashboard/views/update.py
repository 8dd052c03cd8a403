"""What a view sends to the browser, and what all views share."""

import json
import math
import struct
from dataclasses import dataclass
from typing import Any, Protocol

from monitor_client.analysis.rows import Rows
from monitor_client.protocol.records import Array


@dataclass(frozen=True)
class Update:
    """Cells that replace those with the same key; with ``reset``, all earlier ones."""

    fields: dict[str, Any]
    cells: Array
    reset: bool

    def encode(self, panel: int) -> bytes:
        """A length, that much JSON, and the cells as float64: JSON has no NaN."""
        head = {"panel": panel, "reset": self.reset, "stride": self.cells.shape[1]}
        text = json.dumps(head | self.fields).encode()
        text += b" " * (-(4 + len(text)) % 8)
        return struct.pack("<I", len(text)) + text + self.cells.astype("<f8").tobytes()


class View(Protocol):
    key_fields: int
    """How many of a cell's first values are its key."""

    def behind(self, rows: Rows) -> bool: ...

    def advance(self, rows: Rows) -> Update:
        """Blocks, but for a bounded time, so that a long history holds up no other panel."""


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
