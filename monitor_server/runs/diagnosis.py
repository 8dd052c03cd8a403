"""A diagnosis is what the examiner leaves with a run, for its writers and for notices."""

from pydantic import BaseModel, Field

from monitor_core.health.findings import Report
from monitor_core.protocol.controls import Alert, Convergence


class Occurrence(BaseModel):
    """A finding, with the attempts that tell it from an earlier one of the same scope."""

    alert: Alert
    since: int
    """The attempt in which it arose. A resumed run may have kept the rows that show it."""


class Diagnosis(BaseModel):
    report: Report = Field(default_factory=Report)
    occurrences: list[Occurrence] = Field(default_factory=list)
    """One for each finding of the report."""
    convergence: Convergence | None = None
    lacks_draws: bool = False
    final: bool = False
    """Whether the run has ended, and was examined to that end."""

    @property
    def gist(self) -> object:
        """Changes when there is something to tell."""
        alerts = [(each.alert.scope, each.alert.attempt) for each in self.occurrences]
        return self.final, self.convergence, alerts
