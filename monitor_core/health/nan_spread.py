"""Says which series a NaN has reached, in the order in which data flows, and which it has not.

Rows do not record what was computed from what. But inputs come before parameters, and those before
gradients and updates. Series that turn at one step are listed in that order, and none is blamed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.health.findings import Evidence, Link
from monitor_core.health.nan_scan import (
    GRADIENT_WORDS,
    UPDATE_WORDS,
    Searched,
    Sighting,
    is_a_count,
)

_INPUTS, _PARAMETERS, _OTHERS, _GRADIENTS, _UPDATES = range(5)
_STAGES = {
    _GRADIENTS: GRADIENT_WORDS,
    _UPDATES: UPDATE_WORDS,
    _INPUTS: "inputs?|batch|data|labels?|targets?|images?",
    _PARAMETERS: "params?|parameters?|weights?",
}
_NAMED = 4
_LINKED = 12


@dataclass(frozen=True)
class Seen:
    """The first value of a series that is not finite."""

    searched: Searched
    at: Sighting

    def __str__(self) -> str:
        return f"{self._state} at step {self.at.step:,} of chain {self.at.chain}"

    @property
    def series(self) -> CurrentSeries:
        return self.searched.series

    @property
    def path(self) -> str:
        return self.series.layout.leaves[self.at.leaf].path

    @property
    def name(self) -> str:
        if self._is_reduced:
            own = self.path.rpartition("/")[0]
            return f"{own} in {self.series.name}" if own else self.series.name
        own = self.series.labels.name(self.at.leaf, self.at.element)
        return f"{own} in {self.series.name}" if self.path else own

    @property
    def time(self) -> tuple[bool, int]:
        """Warm-up counts its own steps, and comes before the rest."""
        return self.series.role != "warmup", self.at.step

    @property
    def evidence(self) -> Evidence:
        at, folder = self.at, self.series.folder
        return Evidence(
            folder=folder, leaf=at.leaf, element=at.element, chain=at.chain, step=at.step
        )

    @cached_property
    def stage(self) -> int:
        words = re.findall("[a-z]+", self.series.name.lower())
        named = (
            stage for stage, names in _STAGES.items() if any(re.fullmatch(names, w) for w in words)
        )
        return next(named, _OTHERS)

    @cached_property
    def count(self) -> int:
        """Of the values in its row that are not finite."""
        found = 0
        for leaf in self.searched.leaves:
            values = self.searched.read(leaf, np.array([self.at.row]))
            is_reduced = is_a_count(self.series.layout.leaves[leaf])
            found += int(values.sum() if is_reduced else self.searched.odd(leaf, values).sum())
        return found

    @property
    def _is_reduced(self) -> bool:
        return is_a_count(self.series.layout.leaves[self.at.leaf])

    @property
    def _state(self) -> str:
        if not self._is_reduced:
            return f"{self.name} is {self.at.value}"
        values, are = ("value", "is") if self.at.value == "1" else ("values", "are")
        return f"{int(self.at.value):,} {values} of {self.name} {are} not finite"


def in_order(every: Sequence[Seen]) -> list[Seen]:
    first = min(each.time for each in every)
    gradients = [each for each in every if each.time == first and each.stage == _GRADIENTS]

    def stage(seen: Seen) -> int:
        # A loop may record its parameters after the update. They are then as bad as the gradient.
        if seen.stage == _PARAMETERS and seen.time == first and gradients:
            return _UPDATES if seen.count >= gradients[0].count else _PARAMETERS
        return seen.stage

    return sorted(every, key=lambda each: (each.time, stage(each), each.series.folder))


def of_the_others(ordered: Sequence[Seen], finite: Sequence[str]) -> str:
    """Sentences that follow one about the first."""
    first, *rest = ordered
    same = [each.series.name for each in rest if each.time == first.time]
    later = [
        f"{each.series.name} (step {each.at.step:,})" for each in rest if each.time != first.time
    ]
    parts = [
        same and f"{_listed(same)} turn{'s' * (len(same) == 1)} at the same step.",
        later and f"{_listed(later)} follow{'s' * (len(later) == 1)}.",
        finite and f"{_listed(finite)} stayed finite.",
    ]
    return "".join(f" {part}" for part in parts if part)


def links(ordered: Sequence[Seen]) -> list[Link]:
    return [Link(title=each.name, evidence=each.evidence) for each in ordered[:_LINKED]]


def _listed(names: Sequence[str]) -> str:
    if len(names) > _NAMED + 1:
        names = [*names[:_NAMED], f"{len(names) - _NAMED:,} more series"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
