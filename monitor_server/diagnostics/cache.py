"""Files that save work on a run, such as the outlines of long series. All can be rebuilt."""

import hashlib
import io
import logging
import os
import secrets
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from monitor_core.analysis.current import CurrentRun
from monitor_core.analysis.rows import Outline, Rows, Tracks
from monitor_core.store.record import FrozenRun
from monitor_core.store.root import Store

_log = logging.getLogger(__name__)

VERSION = 4
"""Raise it when the content of any file changes its meaning."""

_WORTH_SAVING_ROWS = 65_536


@dataclass(frozen=True)
class Cache:
    """Blocks. A disk that is full or read-only costs only time."""

    folder: Path
    started: float
    """Tells the run from an earlier one that had its id."""

    @classmethod
    def of(cls, store: Store, run: FrozenRun) -> Self:
        return cls(store.cache(run.id), run.started)

    def read(self, key: str) -> bytes | None:
        try:
            return self._path(key).read_bytes()
        except OSError:
            return None

    def write(self, key: str, data: bytes) -> None:
        path = self._path(key)
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            for folder in (self.folder.parent, self.folder):  # but not a store that was removed
                folder.mkdir(exist_ok=True)
            draft.write_bytes(data)
            os.replace(draft, path)
        except OSError as error:
            _log.debug("the cache cannot be written: %s", error)
            with suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(repr((VERSION, self.started, key)).encode()).hexdigest()
        return self.folder / name[:32]


class Outlines:
    """Keeps the outlines of a run's series, so that finding current rows need not read them all.

    It serves one reader, whose every call passes the same state of the run or a later one.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._known: dict[str, Outline] = {}

    def current(self, run: FrozenRun) -> CurrentRun:
        return run.current(self._outline)

    def _outline(self, folder: str, rows: Rows) -> Outline:
        key, outline = f"outline of {folder}", self._known.get(folder)
        if outline is None or outline.rows > rows.count:
            outline = self._load(key, rows)
        if rows.committed - outline.rows >= _WORTH_SAVING_ROWS:  # other rows may yet be lost
            outline, file = outline.extended(rows, rows.committed), io.BytesIO()
            np.savez(file, outline.rows, *outline.tracks)
            self._cache.write(key, file.getvalue())
        outline = self._known[folder] = outline.extended(rows, rows.count)
        return outline

    def _load(self, key: str, rows: Rows) -> Outline:
        if rows.count >= _WORTH_SAVING_ROWS and (data := self._cache.read(key)):
            with suppress(ValueError, TypeError, EOFError, zipfile.BadZipFile):
                covered, *columns = np.load(io.BytesIO(data)).values()
                if covered <= rows.count:
                    return Outline(int(covered), Tracks(*columns))
        return Outline()
