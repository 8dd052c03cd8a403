"""Runs every check over a run, and puts their findings together."""

import functools
import importlib
import math
import pkgutil
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Literal, NamedTuple, get_args

import numpy as np

from monitor_core import checks
from monitor_core.health.findings import Finding, Report, unreadable
from monitor_core.health.memo import Memo
from monitor_core.health.view import Check, RunView

_UNREADABLE = "unreadable"
_CUT_SHORT = {
    "failed": "It failed before its end.",
    "lost": "It went silent, so its last rows may be missing.",
}


Lane = Literal["quick", "slow"]
"""The checks of a sampler are slow, and a server runs them apart from the others."""

Seniority = tuple[float, str]
"""Where a check's part stands in a report: its rank, and its module."""

_LAST: Seniority = (math.inf, "")


class CheckTurn(NamedTuple):
    """What a check has to say after a short piece of work."""

    place: Seniority
    found: Report | None = None
    """All that it has found so far, or None if that is as before."""
    ended: bool = False


@functools.cache
def _modules(lane: Lane) -> list[ModuleType]:
    found = pkgutil.iter_modules(checks.__path__, f"{checks.__name__}.")
    modules = (importlib.import_module(each.name) for each in found)
    return [module for module in modules if getattr(module, "LANE", "quick") == lane]


def kinds() -> list[str]:
    """Of all the findings that there can be, the gravest first."""
    modules = sorted((m for lane in get_args(Lane) for m in _modules(lane)), key=lambda m: m.RANK)
    return [*(module.KIND for module in modules if hasattr(module, "KIND")), _UNREADABLE]


def examine(run: RunView, memo: Memo) -> Iterator[Report]:
    """Yields what is known after each short piece of work. The last report is complete."""
    parts: dict[Seniority, Report] = {}
    report = Report()
    for turn in take_turns(run, memo, *get_args(Lane)):
        if turn.found is not None:
            parts[turn.place] = turn.found
            report = combine(parts)
        yield unmuted(run, report)
    yield conclude(run, report)


def take_turns(run: RunView, memo: Memo, *lanes: Lane) -> Iterator[CheckTurn]:
    """The checks take turns, the gravest first, so a slow one holds up no other.

    A store that is away says nothing about the run, so its ConnectionError is raised.
    """
    found: dict[Seniority, Check] = {
        (module.RANK, module.__name__): module.check for lane in lanes for module in _modules(lane)
    }
    going = {place: found[place](run, memo) for place in sorted(found)}
    while going:
        for place, check in list(going.items()):
            try:
                with np.errstate(all="ignore"):
                    turn = CheckTurn(place, next(check))
            except StopIteration:
                turn = CheckTurn(place, ended=True)
            except ConnectionError:
                raise
            except Exception as error:
                yield CheckTurn(_LAST, _unreadable(error))
                turn = CheckTurn(place, ended=True)
            if turn.ended:
                del going[place]
            yield turn


def combine(parts: Mapping[Seniority, Report]) -> Report:
    return sum((parts[place] for place in sorted(parts)), Report())


def conclude(run: RunView, report: Report) -> Report:
    """The complete report, from all that the checks have found."""
    reasons = [_CUT_SHORT[run.status]] if run.status in _CUT_SHORT else []
    notes = [f"{run.dropped:,} dropped rows could not be examined."] if run.dropped else []
    whole = unmuted(run, Report(unjudged=reasons) + report + Report(notes=notes))
    return whole.model_copy(update={"complete": True})


def unmuted(run: RunView, report: Report) -> Report:
    findings = [each for each in report.findings if each.scope not in run.muted]
    return report.model_copy(update={"findings": findings, "muted": sorted(run.muted, key=repr)})


def _unreadable(error: Exception) -> Report:
    finding = Finding(
        kind=_UNREADABLE,
        title="unreadable",
        text="The run could not be examined in full.",
        advice=unreadable(error),
        evidence=None,
    )
    return Report(findings=[finding], unjudged=[finding.text])
