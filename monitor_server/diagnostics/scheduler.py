"""Decides when the server does its slow reading: health checks, the Sampler tab and digests.

That work shares an interpreter with ingest, and often its cores with the user's loop. So it runs
in short turns, in two lanes of one thread each. The quick lane has only the cheap checks, so that
a NaN never waits for a sampler's diagnostics.

1. While some run is being written, each lane rests many times as long as it has worked. Background
   jobs rest between their turns. A job that someone waits for runs through, and rests afterwards:
   until then, whoever asks again gets the same answer.
2. During a burst of frames the slow lane also waits, for a while, for the burst to pass.
3. Of a lane's background jobs, the one that has lately had the least time goes next.
"""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from monitor_core.analysis import Work
from monitor_core.health.examination import Lane
from monitor_server.concurrency import Signal, cancel_all
from monitor_server.metrics import Traffic
from monitor_server.runs.live import LiveRun

_log = logging.getLogger(__name__)

_TURN_SECONDS = 0.05
_REST_PER_WORK = 15
_CREDIT_SECONDS = 0.1
"""The work that an idle lane saves up, and may then do without a rest."""
_LONGEST_REST_SECONDS = 10.0
_POLL_SECONDS = 0.25
_REPEAT_SECONDS = 1.0
"""No answer about a live run is worked out again sooner than this."""
_BURST_SECONDS_FOR_A_TURN = 2.0
_BURST_SECONDS_FOR_AN_ANSWER = 10.0
_KEPT_ANSWERS = 64
_WAITING_ANSWERS = 16


class OverloadedError(Exception):
    def __init__(self) -> None:
        super().__init__("The server is busy with other diagnostics. Try again in a moment.")


@dataclass
class _Job:
    work: Work[Any]
    seconds: float = 0.0
    ended: bool = False
    result: Any = None

    def take_turn(self) -> float:
        """Blocks. Returns the seconds for which rest is due."""
        started, used, modules = time.monotonic(), time.process_time(), len(sys.modules)
        try:
            with np.errstate(all="ignore"):
                next(self.work)
                while time.monotonic() < started + _TURN_SECONDS:
                    next(self.work)
        except StopIteration as end:
            self.ended, self.result = True, end.value
        # Time spent waiting for a core or a bucket is no work. A bucket is read on other threads.
        seconds = min(time.monotonic() - started, time.process_time() - used)
        if len(sys.modules) != modules:  # an import happens once
            seconds = 0.0
        self.seconds += seconds
        return seconds


@dataclass
class _Answer:
    version: Hashable
    text: "asyncio.Task[str]"
    good_until: float = math.inf


class _Worker:
    """Runs the jobs of one lane."""

    def __init__(self, lane: Lane, give_way: Callable[[float], Awaitable[bool]]) -> None:
        """``give_way`` waits until a given time, and says whether a run is still being written."""
        self.thread = ThreadPoolExecutor(1, f"{lane} diagnostics")
        self.task: asyncio.Task[None] | None = None
        self._give_way = give_way
        self._rest_until = -math.inf
        self._next: dict[Hashable, Callable[[], Work[None]]] = {}
        self._jobs: dict[Hashable, _Job] = {}
        self._leads: dict[Hashable, float] = {}
        """By how many seconds of work each job is ahead of the one that went last."""

    def submit(self, key: Hashable, start: Callable[[], Work[None]]) -> None:
        self._next[key] = start
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._work())

    async def turn(self, job: _Job) -> float:
        return await asyncio.get_running_loop().run_in_executor(self.thread, job.take_turn)

    async def _work(self) -> None:
        while self._jobs or self._next:
            writing = await self._give_way(self._rest_until)
            key = min([*self._jobs, *self._next], key=lambda key: self._leads.get(key, 0))
            seconds = await self._advance(key)
            own = self._leads.pop(key, 0)
            self._leads = {k: lead - own for k, lead in self._leads.items() if lead > own}
            self._leads[key] = seconds
            now = time.monotonic()
            since = max(self._rest_until, now - seconds - _REST_PER_WORK * _CREDIT_SECONDS)
            until = min(since + (1 + _REST_PER_WORK) * seconds, now + _LONGEST_REST_SECONDS)
            self._rest_until = until if writing else -math.inf

    async def _advance(self, key: Hashable) -> float:
        try:
            job = self._jobs.pop(key, None) or _Job(self._next.pop(key)())
            seconds = await self.turn(job)
        except Exception as error:  # a run may be damaged, or deleted meanwhile
            _log.warning("%s was given up: %r", key, error)
            return _TURN_SECONDS
        if not job.ended:
            self._jobs[key] = job
        return seconds


class Scheduler:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._writing: WeakSet[LiveRun] = WeakSet()
        self._all_ended = Signal()
        self._workers: dict[Lane, _Worker] = {
            "quick": _Worker("quick", self._rest),
            "slow": _Worker("slow", self._rest_and_wait_out_burst),
        }
        self._answers: dict[Hashable, _Answer] = {}

    def on_commit(self, run: LiveRun) -> None:
        """Call after each commit."""
        (self._writing.add if run.status == "running" else self._writing.discard)(run)
        if not self._is_writing():
            self._all_ended.fire()

    def submit(self, key: Hashable, start: Callable[[], Work[None]], lane: Lane = "slow") -> None:
        """Has a job done in the background, after the one with this key that may be under way.

        ``start`` is called on the event loop at the job's first turn, so it sees the run as it is
        then. Until that moment a later one with the same key takes its place.
        """
        self._workers[lane].submit(key, start)

    async def answer(
        self, key: Hashable, version: Hashable, live: bool, start: Callable[[], Work[str]]
    ) -> str:
        """The job's result. While a run is ``live``, a recent one of another version will do."""
        answer = self._answers.get(key)
        if not answer or not (
            answer.version == version or (live and time.monotonic() < answer.good_until)
        ):
            if sum(not each.text.done() for each in self._answers.values()) >= _WAITING_ANSWERS:
                raise OverloadedError
            self._answers.pop(key, None)
            answer = self._answers[key] = self._start_answer(version, _Job(start()))
            if len(self._answers) > _KEPT_ANSWERS:
                del self._answers[next(iter(self._answers))]
        try:
            await asyncio.wait([answer.text])
            if answer.text.cancelled():
                raise OverloadedError
            return answer.text.result()
        except Exception:
            self._answers.pop(key, None)
            raise

    async def refuse_waiting(self) -> None:
        """For a server that stops: whoever waits for an answer is told to ask again."""
        await cancel_all([answer.text for answer in self._answers.values()])

    async def close(self) -> None:
        tasks: list[asyncio.Task[Any]] = [answer.text for answer in self._answers.values()]
        tasks += [worker.task for worker in self._workers.values() if worker.task]
        await cancel_all(tasks)
        for worker in self._workers.values():
            worker.thread.shutdown(wait=False, cancel_futures=True)

    def _start_answer(self, version: Hashable, job: _Job) -> _Answer:
        async def run_through() -> str:
            await self._traffic.wait_until_light(_BURST_SECONDS_FOR_AN_ANSWER)
            while not job.ended:
                await self._workers["slow"].turn(job)
            rest = max(_REST_PER_WORK * job.seconds, _REPEAT_SECONDS)
            answer.good_until = time.monotonic() + rest
            return job.result  # type: ignore[no-any-return]

        answer = _Answer(version, asyncio.create_task(run_through()))
        return answer

    async def _rest(self, until: float) -> bool:
        while (writing := self._is_writing()) and (left := until - time.monotonic()) > 0:
            await self._all_ended.wait(min(left, _POLL_SECONDS))
        return writing

    async def _rest_and_wait_out_burst(self, until: float) -> bool:
        writing, deadline = await self._rest(until), time.monotonic() + _BURST_SECONDS_FOR_A_TURN
        while writing and self._traffic.heavy and (now := time.monotonic()) < deadline:
            writing = await self._rest(now + _POLL_SECONDS)
        return writing

    def _is_writing(self) -> bool:
        """A run that cannot be written has no commit that would say so."""
        return any(not (run.superseded or run.trouble) for run in self._writing)
