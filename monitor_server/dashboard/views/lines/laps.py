"""Finds where a chain's steps come round again, as they do in each epoch or a loop run twice."""

from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, Field

from monitor_client.protocol.records import Array

_MEMORY = 32
"""Callbacks of an unrolled loop may arrive out of order, though not by this many rows."""


def groups(chain: Array, attempt: Array) -> Iterator[tuple[int, int, Array]]:
    """Each chain and attempt, with the places of its rows."""
    for one_attempt in _distinct(attempt):
        within = attempt == one_attempt
        for one_chain in _distinct(chain):
            if len(places := np.flatnonzero(within & (chain == one_chain))):
                yield one_chain, one_attempt, places


def _distinct(values: Array) -> list[int]:
    same = (values == values[:1]).all()
    return list(map(int, values[:1] if same else np.unique(values)))


class _Line(BaseModel):
    lap: int = 0
    recent: list[int] = Field(default_factory=list)


class Laps(BaseModel):
    """Must be shown each row once, in order."""

    lines: dict[str, _Line] = Field(default_factory=dict)

    def number(self, chain: Array, attempt: Array, step: Array) -> Array:
        laps = np.zeros(len(step))
        for one_chain, one_attempt, places in groups(chain, attempt):
            line = self.lines.setdefault(f"{one_chain} {one_attempt}", _Line())
            steps = np.concatenate([np.array(line.recent, np.int64), step[places]])
            laps[places] = line.lap + np.cumsum(_begins_lap(steps)[len(line.recent) :])
            line.lap, line.recent = int(laps[places[-1]]), steps[-_MEMORY:].tolist()
        return laps


def _begins_lap(steps: Array) -> Array:
    """A fall after a rise, to a step that was seen lately or that lies before all of those."""
    falls = 2 + np.flatnonzero((steps[2:] < steps[1:-1]) & (steps[1:-1] >= steps[:-2]))
    before = steps[np.maximum(falls[:, np.newaxis] - np.arange(1, _MEMORY + 1), 0)]
    repeats = (before == steps[falls, np.newaxis]).any(axis=1)
    far = (falls >= _MEMORY) & (steps[falls] < before.min(axis=1))
    begins = np.zeros(len(steps), bool)
    begins[falls[repeats | far]] = True
    return begins
