"""The groups of runs that share some settings, and the spread of their results."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import BaseModel, Field

from monitor_core.analysis import values
from monitor_core.analysis.search import CONFIG, Listed, rank_of
from monitor_core.analysis.values import Number, Rank
from monitor_server.dashboard.sweeps import tables
from monitor_server.dashboard.sweeps.tables import BOOKKEEPING, Cell, Members

ALL_BUT_THE_SEED = "*"
SINGLY = "id"
BY_SIZE = "runs"
"""The key that sorts groups by their number of runs."""

_NAME = "name"
_SETTINGS_NAMED = 4
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")

_Texts = dict[Listed, str | None]


class ResultSpread(BaseModel):
    """Of one result over a group's runs. Each number is text, with all its digits."""

    mean: str
    low: str
    high: str = Field(description="Like low, it passes over NaN.")
    undefined: int = Field(description="The runs in which it is NaN.")
    count: int = Field(description="The runs that have this result.")


class RunGroup(BaseModel):
    key: str = Field(description="It stays the same while runs come and go.")
    label: str = Field(description="What tells it from the others.")
    ids: list[str] = Field(description="Of its runs. A lane's is id/chain.")
    found: list[str] = Field(description="Those of them that the search found.")
    names: list[str] = Field(description="Its runs' different names; at most three.")
    statuses: dict[str, int]
    cells: dict[str, Cell] = Field(description="Of what it is grouped by.")
    spreads: dict[str, ResultSpread]


@dataclass(frozen=True)
class Groups:
    members: dict[str, Members]
    """By each group's key, at first in the order of the values that they are grouped by."""
    texts: dict[str, _Texts]
    """For each key that they are grouped by, what each run has there."""
    found: Members

    @classmethod
    def singly(cls, runs: Members, shown: Sequence[str]) -> Self:
        return cls({run.key: (run,) for run in runs}, {k: _texts(runs, k) for k in shown}, runs)

    @classmethod
    def of(cls, found: Members, pool: Members, asked: Sequence[str]) -> Self:
        """Each group of the ``pool`` that has a run which was ``found``, and all of it.

        Otherwise a search for good results would hide the seeds that went wrong.
        """
        if list(asked) == [SINGLY]:
            return cls.singly(found, [])
        if ALL_BUT_THE_SEED in asked:
            texts = _all_but_the_seed(pool)
        else:
            texts = {key: _texts(pool, key) for key in asked}
        parted, wanted = _partition(pool, texts), set(found)
        kept = {shared: own for shared, own in parted.items() if not wanted.isdisjoint(own)}
        if len(kept) < len(parted):  # what set only those others apart is no longer of interest
            return cls.of(found, tuple(run for run in pool if _shared(run, texts) in kept), asked)

        def place(shared: tuple[str | None, ...]) -> list[tuple[bool, Rank]]:
            return [(text is None, rank_of(text or 0)) for text in shared]

        def digest(shared: object) -> str:
            return hashlib.sha256(repr(shared).encode()).hexdigest()[:12]

        return cls({digest(x): tuple(kept[x]) for x in sorted(kept, key=place)}, texts, found)

    @property
    def runs(self) -> Members:
        return tuple(run for members in self.members.values() for run in members)

    def in_order(self, key: str, descending: bool) -> Self:
        """By size, by a result's mean, or by a setting. Those with NaN or with none come last."""

        def value(members: Members) -> str | Number | None:
            if key == BY_SIZE:
                return len(members)
            found = _figures(members, key)
            return values.mean(found) if found else members[0].value(key)

        found = {name: value(members) for name, members in self.members.items()}
        ranks = {name: rank_of(x) for name, x in found.items() if x is not None and x == x}
        first = sorted(ranks, key=ranks.__getitem__, reverse=descending)
        return replace(self, members={name: self.members[name] for name in first} | self.members)

    def described(self, results: Sequence[str]) -> list[RunGroup]:
        groups, wanted = list(self.members.values()), set(self.found)
        columns = {key: [own[each[0]] for each in groups] for key, own in self.texts.items()}
        cells = tables.cells_from(columns, len(groups))
        names = [list(dict.fromkeys(run.name for run in members))[:3] for members in groups]
        labels = _labels(cells, [key for key in columns if key != _NAME])
        if _NAME in columns:
            labels = [
                f"{own[_NAME].text} {x}".strip() for own, x in zip(cells, labels, strict=True)
            ]
        elif all(len(each) == 1 for each in groups) and len({own[0] for own in names}) > 1:
            labels = [f"{own[0]} {label}".strip() for own, label in zip(names, labels, strict=True)]
        plain = [own[0] if len(own) == 1 else "all runs" for own in names]
        labels = tables.told_apart([a or b for a, b in zip(labels, plain, strict=True)])
        return [
            RunGroup(
                key=key,
                label=labels[at],
                ids=[run.key for run in members],
                found=[run.key for run in members if run in wanted],
                names=names[at],
                statuses=Counter(run.status for run in members),
                cells=cells[at],
                spreads={key: found for key in results if (found := spread(members, key))},
            )
            for at, (key, members) in enumerate(self.members.items())
        ]


def _texts(runs: Members, key: str) -> _Texts:
    return dict(zip(runs, tables.texts_of(runs, key), strict=True))


def _shared(run: Listed, texts: dict[str, _Texts]) -> tuple[str | None, ...]:
    return tuple((text := own[run]) and values.canonical(text) for own in texts.values())


def _partition(
    runs: Members, texts: dict[str, _Texts]
) -> dict[tuple[str | None, ...], list[Listed]]:
    found: dict[tuple[str | None, ...], list[Listed]] = {}
    for run in runs:
        found.setdefault(_shared(run, texts), []).append(run)
    return found


def _all_but_the_seed(runs: Members) -> dict[str, _Texts]:
    """A name, or a text with a seed in it, counts only if it tells further groups apart."""
    found = tables.survey(runs)
    swept = set(found.differing) - found.seeds - found.bookkeeping
    seeds = {run: tuple(map(run.texts.get, sorted(found.seeds))) for run in runs}
    texts: dict[str, _Texts] = {}
    spare: dict[str, _Texts] = {}
    for key in (*(key for key in found.settings if key in swept), _NAME):
        own = _texts(runs, key)
        plain = _without_seeds(own, seeds, key == _NAME or bool(BOOKKEEPING.search(key)))
        (spare if key == _NAME or plain != own else texts)[key] = plain
    for key, own in spare.items():
        if len(_partition(runs, texts | {key: own})) > len(_partition(runs, texts)):
            texts[key] = own
    return texts


def _without_seeds(
    texts: _Texts, seeds: dict[Listed, tuple[str | None, ...]], is_label: bool
) -> _Texts:
    """With a star for the seed in a text, as in ``/out/seed*``.

    Texts that differ only in their numbers are looked at together. A number is the seed if it is
    so in each of them. In a label, such as a name, a number that no two share is only a serial one.
    """
    alike: dict[tuple[str, ...], dict[Listed, list[str]]] = {}
    for run, text in texts.items():
        if text and text[0] != "[" and values.parse_number(text) is None:
            parts = _NUMBER.split(text)
            alike.setdefault(tuple(parts[::2]), {})[run] = parts
    found = dict(texts)
    for split in alike.values():
        if len({seeds[run] for run in split}) < 2:
            continue
        places = range(1, len(next(iter(split.values()))), 2)
        stars = {
            at
            for at in places
            if all((x[at].lstrip("0") or "0") in seeds[r] for r, x in split.items())
        }
        if is_label and not stars and len({texts[run] for run in split}) == len(split):
            stars = {at for at in places if len({parts[at] for parts in split.values()}) > 1}
        for run, parts in split.items():
            found[run] = "".join("*" if at in stars else part for at, part in enumerate(parts))
    return found


def _labels(cells: list[dict[str, Cell]], keys: Sequence[str]) -> list[str]:
    """Of many settings that differ, only those are named that tell further groups apart."""
    texts = {key: [own[key].text if key in own else "(none)" for own in cells] for key in keys}

    def kinds(chosen: list[str]) -> int:
        return len(set(zip(*(texts[key] for key in chosen), strict=True))) if chosen else 1

    named = [key for key in keys if len(set(texts[key])) > 1 or len(cells) == 1]
    plain = [key for key in named if not BOOKKEEPING.search(key)]
    if kinds(plain) == kinds(named):
        named = plain
    if len(named) > _SETTINGS_NAMED:
        telling: list[str] = []
        for key in sorted(named, key=lambda key: len(set(texts[key]))):
            if kinds([*telling, key]) > kinds(telling):
                telling.append(key)
        named = [key for key in named if key in telling]
    ends = [key.removeprefix(CONFIG).removesuffix(".name").rpartition(".")[2] for key in named]
    titles = [
        end if ends.count(end) == 1 else key.removeprefix(CONFIG)
        for key, end in zip(named, ends, strict=True)
    ]
    return [
        " ".join(f"{title}={texts[key][at]}" for key, title in zip(named, titles, strict=True))
        for at in range(len(cells))
    ]


def _figures(members: Members, key: str) -> list[Number]:
    return [found for run in members if (found := run.result(key)) is not None]


def spread(members: Members, key: str) -> ResultSpread | None:
    """None if no run has that result."""
    if not (figures := _figures(members, key)):
        return None
    defined = [each for each in figures if each == each]
    ends = min(defined or figures), max(defined or figures)
    mean, low, high = map(values.text_of, (values.mean(figures), *ends))
    undefined = len(figures) - len(defined)
    return ResultSpread(mean=mean, low=low, high=high, undefined=undefined, count=len(figures))
