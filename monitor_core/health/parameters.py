"""Which leaves of a sampler's draws are its parameters, by what the user and the model say."""

from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Self

import numpy as np

from monitor_core.analysis import Work, axes
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import Draws
from monitor_core.protocol.records import Array, Description, Model


@dataclass(frozen=True)
class Parameters:
    """Leaves go by their places in the series."""

    paths: tuple[str, ...]
    ignore: tuple[str, ...]
    """As the user wrote them."""
    model: Model

    @classmethod
    def of(cls, series: CurrentSeries) -> Self:
        """A warm-up has those of its draws."""
        name = axes.origin(series.name) if series.role == "warmup" else series.name
        said = series.described.get(name, Description())
        paths = tuple(leaf.path or name for leaf in series.layout.leaves)
        ignore = tuple(each or name for each in said.ignore or ())
        return cls(paths, ignore, said.implied or Model())

    @property
    def digest(self) -> str:
        said = self.ignore, self.model.model_dump_json(exclude={"dims", "coords"})
        return blake2b(ascii(said).encode(), digest_size=8).hexdigest()

    def named(self, *names: str) -> frozenset[int]:
        """A name is that of a leaf, or of a branch with all its leaves."""
        branches = tuple(f"{name}/" for name in names)
        return frozenset(at for at, own in enumerate(self.paths) if f"{own}/".startswith(branches))

    @property
    def ignored(self) -> frozenset[int]:
        return self.named(*self.ignore)

    @property
    def derived(self) -> frozenset[int]:
        return self.named(*self.model.derived or ())

    @property
    def with_dependents(self) -> frozenset[int]:
        return self.named(*{each for own in (self.model.parents or {}).values() for each in own})

    def dependents(self, leaf: int) -> frozenset[int]:
        """Those whose priors depend on it."""
        parents = (self.model.parents or {}).items()
        return self.named(*(name for name, own in parents if self.paths[leaf] in own))

    def sampled(self, draws: Draws) -> Draws:
        """Without the leaves that cannot be a cause."""
        return replace(draws, left_out=self.ignored | self.derived)


def values(draws: Draws, positions: Array) -> Work[Array]:
    """With the axes chain, draw and element."""
    return draws.estimate(positions, lambda each: np.moveaxis(each.draws, 0, -1))


def evenly(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def some_of(draws: Draws, leaf: int, most: int) -> Array:
    """Positions that are spread over a leaf."""
    first = draws.elements.position(leaf, 0) or 0
    return first + evenly(draws.elements.series.leaves[leaf].size, most)


def listed(names: list[str], more: int = 0) -> str:
    """As in a sentence: a, b and c."""
    *first, last = names + [f"{more:,} more"] * (more > 0)
    return f"{', '.join(first)} and {last}" if first else last
