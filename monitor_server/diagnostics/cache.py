"""Keeps files that save work on a run. They can always be rebuilt from its rows."""

import hashlib
import logging
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from monitor_core.store.root import Store
from monitor_server.runs.frozen import FrozenRun

_log = logging.getLogger(__name__)

VERSION = 3
"""Raise it when the content of any file changes its meaning."""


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
