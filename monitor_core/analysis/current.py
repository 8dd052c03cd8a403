"""Which of a run's rows are current, and what role each series has.

The store keeps every row, also those of a loop that was resumed from a checkpoint or run again.
``open_run``, ``to_arviz``, downloads, charts, the Sampler tab and health all ask this module which
of them count.

1. A later attempt replaces the earlier ones from its first step on. Each chain is cut at its own
   first step in that attempt. If the attempt has the series' first chain, it stands for the whole
   loop, and a chain that it lacks is cut at the lowest of those steps.
2. Within an attempt, the last row of a chain and step replaces the others, but for its *repeats*:
   the rows that the same compiled call recorded there. They share its ``wall_time``. A sampler's
   series have no repeats.
3. Siblings share a name but not their shapes. One that has no rows in a later attempt is cut where
   the others begin it. Within an attempt they stand side by side, unless one had ended when
   another started its steps over.
4. A series that has nothing left is *superseded*. So are the statistics and the warm-up of an
   earlier fit, if the latest fit has none. Nothing judges such a series or pairs it with another,
   but whoever asks for it by its folder gets it as it last stood.

Roles follow ArviZ's names: ``posterior`` and ``sample_stats``, perhaps after ``warmup_``. Series
with the same prefix, such as ``fit/``, belong together. What a user has said with ``describe`` wins
over a name.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from monitor_core.analysis import axes
from monitor_core.analysis.lanes import Lanes
from monitor_core.analysis.rows import Outline, RowIndex, Rows, Tracks, look_up, track_keys
from monitor_core.protocol.layout import WALL_TIME
from monitor_core.protocol.records import Array, Description, Series

Role = Literal["draws", "statistics", "warmup", "warmup_statistics"]
ChainRanges = Sequence[tuple[int, int]]
"""Rising, each as [first, last]."""

DRAWS = "posterior"
STATISTICS = "sample_stats"
WARMUP = axes.WARMUP
GROUPS_OF_EACH_DRAW = (
    "log_likelihood",
    "log_prior",
    "posterior_predictive",
    "predictions",
    "unconstrained_posterior",
)
GROUPS_OF_THE_PRIOR = ("prior", "prior_predictive", "sample_stats_prior", "unconstrained_prior")
GROUPS_OF_DATA = ("observed_data", "constant_data", "predictions_constant_data")
"""These are ArviZ's other groups, which a series beside the draws may be named as."""
_OTHER_GROUPS = (*GROUPS_OF_EACH_DRAW, *GROUPS_OF_THE_PRIOR, *GROUPS_OF_DATA)
PARTICLE_WEIGHT = "particle_weight"
"""Among their statistics, it says that draws are particles, with their index as their step."""
AMBIGUOUS = "position"
"""Optimisers use this name too."""
_DRAWS_IF_SEVERAL_CHAINS = ("draws", "samples", AMBIGUOUS)
_UNDESCRIBED = Description()

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Cuts:
    """The tracks that lose rows to a later attempt, each with the step from which it does."""

    chain: Array
    attempt: Array
    step: Array

    def replace(self, chain: Array, attempt: Array, step: Array) -> Array:
        """Whether they replace each of these rows."""
        if not len(self.step):
            return np.zeros(len(step), bool)
        replaced: Array = (step >= self.step.min()) & (attempt <= self.attempt.max())
        at = np.flatnonzero(replaced)  # most rows are before every cut, or of the last attempt
        tracks = track_keys(chain[at], attempt[at])
        places, cut = look_up(track_keys(self.chain, self.attempt), tracks)
        replaced[at] = cut & (step[at] >= self.step[places])
        return replaced

    def only(self, chosen: Array) -> "Cuts":
        return Cuts(self.chain[chosen], self.attempt[chosen], self.step[chosen])

    def of_chains(self, chains: Sequence[int]) -> "Cuts":
        return self.only(np.isin(self.chain, chains))

    def beyond(self, other: "Cuts") -> "Cuts":
        """Those that replace rows which ``other`` leaves."""
        return self.only(~other.replace(self.chain, self.attempt, self.step))

    def table(self) -> list[list[int]]:
        return [self.chain.tolist(), self.attempt.tolist(), self.step.tolist()]


NO_CUTS = Cuts(*np.empty((3, 0), np.int64))


def current_rows(index: RowIndex, cuts: Cuts, repeats: Rows | None = None) -> RowIndex:
    """Those of the rows that rules 1 and 2 leave, by chain, then by attempt, then by step.

    That is one for each step, unless ``repeats`` has the rows of a series with repeats. Rows of
    the same chain, attempt and step must be in order of arrival.
    """
    if len(cuts.step):
        index = index.only(~cuts.replace(index.chain, index.attempt, index.step))
    keys, step = track_keys(index.chain, index.attempt), index.step
    if _rises(keys, step):
        return index
    order = np.argsort(keys, kind="stable")  # as a rule, the chains are only interleaved
    if _rises(keys[order], step[order]):
        return index.only(order)
    index = index.only(np.lexsort((step, keys)))
    ends = np.append(index.step_starts()[1:], len(step))
    if repeats is None:
        return index.only(ends - 1)
    times = repeats.take(WALL_TIME, index.row)
    return index.only(times == np.repeat(times[ends - 1], np.diff(ends, prepend=0)))


def _rises(keys: Array, step: Array) -> bool:
    return bool(((keys[1:] > keys[:-1]) | ((keys[1:] == keys[:-1]) & (step[1:] > step[:-1]))).all())


def step_means(index: RowIndex, values: Array) -> tuple[RowIndex, Array]:
    """For current rows and a number for each: a row for each step, and the mean of its repeats."""
    starts = index.step_starts()
    counts = np.diff(starts, append=len(values))
    # Divided first, so that a sum of huge values does not overflow.
    shares = values.astype(np.result_type(values, float)) / np.repeat(counts, counts)
    with np.errstate(invalid="ignore"):
        return index.only(starts), np.add.reduceat(shares, starts)


def _cuts(own: Tracks, siblings: Iterable[Tracks]) -> Cuts:
    """Rules 1 and 3, for the tracks ``own``."""
    others = (each.only(~np.isin(each.attempt, own.attempt)) for each in siblings)
    every = own.joined(*others)
    if every.attempt.max() == own.attempt.min():
        return NO_CUTS
    # Steps and attempts go by their ranks, which leaves room for one that is never reached.
    steps, rank = np.unique(every.first_step, return_inverse=True)
    keys, at = np.unique(track_keys(every.chain, every.attempt), return_inverse=True)
    chain, first, never = _least(every.chain, at), _least(rank, at), len(steps)
    _, attempt = np.unique(_least(every.attempt, at), return_inverse=True)
    lowest_chain = _least(chain, attempt)
    is_whole = lowest_chain == np.minimum.accumulate(lowest_chain)
    cuts_others = np.where(is_whole, _least(first, attempt), never)

    # A track is cut by its chain's next one, by the attempts between, and by all that cuts those.
    goes_on = np.append(chain[1:] == chain[:-1], False)
    until = np.where(goes_on, np.roll(attempt, -1), len(is_whole))
    bounds = np.column_stack([attempt + 1, until]).ravel()
    between = np.minimum.reduceat(np.append(cuts_others, never), bounds)[::2]
    cut = np.minimum(
        np.where(goes_on, np.roll(first, -1), never), np.where(attempt + 1 < until, between, never)
    )
    apart = (chain - chain[0]) * (never + 1)  # so that no later chain's cut is the least
    cut = np.minimum.accumulate((cut + apart)[::-1])[::-1] - apart

    cut = cut[look_up(keys, track_keys(own.chain, own.attempt))[0]]
    cut_at = steps.take(cut, mode="clip")
    return Cuts(own.chain, own.attempt, cut_at).only((cut < never) & (cut_at <= own.last_step))


def _least(values: Array, group: Array) -> Array:
    """For each of the groups 0, 1, 2 and so on."""
    least = np.full(group.max() + 1, values.max(), np.int64)
    np.minimum.at(least, group, values.astype(np.int64))
    return least


def _uncut(tracks: Tracks, cuts: Cuts) -> Tracks:
    """Those that keep some row."""
    return tracks.only(~cuts.replace(tracks.chain, tracks.attempt, tracks.first_step))


class _Name(NamedTuple):
    """``fit/warmup_posterior`` has the prefix ``fit/``, the stage ``warmup_`` and a stem."""

    prefix: str
    stage: str
    stem: str

    @classmethod
    def of(cls, name: str) -> "_Name":
        prefix, slash, last = name.rpartition("/")
        stage = WARMUP if last.startswith(WARMUP) else ""
        return cls(prefix + slash, stage, last.removeprefix(stage))


class _lazy(Generic[_Value]):  # noqa: N801
    """A property of a series that is worked out once.

    Its run keeps the value, and not the series: a cycle between the two would hold rows in memory
    until the next full collection.
    """

    def __init__(self, work_out: Callable[[Any], _Value]) -> None:
        self._work_out = work_out

    def __get__(self, series: "CurrentSeries", _: type) -> _Value:
        known, key = series._run._known, (series.folder, self._work_out)
        if key not in known:
            known[key] = self._work_out(series)
        return known[key]  # type: ignore[no-any-return]


def _outline_afresh(_: str, rows: Rows) -> Outline:
    return Outline().extended(rows, rows.count)


class CurrentRun(Mapping[str, "CurrentSeries"]):
    """A run's series at one moment, by folder. It reads what a question needs, and may block.

    Args:
        rows: By the folder of their series, oldest series first. Each has a row.
        chains: For each folder, the chains that have rows.
        last_attempt: No row has a higher one. Most runs have only attempt 0, and need no reading.
        outline: Gives the outline of a folder's rows, for a caller who keeps them.
        described: By the name of their series.
    """

    def __init__(
        self,
        rows: Mapping[str, Rows],
        chains: Mapping[str, ChainRanges],
        last_attempt: int,
        outline: Callable[[str, Rows], Outline] = _outline_afresh,
        described: Mapping[str, Description] | None = None,
    ) -> None:
        self.names: dict[str, list[str]] = {}
        """The folders of the siblings under each name."""
        for folder, own in rows.items():
            self.names.setdefault(own.stored.series.name, []).append(folder)
        self._rows, self._chains, self._outline = rows, chains, outline
        self.described = described or {}
        self._has_attempts = last_attempt > 0
        self._known: dict[object, Any] = {}

    def __getitem__(self, folder: str) -> "CurrentSeries":
        return CurrentSeries(self, folder)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def lanes(self) -> Lanes | None:
        return Lanes.of(self.described)

    def latest(self, name: str) -> "CurrentSeries | None":
        """Of the siblings with this name, the one that was recorded last."""
        if len(siblings := [self[folder] for folder in self.names.get(name, ())]) < 2:
            return siblings[0] if siblings else None
        return max(
            (each for each in reversed(siblings) if not each.replaced),
            key=lambda each: (each.tracks.attempt.max(), each.tracks.end_time.max()),
            default=siblings[-1],
        )

    def with_role(self, role: Role) -> list["CurrentSeries"]:
        """The latest series of each such name. ``posterior`` is first, and then the newest name."""
        names = (each.name for each in self.values() if each.role == role)
        found = map(self.latest, reversed(dict.fromkeys(names)))
        return sorted(
            (each for each in found if each and each.role == role and not each.superseded),
            key=lambda each: (_Name.of(each.name).stem != DRAWS, each.name != DRAWS),
        )


class CurrentSeries:
    """One series of a CurrentRun."""

    def __init__(self, run: CurrentRun, folder: str, group: int | None = None) -> None:
        self.folder = folder
        self.group = group
        """The first lane of the group to which its draws and their statistics are confined."""
        self.rows = run._rows[folder]
        self.layout: Series = self.rows.stored.series
        self.name = self.layout.name
        self.described = run.described
        """The whole run's, since a scalar's goal goes by its own name."""
        self.description = run.described.get(self.name, _UNDESCRIBED)
        self._run = run

    @property
    def version(self) -> int:
        """Changes whenever its current rows may have changed."""
        rows = self.rows.count + sum(each.rows.count for each in self.siblings)
        return 2 * rows + bool(self.repeats)

    @_lazy
    def labels(self) -> axes.Labelling:
        inherited = self._run.described.get(axes.origin(self.name), _UNDESCRIBED)
        return axes.labelling(self.layout, inherited, self.description)

    @property
    def lanes(self) -> Lanes | None:
        """The run's, if its chains are those. A lone chain 0 was recorded outside the ``vmap``."""
        if (lanes := self._run.lanes) is None:
            return None
        first, last = self.chains[0][0], self.chains[-1][1]
        return lanes if first >= 0 and min(1, lanes.count - 1) <= last < lanes.count else None

    def chain_name(self, chain: int) -> str:
        """Such as ``chain 2``, or ``lr=0.01 seed=0`` in a sweep."""
        return self.lanes.name(chain) if self.lanes else f"chain {chain}"

    @_lazy
    def groups(self) -> list[int]:
        """The first lane of each group that has rows, if the sweep has several groups."""
        if not self.lanes or not self.lanes.group.any():
            return []
        return sorted(set(self.lanes.group[self.tracks.chain].tolist()))

    def group_of(self, chain: int) -> "CurrentSeries":
        """As one fit. In a sweep, that is the group of this lane, or else the first."""
        if not (self.lanes and self.groups):
            return self
        first = self.lanes.group[chain] if 0 <= chain < self.lanes.count else self.groups[0]
        return CurrentSeries(self._run, self.folder, int(first))

    @property
    def group_name(self) -> str:
        """Such as ``prior=5``. It is empty unless the series is confined to a group."""
        return self.lanes.name(self.group, False) if self.lanes and self.group is not None else ""

    @property
    def group_lanes(self) -> Array | None:
        if not self.lanes or self.group is None:
            return None
        return np.flatnonzero(self.lanes.group == self.group)

    def of_its_group(self, index: RowIndex) -> RowIndex:
        own = self.group_lanes
        return index if own is None else index.only(np.isin(index.chain, own))

    def shared(self, make: Callable[..., _Value], *arguments: Hashable) -> _Value:
        """What ``make`` gives, made once for all who read this series at this moment."""
        known, key = self._run._known, (self.folder, make, arguments)
        if key not in known:
            known[key] = make(*arguments)
        return known[key]  # type: ignore[no-any-return]

    # Which rows are current.

    @_lazy
    def cuts(self) -> Cuts:
        if not self._run._has_attempts:
            return NO_CUTS
        if self._keeps_rows:
            return self._all_cuts
        last, siblings = self._all_tracks.attempt.max(), (s._all_tracks for s in self.siblings)
        return _cuts(self._all_tracks, (each.only(each.attempt <= last) for each in siblings))

    @property
    def is_cut(self) -> bool:
        return bool(len(self.cuts.step))

    @_lazy
    def index(self) -> RowIndex:
        """Each step's last current row, by chain and by step. ``Timeline`` takes them in parts."""
        return current_rows(self.rows.index(0, self.rows.count), self.cuts)

    @property
    def repeats(self) -> Rows | None:
        """Its rows if several can count at one step, as ``current_rows`` wants them."""
        return self.rows if self.rows.repeats and self.role is None else None

    @_lazy
    def tracks(self) -> Tracks:
        """Those that have current rows."""
        return _uncut(self._all_tracks, self.cuts)

    @_lazy
    def chains(self) -> ChainRanges:
        """Those that have current rows."""
        if not self.is_cut:
            return self._run._chains[self.folder]
        return chain_ranges(np.unique(self.tracks.chain))

    @_lazy
    def replaced(self) -> bool:
        """Whether a sibling has taken its place."""
        others = self.siblings
        is_media = self.layout.leaves and all(leaf.kind for leaf in self.layout.leaves)
        rivals = [] if is_media else others  # pictures of all sizes go together
        return bool(others) and (not self._keeps_rows or any(map(self._gave_way_to, rivals)))

    @_lazy
    def superseded(self) -> bool:
        return self.replaced or (self._run._has_attempts and self._is_of_an_earlier_fit())

    @property
    def siblings(self) -> list["CurrentSeries"]:
        return [self._run[each] for each in self._run.names[self.name] if each != self.folder]

    @_lazy
    def _all_tracks(self) -> Tracks:
        return self._run._outline(self.folder, self.rows).tracks

    @_lazy
    def _all_cuts(self) -> Cuts:
        return _cuts(self._all_tracks, (each._all_tracks for each in self.siblings))

    @_lazy
    def _keeps_rows(self) -> bool:
        return bool(len(_uncut(self._all_tracks, self._all_cuts).chain))

    def _gave_way_to(self, sibling: "CurrentSeries") -> bool:
        """Rule 3. A single step is no loop: it may be one layer of a model, or an odd batch."""
        own, other = self.tracks, sibling.tracks
        first = own.first_step.min()
        started_over = (
            (other.attempt == own.attempt.max())
            & (other.start_time > own.end_time.max())
            & (other.first_step <= first)
            & (other.first_step < other.last_step)
        )
        shares_a_chain = started_over.any() and np.isin(other.chain[started_over], own.chain).any()
        return bool(first < own.last_step.max() and shares_a_chain)

    # Its role, and the series that belong with it.

    @_lazy
    def role(self) -> Role | None:
        name = _Name.of(self.name)
        if self.description.draws is not None:
            return "draws" if self.description.draws else None
        if name.stem == STATISTICS:
            return "warmup_statistics" if name.stage else "statistics"
        if self.description.warmup is not None and not name.stage:
            return "draws"
        holds_draws = name.stem == DRAWS or (
            name.stem in _DRAWS_IF_SEVERAL_CHAINS and count_chains(self.chains) > 1
        )
        if name.stage:
            return "warmup" if holds_draws or name.prefix + name.stem in self._run.names else None
        return "draws" if holds_draws else None

    @_lazy
    def is_of_another_group(self) -> bool:
        """Whether it is one of ArviZ's other groups, such as ``predictions``, beside draws."""
        name = _Name.of(self.name)
        if name.stem not in _OTHER_GROUPS:
            return False
        fits = (*self._run.with_role("draws"), *self._run.with_role("warmup"))
        beside = (each for each in fits if _Name.of(each.name).prefix == name.prefix)
        return not all(each.may_be_an_optimisers for each in beside)

    @property
    def may_be_an_optimisers(self) -> bool:
        """Whether nothing but the name ``position`` makes it draws."""
        is_known = self.description.draws or self.description.warmup is not None or self.statistics
        return not is_known and self.name.rpartition("/")[2] == AMBIGUOUS

    @property
    def statistics(self) -> "CurrentSeries | None":
        """What the sampler said of these rows, if they are taken for draws."""
        return self.of_its_fit(STATISTICS)

    def of_its_fit(self, stem: str) -> "CurrentSeries | None":
        """The series beside it with this stem, unless that is of an earlier or a later fit."""
        found = self._relative(stem=stem)
        if not found or self.superseded or found._precedes(self) or self._precedes(found):
            return None
        return found

    @_lazy
    def is_particles(self) -> bool:
        """Whether its rows are a weighted population, as of SMC, and not the steps of a chain."""
        found = self._relative(stem=STATISTICS)
        if not found or all(leaf.path != PARTICLE_WEIGHT for leaf in found.layout.leaves):
            return False
        return not found._precedes(self)

    def beside(self, stem: str) -> "CurrentSeries | None":
        """The series with this stem and the same prefix."""
        return self._relative(stem=stem)

    @property
    def warmup(self) -> "CurrentSeries | None":
        """The warm-up that led to these rows."""
        found = self._relative(stage=WARMUP)
        if not found or found.name == self.name or self.superseded or self._precedes(found):
            return None
        return found if found._has_the_leaves_of(self) else None

    @property
    def warmup_apart(self) -> bool:
        """Whether warm-up is recorded under a name of its own, so that none is among its rows."""
        found = self._relative(stage=WARMUP)
        return found is not None and found.name != self.name and not found.superseded

    def warmup_end(self, asked: int | None = None) -> int | None:
        """The step from which its rows count as draws. ``asked`` wins over what is stored."""
        if asked is not None or self.description.warmup is None:
            return asked
        return None if self.warmup_apart else self.description.warmup

    def _relative(self, **parts: str) -> "CurrentSeries | None":
        return self._run.latest("".join(_Name.of(self.name)._replace(**parts)))

    def _has_the_leaves_of(self, other: "CurrentSeries") -> bool:
        own, theirs = ({(x.path, x.shape) for x in each.layout.leaves} for each in (self, other))
        return own == theirs

    def _precedes(self, other: "CurrentSeries") -> bool:
        """Whether it is of an earlier fit. Each name counts its own attempts, so time must tell."""
        if not self._run._has_attempts or self.tracks.attempt.max() == other.tracks.attempt.max():
            return False
        return bool(self.tracks.end_time.max() < other.tracks.start_time.min())

    def _is_of_an_earlier_fit(self) -> bool:
        if self.role == "warmup":
            draws = self._relative(stage="")
            return bool(draws and self._precedes(draws) and not self._has_the_leaves_of(draws))
        if self.role not in ("statistics", "warmup_statistics"):
            return False
        found = (self._relative(stem=stem) for stem in (DRAWS, *_DRAWS_IF_SEVERAL_CHAINS))
        owners = [each for each in found if each and each.role]
        return bool(owners) and all(each.superseded or self._precedes(each) for each in owners)


def chain_ranges(chains: Array) -> ChainRanges:
    """Of rising numbers."""
    runs = np.split(chains, np.flatnonzero(np.diff(chains) > 1) + 1)
    return [(int(each[0]), int(each[-1])) for each in runs if len(each)]


def count_chains(ranges: ChainRanges) -> int:
    return sum(last - first + 1 for first, last in ranges)
