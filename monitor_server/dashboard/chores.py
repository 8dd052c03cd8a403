"""Work on runs that nobody waits for, done in slices on one thread, with rests between them."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

from monitor_server.runs.live import LiveRun
from monitor_server.signals import Signal
from monitor_server.traffic import Traffic

_log = logging.getLogger(__name__)

_REST_PER_WORK = 15  # the server often shares its cores with the loop
_LONGEST_REST_SECONDS = 10.0
_GIVE_WAY_SECONDS = 2.0

Job = Iterator[None]
"""Blocks, and yields after each short slice of its work."""


class Chores:
    """Jobs take turns. It rests only while some run is being written."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._jobs: dict[Hashable, Job] = {}
        self._again: dict[Hashable, Callable[[], Job]] = {}
        self._writing: WeakSet[LiveRun] = WeakSet()
        self._all_ended = Signal()
        self._thread = ThreadPoolExecutor(1, "background")
        self._task: asyncio.Task[None] | None = None

    def notice(self, run: LiveRun) -> None:
        """Call after each commit."""
        if run.status == "running":
            self._writing.add(run)
            return
        self._writing.discard(run)
        if not self._writing:
            self._all_ended.fire()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._jobs

    def submit(self, key: Hashable, start: Callable[[], Job]) -> None:
        """Calls ``start`` on the event loop: now, or once the job with this key has ended."""
        if key in self._jobs:
            self._again[key] = start
            return
        self._jobs[key] = start()
        self._task = self._task or asyncio.create_task(self._work())

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._jobs:
                await self._traffic.lull(_GIVE_WAY_SECONDS)
                key, started = next(iter(self._jobs)), time.monotonic()
                goes_on = await loop.run_in_executor(self._thread, _slice, key, self._jobs[key])
                job = self._jobs.pop(key)
                if goes_on:
                    self._jobs[key] = job
                elif start := self._again.pop(key, None):
                    self.submit(key, start)
                if any(not run.superseded for run in self._writing):
                    rest = _REST_PER_WORK * (time.monotonic() - started)
                    await self._all_ended.wait(min(rest, _LONGEST_REST_SECONDS))
        finally:
            self._task = None


def _slice(key: Hashable, job: Job) -> bool:
    """Says whether the job has more to do."""
    try:
        next(job)
    except StopIteration:
        return False
    except Exception as error:  # a run may be damaged, or deleted meanwhile
        _log.warning("%s was given up: %r", key, error)
        return False
    return True
