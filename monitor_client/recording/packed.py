"""The layout of the one array in which a whole pytree crosses from the device to the host.

Each lane of a call is one line of 32-bit words: a header, then every leaf, padded to a word.
One operand keeps the callback's cost independent of the number of leaves, and raw words keep
JAX from narrowing 64-bit values on a callback thread where x64 is off.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

import ml_dtypes
import numpy as np

from monitor_core.protocol.records import Array, Block, Description, Kind, Leaf, Series, StoredDtype

WORD_BYTES = 4
HEADER_WORDS = 4
STEP, CHAIN, KEEP = slice(0, 2), 2, 3
UNFIT_STEP, UNFIT_CHAIN = -(2**63), -(2**31)
"""These stand for a traced value that the header cannot hold, so that the host refuses its row."""

CallKind: TypeAlias = Literal["rows", "counted", "progress"]
"""``counted`` rows have no step yet: they carry ``every`` in its place."""

LOG = "log()"
"""The name of a call of ``log`` in compiled code, until the host splits it by its keys."""
TICKET = np.dtype(np.int64)
"""A string has no fixed size. So a line holds a number, by which ``unpack`` gets it."""

_held: dict[int, Callable[[], str]] = {}
_tickets = itertools.count()
_STORED = frozenset(map(np.dtype, get_args(StoredDtype)))


class Meaning(NamedTuple):
    """What a leaf is, if it is more than numbers. See ``Leaf``."""

    kind: Kind
    channel_axis: Literal[-1, -3] | None = None
    fps: float | None = None
    is_string: bool = False


@dataclass(frozen=True)
class Slot:
    """One leaf's place in a line."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """As it is packed."""
    original: str
    is_number: bool = field(default=False, compare=False)
    """Whether it was a Python number, or what JAX makes of one."""
    meaning: Meaning | None = None

    @property
    def is_string(self) -> bool:
        return bool(self.meaning and self.meaning.is_string)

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
        dtype = "string" if self.is_string else cast("StoredDtype", stored)
        meaning = self.meaning._asdict() if self.meaning else {}
        return Leaf(path=self.path, dtype=dtype, shape=self.shape, original=original, **meaning)


class MonitorTag(NamedTuple):
    """Says which ``monitor()`` made a row. A new tag, or step 0, begins a fresh fit."""

    serial: int
    """Rises with each monitor that the process makes."""
    all_chains: bool
    """False if the user names its chains, so that others may belong to the same fit."""
    stoppable: bool = False
    """Whether a request to stop may end its loop with an exception."""
    has_bar: bool = False
    """Whether the library draws a bar in the terminal, so that ours would only garble it."""
    overwrites: bool = False
    """Whether its rows take the place of earlier ones, so that step 0 begins no fit."""
    complete: Callable[[Array, dict[str, Array]], None] | None = None
    """Fills in, on the host, what a row that is counted cannot know. It gets chains and leaves."""


class TracedDescription:
    """What traced code has said of a series with ``describe``.

    Compiled code runs no Python. So the calls that record the series keep this, and bring it to
    any later run that their rows go to.
    """

    description = Description()


class CompiledSite(NamedTuple):
    """Where a call site lies in a compiled program."""

    program: object
    site: int
    """Tells it from the program's other sites."""
    runs: float
    """The most times that one call of the program can run it for one chain."""
    lanes: int
    """The lines of one run."""
    disorder: int
    """How many other callbacks of its name may overtake it."""


@dataclass(frozen=True)
class CallSite:
    """All that is static about a call to ``snapshot`` or ``progress``."""

    kind: CallKind
    name: str
    slots: tuple[Slot, ...]
    step_offset: int = 0
    """The part of a Python step that does not fit in JAX's default 32 bits."""
    tag: MonitorTag | None = None
    traced_description: TracedDescription | None = field(default=None, compare=False, repr=False)
    gradient: str | None = None
    """The series that is to get the gradient of these rows."""
    always_kept: bool = field(default=False, compare=False)
    """Whether each call is known to give a row."""
    compiled: CompiledSite | None = field(default=None, compare=False, repr=False)
    """None if its rows come with a call from Python."""
    counted: bool = False
    """As for ``Block``."""
    keys: tuple[TracedDescription, ...] = field(default=(), compare=False, repr=False)
    """For a whole call of ``log``, whose slots are series of their own: one for each."""

    @cached_property
    def parts(self) -> list["CallSite"]:
        """The site of each of its ``keys``."""
        sites = map(site_of_key, self.slots, self.keys)
        return [replace(x, step_offset=self.step_offset, compiled=self.compiled) for x in sites]

    @cached_property
    def counted_parts(self) -> list["CallSite"]:
        return [replace(part, counted=True) for part in self.parts]

    @cached_property
    def key(self) -> tuple[bool, str]:
        """Call sites with the same key must keep their order."""
        return self.kind == "progress", self.name

    @cached_property
    def series(self) -> Series:
        return Series(name=self.name, leaves=tuple(slot.leaf for slot in self.slots))

    @cached_property
    def numbers(self) -> frozenset[int]:
        return frozenset(at for at, slot in enumerate(self.slots) if slot.is_number)

    @cached_property
    def words(self) -> int:
        return HEADER_WORDS + sum(slot.words for slot in self.slots)

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind, self.name, self.slots, self.step_offset, self.tag))

    def __hash__(self) -> int:
        return self._hash


def site_of_key(slot: Slot, description: TracedDescription) -> CallSite:
    """A scalar of ``log`` counts as a Python number, so that x and float(x) make one series."""
    own = replace(slot, path="", is_number=not (slot.shape or slot.meaning))
    return CallSite("rows", slot.path, (own,), traced_description=description)


def hold(make: Callable[[], str]) -> int:
    """The ticket for a string. It is good for one ``unpack``."""
    _held[ticket := next(_tickets)] = make
    return ticket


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


def unfit(lines: Array) -> Array:
    """Which lines were kept, and have a step or a chain that could not be packed."""
    marked = (steps(lines) == UNFIT_STEP) | (chains(lines) == UNFIT_CHAIN)
    return marked & (lines[:, KEEP] != 0)  # type: ignore[no-any-return]


def count_rows(site: CallSite, lines: Array) -> int:
    return (
        0
        if site.kind == "progress"
        else int(np.count_nonzero(lines[:, KEEP])) * (len(site.keys) or 1)
    )


def discard(site: CallSite, lines: Array) -> int:
    """Lets go of the strings of lines that will not be unpacked. Returns their number of rows."""
    for slot, place in zip(site.slots, _places(site, lines), strict=True):
        for ticket in place.view(TICKET).ravel().tolist() if slot.is_string else ():
            del _held[ticket]
    return count_rows(site, lines)


def numbered(devices: Array, lanes: int) -> Array:
    """The chains of calls that name none. The last axis runs over the lanes, or has one element."""
    return devices * lanes + np.arange(lanes)  # type: ignore[no-any-return]


def pack(site: CallSite, step: Array, chain: Array, keep: Array, leaves: Sequence[Array]) -> Array:
    """Lines from arrays on the host. Each leaf holds the bytes of its slot, lane after lane."""
    lines = np.zeros((keep.size, site.words), np.uint32)
    steps(lines)[:] = step.ravel()
    chains(lines)[:] = chain.ravel()
    lines[:, KEEP] = keep.ravel()
    for slot, place, leaf in zip(site.slots, _places(site, lines), leaves, strict=True):
        place[:] = np.ravel(leaf).view(np.uint8).reshape(keep.size, slot.nbytes)
    return lines


def split(sites: Sequence[CallSite], header: Array, leaves: Array) -> Iterator[Array]:
    """The lines of each site, from lines in which the leaves of all of them follow one header."""
    kept = np.flatnonzero(header[:, KEEP])  # the others may be large, and are not copied
    kept_header, start = header[kept], 0
    for site in sites:
        own, end = np.zeros((len(header), site.words), np.uint32), start + site.words - HEADER_WORDS
        own[kept, :HEADER_WORDS], own[kept, HEADER_WORDS:] = kept_header, leaves[kept, start:end]
        yield own
        start = end


def unpack(site: CallSite, lines: Array, wall_time: Array, fit: int) -> Block:
    """The rows of the lanes that were kept."""
    if not (keep := lines[:, KEEP] != 0).all():
        lines, wall_time = lines[keep], wall_time[keep]
    columns = [steps(lines) + site.step_offset, chains(lines), wall_time]
    places = _places(site, lines)
    for slot, leaf, place in zip(site.slots, site.series.leaves, places, strict=True):
        values = place.view(slot.dtype).reshape(len(lines), *slot.shape)
        if slot.is_string:
            makers = list(map(_held.pop, values.tolist()))
            columns.append(np.array([make() for make in makers], object))
            continue
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            columns.append(values.astype(leaf.dtype, copy=False))
    return Block(site.series, tuple(columns), fit, site.numbers, counted=site.counted)


def _places(site: CallSite, lines: Array) -> list[Array]:
    data, start, places = lines.view(np.uint8), HEADER_WORDS * WORD_BYTES, []
    for slot in site.slots:
        places.append(data[:, start : start + slot.nbytes])
        start += slot.words * WORD_BYTES
    return places
