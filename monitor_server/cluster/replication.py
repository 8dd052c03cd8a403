"""A run's leader sends its followers the record, and the rows that are not in the store yet.

The follower asks for each update, so a slow one gets fewer. Rows that do not fit are left out,
and the follower finds them in the store after their commit.
"""

import asyncio
import struct
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field

from monitor_core.analysis.rows import Rows
from monitor_core.protocol import frame, limits
from monitor_core.protocol.messages import Controls
from monitor_core.protocol.records import Series
from monitor_core.store.record import RunPatch, RunRecord
from monitor_server.cluster.bus import Bus, BusError
from monitor_server.cluster.shared_run import SharedRun
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.concurrency import Closed, Duplex
from monitor_server.runs.live import Activity

_SERIES_BYTES = 2 * limits.MIB
_UPDATE_BYTES = 8 * limits.MIB
_BYTES_PER_SECOND = 16 * limits.MIB
_TURN_SECONDS = 0.05
_REST_PER_WORK = 4
_IDLE_SECONDS = 1.0
_LENGTH = struct.Struct("<I")
_WATCHED, _UNWATCHED = "watched", "unwatched"

_LINGER_SECONDS = 10.0
_POLL_SECONDS = 1.0
_RETRY_SECONDS = 0.1


class Call(BaseModel):
    """The first message in a tunnel. It says what is wanted of the run's leader."""

    kind: Literal[
        "ingest", "follow", "control", "rename", "patch", "delete", "bin", "restore", "purge"
    ]
    run: str
    controls: Controls = Controls()
    """Used by the kind ``control``."""
    name: str = ""
    """Used by the kind ``rename``."""
    patch: RunPatch = RunPatch()
    """Used by the kind ``patch``."""
    owner: str | None = None
    rows: dict[str, int] = Field(default_factory=dict)
    """Used by the kind ``follow``, with ``owner``: the record that the caller has read."""


class _Span(BaseModel):
    """A series has ``committed`` rows in the store, and the update has ``start`` to ``stop``."""

    committed: int
    start: int
    stop: int
    series: Series | None = None
    """At first, and whenever it has widened."""


class _Head(BaseModel):
    """Followed by each span's columns."""

    record: RunRecord
    activity: Activity
    spans: dict[str, _Span]
    same_config: bool


async def serve_follower(tunnel: Duplex, run: SharedRun, call: Call) -> None:
    """Serves a follower for as long as this server leads the run."""
    if call.owner != run.ledger.record.commit.owner:
        return  # one of the two is out of date, and row numbers may differ
    sent, config = dict(call.rows), None
    layouts: dict[str, Series] = {}
    try:
        while not run.superseded:
            started, seen, last = time.monotonic(), run.changed.count, not run.leading
            rows = {folder: run.ledger.rows(folder) for folder in run.ledger.record.commit.series}
            spans, same_config = _spans(rows, sent, layouts), config is run.ledger.record.config
            head = _head(run, spans, same_config)
            config = run.ledger.record.config
            sent |= {folder: span.stop for folder, span in spans.items()}
            layouts |= {folder: span.series for folder, span in spans.items() if span.series}
            update = await asyncio.to_thread(_encode, head, rows, spans)
            work = time.monotonic() - started
            await tunnel.send(update)
            if last:
                return
            run.set_remote_viewers(tunnel, await tunnel.receive() == _WATCHED)
            await asyncio.sleep(
                max(_TURN_SECONDS, _REST_PER_WORK * work, len(update) / _BYTES_PER_SECOND)
            )
            cut_short = any(span.start < span.stop < rows[f].count for f, span in spans.items())
            if run.changed.count == seen and not cut_short:
                await run.changed.wait(_IDLE_SECONDS)
    finally:
        run.set_remote_viewers(tunnel, False)


async def follow(tunnel: Duplex, run: SharedRun, go_on: Callable[[], bool]) -> None:
    """Keeps ``run``, as just read from the store, like the leader's. Asks after each update."""
    ledger, commit = run.ledger, run.ledger.record.commit
    rows = {folder: entry.rows for folder, entry in commit.series.items()}
    await tunnel.send(
        Call(kind="follow", run=run.id, owner=commit.owner, rows=rows).model_dump_json()
    )
    while True:
        update = await tunnel.receive()
        assert isinstance(update, bytes)
        if run.ledger is not ledger:  # the store was read again meanwhile
            return
        _apply(run, update)
        if not go_on():
            return
        await tunnel.send(_WATCHED if run.viewers else _UNWATCHED)


def _spans(
    series: dict[str, Rows], sent: dict[str, int], layouts: dict[str, Series]
) -> dict[str, _Span]:
    spans, room = {}, _UPDATE_BYTES
    for folder, rows in series.items():
        start = max(sent.get(folder, 0), rows.committed)
        row_bytes = sum(leaf.nbytes for leaf in rows.stored.columns) if start < rows.count else 1
        stop = min(rows.count, start + min(room, _SERIES_BYTES) // row_bytes)
        if not stop:  # series appear with a row, and in their order
            break
        room -= (stop - start) * row_bytes
        new = None if layouts.get(folder) is rows.stored.series else rows.stored.series
        spans[folder] = _Span(committed=rows.committed, start=start, stop=stop, series=new)
    return spans


def _head(run: SharedRun, spans: dict[str, _Span], same_config: bool) -> bytes:
    record = run.ledger.record
    head = _Head(record=record, activity=run.activity, spans=spans, same_config=same_config)
    origins = {"writers": {"__all__": {"origin": {"config", "command", "versions"}}}}
    bulky = {"commit": origins | {"results": True, "added_config": True}} | (
        {"config": True} if same_config else {}
    )
    return head.model_dump_json(exclude={"record": bulky}).encode()


def _encode(head: bytes, series: dict[str, Rows], spans: dict[str, _Span]) -> bytes:
    parts: list[frame.Bytes] = [_LENGTH.pack(len(head)), head]
    for folder, span in spans.items():
        if span.start < span.stop:
            for at, leaf in enumerate((rows := series[folder]).stored.columns):
                parts += frame.encode_column(leaf, rows.between(at, span.start, span.stop))
    return b"".join(parts)


def _apply(run: SharedRun, update: bytes) -> None:
    ledger, offset = run.ledger, _LENGTH.size + _LENGTH.unpack_from(update)[0]
    head = _Head.model_validate_json(update[_LENGTH.size : offset])
    if head.same_config:
        head.record.config = ledger.record.config
    series_rows = {}
    for folder, span in head.spans.items():
        if span.series and folder in ledger.stored.series:
            ledger.widen(folder, span.series)
        elif span.series:
            ledger.stored.add_series(span.series, folder)
        count, columns = span.stop - span.start, []
        for leaf in ledger.stored.series[folder].columns if count else ():
            column, offset = frame.decode_column(leaf, count, update, offset)
            columns.append(column)
        series_rows[folder] = span.committed, span.stop, tuple(columns)
    run.mirror(head.activity, committed=ledger.mirror(head.record, series_rows))


class Follower:
    """Keeps a run current that another server is writing, or may begin to write.

    It lives while the run has viewers, and for a while after the run was last asked for.
    """

    def __init__(
        self,
        run: SharedRun,
        bus: Bus,
        multiplexer: Multiplexer,
        reload: Callable[[], Awaitable[None]],
    ) -> None:
        self.run = run
        self._bus = bus
        self._multiplexer = multiplexer
        self._reload = reload
        self._wanted_at = time.monotonic()
        self._current = asyncio.Event()
        self._invalidated = asyncio.Event()
        self._mirroring = False
        self.task = asyncio.create_task(self._follow())

    async def catch_up(self, seconds: float) -> None:
        """Returns with the leader's view or, if that is slow to come, with the store's."""
        self._wanted_at = time.monotonic()
        await _wait(self._current, seconds)

    def invalidate(self) -> None:
        """Says that the run may have changed in the store, or have a new leader."""
        if not self._mirroring:
            self._current.clear()
        self._invalidated.set()

    def _wanted(self) -> bool:
        lately = time.monotonic() < self._wanted_at + _LINGER_SECONDS
        return not self.run.superseded and (lately or self.run.viewers > 0)

    async def _follow(self) -> None:
        while self._wanted():
            try:
                holder = await self._bus.holder(self.run.id)
                settled = self.run.status != "running"
            except BusError:
                holder, settled = None, False
            if holder and holder != self._bus.address:
                await self._mirror(holder)
                settled = False
            elif not self._invalidated.is_set():
                self._current.set()
                await _wait(self._invalidated, _POLL_SECONDS)
            if self._invalidated.is_set() or not settled:
                self._invalidated.clear()
                try:
                    await self._reload()
                except OSError:
                    self._current.set()
                    await asyncio.sleep(_POLL_SECONDS)
                    self._invalidated.set()

    async def _mirror(self, holder: str) -> None:
        def go_on() -> bool:
            self._mirroring = True
            self._current.set()
            return self._wanted()

        with suppress(Closed):
            async with self._multiplexer.open(holder) as tunnel:
                await follow(tunnel, self.run, go_on)
        if not self._mirroring:
            self._current.set()
            await asyncio.sleep(_RETRY_SECONDS)
        self._mirroring = False
        if self.run.ledger.has_tail:  # nobody will say what became of those rows
            self.run.supersede()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
