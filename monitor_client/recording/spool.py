"""Keeps frames on the client's disk until the server has stored them. See docs/formats/spool.md.

A lease says whose a spool is. ``sync`` may take it from a process that only seems dead, and delete
what it has sent. So a frame counts as written only if the lease has outlasted its writing.
"""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, Self

from monitor_client.recording import spool_files
from monitor_client.recording.spool_files import DiskThread, Entry, Segment
from monitor_core import lease
from monitor_core.filesystem import is_full, is_gone, sync_path, when_free
from monitor_core.protocol import frame, limits, messages
from monitor_core.protocol.messages import Hello
from monitor_core.protocol.records import Record

HEADER_FILE = "writer.json"
_LEASE = "lease"
_OLD_LOCK = "lock"  # in the spools of earlier releases
_NOTE = "note"
_SUFFIX = ".frames"
_SEGMENT_BYTES = 8 * limits.MIB
_SEGMENTS_IN_THE_CAP = 4
_NOTE_BYTES = 16 * limits.KIB
_WRITE_BYTES = 4 * limits.MIB
_RETRY_SECONDS = 1.0

Medium = Literal["disk", "memory"]


class SpoolHeader(Record):
    """Whose frames these are, and where they were meant to go."""

    version: int = frame.VERSION
    server: str
    hello: Hello


def read_header(folder: Path) -> SpoolHeader:
    text = (folder / HEADER_FILE).read_bytes()
    if (version := messages.parse(messages.Versions, text).version) != frame.VERSION:
        raise frame.VersionError(version)
    return messages.parse(SpoolHeader, text)


def lease_of(folder: Path) -> Path:
    return folder / _LEASE


class Spool:
    """One thread appends while another reads and releases.

    A frame that the disk does not take is held in memory, where the sender finds it like any other.
    """

    def __init__(self, folder: Path, header: SpoolHeader, limit: int = limits.SPOOL_BYTES) -> None:
        self.folder = folder
        self.header = header
        self.trouble: str | None = None
        """Why the last frame did not reach the disk."""
        self.damaged: set[Path] = set()
        self._limit = limit
        self._segment_bytes = min(_SEGMENT_BYTES, limit // _SEGMENTS_IN_THE_CAP)
        self._lease: lease.Lease | None = None
        self._lock = threading.Lock()
        self._disk = DiskThread()
        self._retry_at = 0.0
        self._segments: deque[Segment] = deque()
        self._growing: Segment | None = None
        self._note: Segment | None = None
        self._bytes: dict[Medium, int] = {"disk": 0, "memory": 0}
        self._acked = 0
        self._synced = 0

    @classmethod
    def adopt(cls, folder: Path) -> Self:
        """Takes over what a process left. Raises ``lease.HeldError`` if that is still alive."""
        spool = cls(folder, read_header(folder))
        if os.access(folder, os.W_OK):  # a copy on read-only media has no owner
            for holder in lease.held([lease_of(folder)]).values():
                raise lease.HeldError(holder)
            try:
                spool._lease = lease.Lease(lease_of(folder), lease.new_address())
            except OSError as error:
                if not is_full(error):  # sending it is what makes room
                    raise
        try:
            for path in sorted(folder.glob(f"*{_SUFFIX}")):
                found, damaged = spool_files.scan(path)
                if damaged:
                    spool.damaged.add(path)
                for segment in found:
                    spool._add(segment)
            with suppress(FileNotFoundError):
                for note in spool_files.scan(folder / _NOTE)[0][:1]:
                    if note.last > spool.last:
                        spool._note = note
        except BaseException:
            spool._leave(delivered=False)
            raise
        return spool

    @property
    def last(self) -> int:
        """The number of the newest frame held, or 0."""
        with self._lock:
            newest = self._note or (self._segments[-1] if self._segments else None)
            return newest.last if newest else 0

    @property
    def nbytes(self) -> int:
        return sum(self._bytes.values())

    @property
    def short_of_room(self) -> bool:
        """Early enough that the rest holds what comes while the server commits."""
        room: dict[Medium, int] = {"disk": self._limit, "memory": limits.SPOOL_MEMORY_BYTES}
        return any(self._bytes[each] > room[each] // _SEGMENTS_IN_THE_CAP for each in room)

    @property
    def volatile(self) -> bool:
        """Whether some frames exist only in memory."""
        return self._bytes["memory"] > 0

    def append(
        self, number: int, parts: Sequence[memoryview], advance: Callable[[], None] = lambda: None
    ) -> Medium | None:
        """Keeps a frame and says where; None if there is no room, and then ``trouble`` says why."""
        size = sum(map(len, parts))
        if self._bytes["disk"] + size > self._limit:
            self.trouble = (
                f"the spool has reached its cap of {self._limit:,} bytes (JAX_MONITOR_SPOOL_LIMIT)"
            )
        else:
            try:
                self._write(number, parts, size, advance)
                return "disk"
            except OSError as error:
                self.trouble = (
                    f"the spool in {self.folder.parent} (JAX_MONITOR_SPOOL) cannot be written "
                    f"({error.strerror})"
                )
        self._stop_growing()  # so that its room comes back once it is acknowledged
        if self.volatile and self._bytes["memory"] + size > limits.SPOOL_MEMORY_BYTES:
            return None
        self._add(Segment(b"".join(parts), 0, size, number))
        return "memory"

    def save(self, advance: Callable[[], None], now: bool = False) -> None:
        """Moves frames from memory to the disk, if that takes them again. Cheap to repeat."""
        if not (self.volatile and (now or time.monotonic() > self._retry_at)):
            return
        with suppress(OSError):
            for held in self._stretches_in_memory():
                size = sum(each.end for each in held)
                if self._bytes["disk"] + size <= self._limit:
                    parts = [memoryview(each.read(0, each.end)) for each in held]
                    path = self._write_file(held[0].last, parts, advance)
                    self._move(held, Segment(path, 0, size, held[-1].last))
                    self._save_note()
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def leave_note(self, number: int, parts: Sequence[memoryview]) -> None:
        """Keeps a frame without rows, in place of the last such note, in room set aside for it.

        This is how the count of dropped rows and the run's ending outlive a full disk.
        """
        data = b"".join(parts)
        with self._lock:
            self._note = Segment(data, 0, len(data), number)
        self._save_note()

    def sync(self, advance: Callable[[], None]) -> None:
        """Makes all that the disk will take survive a power cut."""
        with suppress(OSError):
            self._disk.run(lambda: None, advance, patient=True)
            self.save(advance, now=True)
            with self._lock:
                files = [s.home for s in self._segments if s.last > self._synced]
                self._synced = self._segments[-1].last if self._segments else 0
            for path in (*files, self.folder / _NOTE, self.folder):
                if isinstance(path, Path):
                    self._disk.run(partial(_sync, path), advance, patient=True)

    def following(self, number: int, hint: Entry | None = None) -> Entry | None:
        """The first frame after ``number``. ``hint``, the entry of that number, saves a search."""
        with self._lock:
            segment = next((s for s in self._segments if s.last > number), self._note)
        if segment is None or segment.last <= number:
            return None
        offset = hint.end if hint and hint.segment is segment else segment.start
        while (
            header := frame.read_header(segment.read(offset, frame.HEADER_BYTES))
        ).number <= number:
            offset += header.frame_bytes
        return Entry(segment, offset, header)

    def release(self, acked: int) -> None:
        """Frees the segments whose frames are all acknowledged."""
        with self._lock:
            self._acked = max(self._acked, acked)
            while self._segments and self._segments[0].last <= self._acked:
                if self._segments[0] is self._growing:
                    break
                self._remove_first()

    def skip_unreadable(self) -> dict[Path, int]:
        """Gives up on files that were deleted or spoilt from outside, keeping what is sound.

        Returns each, with the number of the last frame that it had.
        """
        with self._lock:
            held = [(segment, segment.end) for segment in self._segments]
        spoilt: dict[Path, int] = {}
        unsent = 0
        for segment, end in held:
            # Nothing beyond the window can have been read yet.
            if not isinstance(segment.home, Path) or unsent > 2 * limits.WINDOW_BYTES:
                continue
            found = []
            with suppress(FileNotFoundError):
                found = spool_files.scan(segment.home)[0]
            if any(s.start <= segment.start and s.end >= end for s in found):
                unsent += end - segment.start
            elif segment.home not in spoilt:
                self._replace(segment.home, found)
                spoilt[segment.home] = segment.last
        return spoilt

    def close(self) -> bool:
        """Lets go of the folder, and deletes it if all of it is acknowledged. Says whether."""
        delivered = self.last <= self._acked
        self._disk.later(partial(self._leave, delivered))
        with suppress(TimeoutError):
            self._disk.run(lambda: None)
        self._disk.stop()
        return delivered

    def _leave(self, delivered: bool) -> None:
        with suppress(OSError, lease.HeldError):
            if delivered:
                self._lease = self._lease or lease.Lease(lease_of(self.folder), lease.new_address())
                for path in self.folder.glob(f"*{_SUFFIX}"):
                    self._delete(path)
                for name in (HEADER_FILE, _NOTE, _OLD_LOCK):
                    with suppress(FileNotFoundError):
                        self._lease.discard(self.folder / name)
        if self._lease:
            self._lease.release()
        with suppress(OSError):
            if delivered:
                self.folder.rmdir()

    def _write(
        self, number: int, parts: Sequence[memoryview], size: int, advance: Callable[[], None]
    ) -> None:
        growing = self._growing
        if growing and isinstance(growing.home, Path):
            with suppress(FileNotFoundError):
                if growing.end < self._segment_bytes:
                    write = partial(self._extend, growing.home, growing.end, parts)
                    self._disk.run(write, advance)
                    with self._lock:
                        if self._growing is not growing:
                            raise OSError(errno.EIO, "a file of it was spoilt")
                        growing.end, growing.last, self._note = growing.end + size, number, None
                        self._bytes["disk"] += size
                    return
            self._stop_growing()
        self._add(Segment(self._write_file(number, parts, advance), 0, size, number), growing=True)

    def _extend(self, path: Path, offset: int, parts: Sequence[memoryview]) -> None:
        """Raises FileNotFoundError if the frame may have been deleted with the file."""
        try:
            _write_at(path, offset, parts, self._disk.advance)
        except OSError as error:
            if not is_gone(error):
                raise
        else:
            if self._lease and self._lease.renew():
                return
        raise FileNotFoundError(errno.ENOENT, "another process has taken it over")

    def _write_file(
        self, number: int, parts: Sequence[memoryview], advance: Callable[[], None]
    ) -> Path:
        path = self.folder / f"{number:012d}{_SUFFIX}"

        def write() -> None:
            for last_try in (False, True):
                try:
                    self._create()
                    path.touch()
                    self._extend(path, 0, parts)
                    return
                except OSError as error:
                    if last_try or not is_gone(error):
                        path.unlink(missing_ok=True)
                        raise

        self._disk.run(write, advance)
        return path

    def _save_note(self) -> None:
        if note := self._note:
            with suppress(OSError):
                self._disk.run(partial(self._write_note, note.read(0, note.end)))

    def _write_note(self, data: bytes) -> None:
        if self._lease and not self._lease.renew():
            self._create()
        _overwrite(self.folder / _NOTE, data)

    def _stretches_in_memory(self) -> list[list[Segment]]:
        """The frames in memory, in groups that can each be a file."""
        stretches: list[list[Segment]] = []
        room = 0
        with self._lock:
            for segment in self._segments:
                if _medium(segment) == "disk":
                    room = 0
                    continue
                if segment.end > room:
                    stretches.append([])
                    room = self._segment_bytes
                stretches[-1].append(segment)
                room -= segment.end
        return stretches

    def _move(self, held: list[Segment], saved: Segment) -> None:
        """Some of ``held`` may have been released meanwhile."""
        with self._lock:
            gone = set(held)
            self._keep([*(each for each in self._segments if each not in gone), saved])
            self._synced = min(self._synced, saved.last - 1)
        self.release(self._acked)

    def _create(self) -> None:
        """Also after someone has taken the folder over, or deleted it."""
        if self._lease is None or not self._lease.renew():
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lease = lease.Lease(lease_of(self.folder), lease.new_address(), lambda _: True)
        if HEADER_FILE in os.listdir(self.folder):
            return
        # The header comes last: without it, sync leaves a folder alone.
        (self.folder / _NOTE).write_bytes(bytes(_NOTE_BYTES))
        draft = self.folder / f"{HEADER_FILE}.new"
        draft.write_bytes(self.header.model_dump_json().encode())
        _sync(draft)
        when_free(lambda: draft.replace(self.folder / HEADER_FILE))
        _sync(self.folder.parent)

    def _add(self, segment: Segment, growing: bool = False) -> None:
        with self._lock:
            self._segments.append(segment)
            self._bytes[_medium(segment)] += segment.end - segment.start
            self._growing, self._note = segment if growing else None, None

    def _replace(self, path: Path, sound: list[Segment]) -> None:
        with self._lock:
            self.damaged.add(path)
            if self._growing and self._growing.home == path:
                self._growing = None
            self._keep([*(s for s in self._segments if s.home != path), *sound])

    def _keep(self, kept: list[Segment]) -> None:
        self._segments = deque(sorted(kept, key=lambda segment: segment.last))
        for medium in self._bytes:
            self._bytes[medium] = sum(s.end - s.start for s in kept if _medium(s) == medium)

    def _stop_growing(self) -> None:
        self._growing = None
        self.release(self._acked)

    def _remove_first(self) -> None:
        segment = self._segments.popleft()
        self._bytes[_medium(segment)] -= segment.end - segment.start
        shared = self._segments and self._segments[0].home == segment.home
        if isinstance(segment.home, Path) and not shared:
            self._disk.later(partial(self._delete, segment.home))

    def _delete(self, path: Path) -> None:
        if path in self.damaged:  # someone may yet want what is in it
            path.rename(path.with_suffix(".damaged"))
        elif self._lease:
            self._lease.discard(path)
        else:
            path.unlink()
        self._disk.advance()


def _medium(segment: Segment) -> Medium:
    return "disk" if isinstance(segment.home, Path) else "memory"


def _write_at(
    path: Path, offset: int, parts: Sequence[memoryview], advance: Callable[[], None]
) -> None:
    try:
        with path.open("r+b", buffering=256 * limits.KIB) as file:
            file.seek(offset)
            for part in parts:
                for start in range(0, len(part), _WRITE_BYTES):
                    file.write(part[start : start + _WRITE_BYTES])
                    advance()
    except OSError:
        with suppress(OSError):
            os.truncate(path, offset)
        raise


def _overwrite(path: Path, data: bytes) -> None:
    with path.open("r+b") as file:
        file.write(data)


def _sync(path: Path) -> None:
    with suppress(OSError):  # the file may just have been released
        sync_path(path)
