"""What all viewers of one run share: its state as JSON, and one view for each panel's subject."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from monitor_client.analysis.rows import Rows
from monitor_server.dashboard.cache import Cache
from monitor_server.dashboard.views.lines.chart import Lines
from monitor_server.dashboard.views.picture import Picture
from monitor_server.dashboard.views.subjects import Plane, Subject, Trace
from monitor_server.dashboard.views.tensors.planes import Planes
from monitor_server.dashboard.views.tensors.tiles import Tiles
from monitor_server.dashboard.views.timeline import Timeline
from monitor_server.dashboard.views.update import Update
from monitor_server.runs import summaries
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
        self._wanted: Counter[Subject] = Counter()
        self._asked = Signal()
        self._timelines: WeakValueDictionary[tuple[str, int], Timeline] = WeakValueDictionary()
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def viewer(self) -> Iterator[None]:
        self.run.viewers += 1
        self.run.committed.fire()  # so that its writers hear of it
        self._task = self._task or asyncio.create_task(self._take_turns())
        try:
            yield
        finally:
            self.run.viewers -= 1
            if not self.run.viewers and self._task:
                self._task.cancel()
                self._task = None
                self._timelines.clear()  # its last turn may still be using them

    def change(self, old: list[Subject], new: list[Subject]) -> None:
        """Says that a viewer now wants ``new`` in place of ``old``."""
        self._wanted = self._wanted + Counter(new) - Counter(old)
        pictures = ((s, self.pictures.get(s) or self._picture(s)) for s in self._wanted)
        self.pictures = {subject: picture for subject, picture in pictures if picture}
        self._asked.fire()
        self.run.changed.fire()

    def _picture(self, subject: Subject) -> Picture | None:
        stored = self.run.ledger.stored.series.get(subject.folder)
        if stored is None or subject.leaf >= len(stored.series.leaves):
            return None
        if not (leaf := stored.series.leaves[subject.leaf]).size:
            return None
        if isinstance(subject, Trace):
            return Picture(Lines(subject, self._cache))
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
            new = summaries.layouts(run, len(self.layouts))
            self.layouts += [layout.model_dump_json() for layout in new]
            self.parts["info"] = summaries.info(run).model_dump_json()
            self.parts["state"] = summaries.state(run).model_dump_json()
            catching_up = await self._advance()
            self.turn.fire()
            if not catching_up and self._asked.count == asked:
                work = time.monotonic() - started
                await self._asked.wait(max(_TURN_SECONDS, _REST_PER_WORK * work))
                if run.changed.count == seen and not self._due():
                    await run.changed.wait(_IDLE_SECONDS)

    def _due(self) -> list[tuple[Picture, Rows]]:
        """The pictures that lack rows, those that have waited longest first."""
        rows = {
            folder: self.run.ledger.rows(folder) for folder in {s.folder for s in self.pictures}
        }
        pairs = ((picture, rows[subject.folder]) for subject, picture in self.pictures.items())
        due = (pair for pair in pairs if pair[0].behind(pair[1]))
        return sorted(due, key=lambda pair: pair[0].read_at)

    async def _advance(self) -> bool:
        """Says whether some picture is still loading its history."""
        if not (due := self._due()):
            return False
        updates = await asyncio.to_thread(_read_for_a_turn, due)
        for (picture, _), update in zip(due, updates, strict=False):
            picture.apply(update)
        return any(picture.loading for picture, _ in due)


def _read_for_a_turn(due: list[tuple[Picture, Rows]]) -> list[Update | Exception]:
    """The first of them, so that quick panels need not wait for all the slow ones."""
    deadline, updates = time.monotonic() + _LONGEST_TURN_SECONDS, []
    for picture, rows in due:
        updates.append(picture.read(rows))
        if time.monotonic() > deadline:
            break
    return updates
