"""A table of runs: its columns and cells, and the groups of runs that share some settings."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from monitor_core.analysis import values
from monitor_core.analysis.search import CONFIG, FIELDS, Listed, rank_of
from monitor_core.analysis.values import ASPECTS, Number, Rank

_SETTINGS_AT_FIRST = 6
_RESULTS_AT_FIRST = 4
_CELL_CHARS = 40
_CONTEXT_CHARS = 8
_WHOLE_CHARS = 2000
_HEADLINES = [
    re.compile(rf"(^|[/_.])({words})([/_.]|$)", re.I)
    for words in ("loss", "acc|accuracy|error|energy|elbo|reward|score")
]
_SEED = re.compile(r"(^|[._-])(\w*seeds?|p?rng(_?key)?|random_(state|key))(\d*|_\w+)$|\.key$", re.I)
BOOKKEEPING = re.compile(
    r"\.((out|output|log|save|ckpt|checkpoint|work|run|job|exp|experiment|results?)"
    r"[._-]?(dir|folder|path|file|name|id)|timestamp|start_time)$",
    re.I,
)
_OF_A_SAMPLER = re.compile(r"(^|/)(warmup_)?(posterior|sample_stats)(/|$)")
_OF_A_MODEL = re.compile(r"(^|/)(params|grads?|updates)/.|/inputs(/|$)")

ALL_BUT_THE_SEED = "*"
SINGLY = "id"
BY_SIZE = "runs"
"""The key that sorts groups by their number of runs."""

_SETTINGS_NAMED = 4

Members = tuple[Listed, ...]


class ListColumn(BaseModel):
    key: str
    title: str
    kind: Literal["setting", "result"]

    @classmethod
    def of(cls, key: str) -> Self:
        if key.startswith(CONFIG) or key in FIELDS:
            return cls(key=key, title=key.removeprefix(CONFIG), kind="setting")
        return cls(key=key, title=key.removesuffix(".last"), kind="result")


class Cell(BaseModel):
    text: str = Field(description="A result has all its digits.")
    whole: str | None = Field(default=None, description="If text is only a part of it.")


class Survey(NamedTuple):
    """The settings and results that some runs have."""

    settings: list[str]
    differing: list[str]
    """The settings that they do not all share. Those that were likely swept come first."""
    swept: int
    """How many of those have several values. The others are missing somewhere, or bookkeeping."""
    results: list[str]
    """Their names, the most informative first."""
    seeds: set[str]
    """Among the settings that differ."""
    bookkeeping: set[str]
    """Settings such as ``out_dir``, if they differ even between the seeds of one experiment."""

    def usual_columns(self) -> list[str]:
        crowded = len(self.differing) >= _SETTINGS_AT_FIRST
        first = self.differing[: min(self.swept, _SETTINGS_AT_FIRST) if crowded else None]
        shown = set(first) - self.bookkeeping
        return [*(key for key in self.settings if key in shown), *self.usual_results()]

    def usual_results(self) -> list[str]:
        telling = [name for name in self.results if not _is_minor(name)]
        return [f"{name}.last" for name in telling[:_RESULTS_AT_FIRST]]


def _prominence(name: str) -> int:
    """Lower for a result that tells more."""
    if _is_minor(name):
        return len(_HEADLINES) + 1
    return next((at for at, words in enumerate(_HEADLINES) if words.search(name)), len(_HEADLINES))


def _is_minor(name: str) -> bool:
    """A sampler's last draw, a layer's norm or a kept input says nothing of how a run did."""
    return bool(_OF_A_SAMPLER.search(name) or _OF_A_MODEL.search(name))


@lru_cache(maxsize=8)
def survey(runs: tuple[Listed, ...]) -> Survey:
    seen: dict[str, list[str]] = {}
    for run in runs:
        for key, text in run.texts.items():
            seen.setdefault(key, []).append(text)
    kinds = {key: len(set(texts)) for key, texts in seen.items()}
    differing = [key for key in seen if kinds[key] > 1 or len(seen[key]) < len(runs)]
    seeds = set(filter(_SEED.search, differing))
    unique = (key for key in differing if kinds[key] == len(seen[key]))
    bookkeeping = set(filter(BOOKKEEPING.search, unique)) if seeds else set()
    swept = {key for key in seen if kinds[key] > 1} - bookkeeping
    differing.sort(key=lambda k: (k not in swept, -len(seen[k]), len(seen[k][0]) > _CELL_CHARS))
    counts = Counter(chain.from_iterable(run.results or () for run in runs))
    results = sorted(counts, key=lambda name: (_prominence(name), -counts[name]))
    return Survey(list(seen), differing, len(swept), results, seeds, bookkeeping)


def arranged(keys: Iterable[str]) -> list[ListColumn]:
    """Settings first. What is no key of a setting or a result is left out."""
    known = (k for k in dict.fromkeys(keys) if k.startswith(CONFIG) or is_result(k))
    return sorted(map(ListColumn.of, known), key=lambda column: column.kind == "result")


def is_result(key: str) -> bool:
    return "." in key and key.rpartition(".")[2] in ASPECTS


def cells_of(runs: Sequence[Listed], keys: Iterable[str]) -> list[dict[str, Cell]]:
    """For each run, by key. Values that differ never read the same."""
    found: list[dict[str, Cell]] = [{} for _ in runs]
    for key in keys:
        texts = [None if (x := run.value(key)) is None else values.text_of(x) for run in runs]
        different = [text for text in dict.fromkeys(texts) if text is not None]
        shown = values.rounded_apart(different) if key.startswith(CONFIG) else different
        short = dict(zip(different, _shortened(shown), strict=True))
        for own, text in zip(found, texts, strict=True):
            if text is not None:
                whole = None if short[text] == text else text[:_WHOLE_CHARS]
                own[key] = Cell(text=short[text], whole=whole)
    return found


def _shortened(texts: list[str]) -> list[str]:
    """Long ones lose first what they all begin and end with."""
    long = [text for text in texts if len(text) > _CELL_CHARS]
    head = tail = 0
    if len(long) > 1:
        head = _shared_start(long)
        tail = _shared_start([text[head:][::-1] for text in long])
    head, tail = (max(length - _CONTEXT_CHARS, 0) for length in (head, tail))
    short = {text: text for text in texts}
    for text in long:
        part = "…" * bool(head) + text[head : len(text) - tail] + "…" * bool(tail)
        half = _CELL_CHARS // 2
        short[text] = f"{part[:half]}…{part[-half:]}" if len(part) > _CELL_CHARS + 1 else part
    return told_apart(list(short.values()))


def _shared_start(texts: list[str]) -> int:
    first, last = min(texts), max(texts)
    return next((at for at, each in enumerate(first) if each != last[at]), len(first))


def told_apart(texts: list[str]) -> list[str]:
    """Texts that are equal get a number."""
    totals, met = Counter(texts), Counter[str]()
    numbered = []
    for text in texts:
        met[text] += 1
        numbered.append(f"{text} #{met[text]}" if totals[text] > 1 else text)
    return numbered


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
    found = survey(runs)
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
    cells = cells_of([members[0] for members in groups.values()], settings)
    names = [list(dict.fromkeys(run.name for run in members))[:3] for members in groups.values()]
    labels = _labels(cells, settings)
    if all(len(each) == 1 for each in groups.values()) and len({own[0] for own in names}) > 1:
        labels = [f"{own[0]} {label}".strip() for own, label in zip(names, labels, strict=True)]
    plain = [own[0] if len(own) == 1 else "all runs" for own in names]
    labels = told_apart([a or b for a, b in zip(labels, plain, strict=True)])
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
