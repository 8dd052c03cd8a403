"""This is the interface to one run's files, wherever they lie, with the errors that it raises."""

from typing import Protocol, Self

from zarr.abc.store import Store as ZarrStore

from monitor_core.store import damage

# The server's own entries in a store; docs/formats/store.md says what each holds.
BIN, SLIP, KEPT = ".bin", "slip", "run"
NOTES = ".notes"
RUN_NOTES = f"{NOTES}/runs"
TOMBSTONES = ".deleted"


class StoreError(Exception):
    """The store cannot be used; the message says what to do."""


class DamagedRunError(RuntimeError):
    @classmethod
    def at(cls, file: str, fault: str) -> Self:
        return cls(f"{damage.sentence(file, fault)}.")


class ForeignError(OSError):
    """Files that jax-monitor did not write are in the way, and it leaves them alone."""


class OutageError(ConnectionError):
    """The store does not answer just now, which says nothing about the run."""


class SupersededError(Exception):
    """Another server has taken the run over, or has deleted it."""


class Files(Protocol):
    """Keys are relative to the run's group, with ``/`` between their parts."""

    id: str
    owner: str | None
    """Set if other servers may write here too. A write then needs the record to name this owner,
    and raises SupersededError otherwise."""

    place: damage.Listable
    """The same files, as a reader sees them."""

    @property
    def writes(self) -> int:
        """Rises while writes advance."""

    def describe(self, key: str = "") -> str:
        """The path or address, for messages."""

    def exists(self) -> bool:
        """Whether the run has a record."""

    def is_empty(self, folder: str = "") -> bool:
        """Whether nothing lies at that key or below it."""

    def folders(self) -> list[str]: ...

    def read(self, key: str) -> bytes | None:
        """None if there is no such file."""

    def write(self, key: str, data: bytes | memoryview) -> None: ...

    def array_store(self, key: str) -> ZarrStore: ...

    def discard(self, key: str) -> None:
        """Removes a file or a folder, unless there is an owner: a late deletion has no fence."""

    def barrier(self) -> None:
        """Returns once all that was written would survive a power cut."""

    def abandon(self) -> None:
        """After a failure: writes still under way must not land on those that follow."""


def fetch(files: Files, key: str) -> bytes:
    if (data := files.read(key)) is None:
        raise FileNotFoundError(files.describe(key))
    return data
