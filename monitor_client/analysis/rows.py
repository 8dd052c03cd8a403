"""A series' rows as one sequence: those in Zarr, followed by those still in memory."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from monitor_client.protocol.layout import STEP, Columns
from monitor_client.protocol.records import Array, Leaf, Series


class Arrays(Protocol):
    """Where a series' committed rows lie."""

    @property
    def series(self) -> Series: ...

    @property
    def columns(self) -> tuple[Leaf, ...]:
        """The index columns, and then the leaves."""

    def read(self, column: int, rows: slice | Array, region: tuple[slice, ...] = ()) -> Array:
        """``region`` picks a part of each row, along its leading axes."""


@dataclass(frozen=True)
class Rows:
    """Fixed at one moment, so it can be read on any thread while ingest goes on.

    A row keeps its index when it moves from memory to Zarr. A reader that remembers how far it
    has come therefore meets each row once.
    """

    stored: Arrays
    committed: int
    tail: tuple[Columns, ...]
    count: int

    def between(self, column: int, start: int, stop: int) -> Array:
        parts = []
        if start < self.committed:
            parts.append(self.stored.read(column, slice(start, min(stop, self.committed))))
        offset = self.committed
        for part in self.tail:
            end = offset + len(part[STEP])
            if start < end and offset < stop:
                parts.append(part[column][max(start - offset, 0) : stop - offset])
            offset = end
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def at(self, column: int, indices: Array) -> Array:
        """``indices`` must rise."""
        split = np.searchsorted(indices, self.committed)
        parts = [self.stored.read(column, indices[:split])] if split else []
        starts = np.cumsum([self.committed, *(len(part[STEP]) for part in self.tail)])
        for index in indices[split:]:
            part = np.searchsorted(starts, index, side="right") - 1
            parts.append(self.tail[part][column][index - starts[part]][np.newaxis])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
