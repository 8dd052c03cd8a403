"""Works out once what all viewers of a run need: its state, and each panel's picture."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from monitor_core.analysis.current import CurrentRun, CurrentSeries
from monitor_core.analysis.timeline import Timeline
from monitor_core.protocol.records import Series
from monitor_core.store.files import OutageError
from monitor_server.dashboard.charts.bands import ChainBand
from monitor_server.dashboard.charts.lines import Lines
from monitor_server.dashboard.charts.picture import Picture
from monitor_server.dashboard.charts.planes import Planes
from monitor_server.dashboard.charts.subjects import Band, Plane, Subject, Trace
from monitor_server.dashboard.charts.tiles import Tiles
from monitor_server.dashboard.charts.update import Update
from monitor_server.dashboard.roles import RoleSurvey
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.outlines import Outlines
from monitor_server.runs import summaries
from monitor_server.runs.frozen import FrozenRun
from monitor_server.runs.live import LiveRun
from monitor_server.signals import Signal

_TURN_SECONDS = 0.02
_LONGEST_TURN_SECONDS = 0.05
_REST_PER_WORK = 2
_IDLE_SECONDS = 60.0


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
        """Says that a viewer now wants ``new`` in place of ``old``."""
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
