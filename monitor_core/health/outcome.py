"""What a list of runs shows of a run's health, and when a saved report still stands for the run."""

import hashlib
from collections import Counter
from functools import cache
from importlib import metadata
from typing import Self

from pydantic import BaseModel

from monitor_core.analysis.values import Outcome
from monitor_core.health.findings import Report
from monitor_core.protocol.records import Scope
from monitor_core.store.record import RunRecord, Status

NOTE = "health"
"""Beside an ended run, a server keeps its report under this name."""


def of(report: Report) -> Outcome:
    """Of several fits in one run, each figure is the worst, and the divergences add up."""
    tables = {table.series: table for table in report.chain_tables}
    found: dict[str, list[float]] = {"r_hat": [], "ess": [], "ess_per_gradient": []}
    for fit in report.diagnostics:
        found["r_hat"] += [fit.r_hat.value] if fit.r_hat else []
        if sizes := [each.value for each in (fit.ess_bulk, fit.ess_tail) if each]:
            found["ess"].append(min(sizes))
            if (table := tables.get(fit.series)) and table.gradients:
                found["ess_per_gradient"].append(min(sizes) / table.gradients)
    counts = [Counter(x.divergences) for x in tables.values() if x.divergences is not None]
    by_chain = sum(counts, Counter[int]())
    figures: dict[str, int | float] = {"divergences": by_chain.total()} if counts else {}
    figures |= {name: (max if name == "r_hat" else min)(x) for name, x in found.items() if x}
    return Outcome(report.verdict, figures, dict(by_chain))


class HealthInputs(BaseModel):
    """What a run's health depends on, besides its status."""

    started: float
    rows: int
    dropped: int
    last_attempt: int
    described: dict[str, str]
    """As digests, since the summaries of all runs stay in memory, and labels can be many."""
    muted: list[Scope]

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        return cls(
            started=record.started,
            rows=sum(record.commit.rows.values()),
            dropped=record.dropped,
            last_attempt=record.commit.last_attempt,
            described={name: _digest(x.model_dump_json()) for name, x in record.described.items()},
            muted=record.muted_findings,
        )


def fingerprint(status: Status, inputs: HealthInputs | None) -> str:
    """It is saved with a report. Another release has other checks."""
    return _digest(repr((_release(), status, inputs)))


@cache
def _release() -> str:
    return metadata.version("jax-monitor")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
