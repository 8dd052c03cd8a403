"""The first message in a tunnel, which says what is wanted of the server that has a run's lease."""

from typing import Literal

from pydantic import BaseModel, Field


class Call(BaseModel):
    kind: Literal["ingest", "follow", "stop", "rename", "delete"]
    run: str
    name: str = ""
    """To rename."""
    owner: str | None = None
    rows: dict[str, int] = Field(default_factory=dict)
    """To follow: the record that the caller has read."""
