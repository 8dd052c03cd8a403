"""Keeps a summary of every stored run, so that a list need not read them all again."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress

from monitor_core.store import damage
from monitor_core.store.root import Store
from monitor_core.store.run import DamagedRunError, read_record
from monitor_server import metrics
from monitor_server.runs import summaries
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_REFRESH_SECONDS = 5.0
_STAMPS_AT_ONCE = 256
"""A scan looks at so many records for changes by hand, in turn. A file server is shared."""
_AUDIT_PATIENCE_SECONDS = 1.0


class Catalog:
    """A record is read once, and again only if it is damaged or its file has changed."""

    _audit_seconds = 30.0
    """How often a run that stays in view is looked at for damage."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored: dict[str, RunSummary] = {}
        self._stamps: dict[str, object] = {}
        self._complete = self._failing = False
        self._scanning = asyncio.Lock()
        self._last_refresh: tuple[int | None, float] = None, 0.0
        self._touched: set[str] = set()
        """Since the scan under way began, so that it must not overwrite them."""
        self._audited: dict[str, float] = {}
        self._auditing: asyncio.Task[None] | None = None

    def summaries(self) -> dict[str, RunSummary]:
        return dict(self._stored)

    async def has(self, run_id: str) -> bool:
        if run_id not in self._stored:
            await self.scan()  # a disk may take two names for the same, so only its listing counts
        return run_id in self._stored

    def note(self, summary: RunSummary) -> None:
        self._stored[summary.id] = summary
        self._touched.add(summary.id)

    def forget(self, run_id: str) -> None:
        self._stored.pop(run_id, None)
        self._audited.pop(run_id, None)
        self._touched.add(run_id)

    async def unattended(self, writing: Set[str]) -> set[str]:
        """The runs that are running, by their record, though no server is writing them."""
        return self._running() - writing

    async def refresh(self) -> None:
        """Call before showing the list."""
        await self.scan()

    async def refresh_if_changed(self) -> None:
        """The same for a list that is shown again and again, where most calls find no change."""
        stamp, now = await asyncio.to_thread(self._store.stamp_of_listing), time.monotonic()
        if (
            stamp is None
            or stamp != self._last_refresh[0]
            or now > self._last_refresh[1] + _REFRESH_SECONDS
        ):
            await self.refresh()
            self._last_refresh = stamp, now

    async def audit(self, shown: Sequence[RunSummary], wait: bool) -> bool:
        """Looks for damage in the ended runs of a list's page, since all would take too long.

        True if it has found more by the time that it returns.
        """
        before = self._damaged() if wait else None
        since = time.monotonic() - self._audit_seconds
        due = [
            run
            for run in shown[: damage.LISTED_RUNS]
            if run.rows and run.status != "running" and self._audited.get(run.id, since) <= since
        ]
        if due and (self._auditing is None or self._auditing.done()):
            self._auditing = asyncio.create_task(self._audit(due))
        if wait and self._auditing:
            await asyncio.wait([self._auditing], timeout=_AUDIT_PATIENCE_SECONDS)
        return wait and self._damaged() != before

    async def _audit(self, runs: Iterable[RunSummary]) -> None:
        with suppress(OSError):
            for run in runs:
                before, self._audited[run.id] = self._stored.get(run.id), time.monotonic()
                found = await asyncio.to_thread(self._read_one, run.id, audit=True)
                if found and found.damaged and self._stored.get(run.id) is before:
                    self.note(found)

    async def scan(self) -> None:
        """Notices runs that were copied in, changed or deleted. Keeps what it has if it fails."""
        async with self._scanning:
            await self._update(self._damaged(), relist=True)

    async def _update(self, due: set[str], relist: bool) -> bool:
        """Reads the records that are due and, with ``relist``, new ones. False if that failed."""
        self._touched = set()
        try:
            found = await asyncio.to_thread(self._read, due, set(self._stored), relist)
        except OSError as error:
            metrics.ERRORS.labels("listing").inc()
            if not self._failing:
                _log.error("the store cannot be listed: %s", error, extra={"event": "unlisted"})
            self._failing = True
            if not self._complete:
                raise  # a short list would say that there are no more runs
            return False
        self._failing, self._complete = False, self._complete or relist
        for run_id in found.keys() - self._touched:
            if summary := found[run_id]:
                self._stored[run_id] = summary
            else:
                self._stored.pop(run_id, None)
        return True

    def _running(self) -> set[str]:
        return {id_ for id_, summary in self._stored.items() if summary.status == "running"}

    def _damaged(self) -> set[str]:
        return {id_ for id_, summary in self._stored.items() if summary.trouble}

    def _read(self, due: set[str], known: set[str], relist: bool) -> dict[str, RunSummary | None]:
        """None for a run that has gone."""
        gone: set[str] = set()
        if relist:
            present = self._store.run_ids()
            gone, due = known - present, (due & present) | (present - known)
            self._stamps = {id_: stamp for id_, stamp in self._stamps.items() if id_ in present}
            unstamped = present - self._stamps.keys()
            for run_id in [*itertools.islice(self._stamps, _STAMPS_AT_ONCE), *unstamped]:
                before = self._stamps.pop(run_id, None)  # so that it goes to the back
                self._stamps[run_id] = self._store.stamp(run_id)
                due |= {run_id} if self._stamps[run_id] != before else set()
        found = dict.fromkeys(gone) | dict(zip(due, self._read_each(due), strict=True))
        for run_id in known.intersection(found):
            if found[run_id] is None:
                self._store.drop_cache(run_id)
        return found

    def _read_each(self, run_ids: Iterable[str]) -> Iterable[RunSummary | None]:
        return map(self._read_one, run_ids)

    def _read_one(self, run_id: str, audit: bool = False) -> RunSummary | None:
        files, known = self._store.files(run_id), self._stored.get(run_id)
        try:
            record = read_record(files)
        except DamagedRunError as error:
            return summaries.of_damaged(run_id, str(error)) if files.exists() else None
        summary = summaries.of_record(run_id, record)
        if not (audit or (known and known.damaged)):
            return summary
        return summaries.with_damage(summary, self._store.audits.damage(files, record.commit.rows))
