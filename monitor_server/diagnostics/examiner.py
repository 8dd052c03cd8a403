"""The examiner decides which runs are examined, and hands out the results.

A server examines the runs that it writes by itself, and each one's end. It examines any other run
only when someone asks, and neither the run's leader nor the store has the answer.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import get_args
from weakref import WeakKeyDictionary, WeakSet

from monitor_core.analysis import Work
from monitor_core.health.examination import Lane
from monitor_core.health.findings import Report, of_damage
from monitor_core.store.run import DamagedRunError
from monitor_server.diagnostics.cache import Cache
from monitor_server.diagnostics.case import Case
from monitor_server.diagnostics.scheduler import Scheduler
from monitor_server.diagnostics.verdicts import Verdicts
from monitor_server.runs import summaries
from monitor_server.runs.diagnosis import Diagnosis
from monitor_server.runs.frozen import FrozenRun
from monitor_server.runs.live import LiveRun
from monitor_server.runs.registry import Registry, UnknownRunError
from monitor_server.runs.summaries import RunSummary
from monitor_server.tasks import Background

_ROUND_SECONDS = 0.2
_REST_PER_ROUND = 100
"""A round takes the event loop a while if the run has thousands of series."""
_KEPT_CASES = 256
"""Of runs that are only looked at."""


class Examiner:
    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._verdicts = Verdicts(registry.store)
        self._own: WeakKeyDictionary[LiveRun, Case] = WeakKeyDictionary()
        """Of the runs that this server writes, or has written and still holds."""
        self._asked_for: dict[object, Case] = {}
        self._attended: WeakSet[LiveRun] = WeakSet()
        self._tasks = Background()

    def attend(self, run: LiveRun) -> None:
        """Call when the server begins to write a run."""
        if run not in self._attended:
            self._attended.add(run)
            self._tasks.start(self._attend(run))

    async def report(self, summary: RunSummary, warmup: int | None = None) -> Report:
        """What is known so far. Unless that is final, the run is examined again."""
        return (await self.diagnosis(summary, warmup)).report

    async def report_to_present(self, run: LiveRun, warmup: int | None) -> Report:
        """Of a running run up to its latest row, where ``report`` lags by a pass."""
        case, frozen = self._case(run, warmup).fork(), run.freeze()

        def as_json() -> Work[str]:
            for lane in get_args(Lane):
                yield from case.examine(lane, frozen, lambda: None)
            return case.diagnose(frozen).report.model_dump_json()

        # Each call has an examination of its own, since even silence changes the answer.
        text = await self._scheduler.answer(object(), None, False, as_json)
        return Report.model_validate_json(text)

    async def diagnosis(self, summary: RunSummary, warmup: int | None = None) -> Diagnosis:
        live = summary.status == "running"
        if summary.damaged and summary.trouble:  # what was found earlier can no longer be shown
            return Diagnosis(report=of_damage(summary.trouble), final=True)
        if not live and warmup is None and (final := await self._verdicts.get(summary)):
            return final
        with suppress(UnknownRunError, DamagedRunError):
            run = await self._registry.get(summary.id)
            if live and warmup is None and (report := run.report_of_leader):
                return Diagnosis(report=report)
            return self._renew(run, warmup)
        return Diagnosis()

    async def close(self) -> None:
        await self._tasks.close()

    async def _attend(self, run: LiveRun) -> None:
        """A run that is only renamed, say, is not examined for that."""
        try:
            recorded = False
            while not run.superseded:
                started = time.thread_time()
                if recorded := recorded or run.status == "running" or run.has_writers:
                    if fresh := run not in self._own:
                        self._own[run] = Case(Cache.of(self._registry.store, run.freeze()), None)
                    if fresh or run.trouble or not run.live_writers:
                        self._own[run].excuse_silence()
                    self._renew(run, None)
                if self._registry.writing.get(run.id) is not run:
                    break
                rest = _REST_PER_ROUND * (time.thread_time() - started)
                await run.committed.wait(max(_ROUND_SECONDS, rest))
        finally:
            self._attended.discard(run)

    def _case(self, run: LiveRun, warmup: int | None) -> Case:
        if warmup is None and run in self._own:
            return self._own[run]
        cache = Cache.of(self._registry.store, run.freeze())
        key = cache, warmup
        case = self._asked_for[key] = self._asked_for.pop(key, Case(cache, warmup))
        if len(self._asked_for) > _KEPT_CASES:
            del self._asked_for[next(iter(self._asked_for))]
        return case

    def _renew(self, run: LiveRun, warmup: int | None) -> Diagnosis:
        case, frozen = self._case(run, warmup), run.freeze()
        for lane in case.due(frozen):
            self._scheduler.submit(case, partial(self._begin, run, case, lane), lane)
        return self._publish(run, case, frozen)

    def _begin(self, run: LiveRun, case: Case, lane: Lane) -> Work[None]:
        loop = asyncio.get_running_loop()
        on_news = partial(loop.call_soon_threadsafe, self._publish, run, case)
        criteria = (hello.criterion for hello in run.live_writers if case is self._own.get(run))
        work = case.examine(lane, run.freeze(), on_news, next(filter(None, criteria), None))
        return (step for step in takewhile(lambda _: not run.superseded, work))

    def _publish(self, run: LiveRun, case: Case, frozen: FrozenRun | None = None) -> Diagnosis:
        diagnosis = case.diagnose(frozen or run.freeze())
        if case.warmup is None and not run.superseded:
            run.publish(diagnosis)
            if diagnosis.final and not run.trouble:
                self._verdicts.put(summaries.summary(run), diagnosis)
        return diagnosis
