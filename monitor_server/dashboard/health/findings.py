"""What an examination reports."""

from typing import Literal

from pydantic import BaseModel, Field

Kind = Literal[
    "non_finite", "blow_up", "stuck", "divergences", "r_hat", "ess", "bfmi", "stalled", "unreadable"
]


class Evidence(BaseModel):
    folder: str
    leaf: int | None = None
    element: int | None = None
    chain: int | None = None
    step: int | None = None
    until: int | None = Field(default=None, description="The last step, if it is a stretch.")


class Finding(BaseModel):
    kind: Kind
    title: str
    text: str
    advice: str
    evidence: Evidence | None


class Report(BaseModel):
    findings: list[Finding] = Field(default_factory=list, description="The gravest first.")
    complete: bool = Field(
        default=False, description="False until the examination has ended; ask again."
    )
    notes: list[str] = Field(default_factory=list, description="What was not judged.")
