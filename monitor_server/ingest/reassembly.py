"""A frame crosses the websocket in pieces. This module puts it together again."""

import mmap
from collections.abc import Callable
from typing import IO

from monitor_core.protocol import frame, limits
from monitor_core.protocol.frame import Frame, ProtocolError

_QUICK_BYTES = 32 * limits.KIB
_IN_MEMORY_BYTES = 16 * limits.MIB


class Assembly:
    """Holds only what has arrived, and a large frame on disk, so a false size costs nothing."""

    def __init__(self, first_piece: bytes, scratch_file: Callable[[], IO[bytes]]) -> None:
        self.header = frame.read_header(first_piece)
        self._missing = self.header.frame_bytes
        self._pieces: list[bytes] = []
        self._file: IO[bytes] | None = None
        self._scratch_file = scratch_file

    @property
    def next_is_quick(self) -> bool:
        """Whether adding the next piece takes less time than a trip to a thread."""
        size = self.header.frame_bytes
        return size <= _QUICK_BYTES or (
            size <= _IN_MEMORY_BYTES and self._missing > limits.PIECE_BYTES
        )

    def add(self, piece: bytes) -> Frame | None:
        """The frame, once this piece completes it."""
        if len(piece) != (expected := min(self._missing, limits.PIECE_BYTES)):
            raise ProtocolError(
                f"a piece of frame {self.header.number} has {len(piece):,} bytes, "
                f"where its header promises {expected:,}"
            )
        self._missing -= len(piece)
        if self.header.frame_bytes <= _IN_MEMORY_BYTES:
            self._pieces.append(piece)
            return None if self._missing else frame.decode(b"".join(self._pieces))
        self._file = self._file or self._scratch_file()
        self._file.write(piece)
        if self._missing:
            return None
        with self._file:
            self._file.flush()
            return frame.decode(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def close(self) -> None:
        if self._file:
            self._file.close()
