"""Keeps the outlines of long series, so that finding their current rows need not read them all."""

import io
import zipfile
from contextlib import suppress

import numpy as np

from monitor_core.analysis.current import CurrentRun
from monitor_core.analysis.outline import Outline, Tracks
from monitor_core.analysis.rows import Rows
from monitor_server.diagnostics.cache import Cache
from monitor_server.runs.frozen import FrozenRun

_WORTH_SAVING_ROWS = 65_536


class Outlines:
    """For one reader of one run, who asks of ever later moments."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._known: dict[str, Outline] = {}

    def current(self, run: FrozenRun) -> CurrentRun:
        return CurrentRun(run.rows, run.chains, run.last_attempt, self._outline, run.described)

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
