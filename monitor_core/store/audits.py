"""An audit looks for damage in a run. Runs are opened often, so what it found is remembered."""

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from monitor_core.store import damage
from monitor_core.store.files import Files, OutageError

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
                found = damage.find(files.place, rows, listing)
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
