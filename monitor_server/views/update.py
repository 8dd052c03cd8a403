"""What a view sends to the browser, and what all views share."""

import json
import struct
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from monitor_client.protocol.records import Array
from monitor_server.rows import Rows

SCAN_ROWS = 262_144
"""How far a view reads in one turn, so that a long history does not hold up the other panels."""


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

    def advance(self, rows: Rows) -> Update: ...


class Bins:
    """Steps in bins whose width doubles whenever there would be more than ``most``."""

    def __init__(self, most: int) -> None:
        self.shift = 0
        self._most = most
        self._span: tuple[int, int] | None = None

    def cover(self, steps: Array) -> bool:
        """Says whether the bins had to widen."""
        if not len(steps):
            return False
        ends = [int(steps.min()), int(steps.max()), *(self._span or ())]
        low, high = self._span = min(ends), max(ends)
        before = self.shift
        while (high >> self.shift) - (low >> self.shift) >= self._most:
            self.shift += 1
        return self.shift != before


def real(values: Array) -> Array:
    """As float64; complex values by their modulus."""
    with np.errstate(all="ignore"):
        return (np.abs(values) if np.iscomplexobj(values) else values).astype(np.float64)
