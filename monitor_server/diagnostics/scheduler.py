"""Decides when the server does its slow reading: health checks, the Sampler tab and digests.

That work shares an interpreter with ingest, and often its cores with the user's loop. So it all
runs on one thread, in short turns, under two rules:

1. During a burst of frames it waits, for a while, for the burst to pass.
2. While some run is being written, it rests many times as long as it has worked. Background jobs
   rest between their turns. A job that someone waits for runs through, and rests afterwards: until
   then, whoever asks again gets the same answer.
"""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from monitor_client.analysis import Work
from monitor_server.runs.live import LiveRun
from monitor_server.signals import Signal
from monitor_server.traffic import Traffic

_log = logging.getLogger(__name__)

_TURN_SECONDS = 0.05
_REST_PER_WORK = 15
_LONGEST_REST_SECONDS = 10.0
_REPEAT_SECONDS = 1.0
"""No job is repeated sooner than this while a run is being written."""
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
        started, modules = time.monotonic(), len(sys.modules)
        try:
            with np.errstate(all="ignore"):
                next(self.work)
                while time.monotonic() < started + _TURN_SECONDS:
                    next(self.work)
        except StopIteration as end:
            self.ended, self.result = True, end.value
        # An import happens once, and says nothing of what the next turn will cost.
        seconds = time.monotonic() - started if len(sys.modules) == modules else 0.0
        self.seconds += seconds
        return seconds


@dataclass
class _Answer:
    version: Hashable
    text: "asyncio.Task[str]"
    good_until: float = math.inf


class Scheduler:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._thread = ThreadPoolExecutor(1, "diagnostics")
        self._writing: WeakSet[LiveRun] = WeakSet()
        self._all_ended = Signal()
        self._background = asyncio.Lock()
        """Held for a turn and the rest after it. Its waiters go in order."""
        self._rest_until = 0.0
        self._jobs: dict[Hashable, asyncio.Task[None]] = {}
        self._next: dict[Hashable, Callable[[], Work[None]]] = {}
        self._answers: dict[Hashable, _Answer] = {}

    def notice(self, run: LiveRun) -> None:
        """Call after each commit."""
        (self._writing.add if run.status == "running" else self._writing.discard)(run)
        if not self._is_writing():
            self._all_ended.fire()

    def submit(self, key: Hashable, start: Callable[[], Work[None]]) -> None:
        """Has a job done in the background, after the one with this key that may be under way.

        ``start`` is called on the event loop at the job's first turn, so it sees the run as it is
        then. Until that moment a later one with the same key takes its place.
        """
        self._next[key] = start
        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(self._repeat(key))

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
            return await asyncio.shield(answer.text)
        except Exception:
            self._answers.pop(key, None)
            raise

    async def close(self) -> None:
        tasks = [*self._jobs.values(), *(answer.text for answer in self._answers.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _start_answer(self, version: Hashable, job: _Job) -> _Answer:
        async def run_through() -> str:
            await self._traffic.lull(_BURST_SECONDS_FOR_AN_ANSWER)
            while not job.ended:
                await self._turn(job)
            rest = max(_REST_PER_WORK * job.seconds, _REPEAT_SECONDS)
            answer.good_until = time.monotonic() + rest
            return job.result  # type: ignore[no-any-return]

        answer = _Answer(version, asyncio.create_task(run_through()))
        return answer

    async def _repeat(self, key: Hashable) -> None:
        try:
            while key in self._next:
                try:
                    await self._run_in_background(key)
                except Exception as error:  # a run may be damaged, or deleted meanwhile
                    _log.warning("%s was given up: %r", key, error)
                await self._rest(time.monotonic() + _REPEAT_SECONDS)
        finally:
            del self._jobs[key]

    async def _run_in_background(self, key: Hashable) -> None:
        job = None
        while not (job and job.ended):
            async with self._background:
                await self._rest(self._rest_until)
                await self._traffic.lull(_BURST_SECONDS_FOR_A_TURN)
                job = job or _Job(self._next.pop(key)())
                rest = min(_REST_PER_WORK * await self._turn(job), _LONGEST_REST_SECONDS)
                self._rest_until = time.monotonic() + rest

    async def _turn(self, job: _Job) -> float:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job.take_turn)

    async def _rest(self, until: float) -> None:
        if self._is_writing() and (left := until - time.monotonic()) > 0:
            await self._all_ended.wait(left)

    def _is_writing(self) -> bool:
        return any(not run.superseded for run in self._writing)
