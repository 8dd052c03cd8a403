"""Packed rows: how a whole pytree crosses from the device to the host in one array.

Each lane of a call is one line of 32-bit words: a header, then every leaf, padded to a word.
One operand keeps the callback's cost independent of the number of leaves, and raw words keep
JAX from narrowing 64-bit values on a callback thread where x64 is off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

import ml_dtypes
import numpy as np

from monitor_client.protocol.records import Array, Block, Leaf, Series, StoredDtype

WORD_BYTES = 4
HEADER_WORDS = 4
STEP, CHAIN, KEEP = slice(0, 2), 2, 3

Kind: TypeAlias = Literal["rows", "counted", "progress"]
"""``counted`` rows have no step yet: they carry ``every`` in its place."""

_STORED = frozenset(map(np.dtype, get_args(StoredDtype)))


@dataclass(frozen=True)
class Slot:
    """One leaf's place in a line."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """As it is packed."""
    original: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def words(self) -> int:
        return -(-self.nbytes // WORD_BYTES)

    @property
    def stored(self) -> np.dtype[Any]:
        return self.dtype if self.dtype in _STORED else np.dtype(np.float32)

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def leaf(self) -> Leaf:
        stored = self.stored.name
        original = None if stored == self.original else self.original
        dtype = cast("StoredDtype", stored)
        return Leaf(path=self.path, dtype=dtype, shape=self.shape, original=original)


class Fitter(NamedTuple):
    """An integration's wrapper, whose rows begin a fresh fit when it is new or is at step 0."""

    serial: int
    """Rises with each wrapper that the process makes."""
    all_chains: bool
    """False if the user names its chains, so that others may belong to the same fit."""
    stoppable: bool = False
    """Whether a request to stop may end its loop with an exception."""
    has_bar: bool = False
    """Whether the library draws a bar in the terminal, so that ours would only garble it."""


@dataclass(frozen=True)
class Source:
    """All that is static about a call to ``snapshot`` or ``progress``."""

    kind: Kind
    name: str
    slots: tuple[Slot, ...]
    step_offset: int = 0
    """The part of a Python step that does not fit in JAX's default 32 bits."""
    fitter: Fitter | None = None

    @cached_property
    def key(self) -> tuple[bool, str]:
        """Sources with the same key must keep their order."""
        return self.kind == "progress", self.name

    @cached_property
    def series(self) -> Series:
        return Series(name=self.name, leaves=tuple(slot.leaf for slot in self.slots))

    @cached_property
    def words(self) -> int:
        return HEADER_WORDS + sum(slot.words for slot in self.slots)

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind, self.name, self.slots, self.step_offset, self.fitter))

    def __hash__(self) -> int:
        return self._hash


def packed_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype in which ``dtype`` is packed, or None if it cannot be recorded."""
    if (native := dtype if dtype.isnative else dtype.newbyteorder()) in _STORED:
        return native
    if getattr(ml_dtypes, dtype.name, None) is not dtype.type:
        return None
    # Types narrower than a byte have no agreed layout in memory.
    if "int" in dtype.name:
        return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)
    if "float" in dtype.name:
        return dtype if ml_dtypes.finfo(dtype).bits >= 8 else np.dtype(np.float32)
    return None


def steps(lines: Array) -> Array:
    """A writable view of each line's step."""
    return lines[:, STEP].view(np.int64)[:, 0]


def chains(lines: Array) -> Array:
    return lines[:, CHAIN].view(np.int32)


def count_rows(source: Source, lines: Array) -> int:
    return 0 if source.kind == "progress" else int(np.count_nonzero(lines[:, KEEP]))


def pack(source: Source, step: Array, chain: Array, keep: Array, leaves: Sequence[Array]) -> Array:
    """Lines from arrays on the host. Each leaf holds the bytes of its slot, lane after lane."""
    lines = np.zeros((keep.size, source.words), np.uint32)
    steps(lines)[:] = step.ravel()
    chains(lines)[:] = chain.ravel()
    lines[:, KEEP] = keep.ravel()
    for slot, place, leaf in zip(source.slots, _places(source, lines), leaves, strict=True):
        place[:] = np.ravel(leaf).view(np.uint8).reshape(keep.size, slot.nbytes)
    return lines


def unpack(source: Source, lines: Array, wall_time: Array, fit: int) -> Block:
    """The rows of the lanes that were kept."""
    if not (keep := lines[:, KEEP] != 0).all():
        lines, wall_time = lines[keep], wall_time[keep]
    columns = [steps(lines) + source.step_offset, chains(lines), wall_time]
    places = _places(source, lines)
    for slot, leaf, place in zip(source.slots, source.series.leaves, places, strict=True):
        values = place.view(slot.dtype).reshape(len(lines), *slot.shape)
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            columns.append(values.astype(leaf.dtype, copy=False))
    return Block(source.series, tuple(columns), fit)


def _places(source: Source, lines: Array) -> list[Array]:
    data, start, places = lines.view(np.uint8), HEADER_WORDS * WORD_BYTES, []
    for slot in source.slots:
        places.append(data[:, start : start + slot.nbytes])
        start += slot.words * WORD_BYTES
    return places
