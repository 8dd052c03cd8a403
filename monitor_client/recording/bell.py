"""A bell wakes a thread that waits. Unlike ``threading.Event``, a signal handler cannot jam it."""

from queue import Empty, SimpleQueue


class Bell:
    """It wakes one waiter, perhaps for old news. So each checks for itself, with a timeout."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()  # written in C, and re-entrant

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self._rings.get(timeout=max(seconds, 0.0))
        except Empty:
            return
