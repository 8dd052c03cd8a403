"""Runs every check over a run, and puts their findings together.

A check is given a ``RunView`` and a ``Memo``. The memo saves time, and never changes a finding.
"""

import functools
import importlib
import json
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ValidationError

from monitor_core import checks
from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentRun, CurrentSeries
from monitor_core.health import causes
from monitor_core.health.findings import Finding, Report, unreadable
from monitor_core.protocol.records import BarState, Cause, Scope
from monitor_core.protocol.system import Loop
from monitor_core.store.record import FrozenRun

_Model = TypeVar("_Model", bound=BaseModel)


class Memo:
    """Holds one value for each key, and gives it back only for the same ``version``."""

    def __init__(self, saved: bytes | None = None) -> None:
        self._saved: dict[str, tuple[str, str]] = {}
        self._values: dict[str, tuple[str, Any]] = {}
        self._under_way: dict[str, Work[Any]] = {}
        with suppress(ValueError, TypeError, AttributeError):
            self._saved = {key: (a, b) for key, (a, b) in json.loads(saved or "{}").items()}

    def get(self, key: str, kind: type[_Model], version: object = None) -> _Model | None:
        if key not in self._values and key in self._saved:
            known, text = self._saved.pop(key)
            with suppress(ValidationError):
                self._values[key] = known, kind.model_validate_json(text)
        known, value = self._values.get(key, ("", None))
        return value if known == repr(version) else None

    def put(self, key: str, value: _Model, version: object = None) -> _Model:
        """Later changes to ``value`` are kept too."""
        self._values[key] = repr(version), value
        return value

    def recall(
        self, key: str, kind: type[_Model], version: object, work: Callable[[], Work[_Model]]
    ) -> Work[_Model]:
        """The value, worked out if need be. Checks that ask at the same time share the work."""
        version = sha256(repr(version).encode()).hexdigest()  # once: that of a sweep is long
        while (value := self.get(key, kind, version)) is None:
            job = self._under_way.pop(key, None) or work()
            try:
                next(job)
            except StopIteration as end:
                self.put(key, end.value, version)
            else:
                self._under_way[key] = job
                yield
        return value

    def dump(self) -> bytes:
        values = {key: (v, value.model_dump_json()) for key, (v, value) in self._values.items()}
        return json.dumps(self._saved | values, sort_keys=True).encode()


Bars: TypeAlias = Mapping[int, BarState]
"""Those of one name, by chain."""


@dataclass(frozen=True)
class RunView:
    """A run at one moment. Nothing in it can change the run."""

    current: CurrentRun
    status: str = "finished"
    quiet_seconds: float = 0.0
    """Since its last rows or progress."""
    bars: Mapping[str, Bars] = field(default_factory=dict)
    """By name."""
    muted: Set[Scope] = frozenset()
    dropped: int = 0
    causes: Sequence[Cause] = ()
    """What trace_nans has found in the latest attempt."""
    warmup: int | None = None
    """The step at which warm-up ends, in place of what is stored with the run."""
    loop: Loop = field(default_factory=Loop)
    """What its process has seen of its compilations and its probed steps."""

    @classmethod
    def of(
        cls, run: FrozenRun, current: CurrentRun, quiet_seconds: float, warmup: int | None = None
    ) -> Self:
        return cls(
            current,
            run.status,
            quiet_seconds,
            run.bars,
            run.muted,
            run.dropped,
            run.causes,
            warmup,
            run.loop,
        )

    @property
    def live(self) -> bool:
        return self.status == "running"

    def series(self) -> Iterator[CurrentSeries]:
        """Those that are to be judged."""
        return (each for each in self.current.values() if not each.superseded)


Reports: TypeAlias = Iterator[Report | None]
"""A check yields None to pause, and a report of all that it has found so far. The last counts."""

Check: TypeAlias = Callable[[RunView, Memo], Reports]


_UNREADABLE = "unreadable"
_CUT_SHORT = {
    "failed": "It failed before its end.",
    "lost": "It went silent, so its last rows may be missing.",
}


Lane = Literal["quick", "slow"]
"""The checks of a sampler are slow, and a server runs them apart from the others."""

CheckOrder = tuple[float, str]
"""Where a check's part stands in a report: its rank, and its module."""

_LAST: CheckOrder = (math.inf, "")


class CheckTurn(NamedTuple):
    """A check's result after one short piece of work."""

    place: CheckOrder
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
    parts: dict[CheckOrder, Report] = {}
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
    found: dict[CheckOrder, Check] = {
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


def combine(parts: Mapping[CheckOrder, Report]) -> Report:
    return sum((parts[place] for place in sorted(parts)), Report())


def conclude(run: RunView, report: Report) -> Report:
    """The complete report, from all that the checks have found."""
    reasons = [_CUT_SHORT[run.status]] if run.status in _CUT_SHORT else []
    notes = [f"{run.dropped:,} dropped rows could not be examined."] if run.dropped else []
    whole = unmuted(run, Report(unjudged=reasons) + report + Report(notes=notes))
    return whole.model_copy(update={"complete": True})


def unmuted(run: RunView, report: Report) -> Report:
    """What a muted finding has led to then stands by itself."""
    findings = causes.nested([each for each in report.findings if each.scope not in run.muted])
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
