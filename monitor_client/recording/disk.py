"""A call to a disk may never return. So the spool makes its calls on a thread that it can leave."""

import errno
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from monitor_client.recording.events import SignalSafeEvent
from monitor_client.stalls import POLL_SECONDS, StallTimer
from monitor_core.protocol import limits


class Disk:
    """Does jobs in the order in which they were given. One that was left may still end later."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] | None = None
        self._guard = threading.RLock()
        self._advances = 0
        self._stalled_at: int | None = None

    def advance(self) -> None:
        """Says that a long job is getting somewhere."""
        self._advances += 1

    def later(self, job: Callable[[], object]) -> None:
        """Returns at once, and ignores the job's errors."""
        with self._guard:
            if self._jobs is None:
                jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
                threading.Thread(
                    target=self._work, args=(jobs,), name="jax-monitor disk", daemon=True
                ).start()
                self._jobs = jobs
            self._jobs.put(job)

    def run(
        self,
        job: Callable[[], object],
        advance: Callable[[], None] = lambda: None,
        patient: bool = False,
    ) -> None:
        """Calls ``advance`` while it waits. Raises the job's error, or ``TimeoutError``.

        Until a disk that has stalled answers again, only a ``patient`` caller waits for it.
        """
        silence = TimeoutError(errno.ETIMEDOUT, "its disk does not answer")
        if self._stalled_at == self._advances and not patient:
            raise silence
        outcome: list[Exception | None] = []
        ended = SignalSafeEvent()

        def attempt() -> None:
            try:
                job()
                outcome.append(None)
            except Exception as error:
                outcome.append(error)
            ended.set()

        self.later(attempt)
        # The shorter wait ends before the queue behind it stops holding the loop back.
        stall = StallTimer(self._advances, seconds=limits.STALL_SECONDS / (1 if patient else 2))
        while not outcome:
            if stall.expired(seen := self._advances):
                self._stalled_at = seen
                raise silence
            advance()
            ended.wait(POLL_SECONDS)
        if outcome[0]:
            raise outcome.pop()  # type: ignore[misc]

    def stop(self) -> None:
        """Ends the thread, once it has done the jobs so far."""
        with self._guard:
            if self._jobs:
                self._jobs.put(None)
            self._jobs = None

    def _work(self, jobs: "SimpleQueue[Callable[[], object] | None]") -> None:
        while job := jobs.get():
            with suppress(Exception):
                job()
            del job  # it may hold a frame
            self.advance()
