"""A table of runs: its columns and its cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from monitor_core.analysis import goals, values
from monitor_core.analysis.current import GROUPS_OF_DATA, GROUPS_OF_EACH_DRAW, GROUPS_OF_THE_PRIOR
from monitor_core.analysis.lanes import is_seed
from monitor_core.analysis.search import CONFIG, FIELDS, Listed
from monitor_core.analysis.values import ASPECTS, FIGURES
from monitor_core.protocol.records import Description

_SETTINGS_AT_FIRST = 6
_RESULTS_AT_FIRST = 4
_CELL_CHARS = 40
_CONTEXT_CHARS = 8
_WHOLE_CHARS = 2000
BOOKKEEPING = re.compile(
    r"\.((out|output|log|save|ckpt|checkpoint|work|run|job|exp|experiment|results?)"
    r"[._-]?(dir|folder|path|file|name|id)|timestamp|start_time)$",
    re.I,
)
# A training may have a series "predictions" too.
_GROUPS = {*GROUPS_OF_EACH_DRAW, *GROUPS_OF_THE_PRIOR, *GROUPS_OF_DATA} - {"predictions"}
_OF_A_SAMPLER = re.compile(
    r"(^|/)(warmup_)?(posterior|sample_stats|inverse_mass_matrix|divergent_draws|invalid_start)(/|$)"
    rf"|(^|/)(warmup_)?({'|'.join(sorted(_GROUPS))})/"
)
_OF_A_MODEL = re.compile(r"(^|/)(params|grads?|updates)/.|/inputs(/|$)")

Members = tuple[Listed, ...]


class ListColumn(BaseModel):
    key: str
    title: str
    kind: Literal["setting", "result"]
    falls: bool = Field(default=False, description="Whether its greatest values come first.")

    @classmethod
    def of(cls, key: str, described: Mapping[str, Description]) -> Self:
        if key.startswith(CONFIG) or key in FIELDS:
            return cls(key=key, title=key.removeprefix(CONFIG), kind="setting")
        name, _, aspect = key.rpartition(".")
        goal = goals.direction(name, described)
        falls = goal == "max" if goal else aspect == "max" or name in ("ess", "ess_per_gradient")
        return cls(key=key, title=key.removesuffix(".last"), kind="result", falls=falls)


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
    """The names of their scalars, the most informative first."""
    figures: list[str]
    """The results that a sampler's health gives."""
    goals: dict[str, Description]
    """By the name of a scalar."""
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
        telling = [name for name in self.results if name in self.goals or not _is_minor(name)]
        return [f"{name}.last" for name in (*telling[:_RESULTS_AT_FIRST], *self.figures)]

    def columns(self, keys: Iterable[str]) -> list[ListColumn]:
        return [ListColumn.of(key, self.goals) for key in keys]


def _is_minor(name: str) -> bool:
    """A parameter, a layer's norm or a kept input says nothing of how a run did."""
    return bool(_OF_A_SAMPLER.search(name) or _OF_A_MODEL.search(name))


@lru_cache(maxsize=8)
def survey(runs: tuple[Listed, ...]) -> Survey:
    seen: defaultdict[str, list[str]] = defaultdict(list)
    for run in runs:
        for key, text in run.texts.items():
            seen[key].append(text)
    varied = {key for key in seen if _has_several(_kinds(seen[key]))}
    differing = [key for key in seen if key in varied or len(seen[key]) < len(runs)]
    seeds = {key for key in differing if is_seed(key.removeprefix(CONFIG))}
    suspects = filter(BOOKKEEPING.search, differing if seeds else ())
    bookkeeping = {key for key in suspects if len(set(_kinds(seen[key]))) == len(seen[key])}
    swept = varied - bookkeeping
    differing.sort(key=lambda k: (k not in swept, -len(seen[k]), len(seen[k][0]) > _CELL_CHARS))
    counts = Counter(chain.from_iterable(run.scalars for run in runs))
    aims = {name: each for run in runs for name, each in run.described.items() if each.goal}
    results = sorted(
        counts,
        key=lambda x: (x not in aims and _is_minor(x), goals.prominence(x, aims), -counts[x]),
    )
    having = set(chain.from_iterable(run.figures for run in runs)) - counts.keys()
    figures = [name for name in FIGURES if name in having]
    return Survey(list(seen), differing, len(swept), results, figures, aims, seeds, bookkeeping)


def _kinds(texts: Iterable[str]) -> Iterable[str]:
    return map(values.canonical, set(texts))


def _has_several(items: Iterable[object]) -> bool:
    return any(a != b for a, b in pairwise(items))


def arranged(keys: Iterable[str]) -> list[str]:
    """Settings first. What is no key of a setting or a result is left out."""
    known = (k for k in dict.fromkeys(keys) if k.startswith(CONFIG) or is_result(k))
    return sorted(known, key=lambda key: not key.startswith(CONFIG))


def is_result(key: str) -> bool:
    return "." in key and key.rpartition(".")[2] in ASPECTS


def texts_of(runs: Sequence[Listed], key: str) -> list[str | None]:
    return [None if (x := run.value(key)) is None else values.text_of(x) for run in runs]


def cells_of(runs: Sequence[Listed], keys: Iterable[str]) -> list[dict[str, Cell]]:
    """For each run, by key."""
    return cells_from({key: texts_of(runs, key) for key in keys}, len(runs))


def cells_from(columns: Mapping[str, list[str | None]], rows: int) -> list[dict[str, Cell]]:
    """Values that differ never read the same."""
    found: list[dict[str, Cell]] = [{} for _ in range(rows)]
    for key, texts in columns.items():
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
