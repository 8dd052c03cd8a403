"""One browser's live feed of one run.

Nothing is pushed at a viewer. Each turn reads whatever is new since that viewer's last, so a slow
browser gets fewer, larger updates, and ingest never waits for it.
"""

import asyncio
import json
import logging
import time
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from monitor_server import summaries
from monitor_server.duplex import Duplex, until_one_ends
from monitor_server.open_run import OpenRun
from monitor_server.rows import Rows
from monitor_server.store.series import FIRST_LEAF
from monitor_server.views.lines import Lines
from monitor_server.views.tiles import Tiles
from monitor_server.views.update import View

_log = logging.getLogger(__name__)

_TURN_SECONDS = 0.03
_REST_PER_WORK = 2
_BEAT_SECONDS = 5.0
_PANELS = 256
_CHAINS_IN_A_PANEL = 8


class Panel(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: int
    folder: str
    leaf: Annotated[int, Field(ge=0)]
    chains: Annotated[tuple[int, ...], Field(min_length=1, max_length=_CHAINS_IN_A_PANEL)]


class Subscription(BaseModel):
    """The browser's only message: all the panels that it has on screen."""

    panels: Annotated[tuple[Panel, ...], Field(max_length=_PANELS)]


class Feed:
    def __init__(self, socket: Duplex, run: OpenRun) -> None:
        self._socket = socket
        self._run = run
        self._views: dict[Panel, View | None] = {}
        self._said: dict[str, str] = {}
        self._layouts_sent = 0
        self._last_sent = 0.0

    async def serve(self) -> None:
        self._run.viewers += 1
        self._run.committed.fire()  # so that its writers hear of it
        try:
            await until_one_ends(self._listen(), self._tell())
        finally:
            self._run.viewers -= 1

    async def _listen(self) -> None:
        while True:
            panels = Subscription.model_validate_json(await self._socket.receive()).panels
            self._views = {p: self._views[p] if p in self._views else self._view(p) for p in panels}
            self._run.changed.fire()

    def _view(self, panel: Panel) -> View | None:
        stored = self._run.ledger.stored.series.get(panel.folder)
        if stored is None or panel.leaf >= len(stored.series.leaves):
            return None
        leaf, column = stored.series.leaves[panel.leaf], FIRST_LEAF + panel.leaf
        if leaf.size == 1:
            return Lines(column, panel.chains)
        return Tiles(column, leaf, panel.chains[0]) if leaf.size else None

    async def _tell(self) -> None:
        run = self._run
        while True:
            started, seen = time.monotonic(), run.changed.count
            await self._tell_state()
            catching_up = await self._tell_rows()
            if not catching_up:
                await asyncio.sleep(
                    max(_TURN_SECONDS, _REST_PER_WORK * (time.monotonic() - started))
                )
                if run.changed.count == seen:
                    await run.changed.wait(_BEAT_SECONDS)

    async def _tell_state(self) -> None:
        run = self._run
        layouts = summaries.layouts(run, self._layouts_sent)
        self._layouts_sent += len(layouts)
        parts = {"layouts": f"[{','.join(each.model_dump_json() for each in layouts)}]"}
        for key, model in (("info", summaries.info(run)), ("state", summaries.state(run))):
            if (text := model.model_dump_json()) != self._said.get(key):
                parts[key] = self._said[key] = text
        if layouts or len(parts) > 1 or time.monotonic() - self._last_sent >= _BEAT_SECONDS:
            self._last_sent = time.monotonic()
            fields = ",".join(f'"{key}":{text}' for key, text in parts.items())
            await self._socket.send(f"{{{fields}}}")

    async def _tell_rows(self) -> bool:
        """Says whether some view is still short of the rows that it was shown."""
        views = [(panel, view) for panel, view in self._views.items() if view]
        rows = {folder: self._run.ledger.rows(folder) for folder in {p.folder for p, _ in views}}
        due = [(p, view, rows[p.folder]) for p, view in views if view.behind(rows[p.folder])]
        if not due:
            return False
        for panel, message in await asyncio.to_thread(lambda: [_advance(*each) for each in due]):
            if isinstance(message, str) and panel in self._views:
                self._views[panel] = None
            await self._socket.send(message)
        return any(self._views.get(panel) and view.behind(rows) for panel, view, rows in due)


def _advance(panel: Panel, view: View, rows: Rows) -> tuple[Panel, str | bytes]:
    try:
        update = view.advance(rows)
    except Exception as error:  # a damaged chunk costs one panel
        _log.warning("%s cannot be read: %r", rows.stored.folder, error)
        problem = f"Its arrays cannot be read ({type(error).__name__}). Restore them from a backup."
        return panel, json.dumps({"failure": {"panel": panel.id, "problem": problem}})
    return panel, update.encode(panel.id, view.cursor)
