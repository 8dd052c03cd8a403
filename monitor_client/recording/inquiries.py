"""This module runs the replays of ``trace_nans`` off the loop's path, one after another."""

import threading
from collections import deque
from collections.abc import Callable

from monitor_client import notices
from monitor_client.stalls import POLL_SECONDS
from monitor_core.interrupts import suppress
from monitor_core.protocol.records import Cause

Inquiry = Callable[[threading.Event], Cause]
"""It gives up once the event is set."""

_PARTING_SECONDS = 2.0


class Inquiries:
    def __init__(self, on_cause: Callable[[Cause], None]) -> None:
        self._on_cause = on_cause
        self._waiting: deque[Inquiry] = deque()
        self._turn = threading.Lock()
        self._abandoned = threading.Event()
        self._threads: list[threading.Thread] = []

    def begin(self, alarm: Cause, inquiry: Inquiry) -> None:
        self._on_cause(alarm)
        self._waiting.append(inquiry)
        thread = threading.Thread(target=self._work, name="jax-monitor replay", daemon=True)
        with suppress(RuntimeError):  # Python starts no thread at exit, and so wait does the work
            thread.start()
            self._threads.append(thread)

    def wait(self) -> None:
        for thread in list(self._threads):
            while thread.is_alive():
                thread.join(POLL_SECONDS)
        if self._waiting:
            self._work()

    def abandon(self) -> None:
        """A thread that is inside XLA when the interpreter ends could crash it."""
        self._abandoned.set()
        for thread in list(self._threads):
            thread.join(_PARTING_SECONDS)

    def _work(self) -> None:
        with self._turn:
            while self._waiting:
                try:
                    self._on_cause(self._waiting.popleft()(self._abandoned))
                except Exception as error:
                    notices.warn(f"trace_nans() could not report what it found: {error!r}")
