"""A call is the first message in a tunnel. It says what is wanted of the run's leader."""

from typing import Literal

from pydantic import BaseModel, Field

from monitor_core.protocol.controls import Controls
from monitor_core.store.record import RunPatch


class Call(BaseModel):
    kind: Literal[
        "ingest", "follow", "control", "rename", "amend", "delete", "bin", "restore", "purge"
    ]
    run: str
    controls: Controls = Controls()
    """To control."""
    name: str = ""
    """To rename."""
    amendment: RunPatch = RunPatch()
    """To amend."""
    owner: str | None = None
    rows: dict[str, int] = Field(default_factory=dict)
    """To follow: the record that the caller has read."""
