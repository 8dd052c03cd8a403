"""What a report holds: what the page asks at first, in as much detail as there is room for.

The page finds an answer whatever zoom or resolution it asks for, and says so if there is none. So a
new panel needs only to have its subject or its query listed here.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from pydantic import BaseModel

from monitor_core.analysis import Work
from monitor_core.analysis.current import CurrentSeries
from monitor_core.analysis.draws import ELEMENTS, Stretch
from monitor_core.analysis.timeline import Timeline
from monitor_core.health.findings import Report
from monitor_core.protocol.records import Leaf, Series
from monitor_core.store.record import FrozenRun
from monitor_server.dashboard import layers, sampler
from monitor_server.dashboard.charts import media
from monitor_server.dashboard.charts.heatmaps import Planes, Tiles
from monitor_server.dashboard.charts.lines import ChainBand, Lines
from monitor_server.dashboard.charts.views import (
    CHAINS_AT_ONCE,
    Band,
    Histogram,
    Part,
    Picture,
    Plane,
    Subject,
    SubjectError,
    Sweep,
    Trace,
    View,
)
from monitor_server.dashboard.feed import FeedMessage, Roles, RoleSurvey
from monitor_server.dashboard.report.page import Answers
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.runs.summaries import RunInfo, RunState, SeriesLayout

_BYTES_OF_A_BIN = 30  # of a line, once compressed
_BYTES_OF_A_VALUE = 5  # of a heatmap
_SWEEP_VALUES = 256
_FEWEST = 16
_TABLE_PAGES = 10
_PLOTTED = 24
_AGAINST_TIME = 100
_MEDIA_STEPS = 20
_UNREADABLE = SubjectError, OSError, RuntimeError, ValueError  # which the run's health reports

Job = Callable[[float], Work[None]]
"""Adds the answers of one panel, in about so many bytes."""


class _Draws(BaseModel):
    """As the Sampler tab asks."""

    folder: str
    warmup: int | None = None


class _OfElement(_Draws):
    leaf: int
    element: int


class _Place(NamedTuple):
    series: CurrentSeries
    at: int
    leaf: Leaf


def report(
    run: FrozenRun, state: RunState, info: RunInfo, health: Report, cache: Cache
) -> Work[str]:
    contents = _Contents(run, cache)
    roles, survey = Roles(series=[], draws=None), RoleSurvey()
    while survey.behind(run):
        roles = survey.advance(run, contents.current)
        yield
    layouts = [SeriesLayout.of(k, rows.stored.series) for k, rows in run.rows.items()]
    answers = contents.answers
    view = FeedMessage(layouts=layouts, state=state, info=info, roles=roles)
    answers.add("feed", None, view, most=math.inf)
    answers.add("health", None, health, most=math.inf)
    yield from contents.fill(roles, health)
    return answers.as_page(state.name)


class _Contents:
    def __init__(self, run: FrozenRun, cache: Cache) -> None:
        self.answers, self.current = Answers(), Outlines(cache).current(run)
        self._cache = cache
        self._timelines: dict[str, Timeline] = {}

    def fill(self, roles: Roles, health: Report) -> Work[None]:
        """Each part may take a share of the room that is left, and leaves what it does not need."""
        places = [
            _Place(series, at, leaf)
            for series in sorted(self.current.values(), key=lambda s: len(s.layout.leaves))
            for at, leaf in enumerate(series.layout.leaves)
        ]
        scalars = [each for each in places if each.leaf.size == 1 and not each.leaf.kind]
        tensors = [each for each in places if each.leaf.size > 1 and not each.leaf.kind]
        shown = [each for each in places if each.leaf.kind]
        fits = [
            each.folder for each in roles.series if each.role == "draws" and not each.superseded
        ]
        fits = list(dict.fromkeys(filter(None, [roles.draws, *fits])))
        evidence = [x for each in health.findings for x in (each.evidence, each.partner) if x]
        named = [(x.folder, x.leaf, x.element or 0) for x in evidence if x.leaf is not None]
        parts: list[tuple[float, list[Job]]] = [
            (4, [partial(self._scalar, each) for each in scalars]),
            (4, [partial(self._fit, self.current[folder], named) for folder in fits]),
            (2, [partial(self._layers, self.current[folder]) for folder in roles.models]),
            (2, [partial(self._tensor, each) for each in tensors]),
            (2, [partial(self._media, each) for each in shown]),
        ]
        parts = [(weight, jobs) for weight, jobs in parts if jobs]
        for at, (weight, jobs) in enumerate(parts):
            share = weight / sum(weight for weight, _ in parts[at:])
            yield from self._share(share * self.answers.room, jobs)
        extras = [partial(self._evidence, *each) for each in dict.fromkeys(named)]
        extras += [partial(self._other_views, each) for each in scalars[:_AGAINST_TIME]]
        yield from self._share(self.answers.room, extras)

    def _share(self, nbytes: float, jobs: Sequence[Job]) -> Work[None]:
        spare = self.answers.room - nbytes
        for at, job in enumerate(jobs):
            if (left := self.answers.room - spare) < _FEWEST * _BYTES_OF_A_BIN:
                return
            with suppress(*_UNREADABLE):
                yield from job(left / (len(jobs) - at))

    def _picture(self, subject: Subject, view: View) -> Work[None]:
        picture, series = Picture(view), self.current[subject.folder]
        while picture.loading:
            picture.apply(picture.read(series), series)
            yield
        if not picture.problem:
            update = picture.since(-1)
            head = update.head.model_copy(update={"reset": True, "stride": update.cells.shape[1]})
            self.answers.add("subject", subject, head, update.cells)

    def _line(self, place: _Place, nbytes: float, **fields: object) -> Work[None]:
        chains = _first_chains(place.series)
        bins = _within(nbytes / _BYTES_OF_A_BIN / len(chains), 1024)
        trace = Trace.model_validate(_of(place) | {"chains": chains, "bins": bins} | fields)
        return self._picture(trace, Lines(trace, self._cache))

    def _band(self, place: _Place, nbytes: float) -> Work[None]:
        lanes = place.series.lanes
        groups = len(set(lanes.group.tolist())) if lanes else 1
        bins = _within(nbytes / _BYTES_OF_A_BIN / groups, 256)
        band = Band.model_validate(_of(place) | {"kind": "band", "bins": bins})
        return self._picture(band, ChainBand(band, self._cache.started))

    def _scalar(self, place: _Place, nbytes: float) -> Work[None]:
        """A sweep's page opens on the bands of its groups."""
        if is_of_a_sweep := bool(place.series.lanes):
            yield from self._band(place, nbytes / 2)
        yield from self._line(place, nbytes / (1 + is_of_a_sweep))

    def _other_views(self, place: _Place, nbytes: float) -> Work[None]:
        yield from self._line(place, nbytes / 2, axis="time")
        if len(_first_chains(place.series)) > 1 and not place.series.lanes:
            yield from self._band(place, nbytes / 2)

    def _evidence(self, folder: str, leaf: int, element: int, nbytes: float) -> Work[None]:
        series = self.current[folder]
        if (own := series.layout.leaves[leaf]).size > 1:
            yield from self._line(_Place(series, leaf, own), nbytes, element=element)

    def _tensor(self, place: _Place, nbytes: float) -> Work[None]:
        series, _, leaf = place
        first = _first_chains(series)[0]
        own, values = _of(place) | {"chain": first}, nbytes / _BYTES_OF_A_VALUE
        timeline = self._timelines.setdefault(series.folder, Timeline(first))
        if len(long := [axis for axis, size in enumerate(leaf.shape) if size > 1]) == 1:
            subject: Sweep | Histogram = Sweep.model_validate(own | {"kind": "sweep"})
            if bounds := _bounds(series.layout, leaf):
                subject = Histogram.model_validate(own | {"kind": "histogram", "bounds": bounds})
            columns = _within(values / min(leaf.size, _SWEEP_VALUES), 512)
            yield from self._picture(subject, Tiles(subject, leaf, timeline, columns))
            return
        choices = [{"down": long[-2], "across": long[-1]}, *_as_pictures(leaf, long)]
        for axes in choices:
            count = math.prod(
                min(leaf.shape[axes[x]], 36) for x in ("batch", "channel") if x in axes
            )
            cells = _within(math.sqrt(values / len(choices) / count), 256)
            pooling = "extreme" if axes is choices[0] else "mean"
            fields = {"kind": "plane", "cells": cells, "pooling": pooling}
            plane = Plane.model_validate(own | axes | fields)
            yield from self._picture(plane, Planes(plane, leaf, timeline))

    def _layers(self, series: CurrentSeries, nbytes: float) -> Work[None]:
        asked = layers.LayersRequest(folder=series.folder, chain=_first_chains(series)[0])
        self.answers.add("layers", asked, (yield from layers.summarise(series, asked)))

    def _media(self, place: _Place, nbytes: float) -> Work[None]:
        """The newest step, and then those before it."""
        series, end = place.series, self.answers.room - nbytes
        asked = media.MediaRequest(
            folder=series.folder, leaf=place.at, chain=_first_chains(series)[0]
        )
        found = media.shown(series, asked)
        if not self.answers.add("media", asked, found):
            return
        for _ in range(_MEDIA_STEPS - 1):
            yield
            if found.step == found.first:
                return
            asked = asked.model_copy(update={"step": found.previous})
            found = media.shown(series, asked)
            if not self.answers.add("media", asked, found, most=self.answers.room - end):
                return

    def _fit(
        self, series: CurrentSeries, named: list[tuple[str, int, int]], nbytes: float
    ) -> Work[None]:
        """The table, and the plots of the elements that one looks at first."""
        series = series.group_of(0)
        end, warmup = self.answers.room - nbytes, series.warmup_end()
        table = yield from self._table(series, warmup)
        if not self.answers.add("estimates", _Draws(folder=series.folder, warmup=warmup), table):
            return
        leaves = series.layout.leaves
        by_ess = sorted(
            table.estimates[:ELEMENTS], key=lambda x: (math.isnan(x.ess_bulk), x.ess_bulk)
        )
        largest = max(reversed(range(len(leaves))), key=lambda at: leaves[at].size)
        partners = [(largest, leaves[largest].size - n) for n in (1, 2)]
        wanted = [(x.leaf, x.element) for x in by_ess[:1] + table.estimates[:1]] + partners
        wanted += [(leaf, element) for folder, leaf, element in named if folder == series.folder]
        wanted += [(x.leaf, x.element) for x in table.estimates if leaves[x.leaf].size == 1]
        wanted += [(x.leaf, x.element) for x in by_ess]
        chosen = [each for each in dict.fromkeys(wanted) if each[1] >= 0][:_PLOTTED]
        jobs = [partial(self._element, series, warmup, *each) for each in chosen]
        yield from self._share(self.answers.room - end, jobs)

    def _table(self, series: CurrentSeries, warmup: int | None) -> Work[sampler.Table]:
        def page(offset: int) -> Work[sampler.Table]:
            asked = sampler.TableRequest("", "", offset, None)
            return sampler.summarise(series, warmup, False, asked, self._cache)

        table = yield from page(0)
        for offset in range(ELEMENTS, table.elements, ELEMENTS)[: _TABLE_PAGES - 1]:
            table.estimates += (yield from page(offset)).estimates
        return table

    def _element(
        self, series: CurrentSeries, warmup: int | None, leaf: int, element: int, nbytes: float
    ) -> Work[None]:
        """The page makes the pair plot of any two from each one's draws."""
        own = Stretch(leaf, element, element + 1)
        plots = yield from sampler.plot(series, warmup, False, own, own, None)
        plots.pair.y, plots.divergent.y = [], []
        asked = _OfElement(folder=series.folder, warmup=warmup, leaf=leaf, element=element)
        self.answers.add("plots", asked, plots)
        if series.group is None:
            yield from self._evidence(series.folder, leaf, element, nbytes / 2)
        else:
            place = _Place(series, leaf, series.layout.leaves[leaf])
            yield from self._line(place, nbytes / 2, element=element)


def _within(wanted: float, most: int) -> int:
    return int(min(max(wanted, _FEWEST), most))


def _first_chains(series: CurrentSeries) -> list[int]:
    every = chain.from_iterable(range(first, last + 1) for first, last in series.chains)
    lanes = series.group_lanes
    own = every if lanes is None else filter(set(lanes.tolist()).__contains__, every)
    return list(islice(own, CHAINS_AT_ONCE))


def _of(place: _Place) -> dict[str, object]:
    is_complex = place.leaf.dtype.startswith("complex")
    part: Part = "modulus" if is_complex and place.leaf.size > 1 else "real"
    return {"folder": place.series.folder, "leaf": place.at, "part": part}


def _bounds(series: Series, leaf: Leaf) -> tuple[int, int] | None:
    """For a histogram's counts, the leaves with the ends of their range."""
    stem, slash, last = leaf.path.rpartition("/")
    if last != "histogram":
        return None
    paths = [each.path for each in series.leaves]
    low, high = (f"{stem}{slash}{end}" for end in ("min", "max"))
    return (paths.index(low), paths.index(high)) if low in paths and high in paths else None


def _as_pictures(leaf: Leaf, long: list[int]) -> Iterator[dict[str, int]]:
    """Each way in which its shape could be that of pictures. The page guesses which, if any."""
    last, ways = len(leaf.shape) - 1, []
    if leaf.dtype == "uint8" or last <= 2:
        ways.append({"down": last - 1, "across": last})
    if last >= 2:
        ways.append({"down": last - 2, "across": last - 1, "channel": last})
        ways.append({"down": last - 1, "across": last, "channel": last - 2})
    for axes in ways:
        channels = leaf.shape[axes["channel"]] if "channel" in axes else 1
        if channels in (1, 3, 4) and min(leaf.shape[axes["down"]], leaf.shape[axes["across"]]) >= 8:
            others = [axis for axis in long if axis not in axes.values()]
            yield axes | ({"batch": others[-1]} if others else {})
