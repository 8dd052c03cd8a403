"""A segment is a stretch of whole frames. This module finds them even in a torn or damaged file."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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
