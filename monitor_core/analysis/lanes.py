"""The lanes of a sweep: the chains of a run that was given settings for each, with ``chains=``.

Lanes whose settings differ by a seed at most form a *group*. Only a group's lanes are averaged,
or taken for the chains of one fit.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from monitor_core.analysis import values
from monitor_core.protocol.records import EVERY_SERIES, Array, Coordinate, Description

MOST_FITS = 64
"""How many groups of a sampler's sweep are judged and compared. Each takes a pass over the rows."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SEED = re.compile(r"\b((?!n(um)?seeds)\w*seeds?|p?rng(key)?s?|random (state|key))\b|^keys?$")
_ABOUT_SEEDS = re.compile(
    r"\b(n|nb|num|number|count|total|min|max|per|size|length|fraction|ratio"
    r"|steps|frames|episodes|impl|type|text|prompt)\b"
)
_RUNS_KEPT = 64
_NAMES_KEPT = 4096


@lru_cache(maxsize=_NAMES_KEPT)
def is_seed(name: str) -> bool:
    """By a setting's dotted name. ``data_seed`` is one, and ``n_seeds`` is not."""
    *above, last = (" ".join(_WORD.findall(part)).lower() for part in name.split("."))
    is_in_seeds = bool(above) and above[-1] in ("seed", "seeds")
    return (is_in_seeds or bool(_SEED.search(last))) and not _ABOUT_SEEDS.search(last)


@dataclass(frozen=True, eq=False)
class Lanes:
    settings: Mapping[str, tuple[Coordinate, ...]]
    """Each has a value for every lane."""

    @classmethod
    def of(cls, described: Mapping[str, Description]) -> "Lanes | None":
        """From a run's descriptions."""
        found = described.get(EVERY_SERIES)
        return _lanes(id(found.chains), found) if found and found.chains else None

    @property
    def count(self) -> int:
        return len(next(iter(self.settings.values())))

    def settings_of(self, chain: int, seeds: bool = True) -> dict[str, Coordinate]:
        """Without ``seeds``, those of its group."""
        return {
            name: own[chain] for name, own in self.settings.items() if seeds or not is_seed(name)
        }

    def name(self, chain: int, seeds: bool = True) -> str:
        """Such as ``lr=0.01 seed=0``. Without ``seeds``, that of its group."""
        named = (name for name in self._texts if seeds or not is_seed(name))
        return " ".join(f"{name}={self._texts[name][chain]}" for name in named)

    @cached_property
    def group(self) -> Array:
        """For each lane, the first lane of its group. So if all are one group, it is all 0."""
        swept = [own for name, own in self.settings.items() if not is_seed(name)]
        firsts: dict[object, int] = {}
        rows = zip(*swept, strict=True) if swept else [()] * self.count
        return np.array([firsts.setdefault(row, chain) for chain, row in enumerate(rows)])

    @cached_property
    def _texts(self) -> dict[str, list[str]]:
        """Of the settings that differ, or else of all."""
        differing = {name: own for name, own in self.settings.items() if len(set(own)) > 1}
        texts = {}
        for name, own in (differing or self.settings).items():
            kinds = list(dict.fromkeys(own))
            shown = values.rounded_apart(list(map(values.text_of, kinds)))
            texts[name] = list(map(dict(zip(kinds, shown, strict=True)).__getitem__, own))
        return texts


@lru_cache(maxsize=_RUNS_KEPT)
def _lanes(_identity: int, description: Description) -> Lanes:
    """Equal settings may read differently, as 1 and True do, so only the same object is shared."""
    return Lanes(description.chains or {})
