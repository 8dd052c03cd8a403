"""Decides which writers are the processes of one multi-host job, and so share a run.

They connect one by one, each with a run id of its own. The decision is kept in the store, so that
it holds on every server, and for a spool sent later.
"""

from pydantic import BaseModel, Field, ValidationError

from monitor_core.protocol import limits
from monitor_core.protocol.messages import Hello, Ticket
from monitor_core.store.root import Store

_KEPT_MEMBERS = 8_192
_KEPT_JOBS = 256


class _Job(BaseModel):
    id: str
    run: str
    alive: tuple[float, float]
    """When all its processes so far were alive."""
    contacts: list[str]
    members: dict[int, tuple[str, bool]] = Field(default_factory=dict, alias="seats")
    """For each process, its writer, and whether it opened the run by hand. The alias is its key in
    the store."""

    def admits(self, index: int, ticket: Ticket) -> bool:
        born, seen = max(self.alive[0], ticket.alive[0]), min(self.alive[1], ticket.alive[1])
        acquainted = not (self.contacts and ticket.contacts) or {*self.contacts} & {
            *ticket.contacts
        }
        # Often only process 0 calls run(), and the first row opens the run in the others.
        alike = all(
            by_hand == ticket.by_hand or (other if by_hand else index) == 0
            for other, (_, by_hand) in self.members.items()
        )
        together = born <= seen + limits.CLOCK_SKEW_SECONDS
        return index not in self.members and together and bool(acquainted) and alike

    def add(self, index: int, writer: str, ticket: Ticket) -> None:
        self.members[index] = writer, ticket.by_hand
        self.alive = max(self.alive[0], ticket.alive[0]), min(self.alive[1], ticket.alive[1])
        self.contacts = list(dict.fromkeys([*self.contacts, *ticket.contacts]))[
            : 4 * limits.CONTACTS
        ]


class _Recent(BaseModel):
    """The latest jobs whose tickets have one key, oldest first."""

    jobs: list[_Job] = Field(default_factory=list)


def join_job(store: Store, hello: Hello) -> Hello:
    """``hello``, with the run and the job of its fellow processes. It blocks."""
    ticket, process = hello.ticket, hello.origin.process
    if ticket is None or process is None:
        return hello

    def find(recent: _Recent) -> _Job | None:
        mine = (hello.writer, ticket.by_hand)
        return next((job for job in recent.jobs if job.members.get(process.index) == mine), None)

    def revise(stored: bytes | None) -> bytes | None:
        if find(recent := _read(stored)):
            return None
        job = next((job for job in recent.jobs if job.admits(process.index, ticket)), None)
        if job is None:
            job = _Job(id=hello.writer, run=hello.run, alive=ticket.alive, contacts=[])
            recent.jobs = [*_latest(recent.jobs), job]
        job.add(process.index, hello.writer, ticket)
        return recent.model_dump_json(by_alias=True).encode()

    job = find(_read(store.revise_jobs(ticket.key, revise)))
    assert job is not None
    origin = hello.origin.model_copy(update={"process": process.model_copy(update={"job": job.id})})
    return hello.model_copy(update={"run": job.run, "origin": origin, "ticket": None})


def _read(stored: bytes | None) -> _Recent:
    try:
        return _Recent.model_validate_json(stored or "{}")
    except ValidationError:  # to refuse every such job from now on would be worse
        return _Recent()


def _latest(jobs: list[_Job]) -> list[_Job]:
    jobs = jobs[-_KEPT_JOBS:]
    while sum(len(job.members) for job in jobs[1:]) > _KEPT_MEMBERS:
        jobs = jobs[1:]
    return jobs
