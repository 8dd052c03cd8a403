"""Holds a view's cells so far, from which any number of browsers are brought up to date."""

import logging
import time
from dataclasses import replace

import numpy as np

from monitor_core.analysis.current import CurrentSeries
from monitor_core.health.findings import unreadable
from monitor_core.protocol.records import Array
from monitor_core.store.files import OutageError
from monitor_server.dashboard.charts.subjects import SubjectError
from monitor_server.dashboard.charts.update import Update, View

_log = logging.getLogger(__name__)


class Picture:
    def __init__(self, view: View) -> None:
        self.version = 0
        self.problem: str | None = None
        self.interrupted = False
        """By an outage of the store, after which the view may have lost its place."""
        self.read_at = 0.0
        self._view = view
        self._seen: int | None = None
        """The series' version behind the latest update."""
        self._latest: Update | None = None
        self._reset_at = 0
        self._cells: dict[tuple[float, ...], tuple[int, Array]] = {}  # with its version

    @property
    def loading(self) -> bool:
        return not self.problem and (self._latest is None or self._latest.head.loading)

    def behind(self, series: CurrentSeries) -> bool:
        return not self.problem and (self.loading or self._seen != series.version)

    def read(self, series: CurrentSeries) -> Update | Exception:
        """Blocks. A damaged chunk costs this picture alone."""
        try:
            with np.errstate(all="ignore"):
                return self._view.advance(series)
        except (SubjectError, OutageError) as error:
            return error
        except Exception as error:
            _log.warning("%s cannot be read: %r", series.name, error)
            return error

    def apply(self, update: Update | Exception, series: CurrentSeries) -> None:
        self._seen = series.version
        self.version += 1
        self.read_at = time.monotonic()
        if isinstance(update, Exception):
            self.interrupted = isinstance(update, OutageError)
            self.problem = str(update) if isinstance(update, SubjectError) else unreadable(update)
            return
        if update.reset:
            self._cells, self._reset_at = {}, self.version
        keys = update.cells[:, : self._view.key_fields].tolist()
        for key, cell in zip(keys, update.cells, strict=True):
            self._cells[tuple(key)] = self.version, cell.copy()
        self._latest = update

    def since(self, version: int) -> Update:
        """What a browser lacks if it has seen ``version``, which must be an earlier one."""
        assert self._latest
        if version == self.version - 1 or self._latest.reset:
            return self._latest
        cells = [cell for written, cell in self._cells.values() if written > version]
        stacked = np.reshape(cells, (-1, self._latest.cells.shape[1]))
        return replace(self._latest, cells=stacked, reset=version < self._reset_at)
