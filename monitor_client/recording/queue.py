"""Rows wait in this queue between the loop and the spool. It is bounded in bytes and in age."""

import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from monitor_client import notices
from monitor_client.protocol import limits
from monitor_client.protocol.records import Array, Ending
from monitor_client.recording import packed
from monitor_client.recording.packed import CallSite
from monitor_client.stalls import POLL_SECONDS, StallTimer

BATCH_BYTES = 4 * limits.MIB
# How long a row waits for others to share its frame. Each frame takes the GIL from the loop's
# callbacks for about a millisecond, so frames are frequent only while someone is watching.
_LINGER_SECONDS = 0.2
_WATCHED_LINGER_SECONDS = 0.02
_ITEM_OVERHEAD_BYTES = 200
_NOTICEABLE_SECONDS = 1.0


class Item(NamedTuple):
    site: CallSite
    lines: bytes
    wall_time: float
    span: float
    """How long before ``wall_time`` its first line may have been made."""
    fit: int


@dataclass
class Mark:
    """A request to put all rows before it on disk, from ``flush`` or, with an ending, ``close``."""

    ending: Ending | None = None
    number: int = 0
    """The frame that carries it, once it is spooled."""
    spooled_at: float = 0.0
    spooled: threading.Event = field(default_factory=threading.Event)


class Batch(NamedTuple):
    items: list[Item]
    marks: list[Mark]
    refused: int
    """Rows that were turned away since the last batch."""

    def count_rows(self) -> int:
        """Those, and the rows of its items."""
        return self.refused + sum(
            packed.count_rows(site, np.frombuffer(lines, np.uint32).reshape(-1, site.words))
            for site, lines, *_ in self.items
        )


class Queue:
    def __init__(self) -> None:
        self.advances = 0
        self._changed = threading.Condition()
        self._items: list[Item] = []
        self._marks: list[Mark] = []
        self._refused = 0
        self._bytes = 0  # this and the next include the batch that is being written
        self._oldest: float | None = None
        self._taken_bytes = 0
        self._first_untaken: float | None = None
        self._closed: Mark | None = None
        self._stalled_at: int | None = None
        self._waited = 0.0
        self._warn = notices.Once()

    def put(self, site: CallSite, lines: Array, span: float, fit: int = 0) -> bool:
        """Copies ``lines`` in, first waiting for room. False if the queue is closed."""
        size = lines.nbytes + _ITEM_OVERHEAD_BYTES
        with self._changed:
            room = self._has_room(size) or self._wait_for_room(size)
            if self._closed:
                return False
            if not room:
                self._refused += packed.count_rows(site, lines)
                return True
            self._items.append(Item(site, lines.tobytes(), time.time(), span, fit))
            self._bytes += size
            if self._first_untaken is None:
                self._first_untaken = time.monotonic()
                self._oldest = self._oldest or self._first_untaken
                self._changed.notify_all()
            elif self._bytes >= BATCH_BYTES:
                self._changed.notify_all()
        return True

    def mark(self, ending: Ending | None = None) -> Mark:
        """An ending closes the queue, and from then on is the answer to every request."""
        with self._changed:
            if self._closed:
                return self._closed
            self._marks.append(mark := Mark(ending))
            self._closed = mark if ending else None
            self._changed.notify_all()
        return mark

    def take(self, watched: bool) -> Batch:
        """Waits for a batch. It counts against the bounds until ``done``."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._marks or self._refused)
            self._changed.wait_for(
                lambda: self._marks or self._bytes >= BATCH_BYTES,
                _WATCHED_LINGER_SECONDS if watched else _LINGER_SECONDS,
            )
            batch = Batch(self._items, self._marks, self._refused)
            self._items, self._marks, self._refused = [], [], 0
            self._taken_bytes, self._first_untaken = self._bytes, None
            return batch

    def advance(self) -> None:
        """Says that a long write is getting somewhere."""
        self.advances += 1

    def done(self) -> None:
        with self._changed:
            self._bytes -= self._taken_bytes
            self._oldest = self._first_untaken
            self.advance()
            self._changed.notify_all()

    def _has_room(self, size: int) -> bool:
        return self._oldest is None or (
            self._bytes + size <= limits.QUEUE_BYTES
            and time.monotonic() - self._oldest <= limits.QUEUE_SECONDS
        )

    def _wait_for_room(self, size: int) -> bool:
        started, stall = time.monotonic(), StallTimer(self.advances)
        while not (self._closed or self._has_room(size)):
            if self._stalled_at == self.advances or stall.expired(self.advances):
                self._stalled_at = self.advances
                self._warn(
                    "stalled",
                    "the spool's disk does not answer, so the loop goes on and its rows are "
                    "dropped and counted. Set JAX_MONITOR_SPOOL to a folder on a local disk.",
                )
                return False
            self._changed.wait(POLL_SECONDS)
        self._waited += time.monotonic() - started
        if self._waited > _NOTICEABLE_SECONDS:
            self._warn(
                "slowed",
                "the loop records faster than the spool's disk writes, and is slowed so that no "
                "row is lost. Raise every=, or set JAX_MONITOR_SPOOL to a faster disk.",
            )
        return True
