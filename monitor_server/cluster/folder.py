"""How the servers of one folder learn of each other's runs, and of what users do to its files.

A folder cannot announce anything. So a leader puts the *news* of a run in its lease, and a server
that shows runs reads all leases in rounds. A job's own server shows none, and reads nothing.
"""

import asyncio
import math
import time
from collections.abc import Set
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from monitor_core import lease
from monitor_core.health.findings import Report
from monitor_core.protocol.messages import Hello
from monitor_core.store.files import Files
from monitor_core.store.local import LocalRoot
from monitor_core.store.root import Store
from monitor_core.store.run import StoredRun
from monitor_server.cluster.bus import Bus
from monitor_server.cluster.registry import SharedCatalog, SharedRegistry
from monitor_server.cluster.shared_run import SharedRun
from monitor_server.cluster.tunnels import Multiplexer
from monitor_server.runs import summaries
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry
from monitor_server.runs.summaries import RunSummary

_BEATS_PER_ROUND = 1.5
_JOB_COMMIT_SECONDS = 4.0
_TIDY_SECONDS = 3600.0


class _News(BaseModel):
    summary: RunSummary
    report: Report | None
    commits: int
    heard: int | None
    """Rises while a process records to it, and is None without one. ``run(id=)`` reads this."""


class FolderCatalog(SharedCatalog):
    def __init__(self, store: Store, root: LocalRoot) -> None:
        super().__init__(store)
        self.news: dict[str, _News | None] = {}
        """Of the runs whose leases other servers hold."""
        self.seen_live: set[str] = set()
        """Those that another server was seen to lead, until they are known to have ended."""
        self.asked_at = time.monotonic()
        self._root = root

    async def has(self, run_id: str) -> bool:
        if self._root.role == "job" and run_id not in self._stored:
            return await asyncio.to_thread(self._store.has, run_id)
        return await super().has(run_id)

    async def unattended(self, writing: Set[str]) -> set[str]:
        return self._running() - writing - self.news.keys()

    async def scan(self) -> None:
        if self._root.role != "job":
            async with self._scanning:
                await self._catch_up(self._damaged(), relist=True)

    async def refresh(self) -> None:
        self.asked_at = time.monotonic()
        await super().refresh()

    async def refresh_if_changed(self) -> None:
        self.asked_at = time.monotonic()
        await super().refresh_if_changed()
        if self._stale:
            async with self._scanning:
                await self._catch_up(set(), relist=False)

    async def read_news(self) -> set[str]:
        """Returns the runs that another server has taken up or let go."""
        before, self.news = self.news, await asyncio.to_thread(self._read_leases)
        moved = before.keys() ^ self.news.keys()
        self._elsewhere = {id_: news.summary for id_, news in self.news.items() if news}
        for run_id, news in self.news.items():
            if news and news.commits != getattr(before.get(run_id), "commits", None):
                self._stale.add(run_id)
        # The other records wait until somebody asks for the list.
        if due := moved | (self._elsewhere.keys() - self._stored.keys()):
            async with self._scanning:
                if not await self._update(due, relist=False):
                    self._stale |= due
        self.seen_live &= self._running()
        self.seen_live |= self.news.keys()
        return moved

    def _read_leases(self) -> dict[str, _News | None]:
        found = {}
        for run_id, holder in self._root.others_leases().items():
            found[run_id] = self.news.get(run_id)
            with suppress(ValidationError):
                found[run_id] = _News.model_validate_json(holder.news)
        return found


class FolderRegistry(SharedRegistry):
    """A run that no other server leads is read from the folder each time, as by a lone server."""

    catalog: FolderCatalog
    _catch_up_seconds = 2.5  # a leader looks for messages once a second

    def __init__(self, store: Store, root: LocalRoot, bus: Bus, multiplexer: Multiplexer) -> None:
        super().__init__(store, FolderCatalog(store, root), bus, multiplexer)
        self._root = root
        self._terms: dict[str, lease.Lease] = {}

    @property
    def handover_seconds(self) -> float:
        return lease.handover_seconds()

    async def acquire(self, run_id: str, hello: Hello | None = None) -> LiveRun:
        if hello and hello.live and self._root.role == "job" and not self.draining:
            await asyncio.to_thread(self._root.take, run_id, for_job=True)
        return await super().acquire(run_id, hello)

    def report_of_leader(self, run_id: str) -> Report | None:
        news = self.catalog.news.get(run_id)
        return news.report if news and not self._followed(run_id) else None

    def was_live(self, run_id: str) -> bool:
        return run_id in self.catalog.seen_live

    def publish(self) -> None:
        """Puts the news in the leases, and cedes the runs whose leases were taken away."""
        self._terms = {id_: term for id_, term in self._terms.items() if id_ in self.led}
        for run_id, term in self._terms.items():
            if term.lost:
                self.led[run_id].cede()
                continue
            run = self.led[run_id]
            news = _News(
                summary=summaries.summary(run),
                report=run.diagnosis.report if run.diagnosis else None,
                commits=run.ledger.settled_version,
                heard=run.messages if run.live_writers else None,
            )
            term.news = news.model_dump_json().encode()

    async def keep_reading_news(self) -> None:
        """A server that came with a script does so only while somebody looks at it."""
        if self._root.role == "job":
            await asyncio.Event().wait()
        tidied_at = -math.inf
        while True:
            watched = [id_ for id_, run in self._open.items() if run.viewers]
            asked = time.monotonic() < self.catalog.asked_at + lease.seconds()
            with suppress(OSError):
                if self._root.role == "main" or asked or watched:
                    for run_id in await self.catalog.read_news():
                        self._on_new_leader(run_id)
                if time.monotonic() > tidied_at + _TIDY_SECONDS:
                    tidied_at = time.monotonic()
                    await asyncio.to_thread(self._root.tidy)
            await asyncio.sleep(_BEATS_PER_ROUND * lease.beat_seconds())

    def _on_new_leader(self, run_id: str) -> None:
        if (run := self._open.get(run_id)) and run.viewers and not run.superseded:
            self._follow(run)
        self.invalidate(run_id)

    async def _view(self, run_id: str) -> LiveRun:
        holder = None
        with suppress(OSError):
            holder = await self._bus.holder(run_id)
        if holder not in (None, self._bus.address):
            self.catalog.seen_live.add(run_id)
            return await super()._view(run_id)
        return await Registry._view(self, run_id)

    def _load(self, files: Files, run: LiveRun | None) -> StoredRun:
        """The files of a run that is to be written must be those of this term of its lease."""
        if files.id in self.leases.held or (isinstance(run, SharedRun) and run.is_mirrored):
            return super()._load(files, run)
        return Registry._load(self, files, run)

    def _keep(self, run: LiveRun, stored: StoredRun, to_write: bool) -> bool:
        return stored is run.ledger.stored or super()._keep(run, stored, to_write)

    def _take_up(self, run: LiveRun) -> None:
        if term := self._root.leases.get(run.id):
            self._terms[run.id] = term
        if self._root.role == "job":
            run.committer.longest_frugal_seconds = _JOB_COMMIT_SECONDS
        self.catalog.news.pop(run.id, None)
        super()._take_up(run)
