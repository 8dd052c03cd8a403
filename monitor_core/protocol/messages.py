"""These text messages surround the frames on the ingest websocket."""

from typing import Annotated, TypeVar

from pydantic import Field, ValidationError

from monitor_core.protocol import compatibility, limits
from monitor_core.protocol.controls import Alert, Converged, Convergence, Heartbeat
from monitor_core.protocol.frame import VERSION, VersionError, invalid
from monitor_core.protocol.records import Checkout, Count, Name, Record, Seconds, StrictJson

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
    """What a process says of itself when it opens or resumes a run."""

    started: Seconds
    config: StrictJson = None
    command: tuple[str, ...] = ()
    versions: dict[str, str] = Field(default_factory=dict)
    host: str = ""
    process: Process | None = None
    git: Checkout | None = None


class Hello(Record):
    """A writer's first message on every connection."""

    version: int = VERSION
    run: Id
    writer: Id
    name: Name | None
    """None keeps the name of a resumed run."""
    resumed: bool = False
    live: bool = True
    """False when the frames come from a process that has ended."""
    origin: Origin
    ticket: Ticket | None = None
    restore: bool = False
    """Whether to make the run anew if it was deleted."""
    criterion: Converged | None = None
    """Asks the server to say when the draws meet it."""


class Receipt(Record, compatibility.CarriesControls):
    """The server's only message: the answer to Hello, then on each change and at every beat.

    Its ``controls`` are all that has been asked of the writer's loop so far.
    """

    stop_flag = "stop"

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
    alerts: tuple[Alert, ...] | None = None
    """The findings that are new on this connection. None from a server that tells of none."""
    convergence: Convergence | None = None
    lacks_draws: bool = False
    """Whether the writer has a criterion, and the run no series to hold to it."""
    examining: bool = False
    """Whether the run has ended, and findings about its last rows may still come."""


class _Versioned(Record):
    version: int = VERSION


_Message = TypeVar("_Message", bound=Record)


def parse(kind: type[_Message], text: str | bytes) -> _Message:
    try:
        if (version := _Versioned.model_validate_json(text).version) != VERSION:
            raise VersionError(version)
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise invalid(f"the message {kind.__name__}", error) from None


def encode_heartbeat(heartbeat: Heartbeat, receipt: Receipt) -> str:
    """In the form that the server which sent ``receipt`` understands."""
    return compatibility.to_word(heartbeat) if receipt.flag_only else heartbeat.model_dump_json()


def parse_heartbeat(text: str) -> Heartbeat:
    return compatibility.from_word(text) or parse(Heartbeat, text)
