"""Rows of several series that leave the device in one line, so that one test decides on them all.

On an accelerator the host waits for the device at each such test, and at each question to the host.
So a line may also be *provisional*: it is sent without asking, and the host then keeps or drops it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from monitor_client.lifecycle import active
from monitor_client.recording import packed
from monitor_client.recording.packed import HEADER_WORDS, KEEP, CallSite, Slot
from monitor_core.protocol.records import Array, Series

Gate = Callable[[int, int], bool]
"""Is given a row's chain and step, and says if it is wanted. It runs inside the user's loop."""

_PROVISIONAL = Slot("", (), np.dtype(np.int32), "int32")


@dataclass(frozen=True, kw_only=True)
class Bundle(CallSite):
    """Its first leaf says whether the line is provisional, and those of its members follow."""

    members: tuple[CallSite, ...]
    gate: Gate = field(compare=False)

    @classmethod
    def of(cls, parts: Sequence[CallSite], gate: Gate) -> Self:
        slots = (_PROVISIONAL, *(slot for part in parts for slot in part.slots))
        return cls("rows", parts[0].name, slots, tag=parts[0].tag, members=tuple(parts), gate=gate)

    @cached_property
    def series(self) -> Series:
        return self.members[0].series

    def __hash__(self) -> int:
        return self._hash


def members(site: CallSite) -> Sequence[CallSite]:
    """The sites whose rows are in the lines of ``site``."""
    if not isinstance(site, Bundle):
        return [site]
    return [replace(part, compiled=site.compiled) for part in site.members]


def split(site: CallSite, lines: Array) -> list[Array]:
    """The lines of each of its ``members``. It must see each line once, and in their order."""
    if not isinstance(site, Bundle):
        return [lines]
    flat = lines.reshape(-1, site.words)
    header, leaves = flat[:, :HEADER_WORDS].copy(), flat[:, HEADER_WORDS + _PROVISIONAL.words :]
    for at in np.flatnonzero((header[:, KEEP] != 0) & (flat[:, HEADER_WORDS] != 0)):
        if not site.gate(int(packed.chains(header)[at]), int(packed.steps(header)[at])):
            header[at, KEEP] = 0
    found = packed.split(site.members, header, leaves)
    return [own.reshape(*lines.shape[:-1], own.shape[-1]) for own in found]


def deliver(site: CallSite, lines: Array | Callable[[], Array], span: float = 0.0) -> None:
    """As ``active.deliver``, for any site."""
    if not isinstance(site, Bundle):
        active.deliver(site, lines, span)
        return
    found = split(site, lines() if callable(lines) else lines)
    for part, own in zip(members(site), found, strict=True):
        active.deliver(part, own, span)
