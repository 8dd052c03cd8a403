"""Puts runs that share some settings into groups, names each, and sums up its results."""

import hashlib
from collections.abc import Sequence

from pydantic import BaseModel, Field

from monitor_core.analysis import values
from monitor_core.analysis.listed import CONFIG, Listed
from monitor_core.analysis.search import rank_of
from monitor_core.analysis.values import Number, Rank
from monitor_server.dashboard.sweeps import columns
from monitor_server.dashboard.sweeps.columns import Cell

ALL_BUT_THE_SEED = "*"
SINGLY = "id"
BY_SIZE = "runs"
"""An order."""

_SETTINGS_NAMED = 4

Members = tuple[Listed, ...]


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
    ids: list[str]
    names: list[str] = Field(description="Its runs' different names; at most three.")
    statuses: dict[str, int]
    cells: dict[str, Cell] = Field(description="Of what it is grouped by.")
    spreads: dict[str, ResultSpread]


def keys_for(runs: Members, asked: Sequence[str]) -> list[str]:
    if ALL_BUT_THE_SEED not in asked:
        return list(dict.fromkeys(asked))
    found = columns.survey(runs)
    swept = set(found.differing) - found.seeds - found.bookkeeping
    return [key for key in found.settings if key in swept]


def partition(runs: Members, keys: Sequence[str]) -> dict[str, Members]:
    """By each group's key, in the order of the values that they are grouped by."""
    if list(keys) == [SINGLY]:
        return {run.id: (run,) for run in runs}
    found: dict[tuple[object, ...], list[Listed]] = {}
    for run in runs:
        found.setdefault(tuple(repr(run.value(key)) for key in keys), []).append(run)

    def place(run: Listed) -> list[tuple[bool, Rank]]:
        return [((x := run.value(key)) is None, rank_of(x or 0)) for key in keys]

    return {
        hashlib.sha256(repr(shared).encode()).hexdigest()[:12]: tuple(members)
        for shared, members in sorted(found.items(), key=lambda pair: place(pair[1][0]))
    }


def in_order(groups: dict[str, Members], key: str, descending: bool) -> dict[str, Members]:
    """By size, by a result's mean, or by a setting. Those with NaN or with none come last."""

    def value(members: Members) -> str | Number | None:
        if key == BY_SIZE:
            return len(members)
        found = _figures(members, key)
        return values.mean(found) if found else members[0].value(key)

    found = {name: value(members) for name, members in groups.items()}
    ranks = {name: rank_of(x) for name, x in found.items() if x is not None and x == x}
    first = sorted(ranks, key=ranks.__getitem__, reverse=descending)
    return {name: groups[name] for name in first} | groups


def described(
    groups: dict[str, Members], settings: Sequence[str], results: Sequence[str]
) -> list[RunGroup]:
    cells = columns.cells([members[0] for members in groups.values()], settings)
    names = [list(dict.fromkeys(run.name for run in members))[:3] for members in groups.values()]
    labels = _labels(cells, settings)
    if all(len(each) == 1 for each in groups.values()) and len({own[0] for own in names}) > 1:
        labels = [f"{own[0]} {label}".strip() for own, label in zip(names, labels, strict=True)]
    plain = [own[0] if len(own) == 1 else "all runs" for own in names]
    labels = columns.told_apart([a or b for a, b in zip(labels, plain, strict=True)])
    return [
        RunGroup(
            key=key,
            label=labels[at],
            ids=[run.id for run in members],
            names=names[at],
            statuses={s: sum(r.status == s for r in members) for s in {r.status for r in members}},
            cells=cells[at],
            spreads={key: found for key in results if (found := spread(members, key))},
        )
        for at, (key, members) in enumerate(groups.items())
    ]


def _labels(cells: list[dict[str, Cell]], keys: Sequence[str]) -> list[str]:
    """Of many settings that differ, only those are named that tell further groups apart."""
    texts = {key: [own[key].text if key in own else "(none)" for own in cells] for key in keys}

    def kinds(chosen: list[str]) -> int:
        return len(set(zip(*(texts[key] for key in chosen), strict=True))) if chosen else 1

    named = [key for key in keys if len(set(texts[key])) > 1 or len(cells) == 1]
    plain = [key for key in named if not columns.BOOKKEEPING.search(key)]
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
