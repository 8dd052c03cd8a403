"""Chooses the settings and results that a table of runs shows, and writes its cells."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from monitor_client.results import values
from monitor_client.results.listed import CONFIG, FIELDS, Listed
from monitor_client.results.values import ASPECTS

_SETTINGS_AT_FIRST = 6
_RESULTS_AT_FIRST = 4
_CELL_CHARS = 40
_CONTEXT_CHARS = 8
_WHOLE_CHARS = 2000
_HEADLINE = re.compile(
    r"(^|[/_.])(loss|acc|accuracy|error|energy|elbo|reward|score)([/_.]|$)", re.I
)
_OF_A_SAMPLER = re.compile(r"(^|/)(warmup_)?(posterior|sample_stats)(/|$)")
_OF_A_MODEL = re.compile(r"(^|/)(params|grads?|updates)/.|/inputs(/|$)")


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
    text: str = Field(description="A number has all its digits.")
    whole: str | None = Field(default=None, description="If text is only a part of it.")


class Survey(NamedTuple):
    """What some runs have."""

    settings: list[str]
    differing: list[str]
    """The settings that they do not all share. Those that were likely swept come first."""
    swept: int
    """How many of those have several values. Each of the others is only missing from some runs."""
    results: list[str]
    """By name, those that tell most first."""

    def usual_columns(self) -> list[str]:
        crowded = len(self.differing) >= _SETTINGS_AT_FIRST
        shown = set(self.differing[: min(self.swept, _SETTINGS_AT_FIRST) if crowded else None])
        return [*(key for key in self.settings if key in shown), *self.usual_results()]

    def usual_results(self) -> list[str]:
        telling = [name for name in self.results if not _is_minor(name)]
        return [f"{name}.last" for name in telling[:_RESULTS_AT_FIRST]]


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
    differing.sort(key=lambda k: (kinds[k] == 1, -len(seen[k]), len(seen[k][0]) > _CELL_CHARS))
    counts = Counter(chain.from_iterable(run.results or () for run in runs))
    results = sorted(
        counts, key=lambda n: (_is_minor(n), _is_minor(n) or not _HEADLINE.search(n), -counts[n])
    )
    return Survey(list(seen), differing, sum(count > 1 for count in kinds.values()), results)


def arranged(keys: Iterable[str]) -> list[ListColumn]:
    """Settings first. What is no key of a setting or a result is left out."""
    known = (k for k in dict.fromkeys(keys) if k.startswith(CONFIG) or _is_result(k))
    return sorted(map(ListColumn.of, known), key=lambda column: column.kind == "result")


def _is_result(key: str) -> bool:
    return "." in key and key.rpartition(".")[2] in ASPECTS


def cells(runs: Sequence[Listed], keys: Iterable[str]) -> list[dict[str, Cell]]:
    """For each run, by key. Values that differ never read the same."""
    found: list[dict[str, Cell]] = [{} for _ in runs]
    for key in keys:
        texts = [None if (x := run.value(key)) is None else values.text_of(x) for run in runs]
        short = _shortened([text for text in dict.fromkeys(texts) if text is not None])
        for own, text in zip(found, texts, strict=True):
            if text is not None:
                whole = None if short[text] == text else text[:_WHOLE_CHARS]
                own[key] = Cell(text=short[text], whole=whole)
    return found


def _shortened(texts: list[str]) -> dict[str, str]:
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
    return dict(zip(short, told_apart(list(short.values())), strict=True))


def _shared_start(texts: list[str]) -> int:
    first, last = min(texts), max(texts)
    return next((at for at, each in enumerate(first) if each != last[at]), len(first))


def told_apart(texts: list[str]) -> list[str]:
    """Those that are equal get a number."""
    totals, met = Counter(texts), Counter[str]()
    numbered = []
    for text in texts:
        met[text] += 1
        numbered.append(f"{text} #{met[text]}" if totals[text] > 1 else text)
    return numbered
