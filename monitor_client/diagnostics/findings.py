"""Defines what an examination reports: findings, and notes on what it did not judge."""

from typing import Literal

from pydantic import BaseModel, Field


class Evidence(BaseModel):
    folder: str
    leaf: int | None = None
    element: int | None = None
    chain: int | None = None
    step: int | None = None
    until: int | None = Field(default=None, description="The last step, if it is a stretch.")


class Finding(BaseModel):
    kind: str = Field(description="The check that made it, such as non_finite or r_hat.")
    title: str
    text: str
    advice: str
    evidence: Evidence | None
    shown_in: Literal["leaf", "logarithmic_leaf", "sampler", "charts_by_time"] = Field(
        default="leaf", description="The view in which the evidence is best seen."
    )


class Report(BaseModel):
    findings: list[Finding] = Field(default_factory=list, description="The gravest first.")
    complete: bool = Field(
        default=False, description="False until the examination has ended; ask again."
    )
    notes: list[str] = Field(default_factory=list, description="What was not judged.")

    def __add__(self, other: "Report") -> "Report":
        notes = list(dict.fromkeys([*self.notes, *other.notes]))
        return Report(findings=[*self.findings, *other.findings], notes=notes)


def unreadable(error: Exception) -> str:
    return f"Its arrays cannot be read ({type(error).__name__}). Restore them from a backup."
