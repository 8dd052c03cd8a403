"""Tells whether a run still has all the files that its commit record counts on.

Zarr takes a missing chunk for one of zeros, and Blosc reads past the end of one that is cut short.
Either would invent values. Every chunk of a committed row was written, so both are damage.

``find`` looks at a whole run, and ``Audits`` remembers what it found.
"""

import json
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from monitor_core.protocol.layout import METADATA
from monitor_core.store.arrays import Chunking
from monitor_core.store.files import Entry, Files, Listable, OutageError, sentence
from monitor_core.store.record import SeriesGroup

LISTED_RUNS = 100
"""How many of its first runs a list looks at. For the rest it only reads the record."""

_REMOTE_PEEKS = 16
"""At so many of an array's last chunks. Of the others, only the size is looked at."""
_REQUESTS_AT_ONCE = 16


def find(
    files: Listable, rows: Mapping[str, int], listing: Mapping[str, Entry] | None = None
) -> str | None:
    """The first damage, as a sentence. ``rows`` are those committed, by their series' folder.

    It reads no values, and the run may be written meanwhile.
    """
    folders = [folder for folder, count in rows.items() if count]
    listed = files.listing(folders) if listing is None else listing

    def arrays_of(folder: str) -> list[str]:
        with _looking_at(files, f"{folder}/{METADATA}"):
            return [f"{folder}/{name}" for name in SeriesGroup.read(folder, files.fetch).columns]

    def check(array: str) -> None:
        count = rows[array.partition("/")[0]]
        with _looking_at(files, key := f"{array}/{METADATA}"):
            chunking = Chunking(json.loads(files.fetch(key)))
            if chunking.rows < count:
                raise _DamageError(sentence(files.describe(key), "has too few rows"))
            keys = [f"{array}/{chunk}" for chunk in chunking.keys(count)]
        for from_end, key in enumerate(reversed(keys)):
            with _looking_at(files, key):
                if not _is_whole(files, chunking, key, listed.get(key), from_end):
                    raise _DamageError(sentence(files.describe(key), "is cut short"))

    try:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            each: Any = pool.map if files.is_remote else map
            list(each(check, [array for own in each(arrays_of, folders) for array in own]))
    except _DamageError as error:
        return str(error)
    return None


class _DamageError(Exception):
    pass


@contextmanager
def _looking_at(files: Listable, key: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise _DamageError(sentence(files.describe(key), "is missing")) from None
    except (ValueError, LookupError, TypeError, ZeroDivisionError):
        raise _DamageError(sentence(files.describe(key), "cannot be read")) from None


def _is_whole(
    files: Listable, chunking: Chunking, key: str, listed: Entry | None, from_end: int
) -> bool:
    """The listing only saves requests: a file that it lacks may have been written since."""
    length_field = chunking.length_field
    if listed and (length_field is None or (files.is_remote and from_end >= _REMOTE_PEEKS)):
        return chunking.is_whole(listed.size)
    size, found = files.peek(key, length_field or slice(0, 1))
    return chunking.is_whole(size, found if length_field else None)


_KEPT = 4096
_FEW_FILES = 1000
_REST_PER_FILE_SECONDS = 0.001
"""For a run with more than a few, since even to list them takes a while."""


class _Audit(NamedTuple):
    damage: str | None
    rows: Mapping[str, int]
    fingerprint: int
    good_until: float


class Audits:
    """It blocks, and may be called on any thread."""

    def __init__(self) -> None:
        self._known: dict[str, _Audit] = {}
        self._guard = threading.Lock()

    def found_damage(self, run_id: str) -> bool:
        """At its last audit."""
        known = self._known.get(run_id)
        return bool(known and known.damage)

    def damage(self, files: Files, rows: Mapping[str, int], to_write: bool = False) -> str | None:
        """As a sentence without the full stop. ``rows`` are those committed, by folder."""
        if not (folders := [folder for folder, count in rows.items() if count]):
            return None
        known = self._known.get(files.id)
        if known and known.rows == rows and not to_write and time.monotonic() < known.good_until:
            return known.damage
        try:
            listing = files.place.listing(folders)
            fingerprint = hash(frozenset(listing.items()))
            if known and (known.rows, known.fingerprint) == (rows, fingerprint):
                found = known.damage
            else:
                found = find(files.place, rows, listing)
        except OSError as error:
            if files.owner:
                raise OutageError(str(error).rstrip(".")) from None
            return f"{error.filename} cannot be read ({error.strerror}). Check its permissions"
        rest = max(len(listing) - _FEW_FILES, 0) * _REST_PER_FILE_SECONDS
        with self._guard:
            self._known.pop(files.id, None)
            self._known[files.id] = _Audit(found, rows, fingerprint, time.monotonic() + rest)
            if len(self._known) > _KEPT:
                del self._known[next(iter(self._known))]
        return found
