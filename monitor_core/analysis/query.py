"""Reads the text of a search. docs/results.md has its grammar."""

import re
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from monitor_core.analysis.values import parse_number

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
