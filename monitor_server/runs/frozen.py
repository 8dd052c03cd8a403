"""A frozen run is a run as it stood at one moment. Readers use it, on any thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from monitor_core.analysis.rows import Rows
from monitor_core.protocol.records import Cause, Description, Scope
from monitor_core.store.record import BarEntry, Status
from monitor_server.runs.ledger import Ledger


@dataclass(frozen=True)
class FrozenRun:
    id: str
    status: Status
    started: float
    updated: float
    last_attempt: int
    """No row has a higher attempt."""
    rows: Mapping[str, Rows]
    """By the folder of their series, oldest series first."""
    chains: Mapping[str, Sequence[tuple[int, int]]]
    """For each folder, the chains that have rows, as ranges [first, last]."""
    bars: Mapping[str, Mapping[int, BarEntry]]
    """By name, one for each chain."""
    described: Mapping[str, Description]
    muted: frozenset[Scope]
    dropped: int
    causes: tuple[Cause, ...] = ()
    """Of the latest attempt."""

    @property
    def row_count(self) -> int:
        return sum(rows.count for rows in self.rows.values())

    @classmethod
    def of(cls, run_id: str, status: Status, ledger: Ledger) -> Self:
        record, commit = ledger.record, ledger.record.commit
        return cls(
            id=run_id,
            status=status,
            started=record.started,
            updated=record.updated,
            last_attempt=commit.last_attempt,
            rows=MappingProxyType({folder: ledger.rows(folder) for folder in commit.series}),
            chains=MappingProxyType({f: tuple(entry.chains) for f, entry in commit.series.items()}),
            bars=MappingProxyType({name: dict(own) for name, own in record.bars.items()}),
            described=MappingProxyType(dict(record.described)),
            muted=frozenset(record.muted_findings),
            dropped=record.dropped,
            causes=tuple(each for entry in ledger.newest().values() for each in entry.causes),
        )
