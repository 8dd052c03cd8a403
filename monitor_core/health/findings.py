"""What an examination reports: findings, what it judged, and what it could not."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from monitor_core.protocol.records import Scope, Severity

Verdict = Literal["ok", "problems", "warnings", "not_judged"]


class Evidence(BaseModel):
    folder: str
    leaf: int | None = None
    element: int | None = None
    chain: int | None = None
    step: int | None = None
    until: int | None = Field(default=None, description="The last step, if it is a stretch.")


class Link(BaseModel):
    title: str
    evidence: Evidence


class Finding(BaseModel):
    kind: str = Field(description="The check that made it, such as non_finite or r_hat.")
    severity: Severity = Field(default="problem", description="A warning alone fails no run.")
    title: str
    text: str
    advice: str
    series: str | None = Field(default=None, description="The name of the series that it is about.")
    leaf: str | None = Field(default=None, description="The path of the leaf that shows it best.")
    of_leaf: bool = Field(default=False, description="Whether it is about that leaf alone.")
    evidence: Evidence | None
    partner: Evidence | None = Field(default=None, description="The element to plot it against.")
    links: list[Link] = Field(default_factory=list, description="Other leaves that show it.")
    chains: list[int] = Field(default_factory=list, description="All that show it, if known.")
    consequences: list["Finding"] = Field(default_factory=list, description="What it has led to.")
    file: str | None = Field(default=None, description="With line, the code that caused it.")
    line: int | None = None
    shown_in: Literal["leaf", "logarithmic_leaf", "sampler", "layers", "charts_by_time"] = Field(
        default="leaf", description="The view in which the evidence is best seen."
    )

    @computed_field(description="What muting it mutes.")  # type: ignore[prop-decorator]
    @property
    def scope(self) -> Scope:
        return Scope(kind=self.kind, series=self.series, leaf=self.leaf if self.of_leaf else None)


class Outlook(BaseModel):
    """How far a running sampler is from the thresholds."""

    series: str
    on_course: bool | None = Field(description="Null if that cannot be said yet.")
    text: str


class Worst(BaseModel):
    name: str
    value: float


class Diagnostics(BaseModel):
    """The worst figures of a series of draws. Each is null if no element has one."""

    series: str
    chains: int
    draws: int = Field(description="In each chain.")
    r_hat: Worst | None
    ess_bulk: Worst | None
    ess_tail: Worst | None


class ChainRow(BaseModel):
    """Of the chain's draws or, until it has some, of its warm-up. What is not recorded is null."""

    chain: int
    name: str
    warming_up: bool
    iterations: int
    step_size: float | None = Field(description="The latest.")
    gradients: float | None = Field(description="For each iteration.")
    seconds: float | None = Field(description="For each iteration.")
    divergences: int | None


class ChainTable(BaseModel):
    series: str
    rows: list[ChainRow] = Field(description="Of the first few chains.")
    chains: int
    divergences: dict[int, int] | None = Field(description="After the warm-up, by chain, if any.")
    gradients: int | None = Field(
        description="Of all chains after the warm-up, if all are known and of one fit."
    )


class Report(BaseModel):
    findings: list[Finding] = Field(default_factory=list, description="The gravest first.")
    complete: bool = Field(
        default=False, description="False until the examination has ended; ask again."
    )
    judged: list[str] = Field(
        default_factory=list, description="What was judged, as phrases for a list."
    )
    well: list[str] = Field(
        default_factory=list, description="What was found to be well, as sentences."
    )
    unjudged: list[str] = Field(
        default_factory=list, description="Why the run cannot be called well, as sentences."
    )
    outlooks: list[Outlook] = Field(default_factory=list)
    diagnostics: list[Diagnostics] = Field(default_factory=list)
    chain_tables: list[ChainTable] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list, description="Limits of what was judged.")
    muted: list[Scope] = Field(default_factory=list, description="Left out of the findings.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if self.findings:
            grave = any(each.severity == "problem" for each in self.findings)
            return "problems" if grave else "warnings"
        return "ok" if self.complete and self.judged and not self.unjudged else "not_judged"

    def __add__(self, other: "Report") -> "Report":
        return Report(
            findings=[*self.findings, *other.findings],
            judged=_once(self.judged, other.judged),
            well=_once(self.well, other.well),
            unjudged=_once(self.unjudged, other.unjudged),
            outlooks=[*self.outlooks, *other.outlooks],
            diagnostics=[*self.diagnostics, *other.diagnostics],
            chain_tables=[*self.chain_tables, *other.chain_tables],
            notes=_once(self.notes, other.notes),
        )


def _once(first: Iterable[str], second: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))


def of_damage(damage: str) -> Report:
    """``damage`` says which file of the run is lost, and what to do."""
    text = f"{damage.rstrip('.')}."
    advice = "Until then it is left as it is, and cannot be resumed."
    finding = Finding(kind="unreadable", title="damaged", text=text, advice=advice, evidence=None)
    return Report(findings=[finding], unjudged=["Its rows were not examined."], complete=True)


def unreadable(error: Exception) -> str:
    return f"Its arrays cannot be read ({type(error).__name__}). Restore them from a backup."
