"""Rows wait in this queue between the loop and the spool. It is bounded in bytes and in age.

The bound in age limits what a killed process would lose. It slows the loop, and drops nothing.

A signal handler may interrupt ``put`` anywhere, so the writer shares no lock with it. An entry is
queued by one assignment to a dict, and belongs to whoever pops it. The byte counts are not locked
either, and start from zero with each batch, so that an error in them does not last.
"""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from monitor_client import notices
from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.waiting import POLL_SECONDS, SignalSafeEvent, StallTimer
from monitor_core.protocol import limits
from monitor_core.protocol.records import Array, Cause, Description, Ending, RunUpdate

BATCH_BYTES = 4 * limits.MIB
# How long a row waits for others to share its frame. Each frame takes the GIL from the loop's
# callbacks for about a millisecond, so frames are frequent only while someone is watching.
_LINGER_SECONDS = 0.2
_WATCHED_LINGER_SECONDS = 0.02
OVERHEAD_BYTES = 200
"""What each entry counts for, besides its rows."""
_NOTICEABLE_SECONDS = 1.0
_IDLE_SECONDS = 0.5  # an interrupted call may have queued its row, and not woken the writer


class Item(NamedTuple):
    """Packed rows of one call site."""

    site: CallSite
    lines: bytes
    wall_time: float | Array
    """One for all its lines, or one for each."""
    span: float
    """How long before ``wall_time`` its first line may have been made."""
    fit: int


class DescribeCall(NamedTuple):
    """A call of ``describe``."""

    name: str
    description: Description


Metadata: TypeAlias = DescribeCall | Cause | RunUpdate
"""What goes into a frame besides its rows."""


@dataclass
class FlushRequest:
    """A request to put all rows before it on disk, from ``flush`` or, with an ending, ``close``."""

    ending: Ending | None = None
    number: int = 0
    """The frame that carries it, once it is spooled."""
    spooled_at: float = 0.0
    event: SignalSafeEvent = field(default_factory=SignalSafeEvent)

    @property
    def spooled(self) -> bool:
        return self.number > 0

    def complete(self, number: int) -> None:
        self.spooled_at, self.number = time.monotonic(), number
        self.event.set()


class Batch(NamedTuple):
    """All that the writer takes from the queue in one round."""

    items: list[Item]
    flushes: list[FlushRequest]
    descriptions: list[DescribeCall]
    causes: list[Cause]
    updates: list[RunUpdate]
    refused: int
    """Rows that were turned away since the last batch."""

    @property
    def is_empty(self) -> bool:
        return not any(self)

    def count_rows(self) -> int:
        """The rows of its items, and those that were refused."""
        return self.refused + sum(
            packed.count_rows(site, np.frombuffer(lines, np.uint32).reshape(-1, site.words))
            for site, lines, *_ in self.items
        )


class Queue:
    def __init__(self) -> None:
        self.advances = 0
        self.last: FlushRequest | None = None
        """The request with the ending, once the queue is closed."""
        self._entries: dict[int, Item | FlushRequest | Metadata] = {}
        self._keys = itertools.count()
        self._arrival, self._room = SignalSafeEvent(), SignalSafeEvent()
        self._hurried = False
        self._refused = self._reported = 0
        self._callers_lock = threading.RLock()
        self._bytes = self._taken_bytes = self._unready_bytes = 0
        self._since: float | None = None
        self._taken_since: float | None = None  # of the batch that is being written
        self._stalled_at: int | None = None
        self._stuck_at: int | None = None
        self._waited = 0.0
        self._warn = notices.Once()

    def put(self, site: CallSite, lines: Array, span: float, fit: int = 0) -> bool:
        """Copies ``lines`` in, first waiting for room. False if the queue is closed."""
        if not self.admit(lines.nbytes):
            self.refuse(packed.count_rows(site, lines))
            return True
        if not self._add(Item(site, lines.tobytes(), time.time(), span, fit)):
            return False
        self.count(lines.nbytes)
        return True

    def admit(self, size: int, unready: bool = False) -> bool:
        """Waits until there is room for ``size`` bytes. False if memory is full, and stays so.

        Only rows that are ``unready`` share their room with others that wait for the device.
        """
        size += OVERHEAD_BYTES
        return (self._is_fresh() and self._fits(size, unready)) or self._wait_for_room(
            size, unready
        )

    def await_writer(
        self, event: SignalSafeEvent, done: Callable[[], object], patient: bool = False
    ) -> bool:
        """Waits until ``done``, which ``event`` announces. False if the writer is stuck.

        Until such a writer advances again, only a ``patient`` caller waits for it.
        """
        stall = StallTimer(self.advances, seconds=limits.WRITER_SECONDS)
        while not done():
            if stall.expired(seen := self.advances) or (self._stuck_at == seen and not patient):
                self._stuck_at = seen
                return False
            event.wait(POLL_SECONDS)
        return True

    def refuse(self, rows: int) -> None:
        with self._callers_lock:
            self._refused += rows

    def count(self, size: int) -> None:
        """Says that ``size`` bytes have been added, here or to the backlog."""
        self._bytes += size + OVERHEAD_BYTES
        if self._since is None:
            self._since = time.monotonic()
            self._arrival.set()
        elif self._bytes >= BATCH_BYTES:
            self._arrival.set()

    def insert(self, item: Item) -> None:
        """For rows from the backlog, which have been admitted and counted."""
        self._entries[next(self._keys)] = item

    def hurry(self) -> None:
        """Has the writer begin its next round at once."""
        self._hurried = True
        self._arrival.set()

    def put_metadata(self, metadata: Metadata) -> bool:
        """False if the queue is closed."""
        added = self._add(metadata)
        self._arrival.set()
        return added

    def request_flush(self, ending: Ending | None = None) -> FlushRequest:
        """An ending closes the queue. From then on, every call returns the request that had it."""
        request = FlushRequest(ending)
        if ending:
            with self._callers_lock:
                self.last = self.last or request
        if ending or not self._add(request):
            request = self.last or request
        self.hurry()
        return request

    def take(self, watched: bool, collect: Callable[[bool], int]) -> Batch:
        """Waits for a batch, which may be empty. It counts against the bounds until ``done``.

        ``collect`` inserts what is ready of the backlog, and returns the bytes that are not. It is
        told whether this is the last batch.
        """
        if not self._has_work():
            self._arrival.wait(_IDLE_SECONDS)
        brief = watched or self._unready_bytes
        due = time.monotonic() + (_WATCHED_LINGER_SECONDS if brief else _LINGER_SECONDS)
        while not self._hurried and self._bytes < BATCH_BYTES and time.monotonic() < due:
            self._arrival.wait(due - time.monotonic())
        self._taken_bytes, self._taken_since = self._bytes, self._since
        self._hurried, self._bytes, self._since = False, 0, None
        last = self.last  # read first: whoever queues an entry too late for this batch has seen it
        late = next(self._keys)
        self._unready_bytes = collect(last is not None)
        # A flush that was requested meanwhile may be behind calls that have not been collected.
        keys = [
            key
            for key, entry in self._entries.copy().items()
            if last or key < late or not isinstance(entry, FlushRequest)
        ]
        entries = [*(self._entries.pop(key, None) for key in keys), last]
        reported, self._reported = self._reported, self._refused
        return Batch(
            [entry for entry in entries if isinstance(entry, Item)],
            [entry for entry in entries if isinstance(entry, FlushRequest)],
            [entry for entry in entries if isinstance(entry, DescribeCall)],
            [entry for entry in entries if isinstance(entry, Cause)],
            [entry for entry in entries if isinstance(entry, RunUpdate)],
            self._reported - reported,
        )

    def advance(self) -> None:
        """Says that a long write is getting somewhere."""
        self.advances += 1

    def done(self) -> None:
        self._taken_bytes, self._taken_since = 0, None
        self.advance()
        self._room.set()

    def _add(self, entry: Item | FlushRequest | Metadata) -> bool:
        if self.last:
            return False
        self._entries[key := next(self._keys)] = entry
        return self.last is None or self._entries.pop(key, None) is None

    def _has_work(self) -> bool:
        waiting = self._entries or self._since or self._unready_bytes
        return bool(waiting or self._hurried or self.last or self._refused > self._reported)

    def _fits(self, size: int, unready: bool) -> bool:
        held = self._taken_bytes + self._bytes + (self._unready_bytes if unready else 0)
        return not held or held + size <= limits.QUEUE_BYTES

    def _is_fresh(self) -> bool:
        oldest = self._taken_since or self._since
        return (
            oldest is None
            or time.monotonic() - oldest <= limits.QUEUE_SECONDS
            or self._stalled_at == self.advances
        )

    def _wait_for_room(self, size: int, unready: bool) -> bool:
        started, stall = time.monotonic(), StallTimer(self.advances)
        for_device = unready and self._unready_bytes > limits.QUEUE_BYTES // 2

        def has_room() -> bool:
            if stall.expired(seen := self.advances):
                self._stalled_at = seen
            return bool(self.last) or (self._is_fresh() and self._fits(size, unready))

        if not self.await_writer(self._room, has_room):
            self._warn(
                "stuck",
                "the thread that saves rows is stuck, and their queue is full, so the loop goes on "
                "and its rows are dropped and counted. Check for a logging handler that blocks.",
            )
            return False
        self._room.set()  # for the next caller that waits
        if not for_device:
            self._waited += time.monotonic() - started
        if self._waited > _NOTICEABLE_SECONDS:
            self._warn(
                "slowed",
                "the loop records faster than its rows can be saved, and is slowed so that no "
                "row is lost. Raise every=, or set JAX_MONITOR_SPOOL to a faster disk.",
            )
        return True
