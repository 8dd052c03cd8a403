"""Finds runs by their fields, settings and results, and puts them in order.

A name in a search means the first of these that a run has:

1. a field, such as ``status``;
2. every setting of that name, at any depth, so that ``lr`` finds ``optimiser.lr``;
3. the result of that name or else, as ``loss`` finds ``val/loss``, every one that ends in it.
"""

import difflib
import operator
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import tzinfo
from functools import cached_property
from itertools import chain
from typing import Any

from monitor_core.analysis import query, values
from monitor_core.analysis.listed import CONFIG, FIELDS, Listed
from monitor_core.analysis.query import QueryError, Term
from monitor_core.analysis.values import ASPECTS, Number, Rank

_AGE = "age"
_ALIASES = {"tag": "tags", _AGE: "started"}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.lt,
    ">": operator.gt,
    ">=": operator.gt,
}
_STATUSES = ("running", "finished", "failed", "stopped", "lost")
_ITEM = re.compile(r"""[\[\]]|[^\s,\[\]"']+""")

_Test = Callable[[Listed], bool]


class Finder:
    """Searches some runs, which stay as they are."""

    def __init__(self, runs: Iterable[Listed]) -> None:
        self.runs = tuple(runs)

    def find(self, text: str, zone: tzinfo | None = None) -> tuple[Listed, ...]:
        """In their order. Raises QueryError. Dates are in ``zone``, or else in local time."""
        choices = [[self._test(term, zone) for term in terms] for terms in query.parse(text)]
        if not choices[0]:
            return self.runs
        meets = lambda run: any(all(test(run) for test in tests) for tests in choices)
        return tuple(filter(meets, self.runs))

    def unmet(self, text: str, zone: tzinfo | None = None) -> list[Term]:
        """The terms of a search that no run meets, even alone."""
        terms = dict.fromkeys(chain.from_iterable(query.parse(text)))
        return [term for term in terms if not any(map(self._test(term, zone), self.runs))]

    def meanings(self, name: str) -> list[list[str]]:
        """The keys that a name may stand for. Of these lists, a run goes by the first it has."""
        if name in FIELDS:
            return [[name]]
        stem, _, aspect = name.rpartition(".")
        tails = [(name, "last"), *([(stem, aspect)] if aspect in ASPECTS else [])]
        bare = f".{name.removeprefix(CONFIG)}"
        found = [
            [name] if name in self._settings else [k for k in self._settings if k.endswith(bare)],
            *([f"{own}.{part}"] for own, part in tails if own in self._results),
            [f"{r}.{part}" for own, part in tails for r in self._results if r.endswith(f"/{own}")],
        ]
        if name in _ALIASES:  # which, unlike a field, give way to a setting
            found.append([_ALIASES[name]])
        return [keys for keys in found if keys]

    def keys_in(self, text: str) -> list[str]:
        """Those that a search asks about."""
        names = (term.key for terms in query.parse(text) for term in terms if term.key)
        return [key for name in names for keys in self.meanings(name) for key in keys]

    @cached_property
    def _settings(self) -> dict[str, None]:
        return dict.fromkeys(chain.from_iterable(run.settings for run in self.runs))

    @cached_property
    def _results(self) -> dict[str, None]:
        return dict.fromkeys(chain.from_iterable(run.results or () for run in self.runs))

    def _test(self, term: Term, zone: tzinfo | None) -> _Test:
        if not term.key:
            return lambda run: any(term.text.casefold() in t.casefold() for t in _texts(run))
        if term.sign == "!=":
            equal = self._test(term._replace(sign="="), zone)
            return lambda run: not equal(run)
        if not (meanings := self.meanings(term.key)) and self.runs:
            raise QueryError(self._unknown(term.key))
        field = meanings[-1][0] if meanings and meanings[-1][0] in FIELDS else None
        named = meanings[:-1] if field else meanings
        if field and not named:
            return _field_test(field, term, zone)
        self._check_comparable(term, named)
        holds = _comparison(term)
        otherwise: _Test = lambda _: False
        if field == "tags":
            otherwise = _field_test(field, term, zone)

        def test(run: Listed) -> bool:
            for keys in named:
                if found := [value for key in keys if (value := run.value(key)) is not None]:
                    return any(map(holds, found))
            return otherwise(run)

        return test

    def _check_comparable(self, term: Term, meanings: list[list[str]]) -> None:
        """A setting may be a number in one run and None in the next, so = takes any text."""
        keys = [key for each in meanings for key in each]
        lenient = term.sign == "=" and any(key in self._settings for key in keys)
        if lenient or not keys or values.parse_number(term.text) is not None:
            return
        found = (run.value(key) for run in self.runs for key in keys)
        if not any(isinstance(value, str) and values.ranked(value)[0] for value in found):
            raise QueryError(
                f"{term.key} is a number, and {term.text} is not. Write one such as 0.01 or 1e-4."
            )

    def _unknown(self, name: str) -> str:
        settings = [key.removeprefix(CONFIG) for key in self._settings]
        ends = (each.rpartition(".")[2] for each in settings)
        known = dict.fromkeys([*settings, *ends, *self._results, *FIELDS, *_ALIASES])
        close = difflib.get_close_matches(name, known, 3)
        fix = f"Did you mean {' or '.join(close)}?" if close else "Check its spelling."
        return f"No run has a setting or a result named {name}. {fix}"


def ordered(runs: Sequence[Listed], keys: Sequence[str], descending: bool) -> list[Listed]:
    """By the first of ``keys`` that each has. Runs with NaN, and then with none, come last."""
    ranks: list[tuple[Any, Listed]] = []
    undefined, lacking = [], []
    for run in runs:
        value = None
        for key in keys:
            if (value := run.value(key)) is not None:
                break
        if value is None:
            lacking.append(run)
        elif value != value:
            undefined.append(run)
        else:
            ranks.append((rank_of(value), run))
    ranks.sort(key=operator.itemgetter(0), reverse=descending)
    return [run for _, run in ranks] + undefined + lacking


def rank_of(value: str | Number) -> Rank:
    return values.ranked(value) if isinstance(value, str) else (False, value, ())


def _texts(run: Listed) -> Iterable[str]:
    return run.name, run.id, run.status, run.note, *run.tags, *run.texts.values()


def _field_test(field: str, term: Term, zone: tzinfo | None) -> _Test:
    text = term.text.casefold()
    if term.key == _AGE:
        age, now = _comparison(term._replace(text=repr(query.seconds(term)))), time.time()
        return lambda run: age(now - run.started)
    if field == "started":
        start, end = query.period(term, zone)
        low = {"=": start, ">=": start, ">": end}.get(term.sign, -float("inf"))
        high = {"=": end, "<=": end, "<": start}.get(term.sign, float("inf"))
        return lambda run: low <= run.started < high
    if field == "duration":
        term = term._replace(text=repr(query.seconds(term)))
    if field == "rows" and values.parse_number(text) is None:
        raise QueryError(f"rows is a number, and {term.text} is not. Write one such as 1000.")
    if field == "status" and text not in _STATUSES:
        raise QueryError(f"{term.text} is not a status. Choose from {', '.join(_STATUSES)}.")
    if field == "commit" and term.sign == "=":
        return lambda run: bool(run.git and run.git.commit.startswith(text))
    holds = _comparison(term)
    if field == "tags":
        return lambda run: any(map(holds, run.tags))
    return lambda run: (value := run.value(field)) is not None and holds(value)


def _comparison(term: Term) -> Callable[[str | Number], bool]:
    asked, form = values.ranked(term.text), _form(term.text)
    number, narrow = asked[1], values.as_float32(asked[1])
    stored, digits = values.text_of(number), _digits_of(number)

    def holds(value: str | Number) -> bool:
        if value != value:
            return term.sign == "=" and term.text.casefold() == "nan"
        if (own := rank_of(value))[0] != asked[0]:
            return False
        if own[0]:
            equal = _form(str(value)) == form
        elif isinstance(own[1], float):  # a float32 equals the number that it was rounded from
            equal = own[1] in (number, narrow)
            if isinstance(value, str) and "=" in term.sign:  # a setting, as stored or as shown
                equal = equal or value == stored or float(values.rounded(value, digits)) == number
        else:
            equal = own == asked
        if equal or term.sign == "=":
            return equal and "=" in term.sign
        return _ORDERINGS[term.sign](own, asked)

    return holds


def _digits_of(number: Number) -> int:
    """The fewest to which a table could have rounded a setting that reads as this number."""
    enough = lambda digits: isinstance(number, int) or values.to_digits(number, digits) == number
    return next(filter(enough, values.SHOWN_DIGITS))


def _form(text: str) -> object:
    """Is the same for a value as JSON writes it and as Python does."""
    if text[:1] in ("[", "("):
        items = _ITEM.findall(text.replace("(", "[").replace(")", "]"))
        return [item if item in "[]" else _form(item) for item in items]
    number = values.parse_number(text)
    if number is not None and number == number:
        return number
    return "null" if text.casefold() == "none" else text.casefold()
