"""The text messages that surround the frames on the ingest websocket.

A writer sends a ``Hello`` and then heartbeats, and the server answers with receipts.

Controls are what a server asks of a running loop, such as that it stop. Every receipt carries all
of them, and every heartbeat names those that the loop would act on. The code in between passes both
on without knowing what they mean. A receipt also has findings; the writer decides whether to stop.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Self, TypeVar

from pydantic import Field, ValidationError

from monitor_core.protocol import limits
from monitor_core.protocol.frame import ProtocolError, invalid
from monitor_core.protocol.records import (
    Checkout,
    Count,
    Name,
    Record,
    Scope,
    Seconds,
    Severity,
    StrictJson,
)

STOP = "stop"
_MOST_CONTROLS = 64


class Controls(Record):
    """A field's default asks for nothing. Its description tells a user how a loop acts on it."""

    stop: bool = Field(
        default=False,
        description="Have its loop test mc.should_stop(), or end its process with Ctrl-C or "
        "SIGTERM, which keeps its rows.",
    )

    @property
    def asked(self) -> tuple[str, ...]:
        """The names of the fields that ask for something."""
        return tuple(self.model_dump(exclude_defaults=True))

    def __or__(self, later: Self) -> Self:
        """All that either asks for. Where both set a field, ``later`` wins."""
        return self.model_copy(update={name: getattr(later, name) for name in later.asked})


class Heartbeat(Record):
    """A writer sends this each second between frames, and at once when it changes."""

    heeds: Annotated[frozenset[Name], Field(max_length=_MOST_CONTROLS)] = frozenset()
    """The names of the controls that its loop would act on just now."""


class Alert(Record):
    """Tells a writer of a finding."""

    scope: Scope
    attempt: Count
    """The latest of its series. In another attempt or fit, the same finding is a new one."""
    text: str
    advice: str = ""
    severity: Severity = "problem"
    consequences: tuple[Name, ...] = ()
    """The kinds of the findings that it has led to, which get no alerts of their own."""


class FitSummary(Record):
    """Tells a writer how a sampler's fit has ended."""

    series: str
    attempt: Count
    draws: Count
    lines: tuple[str, ...]

    @property
    def fit(self) -> object:
        """One that is extended ends again."""
        return self.series, self.attempt, self.draws


@dataclass(frozen=True)
class Converged:
    """A condition for ``run(stop_on=[...])``, which holds once a sampler has drawn enough.

    >>> import monitor_client as mc
    >>> mc.Converged(ess=1000)
    Converged(ess=1000, r_hat=1.01)

    Args:
        ess: The least bulk and tail ESS, over all chains, of every element that varies.
        r_hat: The highest R-hat of those elements.
    """

    ess: float = 400
    r_hat: float = 1.01

    def __post_init__(self) -> None:
        for name, value, lowest, usual in (
            ("ess", self.ess, 0, 400),
            ("r_hat", self.r_hat, 1, 1.01),
        ):
            fix = f"Converged(): {name} must be a finite number above {lowest}, such as {usual}"
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{fix}, not {value!r}.")
            if not lowest < float(value) < math.inf:
                raise ValueError(f"{fix}, not {value!r}.")


class Convergence(Record):
    """Tells a writer that its ``Converged`` has held on two checks in a row."""

    series: tuple[Name, ...]
    chains: Count
    draws: Count
    """In each chain."""
    ess: float
    r_hat: float
    until: Seconds
    """The ``wall_time`` of the latest draw. It says nothing of a fit that began after that."""


PROTOCOL = 2
"""The version of these messages. Client and server must have the same; frames have their own."""
INGEST_PATH = "api/ingest"
ID_PATTERN = r"[a-z0-9][a-z0-9_-]{0,63}"
BEAT_SECONDS = 1.0

Id = Annotated[str, Field(pattern=f"^{ID_PATTERN}$")]


class Process(Record):
    """A writer's place in a ``jax.distributed`` job."""

    job: Id
    """The writer's own id, until the server gives it that of the job's first writer."""
    index: Count


class Ticket(Record):
    """What the server matches, to bring the writers of one job into one run."""

    key: Id
    by_hand: bool
    """False if its first row opened the run."""
    alive: tuple[Seconds, Seconds]
    """A span that holds the moment at which the job came together."""
    contacts: Annotated[tuple[Id, ...], Field(max_length=limits.CONTACTS)] = ()
    """Digests of addresses, of which the processes of one job share at least one."""


class Origin(Record):
    """The process that opens or resumes a run."""

    started: Seconds
    config: StrictJson = None
    command: tuple[str, ...] = ()
    versions: dict[str, str] = Field(default_factory=dict)
    host: str = ""
    process: Process | None = None
    git: Checkout | None = None


class Hello(Record):
    """A writer's first message on every connection."""

    version: int = PROTOCOL
    run: Id
    writer: Id
    name: Name | None
    """None keeps the name of a resumed run."""
    resumed: bool = False
    by_id: bool = False
    """Whether it resumes the run if that exists, and is shut out once another has resumed it."""
    follows: Count | None = None
    """With ``by_id``, how many writers the run had when this one began, if it could tell."""
    first_name: Name | None = None
    """For a run that this makes, if ``name`` is None."""
    live: bool = True
    """False when the frames come from a process that has ended."""
    origin: Origin
    ticket: Ticket | None = None
    restore: bool = False
    """Whether to make the run anew if it was deleted."""
    criterion: Converged | None = None
    """Asks the server to say when the draws meet it."""


class Receipt(Record):
    """The server's only message: the answer to Hello, then on each change and at every beat."""

    protocol: int = PROTOCOL
    """Not named ``version``: a client of protocol 1 would then drop the refusal unread."""
    controls: Controls = Controls()
    """All that has been asked of the writer's loop so far."""
    run: Id | None = None
    """Where the frames go, which for a writer with a ticket may not be the run that it named."""
    acked: Count = 0
    """This frame and all before it are in Zarr."""
    work: Count = 0
    """Changes while the server advances on this run, so that slow is not taken for stalled."""
    watched: bool = False
    """Whether a browser has the run open."""
    trouble: str | None = None
    """Why the server cannot write just now."""
    refusal: str | None = None
    """Why the server is closing the connection."""
    deleted: bool = False
    """Whether the refusal is because the run was deleted."""
    final: bool = False
    """Whether the refusal is for good, so that the writer need not ask again."""
    alerts: tuple[Alert, ...] = ()
    """The findings that are new on this connection."""
    summaries: tuple[FitSummary, ...] = ()
    """Likewise."""
    convergence: Convergence | None = None
    lacks_draws: bool = False
    """Whether the writer has a criterion, and the run no series to hold to it."""
    examining: bool = False
    """Whether the run has ended, and findings about its last rows may still come."""


class Versions(Record):
    """Is read first, since the rest of a message of another version may have any form."""

    version: int = 1
    protocol: int = 1


_Message = TypeVar("_Message", bound=Record)


def parse(kind: type[_Message], text: str | bytes) -> _Message:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise invalid(f"the message {kind.__name__}", error) from None


def parse_hello(text: str) -> Hello:
    if (client := parse(Versions, text).version) != PROTOCOL:
        raise ProtocolError(_mismatch(client, PROTOCOL))
    return parse(Hello, text)


def parse_receipt(text: str | bytes) -> Receipt:
    if (server := parse(Versions, text).protocol) != PROTOCOL:
        return Receipt(refusal=_mismatch(PROTOCOL, server))
    return parse(Receipt, text)


def _mismatch(client: int, server: int) -> str:
    older = "client" if client < server else "server"
    return (
        f"the client speaks protocol {client} and the server {server}, so upgrade jax-monitor on "
        f"the {older}"
    )
