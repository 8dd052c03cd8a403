"""This module knows which writers are connected to a run, and which controls their loops heed."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from monitor_core.protocol.messages import Hello
from monitor_server.runs.lags import Lags
from monitor_server.runs.ledger import Ledger


class ProcessState(BaseModel):
    index: int
    host: str
    rows: int
    connected: bool
    lag: float = Field(description="Seconds behind the most advanced process.")


@dataclass(eq=False)
class ConnectedWriter:
    """A writer that has connected again is here twice, until its old connection closes."""

    hello: Hello
    heeds: frozenset[str] = frozenset()


class Writers:
    def __init__(self) -> None:
        self.connected: set[ConnectedWriter] = set()
        self.lags = Lags()

    @property
    def heeded(self) -> frozenset[str]:
        """The controls that any of their loops would act on."""
        return frozenset(name for writer in self.connected for name in writer.heeds)

    def processes(self, ledger: Ledger) -> list[ProcessState]:
        """Those of the latest attempt, if it is a multi-host job."""
        connected = {writer.hello.writer for writer in self.connected}
        found = [
            ProcessState(
                index=entry.origin.process.index,
                host=entry.origin.host,
                rows=entry.rows,
                connected=writer in connected,
                lag=0 if entry.ending else self.lags.of(writer),
            )
            for writer, entry in ledger.newest().items()
            if entry.origin.process
        ]
        return sorted(found, key=lambda process: process.index)
