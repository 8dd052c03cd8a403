"""How settings and results are kept in JSON, written as text, and compared."""

import json
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import JsonValue

Number: TypeAlias = int | float
StrictNumber: TypeAlias = int | float | Literal["NaN", "Infinity", "-Infinity"]
Result: TypeAlias = tuple[StrictNumber, StrictNumber, StrictNumber]
Results: TypeAlias = dict[str, Result]
ASPECTS = ("last", "min", "max")
"""The parts of a result."""
Rank: TypeAlias = tuple[bool, Number, tuple[str, ...]]

BEST_CHAIN = "best_chain"
"""Among a sweep's results: the first lane of the group that the others are of."""
FIGURES = ("divergences", "r_hat", "ess", "ess_per_gradient")


class Outcome(NamedTuple):
    """What a run's health adds to its results."""

    verdict: str
    figures: dict[str, Number]
    """Those of FIGURES that a sampler has."""
    divergences: dict[int, int]
    """By chain."""


SHOWN_DIGITS = range(4, 18)
"""To which a long setting may be rounded."""

_WHOLE = re.compile(r"(?<=\d)\.0(?=[,\]]|$)")
_TYPED_DIGITS = 6
_SHORT_DIGITS = 7
_ROUNDED_BELOW = 1000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def strict(number: Number) -> StrictNumber:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def number_of(kept: StrictNumber) -> Number:
    return float(kept) if isinstance(kept, str) else kept


def named(results: Results) -> dict[str, dict[str, StrictNumber]]:
    return {name: dict(zip(ASPECTS, result, strict=True)) for name, result in results.items()}


def mean(numbers: Sequence[Number]) -> Number:
    """Of whole numbers it is exact, if it is whole too."""
    total, count = sum(numbers), len(numbers)
    if isinstance(total, int):
        return total / count if total % count else total // count
    return total / count if math.isfinite(total) else sum(each / count for each in numbers)


def settings_of(config: JsonValue) -> dict[str, JsonValue]:
    """Nested settings under dotted names."""
    found: dict[str, JsonValue] = {}

    def add(name: str, value: JsonValue) -> None:
        if isinstance(value, dict) and (value or not name):
            for key, item in value.items():
                add(f"{name}.{key}" if name else key, item)
            return
        name = name or "config"
        while name in found:  # {"a.b": 1} beside {"a": {"b": 2}}
            name += "'"
        found[name] = value

    add("", {} if config is None else config)
    return found


def with_settings(config: JsonValue, added: JsonValue) -> JsonValue:
    """Dicts are merged at every depth. Anything else that is added takes the place of the old."""
    if added is None or config is None:
        return config if added is None else added
    old, new = (each if isinstance(each, dict) else {"config": each} for each in (config, added))
    merged: dict[str, JsonValue] = {**old, **new}
    for key in old.keys() & new.keys():
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            merged[key] = with_settings(old[key], new[key])
    return merged


def as_float32(number: Number) -> Number:
    return float(np.float32(number)) if abs(number) <= _FLOAT32_MAX else number


def text_of(value: JsonValue) -> str:
    """A float32 reads as it was typed: 0.001, and not 0.0010000000474974513."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        typed = to_digits(value, _TYPED_DIGITS)
        return json.dumps(typed if as_float32(typed) == value else value)
    if isinstance(value, list):
        items = (_json(item) if isinstance(item, str) else text_of(item) for item in value)
        return f"[{', '.join(items)}]"
    return _json(value)


def canonical(text: str) -> str:
    """Is the same for the settings 1 and 1.0, also in a list."""
    return _WHOLE.sub("", text) if text[:1] == "[" or parse_number(text) is not None else text


def rounded(text: str, digits: int) -> str:
    """A long fraction, as ``logspace`` or a random search gives it. Any other text stays."""
    number = parse_number(text)
    if not isinstance(number, float) or not abs(number) < _ROUNDED_BELOW:
        return text
    is_short = to_digits(number, _SHORT_DIGITS) == number
    return text if is_short else repr(to_digits(number, digits))


def rounded_apart(texts: list[str]) -> list[str]:
    """Rounds texts that differ to as few digits as tell them apart."""
    tries = ([rounded(text, digits) for text in texts] for digits in SHOWN_DIGITS)
    return next((shown for shown in tries if len(set(shown)) == len(texts)), texts)


def to_digits(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _json(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_number(text: str) -> Number | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


@lru_cache(maxsize=16_384)
def ranked(text: str) -> Rank:
    """Numbers by their exact value, before texts, in which run 9 comes before run 10."""
    if (number := parse_number(text)) is not None and number == number:
        return False, number, ()
    parts = re.split(r"([0-9]+)", text.casefold())
    return True, 0, tuple(part.zfill(20) if part.isdigit() else part for part in parts)
