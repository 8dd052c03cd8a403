"""A frame is a numbered, checksummed batch of whole rows.

It has the same bytes in the spool and on the wire.
"""

import itertools
import mmap
import struct
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field, ValidationError
from zlib_ng.zlib_ng import crc32  # the same checksum as zlib's, several times as fast

from monitor_core.protocol import limits
from monitor_core.protocol.records import Array, Block, Count, FrameMetadata, Leaf, Record, Series

VERSION, STRING_VERSION = 1, 2
"""A frame has the second only if it holds a string, so earlier releases can read the others."""
MAGIC = b"JXMF"
_HEADER = struct.Struct("<4sIIIQQ")  # magic, CRC-32, version, manifest bytes, payload bytes, number
HEADER_BYTES = _HEADER.size
_CHECKED_FROM = 8  # the CRC covers all that follows it
_ALIGNMENT = 8
_STRING_END = Leaf(path="end", dtype="uint64", shape=())

Bytes: TypeAlias = bytes | bytearray | memoryview | mmap.mmap


class ProtocolError(Exception):
    """Bytes or a message that break the protocol."""


class VersionError(ProtocolError):
    def __init__(self, version: int) -> None:
        super().__init__(
            f"format version {version} is unknown to this release, which reads up to "
            f"{STRING_VERSION}; "
            "upgrade jax-monitor on the side that reads it"
        )


class _BlockEntry(Record):
    series: Series
    rows: Annotated[int, Field(ge=1)]
    fit: Annotated[int, Field(ge=0, le=limits.FITS)] = 0
    numbers: frozenset[Count] = frozenset()
    repeats: bool = False
    counted: bool = False


class _Manifest(Record):
    blocks: tuple[_BlockEntry, ...]
    news: FrameMetadata  # stored spools have this key


@dataclass(frozen=True)
class Frame:
    number: int
    blocks: tuple[Block, ...]
    metadata: FrameMetadata


@dataclass(frozen=True)
class Header:
    number: int
    crc: int
    manifest_bytes: int
    payload_bytes: int

    @property
    def frame_bytes(self) -> int:
        return HEADER_BYTES + self.manifest_bytes + self.payload_bytes


def charge(frame_bytes: int) -> int:
    """What a frame takes of its writer's window until it is acknowledged."""
    return max(frame_bytes, limits.FRAME_MIN_CHARGE)


def encode(frame: Frame) -> list[memoryview]:
    """The frame's bytes, in parts that share the memory of its columns."""
    entries = tuple(
        _BlockEntry(
            series=b.series,
            rows=len(b),
            fit=b.fit,
            numbers=b.numbers,
            repeats=b.repeats,
            counted=b.counted,
        )
        for b in frame.blocks
    )
    manifest = _Manifest(blocks=entries, news=frame.metadata).model_dump_json().encode()
    manifest += b" " * (-len(manifest) % _ALIGNMENT)
    parts = [memoryview(manifest)]
    for block in frame.blocks:
        for leaf, column in zip(block.series.columns, block.columns, strict=True):
            parts += encode_column(leaf, column)
    version = STRING_VERSION if any(b.series.has_strings for b in frame.blocks) else VERSION
    fields = (version, len(manifest), sum(map(len, parts[1:])), frame.number)
    crc = crc32(_HEADER.pack(MAGIC, 0, *fields)[_CHECKED_FROM:])
    for part in parts:
        crc = crc32(part, crc)
    return [memoryview(_HEADER.pack(MAGIC, crc, *fields)), *parts]


def encode_column(leaf: Leaf, column: Array) -> list[memoryview]:
    if leaf.is_string:
        strings = [each.encode() for each in column]
        ends = encode_column(_STRING_END, np.cumsum(list(map(len, strings))))
        return [*ends, *_padded(memoryview(b"".join(strings)))]
    return _padded(np.ascontiguousarray(column, _wire_dtype(leaf)).reshape(-1).view(np.uint8).data)


def _padded(data: memoryview) -> list[memoryview]:
    return [data, memoryview(bytes(padding))] if (padding := -len(data) % _ALIGNMENT) else [data]


def decode_column(leaf: Leaf, rows: int, data: Bytes, offset: int) -> tuple[Array, int]:
    """The column at ``offset``, and where the next begins."""
    if leaf.is_string:
        ends, offset = decode_column(_STRING_END, rows, data, offset)
        nbytes = int(ends[-1])
    else:
        nbytes = rows * leaf.nbytes
    if offset + nbytes > len(data):
        raise ProtocolError("a frame describes more rows than it holds")
    if leaf.is_string:
        column = _strings(memoryview(data)[offset : offset + nbytes], ends)
    else:
        column = np.frombuffer(data, _wire_dtype(leaf), rows * leaf.size, offset)
    return column.reshape(rows, *leaf.shape), offset + nbytes + -nbytes % _ALIGNMENT


def _strings(data: memoryview, ends: Array) -> Array:
    if (ends[1:] < ends[:-1]).any():
        raise ProtocolError("a string in a frame ends before it begins")
    try:
        spans = itertools.pairwise([0, *ends.tolist()])
        return np.array([str(data[start:end], "utf-8") for start, end in spans], object)
    except UnicodeDecodeError:
        raise ProtocolError("a string in a frame is not UTF-8") from None


def read_header(data: Bytes) -> Header:
    """The header at the start of ``data``, which need not hold the rest of the frame."""
    if len(data) < HEADER_BYTES:
        raise ProtocolError(f"a frame of {len(data)} bytes is shorter than its header")
    magic, crc, version, manifest_bytes, payload_bytes, number = _HEADER.unpack_from(data)
    if magic != MAGIC:
        raise ProtocolError("these bytes are not a jax-monitor frame")
    if version not in (VERSION, STRING_VERSION):
        raise VersionError(version)
    if manifest_bytes > limits.MANIFEST_BYTES or payload_bytes > limits.PAYLOAD_BYTES:
        raise ProtocolError(
            f"a frame of {manifest_bytes:,} + {payload_bytes:,} bytes is over the limit of "
            f"{limits.MANIFEST_BYTES:,} + {limits.PAYLOAD_BYTES:,}"
        )
    if not 0 < number < 2**63:
        raise ProtocolError(f"{number} is not a frame number")
    return Header(number, crc, manifest_bytes, payload_bytes)


def verify(data: Bytes) -> Header:
    """Checks that ``data`` is exactly one undamaged frame."""
    header = read_header(data)
    if len(data) != header.frame_bytes:
        raise ProtocolError(f"a frame claims {header.frame_bytes:,} bytes and has {len(data):,}")
    if crc32(memoryview(data)[_CHECKED_FROM:]) != header.crc:
        raise ProtocolError(f"frame {header.number} fails its checksum")
    return header


def decode(data: Bytes) -> Frame:
    """The frame in ``data``. Its arrays of numbers are views, so no claimed size is allocated."""
    header = verify(data)
    offset = HEADER_BYTES + header.manifest_bytes
    try:
        manifest = _Manifest.model_validate_json(bytes(data[HEADER_BYTES:offset]))
    except ValidationError as error:
        raise invalid("a frame's manifest", error) from None

    blocks = []
    for entry in manifest.blocks:
        columns: list[Array] = []
        for leaf in entry.series.columns:
            column, offset = decode_column(leaf, entry.rows, data, offset)
            columns.append(column)
        flags = entry.fit, entry.numbers, entry.repeats, entry.counted
        blocks.append(Block(entry.series, tuple(columns), *flags))
    if offset != len(data):
        raise ProtocolError(f"frame {header.number} is not as long as its manifest says")
    return Frame(header.number, tuple(blocks), manifest.news)


def invalid(what: str, error: ValidationError) -> ProtocolError:
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"]))
    return ProtocolError(f"{what} is invalid: {place[:200]} {first['msg'][:200]}")


def _wire_dtype(leaf: Leaf) -> np.dtype[np.generic]:
    return np.dtype(leaf.dtype).newbyteorder("<")
