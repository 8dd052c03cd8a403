"""A view's cells so far, from which any number of browsers are brought up to date."""

import logging
from dataclasses import replace

import numpy as np

from monitor_client.protocol.records import Array
from monitor_server.rows import Rows
from monitor_server.views.update import Update, View

_log = logging.getLogger(__name__)


class Picture:
    def __init__(self, view: View) -> None:
        self.version = 0
        self.problem: str | None = None
        self._view = view
        self._latest: Update | None = None
        self._reset_at = 0
        self._cells: dict[tuple[float, ...], tuple[int, Array]] = {}  # with its version

    def behind(self, rows: Rows) -> bool:
        return not self.problem and self._view.behind(rows)

    def read(self, rows: Rows) -> Update | Exception:
        """Blocks. A damaged chunk costs this picture alone."""
        try:
            return self._view.advance(rows)
        except Exception as error:
            _log.warning("%s cannot be read: %r", rows.stored.folder, error)
            return error

    def apply(self, update: Update | Exception) -> None:
        self.version += 1
        if isinstance(update, Exception):
            kind = type(update).__name__
            self.problem = f"Its arrays cannot be read ({kind}). Restore them from a backup."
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
        if version == self.version - 1:
            return self._latest
        cells = [cell for written, cell in self._cells.values() if written > version]
        stacked = np.reshape(cells, (-1, self._latest.cells.shape[1]))
        return replace(self._latest, cells=stacked, reset=version < self._reset_at)
