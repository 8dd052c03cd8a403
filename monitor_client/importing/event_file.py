"""The events in one of TensorBoard's files.

TensorBoard's own code decodes them, but its loop over the records is not used: that works out each
checksum in pure Python, and takes a damaged record for the end of the file without a word.
"""

import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from google_crc32c import value as crc32c

from monitor_core import extras
from monitor_core.protocol.limits import MIB

with extras.needed("tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event

from google.protobuf.message import DecodeError

_HEADER = struct.Struct("<QI")  # the length of the event, and that length's checksum
_CHECKSUM = struct.Struct("<I")  # of the event, after it


class CutShortError(Exception):
    """The last record is not whole, as when its writer was killed or is still at work."""


def events(path: Path, advance: Callable[[int], object] = lambda _: None) -> Iterator[Any]:
    """Raises CutShortError after the last whole one, and ValueError where the file is damaged."""
    with path.open("rb", buffering=MIB) as file:
        size, at, reported = os.fstat(file.fileno()).st_size, 0, 0
        while size - at >= _HEADER.size:
            length, checksum = _HEADER.unpack(header := file.read(_HEADER.size))
            if _checksum(header[:8]) != checksum:
                raise _fault(path, file, at)
            end = at + _HEADER.size + length + _CHECKSUM.size
            if end > size:
                break
            data = file.read(length)
            if _CHECKSUM.pack(_checksum(data)) != file.read(_CHECKSUM.size):
                raise _fault(path, file, at)
            try:
                event = Event.FromString(data)
            except DecodeError:
                raise _foreign(path) from None
            yield event
            if (at := end) - reported >= MIB:
                advance(at - reported)
                reported = at
        advance(size - reported)
        if at < size:
            raise CutShortError


def _checksum(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _fault(path: Path, file: BinaryIO, at: int) -> Exception:
    """A machine that lost its power may leave zeros where the end of a file was to be."""
    if not at:
        return _foreign(path)
    file.seek(-1, os.SEEK_CUR)
    if not any(piece.strip(b"\0") for piece in iter(lambda: file.read(MIB), b"")):
        return CutShortError()
    return ValueError(
        f"{path} is damaged at byte {at:,}, so its run is not imported. Restore the file, or cut "
        "a copy off at that byte to import what came before."
    )


def _foreign(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not an event file of TensorBoard's, so nothing in its folder is imported. Move "
        "it away, or unpack it if it is compressed."
    )
