"""The spool's files: where their frames lie, and the thread that calls their disk.

``scan`` finds the whole frames even in a torn or damaged file. A call to a disk may never return,
so the spool makes each on a thread that it can stop waiting for.
"""

import errno
import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from monitor_client.waiting import POLL_SECONDS, SignalSafeEvent, StallTimer
from monitor_core.protocol import frame, limits
from monitor_core.protocol.frame import Header, ProtocolError


@dataclass(eq=False)
class Segment:
    """Frames with rising numbers, one after another from ``start`` to ``end``."""

    home: Path | bytes
    """A file, or the frames themselves if the disk would not take them."""
    start: int
    end: int
    last: int
    """The number of the last frame."""

    def read(self, offset: int, size: int) -> bytes:
        if isinstance(self.home, bytes):
            return self.home[offset : offset + size]
        with self.home.open("rb", buffering=0) as file:
            file.seek(offset)
            data = file.read(size)
        if len(data) != size:
            raise ProtocolError(f"{self.home} has been cut short")
        return data


@dataclass(frozen=True)
class Entry:
    """Where one frame lies."""

    segment: Segment
    offset: int
    header: Header

    @property
    def end(self) -> int:
        return self.offset + self.header.frame_bytes

    def pieces(self) -> Iterator[bytes]:
        for offset in range(self.offset, self.end, limits.PIECE_BYTES):
            yield self.segment.read(offset, min(limits.PIECE_BYTES, self.end - offset))


def scan(path: Path) -> tuple[list[Segment], bool]:
    """The sound frames of a file, and whether it has damage other than a torn last write."""
    if not path.stat().st_size:
        return [], False
    segments: list[Segment] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = 0
        while 0 <= offset < len(data):
            header = _sound_frame(data, offset)
            if header is None or (segments and header.number <= segments[-1].last):
                offset = data.find(frame.MAGIC, offset + 1)
                continue
            if not segments or segments[-1].end != offset:
                segments.append(Segment(path, offset, offset, 0))
            offset += header.frame_bytes
            segments[-1].end, segments[-1].last = offset, header.number
        end = segments[-1].end if segments else 0
        gaps = sum(segment.end - segment.start for segment in segments) != end
        return segments, gaps or not _torn(data, end)


def _sound_frame(data: mmap.mmap, offset: int) -> Header | None:
    try:
        size = frame.read_header(data[offset : offset + frame.HEADER_BYTES]).frame_bytes
        with memoryview(data) as whole, whole[offset : offset + size] as view:
            return frame.verify(view)
    except ProtocolError:
        return None


def _torn(data: mmap.mmap, offset: int) -> bool:
    """Whether what follows ``offset`` is no more than the beginning of a frame."""
    rest = len(data) - offset
    try:
        return frame.read_header(data[offset : offset + frame.HEADER_BYTES]).frame_bytes > rest
    except ProtocolError:
        return rest < frame.HEADER_BYTES


class DiskThread:
    """Does jobs in the order in which they were given. One that was left may still end later."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] | None = None
        self._lock = threading.RLock()
        self._advances = 0
        self._stalled_at: int | None = None

    def advance(self) -> None:
        """Says that a long job is getting somewhere."""
        self._advances += 1

    def later(self, job: Callable[[], object]) -> None:
        """Returns at once, and ignores the job's errors."""
        with self._lock:
            if self._jobs is None:
                jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
                threading.Thread(
                    target=self._work, args=(jobs,), name="jax-monitor disk", daemon=True
                ).start()
                self._jobs = jobs
            self._jobs.put(job)

    def run(
        self,
        job: Callable[[], object],
        advance: Callable[[], None] = lambda: None,
        patient: bool = False,
    ) -> None:
        """Calls ``advance`` while it waits. Raises the job's error, or ``TimeoutError``.

        Until a disk that has stalled answers again, only a ``patient`` caller waits for it.
        """
        silence = TimeoutError(errno.ETIMEDOUT, "its disk does not answer")
        if self._stalled_at == self._advances and not patient:
            raise silence
        outcome: list[Exception | None] = []
        ended = SignalSafeEvent()

        def attempt() -> None:
            try:
                job()
                outcome.append(None)
            except Exception as error:
                outcome.append(error)
            ended.set()

        self.later(attempt)
        # The shorter wait ends before the queue behind it stops holding the loop back.
        stall = StallTimer(self._advances, seconds=limits.STALL_SECONDS / (1 if patient else 2))
        while not outcome:
            if stall.expired(seen := self._advances):
                self._stalled_at = seen
                raise silence
            advance()
            ended.wait(POLL_SECONDS)
        if outcome[0]:
            raise outcome.pop()  # type: ignore[misc]

    def stop(self) -> None:
        """Ends the thread, once it has done the jobs so far."""
        with self._lock:
            if self._jobs:
                self._jobs.put(None)
            self._jobs = None

    def _work(self, jobs: "SimpleQueue[Callable[[], object] | None]") -> None:
        while job := jobs.get():
            with suppress(Exception):
                job()
            del job  # it may hold a frame
            self.advance()
