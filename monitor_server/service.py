"""A server without its HTTP: it starts, says whether it is ready, and drains."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from monitor_core.store.root import Store
from monitor_server import metrics
from monitor_server.cluster.bus import AnnouncingBus
from monitor_server.cluster.node import ClusterNode
from monitor_server.concurrency import cancel_all
from monitor_server.dashboard.charts.digest import Digester
from monitor_server.dashboard.sweeps import comparison
from monitor_server.dashboard.sweeps.index import SearchIndex
from monitor_server.diagnostics.checker import HealthChecker
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.notices import mail
from monitor_server.notices.notifier import Notifier
from monitor_server.notices.outbox import Outbox
from monitor_server.runs.registry import watch_for_lost_runs

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 20.0
_PARTING_SECONDS = 2.0
_LAST_MAIL_SECONDS = 5.0


class Service:
    def __init__(
        self, store: Store, bus: AnnouncingBus | None = None, outbox: Outbox | None = None
    ) -> None:
        node = self._node = ClusterNode(store, bus)
        self.registry, self.actions, self.ingest = node.registry, node.actions, node.ingest
        self._folder, self._outbox = store.folder, outbox
        self._is_of_a_job = bool(store.folder and store.folder.role == "job")
        self.scheduler = Scheduler(self.registry.traffic)
        self.checker = HealthChecker(self.registry, self.scheduler)
        self.search_index = SearchIndex(self.registry, self.scheduler, self.checker)
        digester = Digester(store, self.scheduler)
        self.registry.on_commit += [self.scheduler.on_commit, digester.on_commit]
        self.registry.on_commit.append(self.search_index.on_commit)
        self.registry.on_commit.append(partial(comparison.prepare, store, self.scheduler))
        self.registry.on_take_up.append(self.checker.watch)
        told = mail.Mailbox(store.folder) if store.folder and self._is_of_a_job else outbox
        self._notifier = Notifier(self.registry, self.checker, told) if told else None
        if self._notifier:
            self.registry.on_take_up.append(self._notifier.watch)
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        runs = self.registry.writing.values()
        metrics.RUNS.set_function(lambda: len(runs))
        metrics.UNACKED.set_function(lambda: max((run.committer.waited for run in runs), default=0))
        jobs = [watch_for_lost_runs(self.registry), *self._node.start()]
        if not self._is_of_a_job:
            jobs.append(self.actions.keep_emptying_bin())
            jobs += [self._notifier.sweep()] if self._notifier else []
        if self._folder and self._folder.role == "main":
            jobs.append(mail.collect(self._folder, self._outbox))
        self._tasks = [asyncio.create_task(job) for job in jobs]
        for task in self._tasks:
            task.add_done_callback(_report_fault)

    @property
    def alive(self) -> bool:
        """False if only a restart can help."""
        return not any(task.done() for task in self._tasks)

    async def why_not_ready(self) -> str | None:
        """Why the server should get no new work. Anybody may ask, so it is terse and cheap."""
        if self.registry.draining:
            return "draining"
        if not self.alive:
            return "broken"
        return await self._node.why_not_ready()

    async def drain(self) -> None:
        """What cannot be committed in time is not acknowledged, so its writer still has it."""
        _log.info("draining", extra={"event": "draining"})
        with suppress(TimeoutError):
            await asyncio.wait_for(self.registry.drain(), _DRAIN_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._node.leave(), _PARTING_SECONDS)
        if self._notifier and self._is_of_a_job:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._notifier.finish(), _LAST_MAIL_SECONDS)
        await self.scheduler.refuse_waiting()

    async def close(self) -> None:
        await cancel_all(self._tasks)
        if self._notifier:
            await self._notifier.close()
        await self.search_index.close()
        await self.checker.close()
        await self.scheduler.close()
        await self.registry.close()
        await self._node.close()


def _report_fault(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        _log.critical("the server needs a restart", exc_info=task.exception())
