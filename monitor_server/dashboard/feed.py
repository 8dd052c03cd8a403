"""Keeps one browser up to date with one run, over a websocket.

Nothing is queued for a viewer. Each time, it is sent whatever is new since the last, so a slow
browser gets fewer, larger updates, and ingest never waits for it.
"""

import time
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from monitor_server.dashboard.broadcast import Broadcast
from monitor_server.dashboard.charts.subjects import Subject
from monitor_server.dashboard.roles import Roles
from monitor_server.duplex import Closed, Duplex, until_one_ends
from monitor_server.runs.summaries import RunInfo, RunState, SeriesLayout

_BEAT_SECONDS = 2.0
_PANELS = 256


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
        self._said: dict[str, str] = {}
        self._layouts_sent = 0
        self._last_sent = 0.0

    async def serve(self) -> None:
        with self._broadcast.viewer():
            try:
                await until_one_ends(self._listen(), self._tell())
            finally:
                self._subscribe(())

    def _subscribe(self, panels: tuple[Panel, ...]) -> None:
        old, new = self._versions, {panel: self._versions.get(panel, 0) for panel in panels}
        self._broadcast.change([panel.subject for panel in old], [panel.subject for panel in new])
        self._versions = new

    async def _listen(self) -> None:
        while True:
            self._subscribe(Subscription.model_validate_json(await self._socket.receive()).panels)

    async def _tell(self) -> None:
        turn = self._broadcast.turn
        while not self._broadcast.run.superseded:  # the browser then connects anew
            seen = turn.count
            await self._tell_state()
            for panel in list(self._versions):
                await self._tell_panel(panel)
            if turn.count == seen:
                await turn.wait(_BEAT_SECONDS)

    async def _tell_state(self) -> None:
        layouts = self._broadcast.layouts[self._layouts_sent :]
        parts = {k: text for k, text in self._broadcast.parts.items() if text != self._said.get(k)}
        if layouts or parts or time.monotonic() - self._last_sent >= _BEAT_SECONDS:
            self._said |= parts
            self._layouts_sent += len(layouts)
            self._last_sent = time.monotonic()
            # A FeedMessage, from parts that were encoded once for all viewers.
            fields = "".join(f',"{key}":{text}' for key, text in parts.items())
            await self._socket.send(f'{{"layouts":[{",".join(layouts)}]{fields}}}')

    async def _tell_panel(self, panel: Panel) -> None:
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
