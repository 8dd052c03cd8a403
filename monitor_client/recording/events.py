"""An event that a signal handler cannot deadlock, as it can a ``threading.Event``."""

from queue import Empty, SimpleQueue


class SignalSafeEvent:
    """It wakes one waiter, perhaps for old news. So each checks for itself, with a timeout."""

    def __init__(self) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # written in C, and re-entrant

    def set(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self._wakeups.get(timeout=max(seconds, 0.0))
        except Empty:
            return
