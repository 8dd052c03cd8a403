"""Decides which runs get their health checked, and hands out the results.

A server checks the runs that it writes by itself, and each one's end. It checks any other run only
when someone asks, and neither the run's leader nor the store has the answer.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import get_args
from weakref import WeakKeyDictionary, WeakSet

from pydantic import BaseModel, ValidationError

from monitor_core.analysis import Work
from monitor_core.health import outcome
from monitor_core.health.examination import Lane
from monitor_core.health.findings import Report, of_damage
from monitor_core.health.outcome import HealthInputs
from monitor_core.store.record import FrozenRun, Status
from monitor_core.store.root import Store
from monitor_core.store.run import DamagedRunError
from monitor_server.concurrency import Background
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.passes import RunHealth
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.runs import summaries
from monitor_server.runs.live import Diagnosis, LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary

_log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.2
_REST_PER_ROUND = 100
"""A round takes the event loop a while if the run has thousands of series."""
_KEPT_RUNS = 256
"""How many runs that are only viewed keep their ``RunHealth``."""

_KEPT_DIAGNOSES = 4096


class HealthChecker:
    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._final = _FinalDiagnoses(registry.store)
        self._own: WeakKeyDictionary[LiveRun, RunHealth] = WeakKeyDictionary()
        """The health of the runs that this server writes, or has written and still holds."""
        self._asked_for: dict[object, RunHealth] = {}
        self._watched: WeakSet[LiveRun] = WeakSet()
        self._tasks = Background()

    def watch(self, run: LiveRun) -> None:
        """Call when the server begins to write a run."""
        if run not in self._watched:
            self._watched.add(run)
            self._tasks.start(self._watch(run))

    async def report(self, summary: RunSummary, warmup: int | None = None) -> Report:
        """What is known so far. Unless that is final, the run is examined again."""
        return (await self.diagnosis(summary, warmup)).report

    async def report_to_present(self, run: LiveRun, warmup: int | None) -> Report:
        """The report of a running run up to its latest row, where ``report`` lags by a pass."""
        health, frozen = self._health(run, warmup).fork(), run.freeze()

        def as_json() -> Work[str]:
            for lane in get_args(Lane):
                yield from health.examine(lane, frozen, lambda: None)
            return health.diagnose(frozen).report.model_dump_json()

        # Each call has an examination of its own, since even silence changes the answer.
        text = await self._scheduler.answer(object(), None, False, as_json)
        return Report.model_validate_json(text)

    async def diagnosis(self, summary: RunSummary, warmup: int | None = None) -> Diagnosis:
        live = summary.status == "running"
        if summary.damaged and summary.trouble:  # what was found earlier can no longer be shown
            return Diagnosis(report=of_damage(summary.trouble), final=True)
        if not live and warmup is None and (final := await self._final.get(summary)):
            return final
        if live and warmup is None and (report := self._registry.report_of_leader(summary.id)):
            return Diagnosis(report=report)
        with suppress(UnknownRunError, DamagedRunError):
            run = await self._registry.get(summary.id)
            if live and warmup is None and (report := run.report_of_leader):
                return Diagnosis(report=report)
            return self._renew(run, warmup)
        return Diagnosis()

    async def close(self) -> None:
        await self._tasks.close()

    async def _watch(self, run: LiveRun) -> None:
        """A run that is only renamed, say, is not examined for that."""
        try:
            recorded = False
            while not run.superseded:
                started = time.thread_time()
                if recorded := recorded or run.status == "running" or run.has_writers:
                    if fresh := run not in self._own:
                        self._own[run] = RunHealth(
                            Cache.of(self._registry.store, run.freeze()), None
                        )
                    if fresh or run.trouble or not run.live_writers:
                        self._own[run].reset_quiet_time()
                    self._renew(run, None)
                if self._registry.writing.get(run.id) is not run:
                    break
                rest = _REST_PER_ROUND * (time.thread_time() - started)
                await run.committed.wait(max(_ROUND_SECONDS, rest))
        finally:
            self._watched.discard(run)

    def _health(self, run: LiveRun, warmup: int | None) -> RunHealth:
        if warmup is None and run in self._own:
            return self._own[run]
        cache = Cache.of(self._registry.store, run.freeze())
        key = cache, warmup
        health = self._asked_for[key] = self._asked_for.pop(key, RunHealth(cache, warmup))
        if len(self._asked_for) > _KEPT_RUNS:
            del self._asked_for[next(iter(self._asked_for))]
        return health

    def _renew(self, run: LiveRun, warmup: int | None) -> Diagnosis:
        health, frozen = self._health(run, warmup), run.freeze()
        for lane in health.due(frozen):
            self._scheduler.submit(health, partial(self._begin, run, health, lane), lane)
        return self._publish(run, health, frozen)

    def _begin(self, run: LiveRun, health: RunHealth, lane: Lane) -> Work[None]:
        loop = asyncio.get_running_loop()
        on_results = partial(loop.call_soon_threadsafe, self._publish, run, health)
        criteria = (hello.criterion for hello in run.live_writers if health is self._own.get(run))
        work = health.examine(lane, run.freeze(), on_results, next(filter(None, criteria), None))
        return (step for step in takewhile(lambda _: not run.superseded, work))

    def _publish(
        self, run: LiveRun, health: RunHealth, frozen: FrozenRun | None = None
    ) -> Diagnosis:
        diagnosis = health.diagnose(frozen or run.freeze())
        if health.warmup is None and not run.superseded:
            run.publish(diagnosis)
            if diagnosis.final and not run.trouble:
                self._final.put(summaries.summary(run), diagnosis)
        return diagnosis


class _Saved(BaseModel):
    digest: str
    diagnosis: Diagnosis


class _FinalDiagnoses:
    """Keeps each ended run's diagnosis, also in the store, so that no server makes it again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, tuple[object, Diagnosis | None]] = {}

    async def get(self, run: RunSummary) -> Diagnosis | None:
        """The diagnosis of the run as it is now, if one was made."""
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
        if len(self._known) > _KEPT_DIAGNOSES:
            del self._known[next(iter(self._known))]

    def _read(self, run: RunSummary) -> Diagnosis | None:
        with suppress(OSError, ValidationError):
            saved = _Saved.model_validate_json(self._store.read_note(run.id, outcome.NOTE) or "")
            return saved.diagnosis if saved.digest == outcome.fingerprint(*_state(run)) else None
        return None

    def _write(self, run: RunSummary, diagnosis: Diagnosis) -> None:
        data = (
            _Saved(digest=outcome.fingerprint(*_state(run)), diagnosis=diagnosis)
            .model_dump_json()
            .encode()
        )
        try:
            if self._store.has(run.id):
                self._store.revise_note(
                    run.id, outcome.NOTE, lambda old: None if old == data else data
                )
        except OSError as error:  # it costs only time
            _log.debug("the health of run %s cannot be saved: %s", run.id, error)


def _state(run: RunSummary) -> tuple[Status, HealthInputs | None]:
    return run.status, run.health_inputs
