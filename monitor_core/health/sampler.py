"""Picks the series that the checks of a sampler look at, and says how far each fit has come."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel

from monitor_core.analysis import Work, estimates
from monitor_core.analysis.current import CurrentSeries, count_chains
from monitor_core.analysis.draws import Draws
from monitor_core.analysis.lanes import MOST_FITS
from monitor_core.health import groups, losses, mixing
from monitor_core.health.examination import Bars, Check, Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.mixing import Extreme, Mixing
from monitor_core.health.parameters import Parameters, listed
from monitor_core.protocol.records import Scope

EARLY_DRAWS = 100
"""Every healthy fit begins with few draws, so a running one has no finding about them till here."""

_SAMPLING_BAR = "sampling"
WARMUP_BAR = re.compile("warm|tun|adapt|burn", re.IGNORECASE)
_BAR_AHEAD_OF_ITS_ROWS = 1.2
_NAMED_LEAVES = 8


class _Path(BaseModel):
    descends: bool


@dataclass(frozen=True)
class Sampler:
    """A series of draws, or one group of its lanes, as a check of a sampler is given it."""

    draws: CurrentSeries
    run: RunView
    memo: Memo

    @property
    def warmup(self) -> int | None:
        return self.draws.warmup_end(self.run.warmup)

    @property
    def version(self) -> object:
        said = self.draws.labels.digest, self.parameters.digest
        lanes = None if (own := self.draws.group_lanes) is None else hash(tuple(own.tolist()))
        return self.draws.version, self.warmup, self.draws.warmup_apart, said, lanes

    @property
    def key(self) -> str:
        return f"{self.draws.folder} {self.draws.group_name}".rstrip()

    @property
    def groups(self) -> list[int]:
        """While the run goes on, also those that wait for their turn."""
        if self.run.live and self.draws.lanes and self.draws.groups:
            return sorted(set(self.draws.lanes.group.tolist()))
        return self.draws.groups

    def fits(self) -> list["Sampler"]:
        """Each group of a sweep has a posterior of its own, and is judged by itself."""
        judged = map(self.draws.group_of, self.groups[:MOST_FITS])
        return [replace(self, draws=each) for each in judged] or [self]

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.draws)

    def table(self) -> Work[Draws]:
        return Draws.of(self.draws, self.warmup)

    @property
    def about_warmup(self) -> str:
        """Ends the advice of a finding that an uncut warm-up could explain."""
        cut = (
            " If the first draws are warm-up, say where it ends, under Sampler or with describe()."
        )
        return "" if self.draws.warmup_apart or self.warmup is not None else cut

    def mixing(self) -> Work[Mixing]:
        def judge() -> Work[Mixing]:
            return (yield from mixing.judge((yield from self.table()), self.parameters))

        return self.memo.recall(f"mixing of {self.key}", Mixing, self.version, judge)

    def has_ended(self) -> Work[bool]:
        return not self.run.live or self.growth((yield from self.mixing())) == 1

    def unmuted(self, kind: str, by_leaf: list[Extreme]) -> list[Extreme]:
        """A finding names the worst leaf. Once that is muted, it names the next."""
        leaves, name = self.draws.layout.leaves, self.draws.name
        muted = {each.leaf for each in self.run.muted if (each.kind, each.series) == (kind, name)}
        return [each for each in by_leaf if not muted & {None, leaves[each.leaf].path}]

    @property
    def chains(self) -> int:
        """How many the fit will end with. Some may be warming up, or waiting for their turn."""
        if (lanes := self.draws.group_lanes) is not None:
            return len(lanes if self.run.live else set(lanes) & set(self.draws.tracks.chain))
        begun = count_chains(self.draws.chains)
        if not self.run.live:
            return begun
        in_turn = (len(own) + sum(_without_a_bar(own)) for own in self._bars if _takes_turns(own))
        return max([begun + self._warming_up, *in_turn])

    def growth(self, found: Mixing) -> float | None:
        """How many times the draws that were judged the fit will end with. None if no bar tells."""
        if (share := self.share_done(found)) is None:
            return None
        return 1 / share / found.share_used if share < 1 else 1.0

    def share_done(self, found: Mixing) -> float | None:
        """Of the draws of all its chains."""
        if not self.run.live:
            return 1.0
        if self.draws.group is not None and any(map(_takes_turns, self._bars)):
            return None  # the share of the whole sweep says nothing of one group
        bars = [own for own in self._bars if all(bar.total for bar in own.values())]
        steps = max(int(self.draws.tracks.last_step.max()) + 1, 1)
        for own in bars:
            if self._own_bar:
                return self._share(own, 0)
            ratio = max(bar.done for bar in own.values()) / steps
            if 1 / _BAR_AHEAD_OF_ITS_ROWS < ratio < _BAR_AHEAD_OF_ITS_ROWS:  # it counts the steps
                return self._share(own, found.first_step)
        going = (self._share(own, 0) for own in bars)
        return min((each for each in going if each and each < 1), default=None)

    def _share(self, bars: Bars, start: int) -> float | None:
        """Of the iterations from ``start`` on. A chain with no bar is as long as the longest."""
        lengths = [max((bar.total or 0) - start, 0) for bar in bars.values()]
        earlier, later = _without_a_bar(bars)
        done = sum(max(bar.done - start, 0) for bar in bars.values()) + earlier * max(lengths)
        total = sum(lengths) + (earlier + max(later, self._warming_up)) * max(lengths)
        return min(done / total, 1.0) if done and total else None

    @property
    def _warming_up(self) -> int:
        """How many chains have no draws yet, but a warm-up."""
        warmed = count_chains(self.draws.warmup.chains) if self.draws.warmup else 0
        return max(warmed - count_chains(self.draws.chains), 0)

    @property
    def _own_bar(self) -> Bars | None:
        prefix = self.draws.name.rpartition("/")[0]
        return self.run.bars.get(f"{prefix}/{_SAMPLING_BAR}" if prefix else _SAMPLING_BAR)

    @property
    def _bars(self) -> list[Bars]:
        """Those that may count its draws."""
        if own := self._own_bar:
            return [own]
        named = self.run.bars.items()
        return [
            own for name, own in named if own and not WARMUP_BAR.search(name.rpartition("/")[2])
        ]

    def name_of(self, element: Extreme) -> str:
        """With that of its series, which the name of a bare array's element begins with."""
        has_a_path = self.draws.layout.leaves[element.leaf].path
        return f"{element.name} in {self.draws.name}" if has_a_path else element.name

    def finding(self, about: Extreme | None = None, **fields: Any) -> Finding:
        evidence = fields.pop("evidence", {})
        if about:
            evidence |= {"leaf": about.leaf, "element": about.element}
        return Finding(
            series=self.draws.name,
            leaf=self.draws.layout.leaves[about.leaf].path if about else None,
            of_leaf=bool(about),
            evidence=Evidence(folder=self.draws.folder, **evidence),
            shown_in="sampler",
            **fields,
        )

    def is_an_optimiser(self) -> Work[bool]:
        """Both kinds of loop have a ``position``, so that name alone does not make it draws."""
        if not self.draws.may_be_an_optimisers:
            return False
        if any(map(losses.among, self.run.series())):
            return True
        return (yield from self.descends())

    def descends(self) -> Work[bool]:
        """Whether its rows move as an optimiser's do."""
        key = f"path of {self.draws.folder}"
        return (yield from self.memo.recall(key, _Path, self.version, self._path)).descends

    def _path(self) -> Work[_Path]:
        draws = yield from Draws.of(self.draws, None)
        if draws.length < estimates.FEWEST_DRAWS or not len(draws.elements):
            return _Path(descends=False)
        return _Path(descends=(yield from mixing.descends(draws)))


def samplers(run: RunView, memo: Memo) -> Work[list[Sampler]]:
    found = []
    for draws in run.current.with_role("draws"):
        sampler = Sampler(draws, run, memo)
        if not (draws.is_particles or (yield from sampler.is_an_optimiser())):
            found.append(sampler)
    return found


def for_each_sampler(judge: Callable[[Sampler], Work[Report]]) -> Check:
    """Makes a check of a generator. It is asked again only once the sampler's rows or bars move."""
    return partial(_check, judge.__module__, judge)


def with_mixing(judge: Callable[[Sampler, Mixing], Report]) -> Check:
    """The same of a plain function, which is given each sampler's R-hat, ESS and the like."""

    def work(sampler: Sampler) -> Work[Report]:
        return judge(sampler, (yield from sampler.mixing()))

    return partial(_check, judge.__module__, work)


def _check(
    name: str, judge: Callable[[Sampler], Work[Report]], run: RunView, memo: Memo
) -> Reports:
    found = Report()
    bars = [bar for own in run.bars.values() for bar in own.values()]
    progress = run.live and (sum(bar.done for bar in bars), sum(bar.total or 0 for bar in bars))
    for sampler in (yield from samplers(run, memo)):
        draws = sampler.draws
        beside = draws.statistics and (draws.statistics.folder, draws.statistics.version)
        reports = []
        for fit in sampler.fits():
            version = fit.version, beside, progress, fit.chains, sorted(map(repr, run.muted))
            own = yield from memo.recall(
                f"{name} of {fit.key}", Report, version, partial(judge, fit)
            )
            reports.append((fit.draws, own))
        found += groups.together(reports, len(sampler.groups)) if sampler.groups else own
        yield found


def and_others(by_leaf: list[Extreme], screened: bool = False) -> str:
    """A sentence that names what fails besides the worst element of the first leaf."""
    parts = []
    for at, each in enumerate(by_leaf[:_NAMED_LEAVES]):
        if names := [each.name] * bool(at) + each.next_worst:
            parts.append(listed(names, each.among - 1 - len(each.next_worst)))
    if (more := len(by_leaf) - _NAMED_LEAVES) > 0:
        parts.append(f"and {more:,} more {'leaves' if more > 1 else 'leaf'}")
    return f" The same goes{' at least' * screened} for {'; '.join(parts)}." if parts else ""


def identity(run: RunView, finding: Finding) -> Scope:
    """Which leaf is the worst changes as draws come. That is no news, unless one is muted."""
    is_muting = any(
        (each.kind, each.series) == (finding.kind, finding.series) for each in run.muted
    )
    merges = finding.shown_in == "sampler" and not is_muting
    return Scope(kind=finding.kind, series=finding.series) if merges else finding.scope


def _without_a_bar(bars: Bars) -> tuple[int, int]:
    """Of chains that run in turn: how many ran before the run was resumed, and how many wait."""
    queues: dict[tuple[int, int], list[int]] = {}
    for chain, bar in bars.items():  # each host has a queue of its own
        queues.setdefault((bar.turns, chain // bar.turns), []).append(chain % bar.turns)
    later = sum(turns - 1 - max(begun) for (turns, _), begun in queues.items())
    return sum(map(min, queues.values())), later


def _takes_turns(bars: Bars) -> bool:
    """Whether its chains run one after another, and have not all ended."""
    going = any(bar.turns > 1 and bar.done != bar.total for bar in bars.values())
    return going or _without_a_bar(bars)[1] > 0
