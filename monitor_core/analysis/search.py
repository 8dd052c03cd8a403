"""Finds runs by their fields, settings and results, and sorts them.

A key is a field such as ``name``, ``config.<dotted name>`` for a setting, or ``<result>.last``,
``.min`` or ``.max``. docs/results.md has the grammar of a search.
"""

import difflib
import operator
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from pydantic import JsonValue

from monitor_core.analysis import values
from monitor_core.analysis.lanes import Lanes
from monitor_core.analysis.values import (
    ASPECTS,
    BEST_CHAIN,
    FIGURES,
    Number,
    Outcome,
    Rank,
    Results,
    parse_number,
)
from monitor_core.protocol.records import Checkout, Description

CONFIG = "config."
FIELDS = ("id", "name", "status", "tags", "note", "commit", "dirty", "rows", "started", "duration")
VERDICT = "health.verdict"
"""The key that ``verdict`` stands for, unless a setting or a result has that name."""


@dataclass(frozen=True, eq=False)
class Listed:
    """A run or, with ``chain``, one of its chains."""

    id: str
    name: str
    status: str
    started: float
    updated: float
    rows: int = 0
    tags: Sequence[str] = ()
    note: str = ""
    git: Checkout | None = None
    config: JsonValue = None
    results: Results | None = None
    """None while they are not known."""
    described: Mapping[str, Description] = field(default_factory=dict)
    """At least its goals and the settings of its lanes."""
    outcome: Outcome | None = None
    """None until its health has been asked for."""
    chain: int | None = None

    @property
    def key(self) -> str:
        """Tells it from all other runs and chains. An id is a folder's name, so it has no slash."""
        return self.id if self.chain is None else f"{self.id}/{self.chain}"

    @cached_property
    def lanes(self) -> Lanes | None:
        return Lanes.of(self.described)

    @property
    def best_chain(self) -> int | None:
        """Of a whole sweep, the first lane of the group whose results it shows."""
        found = self.lanes and self.results and self.results.get(BEST_CHAIN)
        # Until its next commit, a sweep that was resumed with fewer lanes has its old results.
        return int(found[0]) if found and self.lanes and int(found[0]) < self.lanes.count else None

    @property
    def lane_name(self) -> str | None:
        """That of its lane or, of a whole sweep, of its best group."""
        if (
            not self.lanes
            or (chain := self.best_chain if self.chain is None else self.chain) is None
        ):
            return None
        return self.lanes.name(chain, seeds=self.chain is not None)

    def chains(self, results: Mapping[int, Results]) -> list["Listed"]:
        """One for each of those."""
        found = []
        for number, own in results.items():
            if (outcome := self.outcome) and "divergences" in outcome.figures:
                divergences = {"divergences": outcome.divergences.get(number, 0)}
                outcome = outcome._replace(figures=outcome.figures | divergences)
            found.append(replace(self, results=own, chain=number, outcome=outcome))
            vars(found[-1])["lanes"] = self.lanes  # which is slow to look up
        return found

    @cached_property
    def settings(self) -> Mapping[str, JsonValue]:
        """By their keys. A whole sweep has those of its best group."""
        found = values.settings_of(self.config)
        if self.lanes and self.chain is not None:
            found |= self.lanes.settings_of(self.chain)
        elif self.lanes and (self.best_chain is not None or not self.lanes.group.any()):
            found |= self.lanes.settings_of(self.best_chain or 0, seeds=False)
        return {CONFIG + name: value for name, value in found.items()}

    @cached_property
    def scalars(self) -> Results:
        """The results that have rows behind them."""
        if self.results and self.lanes:
            return {name: each for name, each in self.results.items() if name != BEST_CHAIN}
        return self.results or {}

    @property
    def figures(self) -> Mapping[str, Number]:
        """The results that its health gives. A scalar of the same name wins."""
        figures = self.outcome.figures if self.outcome else {}
        return figures and {name: x for name, x in figures.items() if name not in self.scalars}

    @cached_property
    def texts(self) -> Mapping[str, str]:
        """Of its settings."""
        return {key: values.text_of(value) for key, value in self.settings.items()}

    @cached_property
    def words(self) -> str:
        """All in which a search looks for some text. No text is found across two of them."""
        own = self.name, self.id, self.status, self.note, *self.tags, *self.texts.values()
        return "\0".join(own).casefold()

    def result(self, key: str) -> Number | None:
        name, _, aspect = key.rpartition(".")
        if aspect in ASPECTS and (found := self.scalars.get(name)):
            return values.number_of(found[ASPECTS.index(aspect)])
        return self.figures.get(name) if aspect == "last" else None

    def value(self, key: str) -> str | Number | None:
        """None if it has none. A setting is given as text."""
        if key == VERDICT:
            return self.outcome.verdict if self.outcome else None
        if key not in FIELDS:
            return self.texts[key] if key in self.texts else self.result(key)
        if key == "duration":
            return self.updated - self.started
        if key == "tags":
            return ", ".join(self.tags) or None
        if key == "commit":
            return self.git.commit if self.git else None
        if key == "dirty":
            return values.text_of(self.git.dirty) if self.git else None
        found: str | Number = getattr(self, key)
        return None if found == "" else found


QUERY_CHARS = 1000

_QUOTED = r""""[^"]*"|'[^']*'"""
_KEY = re.compile(rf"""((?:config\.)?(?:{_QUOTED})(?:\.\w+)?|[^\s"'=!<>][^\s=!<>]*)""")
_SIGN = re.compile(r"\s*(!?[=<>][=!<>]*)\s*")
_VALUE = re.compile(rf"""{_QUOTED}|\d{{4}}-\d\d-\d\d \d\d?:[\d:]+|[^\s"'\[(]\S*""")
_WORD = re.compile(rf"""{_QUOTED}|[^\s"'=<>]\S*""")
_SIGNS = {"=": "=", "==": "=", "!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_AND, _OR = ("and", "&", "&&", ","), ("or", "|", "||")
_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = rf"(\d+\.?\d*|\.\d+) *({'|'.join(sorted(_SECONDS, key=len, reverse=True))}) *"
_DAYS_AGO = {"today": 0, "yesterday": 1}
_EXAMPLE = "Write a comparison as lr<1e-3, and put quotes around text that has spaces or signs."


class QueryError(ValueError):
    """The message says what is wrong with a search, and what to write."""


class Term(NamedTuple):
    """A comparison or, with no key, some text to look for."""

    key: str
    sign: str
    text: str

    def __str__(self) -> str:
        return f"{self.key}{self.sign}{self.text}" if self.key else f'the text "{self.text}"'


def parse(query: str) -> list[list[Term]]:
    """A run matches if it meets all the terms of any of the lists."""
    if len(query) > QUERY_CHARS:
        raise QueryError(f"The search is over {QUERY_CHARS:,} characters long. Shorten it.")
    choices: list[list[Term]] = [[]]
    rest = query.strip()
    while rest:
        if (key := _KEY.match(rest)) and (sign := _SIGN.match(rest, key.end())):
            if sign[1] not in _SIGNS:
                raise QueryError(f"{sign[1]} is not a comparison. Use =, !=, <, <=, > or >=.")
            if rest[0] == "(":
                raise QueryError(
                    "Brackets do not group terms. Write what they share on each side of or, as in "
                    "adam lr=0.1 or adam lr=1."
                )
            text = _value(rest[sign.end() :], f"{key[0]}{sign[1]}")
            name = re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], key[0], count=1)
            choices[-1].append(Term(name, _SIGNS[sign[1]], _unquoted(text)))
            length = sign.end() + len(text)
        elif (word := _WORD.match(rest)) and not _SIGN.match(rest):
            if word[0].lower() in _OR:
                choices.append([])
            elif word[0].lower() not in _AND:
                choices[-1].append(Term("", "", _unquoted(word[0])))
            length = word.end()
        elif rest[0] in "\"'":
            raise QueryError(f"The quote in {rest} is not closed. End it with {rest[0]}.")
        else:
            raise QueryError(f"{rest.split()[0]} has no name before it. {_EXAMPLE}")
        rest = rest[length:].lstrip()
    if len(choices) > 1 and not all(choices):
        raise QueryError('"or" needs a term on each side. To look for the word, put it in quotes.')
    return choices


def _value(rest: str, before: str) -> str:
    if not rest:
        raise QueryError(f"{before} has no value after it. {_EXAMPLE}")
    if rest[0] in "[(":
        depth = 0
        for at, character in enumerate(rest):
            if not (depth := depth + (character in "[(") - (character in "])")):
                return rest[: at + 1]
    elif found := _VALUE.match(rest):
        if found[0][0] not in "\"'" and re.search("[=<>]", found[0]):
            raise QueryError(f"{before}{found[0]} has more than one sign. {_EXAMPLE}")
        return found[0].removesuffix(",") or found[0]
    raise QueryError(f"The {rest[0]} in {before}{rest} is not closed. Close it.")


def _unquoted(text: str) -> str:
    return text[1:-1] if text[0] in "\"'" else text


def seconds(term: Term) -> float:
    """Of a duration such as 90, 5min or 1h30m."""
    if (number := parse_number(term.text)) is not None:
        return number
    if not re.fullmatch(f"(?:{_AMOUNT})+", text := term.text.lower()):
        raise QueryError(f"{term.text} is not a duration. Write it as 90s, 5min, 1h30m or 2d.")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_AMOUNT, text))


def period(term: Term, zone: tzinfo | None) -> tuple[float, float]:
    """From when to when a date lasts, in seconds since 1970. No zone is this machine's."""
    text = term.text.lower()
    if (number := parse_number(text)) is not None:
        return number, number + 1
    try:
        if text in _DAYS_AGO:
            text = str(datetime.now(zone).date() - timedelta(_DAYS_AGO[text]))
        start = datetime.fromisoformat(text.upper())
        start = start if start.tzinfo else start.replace(tzinfo=zone)
        clock = re.match(r".{10}.(\d\d(?::\d\d){0,2})", text)
        length = 3600 / 60 ** clock[1].count(":") if clock else 86_400
        return start.timestamp(), (start + timedelta(seconds=length)).timestamp()
    except (ValueError, OverflowError, OSError):
        raise QueryError(
            f"{term.text} is not a date. Write it as 2026-03-01, 2026-03-01T14:30, today or "
            "yesterday. For the runs of the last two hours, write age<2h."
        ) from None


_AGE = "age"
_ALIASES = {"tag": "tags", _AGE: "started", "verdict": VERDICT}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.lt,
    ">": operator.gt,
    ">=": operator.gt,
}
_CHOICES = {
    "status": ("running", "finished", "failed", "stopped", "lost"),
    VERDICT: ("ok", "warnings", "problems", "not_judged"),
}
_OF_THE_END = ("status", "rows", "duration", VERDICT)
_ITEM = re.compile(r"""[\[\]]|[^\s,\[\]"']+""")

_Test = Callable[[Listed], bool]


def is_of_health(name: str) -> bool:
    """Whether a key, or a name in a search, may need the runs' outcomes."""
    return name.removeprefix("-").removesuffix(".last") in (*FIGURES, "verdict", VERDICT)


def asks_of_health(query: str) -> bool:
    return any(is_of_health(term.key) for terms in parse(query) for term in terms)


class Finder:
    """Searches some runs, which stay as they are."""

    def __init__(self, runs: Iterable[Listed]) -> None:
        self.runs = tuple(runs)

    def find(
        self, text: str, zone: tzinfo | None = None, however_they_did: bool = False
    ) -> tuple[Listed, ...]:
        """In their order. Raises QueryError. Dates are in ``zone``, or else in local time.

        With ``however_they_did``, terms about results, status and the like do not count.
        """
        choices = [
            [
                self._test(x, zone)
                for x in terms
                if not (however_they_did and self._is_of_the_end(x))
            ]
            for terms in parse(text)
        ]
        if not all(choices):
            return self.runs
        found: set[Listed] = set()
        for tests in choices:
            left: Iterable[Listed] = self.runs
            for test in tests:
                left = filter(test, left)
            found.update(left)
        return tuple(filter(found.__contains__, self.runs))

    def unmet(self, text: str, zone: tzinfo | None = None) -> list[Term]:
        """The terms of a search that no run meets, even alone."""
        terms = dict.fromkeys(chain.from_iterable(parse(text)))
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
        if name.removesuffix(".last") in FIGURES:
            found.append([f"{name.removesuffix('.last')}.last"])
        if name in _ALIASES:  # which, unlike a field, give way to a setting
            found.append([_ALIASES[name]])
        return [keys for keys in found if keys]

    def keys_in(self, text: str) -> list[str]:
        """Those that a search asks about."""
        names = (term.key for terms in parse(text) for term in terms if term.key)
        return [key for name in names for keys in self.meanings(name) for key in keys]

    def _is_of_the_end(self, term: Term) -> bool:
        key = next(iter(self.meanings(term.key)), [CONFIG])[0] if term.key else CONFIG
        return key in _OF_THE_END or not (key in FIELDS or key.startswith(CONFIG))

    @cached_property
    def _settings(self) -> dict[str, None]:
        of_lanes = (CONFIG + name for run in self.runs if run.lanes for name in run.lanes.settings)
        return dict.fromkeys(chain(*(run.settings for run in self.runs), of_lanes))

    @cached_property
    def _results(self) -> dict[str, None]:
        return dict.fromkeys(chain.from_iterable(run.scalars for run in self.runs))

    def _test(self, term: Term, zone: tzinfo | None) -> _Test:
        if not term.key:
            text = term.text.casefold()
            return lambda run: text in run.words and "\0" not in text
        if term.sign == "!=":
            equal = self._test(term._replace(sign="="), zone)
            return lambda run: not equal(run)
        if not (meanings := self.meanings(term.key)) and self.runs:
            raise QueryError(self._unknown(term.key))
        field = meanings[-1][0] if meanings and meanings[-1][0] in (*FIELDS, VERDICT) else None
        named = meanings[:-1] if field else meanings
        if field and not named:
            return _field_test(field, term, zone)
        self._check_comparable(term, named)
        holds = _comparison(term)
        otherwise: _Test = lambda _: False
        if field == "tags" or (field == VERDICT and term.text in _CHOICES[VERDICT]):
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
        folded = {each.casefold(): each for each in known}
        close = [folded[each] for each in difflib.get_close_matches(name.casefold(), folded, 3)]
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


def _field_test(field: str, term: Term, zone: tzinfo | None) -> _Test:
    text = term.text.casefold()
    if term.key == _AGE:
        age, now = _comparison(term._replace(text=repr(seconds(term)))), time.time()
        return lambda run: age(now - run.started)
    if field == "started":
        start, end = period(term, zone)
        low = {"=": start, ">=": start, ">": end}.get(term.sign, -float("inf"))
        high = {"=": end, "<=": end, "<": start}.get(term.sign, float("inf"))
        return lambda run: low <= run.started < high
    if field == "duration":
        term = term._replace(text=repr(seconds(term)))
    if field == "rows" and values.parse_number(text) is None:
        raise QueryError(f"rows is a number, and {term.text} is not. Write one such as 1000.")
    if field in _CHOICES and text not in _CHOICES[field]:
        raise QueryError(
            f"{term.text} is not a {term.key}. Choose from {', '.join(_CHOICES[field])}."
        )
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

    @lru_cache(typed=True)  # most settings have few values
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
