"""Keeps the diagnosis of each ended run, also in the store, so that no server makes it again."""

import asyncio
import hashlib
import logging
from contextlib import suppress
from importlib import metadata

from pydantic import BaseModel, ValidationError

from monitor_core.store.root import Store
from monitor_server.diagnostics import cache
from monitor_server.runs.diagnosis import Diagnosis
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_KEPT = 4096
_NOTE = "health"


class _Saved(BaseModel):
    digest: str
    diagnosis: Diagnosis


class Verdicts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._release = metadata.version("jax-monitor")
        self._known: dict[str, tuple[object, Diagnosis | None]] = {}

    async def get(self, run: RunSummary) -> Diagnosis | None:
        """Only one that was made of the run as it is now."""
        if self._known.get(run.id, (None,))[0] != _state(run):
            found = await asyncio.to_thread(self._read, run)
            if self._known.get(run.id, (None,))[0] != _state(run):
                self._keep(run, found)
        return self._known[run.id][1]

    def put(self, run: RunSummary, diagnosis: Diagnosis) -> None:
        if self._known.get(run.id) == (_state(run), diagnosis):
            return
        self._keep(run, diagnosis)
        # Arrays that cannot be read may be restored, which changes nothing in the run's record.
        if not any(finding.kind == "unreadable" for finding in diagnosis.report.findings):
            asyncio.get_running_loop().run_in_executor(None, self._write, run, diagnosis)

    def _keep(self, run: RunSummary, diagnosis: Diagnosis | None) -> None:
        self._known.pop(run.id, None)
        self._known[run.id] = _state(run), diagnosis
        if len(self._known) > _KEPT:
            del self._known[next(iter(self._known))]

    def _read(self, run: RunSummary) -> Diagnosis | None:
        with suppress(OSError, ValidationError):
            saved = _Saved.model_validate_json(self._store.read_note(run.id, _NOTE) or "")
            return saved.diagnosis if saved.digest == self._digest(run) else None
        return None

    def _write(self, run: RunSummary, diagnosis: Diagnosis) -> None:
        data = _Saved(digest=self._digest(run), diagnosis=diagnosis).model_dump_json().encode()
        try:
            if self._store.has(run.id):
                self._store.revise_note(run.id, _NOTE, lambda old: None if old == data else data)
        except OSError as error:  # it costs only time
            _log.debug("the health of run %s cannot be saved: %s", run.id, error)

    def _digest(self, run: RunSummary) -> str:
        return hashlib.sha256(
            repr((self._release, cache.VERSION, _state(run))).encode()
        ).hexdigest()


def _state(run: RunSummary) -> object:
    return run.started, run.status, run.rows, run.dropped, run.terms
