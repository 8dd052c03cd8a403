"""Finds a fit that is doomed while it still warms up, once its adaptation has had a fair chance.

Full trees and small steps are routine until the mass matrix fits. Stan's schedule, which NumPyro
and BlackJAX follow, renews it at iterations 100, 150, 250, 450 and so on. So a chain is judged from
iteration 300, by the last third of its warm-up, and not while its jumps are still growing, which
shows that the last renewal helped. A short warm-up has its last renewal near its end, and is
judged only then. Once a chain has enough draws, those are judged instead.

Its findings are of the kinds ``tree_depth`` and ``stuck``, as they would be later.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from monitor_core.analysis import Work, axes, statistics
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import Draws
from monitor_core.analysis.rows import RowIndex
from monitor_core.analysis.statistics import Statistic
from monitor_core.health import geometry, trees
from monitor_core.health.examination import Bars, Memo, Reports, RunView
from monitor_core.health.findings import Evidence, Finding, Report
from monitor_core.health.parameters import Parameters
from monitor_core.health.sampler import EARLY_DRAWS, WARMUP_BAR
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import Array

RANK = 35
LANE = "slow"
_FAIR_CHANCE, _FULL_SCHEDULE = 300, 500
_SHORTEST_SCHEDULE, _LAST_WINDOW = 150, 50
"""A warm-up of at least that length ends with so many iterations under its last mass matrix."""
_FEWEST_ROWS = 10
_STILL_GROWING = 2
_FULL_TREES = 1 / 3
"""The step size swings widely while it adapts, so even a hopeless fit has many short trees."""
_MORE_GRADIENTS = 10
_SMALLER_STEPS = 100
_COLLAPSE, _STILL_FALLING, _NO_STEP = 1e-3, 0.1, 1e-8
"""Of its step size: against the first, against that of the third before, and against the first."""
_CRAWL = 0.2
"""The mean square of its jumps, against its variance. Independent draws have 2."""
_CHAINS = 8
"""Whose draws are read."""


@dataclass(frozen=True)
class _Warmup:
    name: str
    """That of the draws which are to follow."""
    series: CurrentSeries
    until: int | None
    """The step at which it ends, if the same series goes on with the draws."""
    run: RunView

    @property
    def bars(self) -> Bars:
        """Those that count its iterations: its own, or else the whole loop's."""
        prefix = self.name.rpartition("/")[0]
        for name, own in self.run.bars.items():
            folder, _, last = name.rpartition("/")
            if folder == prefix and bool(WARMUP_BAR.search(last)) == (self.until is None):
                return own
        return {}

    @property
    def length(self) -> int | None:
        return self.until or next((bar.total for bar in self.bars.values()), None)

    @property
    def stride(self) -> int:
        """The iterations of a step. NumPyro's ``thinning`` makes them several."""
        done = max((bar.done for bar in self.bars.values()), default=0)
        steps = int((self.series.statistics or self.series).tracks.last_step.max()) + 1
        return 1 if self.until else max(round(done / max(steps, 1)), 1)

    @property
    def past(self) -> list[int]:
        """The chains that have enough draws to be judged by those."""
        drawn = self.run.current.latest(self.name)
        if not (drawn := drawn and drawn.statistics):
            return []
        tracks, enough = drawn.tracks, 1 if self.run.status == "finished" else EARLY_DRAWS
        is_of_this_fit = tracks.end_time >= self.series.tracks.start_time.min()
        has_enough = tracks.last_step + 1 - (self.until or 0) >= enough
        return np.unique(tracks.chain[is_of_this_fit & has_enough]).tolist()  # type: ignore[no-any-return]

    def draws(self, chain: int, steps: range) -> Draws:
        index = self.series.index
        own = (index.chain == chain) & (index.step >= steps.start) & (index.step < steps.stop)
        table = RowIndex(*(column[np.newaxis] for column in index.only(own)))
        draws = Draws(self.series.rows, index, table, False, self.series.labels)
        return Parameters.of(self.series).sampled(draws)


@dataclass(frozen=True)
class _Chain:
    """How a chain has fared lately. What is not recorded is NaN."""

    number: int
    lately: range
    before: range
    """The steps that those are held against. There are none once its adaptation has ended."""
    full_trees: float
    gradients: float
    step_size: float
    earlier_step_size: float
    first_step_size: float
    seconds: float
    """For each iteration."""


def check(run: RunView, memo: Memo) -> Reports:
    report = Report()
    for warmup in _warmups(run):
        if beside := warmup.series.statistics:
            said = Parameters.of(warmup.series).digest, warmup.series.labels.digest
            version = warmup.series.version, beside.version, warmup.length, warmup.past, said
            work = partial(_judge, warmup, beside)
            report += yield from memo.recall(
                f"warm-up {warmup.series.folder}", Report, version, work
            )
            yield report


def _warmups(run: RunView) -> Iterator[_Warmup]:
    for series in run.current.with_role("warmup"):
        yield _Warmup(axes.origin(series.name), series, None, run)
    for series in run.current.with_role("draws"):
        if until := series.warmup_end(run.warmup):
            yield _Warmup(series.name, series, until, run)


def _judge(warmup: _Warmup, beside: CurrentSeries) -> Work[Report]:
    if not (waiting := set(beside.tracks.chain.tolist()) - set(warmup.past)):
        return Report()
    full, limit = (yield from trees.cut_off(warmup.series, None)) or (None, None)
    chains = yield from _chains(warmup, beside, full)
    gradients, sizes = np.reshape([(c.gradients, c.step_size) for c in chains], (-1, 2)).T
    groups = np.array([beside.lanes.group[c.number] if beside.lanes else 0 for c in chains])
    suspects: dict[str, list[tuple[_Chain, str]]] = {"tree_depth": [], "stuck": []}
    for at, chain in enumerate(chains):
        if chain.number not in waiting or sum(map(len, suspects.values())) >= _CHAINS:
            continue
        peers = (groups == groups[at]) & (np.arange(len(chains)) != at)
        usual = (np.median(x[peers]) if peers.any() else math.nan for x in (gradients, sizes))
        slow, is_full = _slowness(chain, *usual), chain.full_trees >= _FULL_TREES
        if (is_full or slow or _has_shrunk(chain)) and not (yield from _is_adapting(warmup, chain)):
            if is_full:
                suspects["tree_depth"].append((chain, slow))
            elif slow:
                suspects["stuck"].append((chain, slow))
            elif (yield from _crawls(warmup, chain)):
                fall = f"{chain.first_step_size:.2g} to {chain.step_size:.2g}"
                suspects["stuck"].append((chain, f"has a step size that collapsed from {fall}"))
    if not (kind := next((kind for kind, own in suspects.items() if own), None)):
        return Report()
    troubled = [each for each, _ in suspects[kind]]
    chain, how = suspects[kind][0]
    obstacle = yield from geometry.obstacle([warmup.draws(c.number, c.lately) for c in troubled])
    who = f"In the warm-up of {warmup.name}, {warmup.series.chain_name(chain.number)}"
    text, advice = f"{who} {how}.", obstacle.advice
    if kind == "tree_depth":
        text = (
            f"{who} reached the greatest tree depth, {limit}, in {chain.full_trees:.0%} of its "
            f"last {len(chain.lately) * warmup.stride:,} iterations"
        )
        others = len(troubled) - 1
        text += (
            f", and {others} more {'does' if others == 1 else 'do'} likewise." if others else "."
        )
        text += f" It {how}." * bool(how)
    elif len(obstacle.elements) < 2:
        advice = (
            "Its density may be very narrow there, or not smooth, or have a wrong gradient. Check "
            "that, or start the chain elsewhere."
        )
    named = obstacle.evidence(warmup.series.folder)
    shown = named[0] if named else Evidence(folder=beside.folder)
    finding = Finding(
        kind=kind,
        title="tree depth" if kind == "tree_depth" else "slow chain",
        text=text + obstacle.text + _projection(warmup, max(c.seconds for c in troubled)),
        advice=f"More warm-up is unlikely to help. {advice}",
        series=warmup.name,
        leaf=warmup.series.layout.leaves[obstacle.elements[0][0]].path if named else None,
        evidence=shown.model_copy(update={"chain": chain.number, "step": chain.lately.start}),
        partner=named[1] if len(named) > 1 else None,
    )
    return Report(findings=[finding])


def _chains(warmup: _Warmup, beside: CurrentSeries, full: Statistic | None) -> Work[list[_Chain]]:
    """Those that have had a fair chance."""
    gradients = yield from statistics.of(beside, statistics.LEAPFROG_STEPS, None)
    sizes = yield from statistics.of(beside, statistics.STEP_SIZE, None)
    if not (known := full or gradients or sizes):
        return []
    index, found, length = known.index, [], warmup.length or math.inf
    fair = max(length, _SHORTEST_SCHEDULE) if length < _FULL_SCHEDULE else _FAIR_CHANCE
    stride = warmup.stride
    rows = np.flatnonzero(index.step < (warmup.until or math.inf))
    times = beside.rows.take(WALL_TIME, index.row)
    for own in np.split(rows, np.flatnonzero(np.diff(index.chain[rows])) + 1):
        if not len(steps := index.step[own]):
            continue
        end, done = int(steps[-1]) + 1, int(steps[-1] - steps[0]) + 1
        lately, before = (range(end - n * done // 3, end - (n - 1) * done // 3) for n in (1, 2))
        earlier = own[(steps >= before.start) & (steps < before.stop)]
        if length < _FULL_SCHEDULE:
            lately, before = range(end - _LAST_WINDOW // stride, end), range(0)
        if done < fair // stride:
            continue
        late = own[steps >= lately.start]
        if len(late) >= _FEWEST_ROWS and len(earlier):
            chain = _Chain(
                number=int(index.chain[own[0]]),
                lately=lately,
                before=before,
                full_trees=float(np.mean(_at(full, late))),
                gradients=float(np.mean(_at(gradients, late))),
                step_size=float(np.median(_at(sizes, late))),
                earlier_step_size=float(np.median(_at(sizes, earlier))),
                first_step_size=min(float(_at(sizes, own[:1])[0]), 1.0),
                seconds=float(np.ptp(times[late]) / np.ptp(index.step[late]) / stride),
            )
            found.append(chain)
        yield
    return found


def _at(statistic: Statistic | None, rows: Array) -> Array:
    return statistic.values[rows].astype(float) if statistic else np.full(1, math.nan)


def _slowness(chain: _Chain, gradients: float, step_size: float) -> str:
    """Ends a sentence, if it is far slower than the usual figures of the others."""
    if chain.gradients > _MORE_GRADIENTS * gradients:
        return (
            f"takes {chain.gradients:,.0f} gradients an iteration, and the others {gradients:,.0f}"
        )
    if chain.step_size < step_size / _SMALLER_STEPS:
        return f"has a step size of {chain.step_size:.2g}, and the others {step_size:.2g}"
    return ""


def _has_shrunk(chain: _Chain) -> bool:
    """Without trajectories to count, a small step size may just suit a narrow density."""
    size, first = chain.step_size, chain.first_step_size
    is_telling = size < max(_STILL_FALLING * chain.earlier_step_size, _NO_STEP * first)
    return size < _COLLAPSE * first and (is_telling or not math.isnan(chain.gradients))


def _is_adapting(warmup: _Warmup, chain: _Chain) -> Work[bool]:
    jumps = []
    for steps in (chain.before, chain.lately):
        if (draws := warmup.draws(chain.number, steps)).length < 2 or not len(draws.elements):
            return False
        (path,) = yield from geometry.recent(draws)
        jumps.append(np.median(np.abs(np.diff(path, axis=0)), axis=0))
    return bool((jumps[1] > _STILL_GROWING * jumps[0]).any())


def _crawls(warmup: _Warmup, chain: _Chain) -> Work[bool]:
    if (draws := warmup.draws(chain.number, chain.lately)).length < 2 or not len(draws.elements):
        return False
    (path,) = yield from geometry.recent(draws)
    jumps = np.mean(np.diff(path, axis=0) ** 2, axis=0)
    return bool(not jumps.any() or (jumps < _CRAWL * path.var(axis=0)).any())


def _projection(warmup: _Warmup, seconds: float) -> str:
    """``seconds`` is for one iteration."""
    if not seconds > 0:
        return ""
    bar = next(iter(warmup.bars.values()), None)
    if not (bar and bar.total):
        return f" At this rate, 1,000 iterations take {_duration(1000 * seconds)}."
    after = 0 if warmup.until else Parameters.of(warmup.series).model.iterations
    whole = _duration(seconds * (bar.total + (after or 0)) * bar.turns)
    return f" At this rate, the whole {'warm-up' if after is None else 'fit'} takes {whole}."


def _duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60}.items()
    unit, length = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
    return f"about {float(f'{seconds / length:.2g}'):,g} {unit}"
