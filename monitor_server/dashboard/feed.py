"""The live feed, which keeps browsers up to date with a run.

A run's ``Broadcast`` works out its state and each panel's picture once, for all viewers. Each
viewer's ``Feed`` then sends whatever is new since its last message. Nothing is queued, so a slow
browser gets fewer, larger updates, and ingest never waits for it.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Annotated, Literal, Self
from weakref import WeakValueDictionary

from pydantic import BaseModel, ConfigDict, Field

from monitor_core.analysis import tally
from monitor_core.analysis.axes import Labelling
from monitor_core.analysis.current import CurrentRun, CurrentSeries, Role, count_chains
from monitor_core.analysis.lanes import Lanes
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.records import Description, Series
from monitor_core.store.files import OutageError
from monitor_core.store.record import FrozenRun
from monitor_server.concurrency import Closed, Duplex, Signal, until_one_ends
from monitor_server.dashboard import layers
from monitor_server.dashboard.charts.heatmaps import Planes, Tiles
from monitor_server.dashboard.charts.lines import ChainBand, Lines
from monitor_server.dashboard.charts.views import Band, Picture, Plane, Subject, Trace, Update
from monitor_server.diagnostics.cache import Cache, Outlines
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.summaries import RunInfo, RunState, SeriesLayout

_ROLES_TURN_SECONDS = 0.1

_TURN_SECONDS = 0.02
_LONGEST_TURN_SECONDS = 0.05
_REST_PER_WORK = 2
_IDLE_SECONDS = 60.0

_BEAT_SECONDS = 2.0
_PANELS = 256


class SeriesLabels(BaseModel):
    """Those that fit the leaves of a series, as text."""

    dims: dict[int, list[str | None]] = Field(description="By the leaf's place in the series.")
    coords: dict[str, list[str]]
    digest: str = Field(description="Changes whenever they do.")


class SeriesRole(BaseModel):
    folder: str
    role: Role | None = None
    superseded: bool = Field(default=False, description="Whether a later fit has taken its place.")
    is_cut: bool = Field(default=False, description="Whether a later attempt replaced some rows.")
    warmup_apart: bool = Field(default=False, description="Whether its warm-up is a series too.")
    chains: list[tuple[int, int]] = Field(description="With current rows, as [first, last].")
    labels: SeriesLabels | None = None
    lanes: bool = Field(default=False, description="Whether its chains are the run's lanes.")
    in_layers: bool = Field(default=False, description="Whether the Layers tab shows it.")

    @classmethod
    def of(cls, series: CurrentSeries) -> Self:
        fields = {name: getattr(series, name) for name in cls.model_fields if name != "in_layers"}
        fields["labels"] = _as_text(series.labels) if series.labels.leaves else None
        fields["lanes"] = bool(series.lanes)
        return cls(**fields, in_layers=layers.serves(series))


@lru_cache(maxsize=64)
def _as_text(labels: Labelling) -> SeriesLabels:
    return SeriesLabels(
        dims={at: [axis.dimension for axis in axes] for at, axes in labels.leaves.items()},
        coords={name: list(map(str, own)) for name, own in labels.coords.items()},
        digest=labels.digest,
    )


class LaneNames(BaseModel):
    names: list[str] = Field(description="By chain.")
    group: list[int] = Field(description="By chain, the first lane of its group.")
    groups: dict[int, str] = Field(description="By the first lane of each.")


@lru_cache(maxsize=64)
def _lane_names(lanes: Lanes) -> LaneNames:
    return LaneNames(
        names=list(map(lanes.name, range(lanes.count))),
        group=lanes.group.tolist(),
        groups={first: lanes.name(first, seeds=False) for first in set(lanes.group.tolist())},
    )


class Roles(BaseModel):
    series: list[SeriesRole] = Field(description="Those whose role has been worked out so far.")
    draws: str | None = Field(description="The folder that the Sampler tab opens with.")
    sampler: Literal["surely", "perhaps", "no"] = Field(
        default="no", description="Whether it is one."
    )
    models: list[str] = Field(default_factory=list, description="The folders of the Layers tab.")
    lanes: LaneNames | None = None
    aim: str | None = Field(default=None, description="The scalar that leads the page.")


class RoleSurvey:
    """Keeps a run's roles up to date. With thousands of series, that takes several turns."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, SeriesRole]] = {}
        """Each with the run's count of rows when it was worked out."""
        self._described: Mapping[str, Description] = {}

    def behind(self, run: FrozenRun) -> bool:
        count = run.row_count
        return run.described != self._described or any(self._seen(f) < count for f in run.rows)

    def advance(self, run: FrozenRun, current: CurrentRun) -> Roles:
        """Blocks. A series that cannot be read has no role, and its panels say why."""
        deadline, count = time.monotonic() + _ROLES_TURN_SECONDS, run.row_count
        if run.described != self._described:  # a role can follow from that of another series
            self._known = {folder: (0, role) for folder, (_, role) in self._known.items()}
            self._described = run.described
        for folder in sorted(run.rows, key=self._seen):
            try:
                self._known[folder] = count, SeriesRole.of(current[folder])
            except ConnectionError:
                raise
            except Exception:
                self._known[folder] = (
                    count,
                    SeriesRole(folder=folder, chains=list(run.chains[folder])),
                )
            if time.monotonic() > deadline:
                break
        series = [self._known[folder][1] for folder in run.rows if folder in self._known]
        lanes = _lane_names(current.lanes) if current.lanes else None
        roles = Roles(series=series, draws=None, lanes=lanes)
        with suppress(Exception):
            found = current.with_role("draws") or current.with_role("warmup")
            roles.draws, roles.models = found[0].folder if found else None, layers.models(current)
            roles.aim = tally.aim(current)
            if found and not tally.is_an_optimisers(current, found[0]):
                roles.sampler = "surely"
            elif _may_be_a_sampler(current):
                roles.sampler = "perhaps"
        return roles

    def _seen(self, folder: str) -> int:
        return self._known.get(folder, (-1,))[0]


def _may_be_a_sampler(run: CurrentRun) -> bool:
    """Whether its user may want to take some series for draws."""
    if any(each.draws is False for each in run.described.values()):
        return True
    has_chains = any(count_chains(each.chains) > 1 for each in run.values())
    return has_chains and not run.lanes and not tally.aim(run)


class Broadcast:
    """Takes a turn whenever the run changes, at a cost that does not grow with its viewers."""

    def __init__(self, run: LiveRun, cache: Cache) -> None:
        self.run = run
        self.turn = Signal()
        self.parts: dict[str, str] = {}
        self.layouts: list[str] = []
        self.pictures: dict[Subject, Picture] = {}
        self._cache = cache
        self._series: dict[str, Series] = {}
        self._outlines = Outlines(cache)
        self._roles = RoleSurvey()
        self._wanted: Counter[Subject] = Counter()
        self._asked = Signal()
        self._timelines: WeakValueDictionary[tuple[str, int], Timeline] = WeakValueDictionary()
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def viewer(self) -> Iterator[None]:
        self._task = self._task or asyncio.create_task(self._take_turns())
        try:
            with self.run.viewer():
                yield
        finally:
            if not self.run.viewers and self._task:
                self._task.cancel()
                self._task = None
                self._timelines.clear()  # its last turn may still be using these
                self._outlines, self._roles = Outlines(self._cache), RoleSurvey()

    def change(self, old: list[Subject], new: list[Subject]) -> None:
        """Call when a viewer wants ``new`` in place of ``old``."""
        self._wanted = self._wanted + Counter(new) - Counter(old)
        run = self.run.freeze()
        pictures = ((s, self.pictures.get(s) or self._picture(run, s)) for s in self._wanted)
        self.pictures = {subject: picture for subject, picture in pictures if picture}
        self._asked.fire()
        self.run.changed.fire()

    def _picture(self, run: FrozenRun, subject: Subject) -> Picture | None:
        rows = run.rows.get(subject.folder)
        if rows is None or subject.leaf >= len(rows.stored.series.leaves):
            return None
        if not (leaf := rows.stored.series.leaves[subject.leaf]).size:
            return None
        if isinstance(subject, Trace):
            return Picture(Lines(subject, self._cache))
        if isinstance(subject, Band):
            return Picture(ChainBand(subject, self._cache.started))
        timeline = self._timelines.setdefault(
            (subject.folder, subject.chain), Timeline(subject.chain)
        )
        if isinstance(subject, Plane):
            return Picture(Planes(subject, leaf, timeline))
        return Picture(Tiles(subject, leaf, timeline))

    async def _take_turns(self) -> None:
        run = self.run
        while True:
            started, seen, asked = time.monotonic(), run.changed.count, self._asked.count
            catching_up, behind = await self._take_turn(run.freeze())
            self.turn.fire()
            if not catching_up and self._asked.count == asked:
                work = time.monotonic() - started
                await self._asked.wait(max(_TURN_SECONDS, _REST_PER_WORK * work))
                if run.changed.count == seen and not behind:
                    await run.changed.wait(_IDLE_SECONDS)

    async def _take_turn(self, frozen: FrozenRun) -> tuple[bool, bool]:
        """Says whether some picture is still loading its history, and whether anything is left."""
        run, current = self.run, self._outlines.current(frozen)
        layouts = summaries.layouts(run, self._series)
        parts = {"info": summaries.info(run), "state": summaries.state(run)}
        texts = {name: part.model_dump_json() for name, part in parts.items()}
        # The roles go out with the series that they are of, so that the page never has to guess.
        if self._roles.behind(frozen):
            with suppress(OutageError):
                roles = await asyncio.to_thread(self._roles.advance, frozen, current)
                texts["roles"] = roles.model_dump_json()
        self.layouts += [each.model_dump_json() for each in layouts]
        self._series |= {
            each.folder: Series(name=each.name, leaves=each.leaves) for each in layouts
        }
        self.parts |= texts
        if due := self._due(current):
            updates = await asyncio.to_thread(_read_for_a_turn, due)
            for (picture, series), update in zip(due, updates, strict=False):
                picture.apply(update, series)
        behind = bool(self._due(current)) or self._roles.behind(frozen)
        return any(picture.loading for picture, _ in due), behind

    def _due(self, run: CurrentRun) -> list[tuple[Picture, CurrentSeries]]:
        """The pictures that lack rows, those that have waited longest first."""
        pairs = ((each, run.get(subject.folder)) for subject, each in self.pictures.items())
        due = ((picture, series) for picture, series in pairs if series and picture.behind(series))
        return sorted(due, key=lambda pair: pair[0].read_at)


def _read_for_a_turn(due: list[tuple[Picture, CurrentSeries]]) -> list[Update | Exception]:
    """The first of them, so that quick panels need not wait for all the slow ones."""
    deadline, updates = time.monotonic() + _LONGEST_TURN_SECONDS, []
    for picture, series in due:
        updates.append(picture.read(series))
        if time.monotonic() > deadline:
            break
    return updates


class Panel(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: int
    subject: Annotated[Subject, Field(discriminator="kind")]


class Subscription(BaseModel):
    """The browser's only message: all the panels that it has on screen."""

    panels: Annotated[tuple[Panel, ...], Field(max_length=_PANELS)]


class Failure(BaseModel):
    panel: int
    problem: str


class Absence(BaseModel):
    kind: Literal["missing", "deleted", "damaged"]
    problem: str


class FeedMessage(BaseModel):
    """The server's text message. It leaves out the parts that have not changed."""

    layouts: list[SeriesLayout] = Field(default_factory=list, description="Of new series.")
    state: RunState | None = None
    info: RunInfo | None = None
    roles: Roles | None = None
    failure: Failure | None = None
    absence: Absence | None = None

    def encode(self) -> str:
        return self.model_dump_json(exclude_unset=True)


class Feed:
    def __init__(self, socket: Duplex, broadcast: Broadcast) -> None:
        self._socket = socket
        self._broadcast = broadcast
        self._versions: dict[Panel, int] = {}
        self._sent_parts: dict[str, str] = {}
        self._layouts_sent = 0
        self._last_sent = 0.0

    async def serve(self) -> None:
        with self._broadcast.viewer():
            try:
                await until_one_ends(self._listen(), self._send_updates())
            finally:
                self._subscribe(())

    def _subscribe(self, panels: tuple[Panel, ...]) -> None:
        old, new = self._versions, {panel: self._versions.get(panel, 0) for panel in panels}
        self._broadcast.change([panel.subject for panel in old], [panel.subject for panel in new])
        self._versions = new

    async def _listen(self) -> None:
        while True:
            self._subscribe(Subscription.model_validate_json(await self._socket.receive()).panels)

    async def _send_updates(self) -> None:
        turn = self._broadcast.turn
        while not self._broadcast.run.superseded:  # the browser then connects anew
            seen = turn.count
            await self._send_state()
            for panel in list(self._versions):
                await self._send_panel(panel)
            if turn.count == seen:
                await turn.wait(_BEAT_SECONDS)

    async def _send_state(self) -> None:
        layouts = self._broadcast.layouts[self._layouts_sent :]
        parts = {
            k: text for k, text in self._broadcast.parts.items() if text != self._sent_parts.get(k)
        }
        if layouts or parts or time.monotonic() - self._last_sent >= _BEAT_SECONDS:
            self._sent_parts |= parts
            self._layouts_sent += len(layouts)
            self._last_sent = time.monotonic()
            # A FeedMessage, from parts that were encoded once for all viewers.
            fields = "".join(f',"{key}":{text}' for key, text in parts.items())
            await self._socket.send(f'{{"layouts":[{",".join(layouts)}]{fields}}}')

    async def _send_panel(self, panel: Panel) -> None:
        picture, seen = self._broadcast.pictures.get(panel.subject), self._versions.get(panel)
        if picture is None or seen is None or seen == picture.version:
            return
        self._versions[panel] = picture.version
        if picture.interrupted:
            raise Closed
        if picture.problem:
            failure = Failure(panel=panel.id, problem=picture.problem)
            await self._socket.send(FeedMessage(failure=failure).encode())
        else:
            await self._socket.send(picture.since(seen).encode(panel.id))
