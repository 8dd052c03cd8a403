"""The sender's side of the ingest protocol, as a state machine with no I/O and no clock.

``sender.py`` tells it what has happened, and when. It decides what goes out next, how long to
pause between connections, what counts as progress, and what to warn the user of. A connection
goes through ``connect``, any number of ``receive``, ``refused`` or ``lost``, and then ``retry``.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from monitor_core.protocol import frame, limits, messages
from monitor_core.protocol.messages import Controls, Heartbeat, Hello, Receipt

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 2.0
FRUITLESS_CONNECTIONS = 3
"""After this many that stored nothing, resending a large frame no longer counts as progress."""


@dataclass
class _Stream:
    """What has been sent on a connection that the server has answered."""

    beaten_at: float
    heeds: frozenset[str] = frozenset()
    newest: int = 0
    unacked: deque[tuple[int, int]] = field(default_factory=deque)
    """Each frame's number, and its charge against the window."""
    charged: int = 0


class SenderState:
    """One thread drives it. Others may read its public attributes, and replace ``heeds``."""

    def __init__(
        self,
        hello: Hello,
        url: str,
        on_problem: Callable[[str | None], None] = lambda _: None,
        on_run: Callable[[str], None] = lambda _: None,
        on_receipt: Callable[[Receipt], None] = lambda _: None,
    ) -> None:
        """``on_problem`` gets each new ``problem``, and ``on_run`` the run's id."""
        self.run = hello.run
        self.acked = 0
        self.advanced_at = 0.0
        self.problem: str | None = None
        self.reached = False
        """Whether the server has ever answered."""
        self.deleted = False
        """Whether the server last answered that the run has been deleted."""
        self.shut_out = False
        """Whether the server has refused this writer for good."""
        self.watched = False
        self.examining = False
        """Whether the connected server may still find something in the ended run."""
        self.controls = Controls()
        """All that any server has asked for."""
        self.heeds: frozenset[str] = frozenset()
        """The names of the controls that the loop would act on."""
        self.failures = 0
        self._hello = hello
        self._url = url
        self._on_problem = on_problem
        self._on_run = on_run
        self._on_receipt = on_receipt
        self._receipt = Receipt()
        self._stream: _Stream | None = None
        self._fruitless = 0
        self._acked_before = 0
        self._pause = FIRST_RETRY_SECONDS

    def connect(self) -> Hello:
        """Begins a connection, and gives its first message. Nothing follows until a receipt."""
        self._acked_before = self.acked
        return self._hello

    def receive(self, receipt: Receipt, spooled: int, now: float) -> None:
        """Takes a receipt that is no refusal. ``spooled`` is the number of the newest frame."""
        if not self.reached:
            self.run = receipt.run or self.run
            self._on_run(self.run)
        if receipt.acked and self._hello.ticket:  # the run's own record now has this writer
            self._hello = self._hello.model_copy(update={"run": self.run, "ticket": None})
        if receipt.acked and self._hello.restore:  # if it is deleted from now on, it stays so
            self._hello = self._hello.model_copy(update={"restore": False})
        self._stream = self._stream or _Stream(now, newest=receipt.acked)
        self.watched, self.deleted = receipt.watched, False
        self.controls |= receipt.controls
        self._on_receipt(receipt)
        self.examining = receipt.examining
        stored = receipt.acked > self.acked
        self._fruitless = 0 if stored else self._fruitless
        working = receipt.work != self._receipt.work and not receipt.trouble
        if stored or (working and self._fruitless < FRUITLESS_CONNECTIONS):
            self.advanced_at = now
        self.acked, self._receipt, self.reached = receipt.acked, receipt, True
        if receipt.trouble:
            self._report(f"the server at {self._url} cannot write: {receipt.trouble}")
        elif stored or self.acked >= spooled:
            self._report(None)

    def heartbeat(self, now: float) -> str | None:
        """The heartbeat to send, if one is due."""
        stream, heeds = self._stream, self.heeds
        if stream is None:
            return None
        if heeds == stream.heeds and now - stream.beaten_at < messages.BEAT_SECONDS:
            return None
        stream.heeds, stream.beaten_at = heeds, now
        return Heartbeat(heeds=heeds).model_dump_json()

    def send_after(self) -> int | None:
        """The next frame to send is the first after this number. None if it has to wait."""
        if (stream := self._stream) is None:
            return None
        while stream.unacked and stream.unacked[0][0] <= self.acked:
            stream.charged -= stream.unacked.popleft()[1]
        return max(stream.newest, self.acked) if stream.charged < limits.WINDOW_BYTES else None

    def sent(self, number: int, frame_bytes: int) -> None:
        """Takes note of a frame whose last piece has gone out."""
        assert self._stream
        charge = frame.charge(frame_bytes)
        self._stream.newest = number
        self._stream.unacked.append((number, charge))
        self._stream.charged += charge

    def refused(self, reason: str, deleted: bool = False, final: bool = False) -> None:
        self._end_stream()
        self.deleted, self.shut_out = deleted, final
        self._report(f"the server at {self._url} refused: {reason}")

    def lost(self, problem: str, orderly: bool = False) -> None:
        """The connection has failed or, if ``orderly``, the server has closed it."""
        answered = self._end_stream()
        # A server that drains hangs up, and the next connection reaches another.
        drained = self._has_stored or (answered and self._fruitless < FRUITLESS_CONNECTIONS)
        if not (orderly and drained):
            self._report(problem)

    def retry(self) -> float:
        """Counts the connection that has ended, and gives the seconds to wait before the next."""
        self.failures += 1
        doubled = min(2 * self._pause, LONGEST_RETRY_SECONDS)
        self._pause = FIRST_RETRY_SECONDS if self._has_stored else doubled
        return self._pause

    @property
    def _has_stored(self) -> bool:
        """Whether the latest connection has acknowledged a new frame."""
        return self.acked > self._acked_before

    def _end_stream(self) -> bool:
        answered, self._stream = self._stream is not None, None
        self._fruitless, self.examining = self._fruitless + answered, False
        return answered

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._on_problem(problem)
