"""A run as another tool's files hold it, ready to be stored."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import JsonValue

from monitor_core.protocol.records import Block, Description


@dataclass
class FoundRun:
    name: str
    identity: bytes = b""
    """Stays the same when its files are moved, copied or added to."""
    started: float = 0.0
    ended: float = 0.0
    config: dict[str, JsonValue] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    """When its files have grown, each series has the same rows as before, and then the new ones."""
    described: dict[str, Description] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many of each thing, by its name and the reason."""
    remarks: list[str] = field(default_factory=list)


class Candidate(NamedTuple):
    """Files that may hold a run."""

    nbytes: int
    read: Callable[[Callable[[int], object]], FoundRun]
    """Its argument hears of the bytes that have been read. Raises ValueError for a bad file."""
