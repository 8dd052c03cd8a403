"""What all viewers of one run share: its state as JSON, and one view for each panel's subject."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from monitor_server import summaries
from monitor_server.open_run import OpenRun, Signal
from monitor_server.store.series import FIRST_LEAF
from monitor_server.views.lines import Lines
from monitor_server.views.picture import Picture
from monitor_server.views.tiles import Tiles

_TURN_SECONDS = 0.02
_REST_PER_WORK = 2
_IDLE_SECONDS = 60.0


class Subject(NamedTuple):
    folder: str
    leaf: int
    chains: tuple[int, ...]


class Broadcast:
    """Takes a turn whenever the run changes, at a cost that does not grow with its viewers."""

    def __init__(self, run: OpenRun) -> None:
        self.run = run
        self.turn = Signal()
        self.parts: dict[str, str] = {}
        self.layouts: list[str] = []
        self.pictures: dict[Subject, Picture] = {}
        self._wanted: Counter[Subject] = Counter()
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

    def change(self, old: list[Subject], new: list[Subject]) -> None:
        """Says that a viewer now wants ``new`` in place of ``old``."""
        self._wanted = self._wanted + Counter(new) - Counter(old)
        pictures = ((s, self.pictures.get(s) or self._picture(s)) for s in self._wanted)
        self.pictures = {subject: picture for subject, picture in pictures if picture}
        self.run.changed.fire()

    def _picture(self, subject: Subject) -> Picture | None:
        stored = self.run.ledger.stored.series.get(subject.folder)
        if stored is None or subject.leaf >= len(stored.series.leaves):
            return None
        leaf, column = stored.series.leaves[subject.leaf], FIRST_LEAF + subject.leaf
        if leaf.size == 1:
            return Picture(Lines(column, subject.chains))
        return Picture(Tiles(column, leaf, subject.chains[0])) if leaf.size else None

    async def _take_turns(self) -> None:
        run = self.run
        while True:
            started, seen = time.monotonic(), run.changed.count
            new = summaries.layouts(run, len(self.layouts))
            self.layouts += [layout.model_dump_json() for layout in new]
            self.parts["info"] = summaries.info(run).model_dump_json()
            self.parts["state"] = summaries.state(run).model_dump_json()
            catching_up = await self._advance()
            self.turn.fire()
            if not catching_up:
                work = time.monotonic() - started
                await asyncio.sleep(max(_TURN_SECONDS, _REST_PER_WORK * work))
                if run.changed.count == seen:
                    await run.changed.wait(_IDLE_SECONDS)

    async def _advance(self) -> bool:
        """Says whether some picture is still short of the rows that it was shown."""
        rows = {
            folder: self.run.ledger.rows(folder) for folder in {s.folder for s in self.pictures}
        }
        pairs = ((picture, rows[subject.folder]) for subject, picture in self.pictures.items())
        if not (due := [pair for pair in pairs if pair[0].behind(pair[1])]):
            return False
        updates = await asyncio.to_thread(lambda: [picture.read(rows) for picture, rows in due])
        for (picture, _), update in zip(due, updates, strict=True):
            picture.apply(update)
        return any(picture.behind(rows) for picture, rows in due)
